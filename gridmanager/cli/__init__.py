"""The `grid` command. It starts quickly because it imports only what the one command needs."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

import typer

from gridmanager import imports
from gridmanager.errors import UserError
from gridmanager.reporting.output import plain

COMMANDS = {
    **dict.fromkeys(("submit", "run"), "submitting"),
    "sbatch": "sbatch",
    **dict.fromkeys(("q", "history"), "listing"),
    **dict.fromkeys(("wait", "logs"), "waiting"),
    **dict.fromkeys(("rm", "hold", "release", "edit", "retry", "reschedule"), "actions"),
    "results": "results",
    "shell": "shell",
    "fetch": "fetching",
    "recover": "recovering",
    "why": "why",
    "snapshot": "origins",
    **dict.fromkeys(("usage", "metrics"), "usage"),
    "notify": "notify",
    "dag": "dag",
    "web": "web",
    "status": "slots",
    "glidein": "pool",
    "data": "catalog",
    "plan": "plan",
    "site": "sites",
    "proxy": "proxy",
    "token": "token",
    "daemon": "daemon",
    "database": "database",
}
"""The module of each. Its `app` has a name if it is a group of commands."""


def make_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """The command line. If the arguments begin with a command, only that one is imported."""
    app = typer.Typer(
        help="One durable queue for every cluster you can log in to.\n\n"
        "Example: grid submit sweep.sub --wait",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    wanted = [COMMANDS[word] for word in arguments[:1] if word in COMMANDS]
    for module in wanted or dict.fromkeys(COMMANDS.values()):
        app.add_typer(importlib.import_module(f"{__name__}.{module}").app)
    return app


def main() -> None:
    imports.pin()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        make_app(sys.argv[1:])(prog_name="grid")
    except UserError as error:
        _fail(str(error), 124 if getattr(error, "timed_out", False) else 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _fail(message: str, code: int = 2) -> None:
    print("grid:", "\n".join(map(plain, message.splitlines())), file=sys.stderr)
    sys.exit(code)
