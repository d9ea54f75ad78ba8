"""The `grid` command. It starts quickly because it imports only what the one command needs."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from gridmanager import imports
from gridmanager.cli import quickparse
from gridmanager.cli.declarations import Call, Group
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


def groups(words: Sequence[str] = ()) -> list[Group]:
    """The commands. If the words begin with one, only its module is imported."""
    wanted = [COMMANDS[word] for word in words[:1] if word in COMMANDS] or dict.fromkeys(COMMANDS.values())
    return [importlib.import_module(f"{__name__}.{module}").app for module in wanted]


def main() -> None:
    gc.set_threshold(20_000)  # looking for garbage, now and at the exit, takes a tenth of a short command
    atexit.register(gc.freeze)
    imports.pin()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _parse(sys.argv[1:]).run()
    except UserError as error:
        _fail(str(error), 124 if getattr(error, "timed_out", False) else 2)
    except KeyboardInterrupt:
        sys.exit(130)
    except EOFError:
        _fail("the input ended before a question was answered", 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _parse(words: Sequence[str]) -> Call:
    found = groups(words)
    if len(found) == 1 and (call := quickparse.parse(found[0], words)):
        return call
    from gridmanager.cli import fullparse  # which takes longer than most commands

    return fullparse.parse(found, words)


def _fail(message: str, code: int = 2) -> None:
    print("grid:", "\n".join(map(plain, message.splitlines())), file=sys.stderr)
    sys.exit(code)
