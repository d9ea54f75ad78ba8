"""Arguments and options that several commands share."""

from __future__ import annotations

import contextlib
import re
import time
from typing import Annotated

from gridmanager.cli.declarations import argument, flag, option
from gridmanager.client import Client
from gridmanager.client.silence import Silence
from gridmanager.errors import UserError


def require_wait(wait: bool, timeout: float | None, advice: str = "add that") -> None:
    if timeout is not None and not wait:
        raise UserError(f"--timeout limits --wait; {advice}")


def _limit_command(timeout: float) -> None:
    """A silent manager must not keep the steps before the wait past its timeout either."""
    Silence.command_deadline = time.monotonic() + timeout


def _check_cause(id: str) -> None:
    if not re.fullmatch(r"[0-9a-f]{8}", id):
        raise UserError("--cause takes the id of a cause, such as 3fa2c1d0; `grid why BATCH` lists them")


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
    option("Only jobs with this cause, as `grid q` shows it.", "ID", "--cause", check=_check_cause),
]
AsJson = Annotated[bool, flag("Print JSON, for scripts.", "--json")]
SiteOption = Annotated[
    str | None, option("Run at this site only.", "NAME", "--site", autocompletion=_site_names)
]
SiteName = Annotated[str, argument(autocompletion=_site_names)]
Commands = Annotated[list[str] | None, option("A submit command. Repeatable.", "KEY=VALUE", "--set", "-s")]
Wait = Annotated[bool, flag("Wait for it, and exit as `grid wait` does.", "--wait")]
Timeout = Annotated[
    float | None, option("Give up waiting, and exit 124.", "SECONDS", min=0, check=_limit_command)
]
