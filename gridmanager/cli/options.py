"""Arguments and options that several commands share."""

from __future__ import annotations

import contextlib
import re
import time
from typing import Annotated, Any, cast

import typer
from typer.core import TyperCommand

from gridmanager.client import Client
from gridmanager.client.silence import Silence
from gridmanager.errors import UserError


class VerbatimCommand(TyperCommand):
    """Leaves all its words in `context.args`, for a command that has another program's options."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        super().parse_args(ctx, args[:1] if args[:1] in (["-h"], ["--help"]) else [])
        ctx.args = args
        return args


class DividedCommand(TyperCommand):
    """Leaves the words after `--` in `context.args`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--", 1) if "--" in args[1:] else len(args)
        rest = args[end + 1 :]
        try:
            super().parse_args(ctx, args[:end])
        except Exception as error:
            if type(error).__name__ == "NoSuchOption":  # which typer does not export
                advice = "a script's own options go after `--`, as in `grid submit job.sh -- --size 3`"
                raise UserError(f"{cast(Any, error).format_message()}; {advice}") from None
            raise
        ctx.args = rest
        return rest


def argument(help: str, **settings: Any) -> Any:
    return typer.Argument(help=help, show_default=False, **settings)


def option(help: str, metavar: str, *names: str, **settings: Any) -> Any:
    """An option that takes a value. With no `names`, it is named after its parameter."""
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, **settings)


def flag(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help)


def require_wait(wait: bool, timeout: float | None, advice: str = "add that") -> None:
    if timeout is not None and not wait:
        raise UserError(f"--timeout limits --wait; {advice}")


def _limit_command(timeout: float | None) -> float | None:
    """A silent manager must not keep the steps before the wait past its timeout either."""
    if timeout is not None:
        Silence.command_deadline = time.monotonic() + timeout
    return timeout


def _cause_id(id: str | None) -> str | None:
    if id is not None and not re.fullmatch(r"[0-9a-f]{8}", id):
        raise UserError("--cause takes the id of a cause, such as 3fa2c1d0; `grid why BATCH` lists them")
    return id


def _site_names(incomplete: str) -> list[str]:
    with contextlib.suppress(UserError):
        return [site["Name"] for site in Client(start=False).sites() if site["Name"].startswith(incomplete)]
    return []


def _batch_ids(incomplete: str) -> list[tuple[str, str]]:
    with contextlib.suppress(UserError):
        batches = Client(start=False).batches()["batches"]
        return [(str(b["cluster"]), b["name"]) for b in batches if str(b["cluster"]).startswith(incomplete)]
    return []


Ids = Annotated[
    list[str] | None, argument("Jobs (12.3), batches (12) or batch names.", autocompletion=_batch_ids)
]
Constraint = Annotated[str | None, option("Only jobs for which this ClassAd holds.", "EXPR")]
CauseOption = Annotated[
    str | None,
    option("Only jobs with this cause, as `grid q` shows it.", "ID", "--cause", callback=_cause_id),
]
AsJson = Annotated[bool, flag("Print JSON, for scripts.", "--json")]
SiteOption = Annotated[
    str | None, option("Run at this site only.", "NAME", "--site", autocompletion=_site_names)
]
SiteName = Annotated[str, typer.Argument(autocompletion=_site_names, show_default=False)]
Commands = Annotated[list[str] | None, option("A submit command. Repeatable.", "KEY=VALUE", "--set", "-s")]
Wait = Annotated[bool, flag("Wait for it, and exit as `grid wait` does.", "--wait")]
Timeout = Annotated[
    float | None, option("Give up waiting, and exit 124.", "SECONDS", min=0, callback=_limit_command)
]
