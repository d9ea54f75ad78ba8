"""Tells the user whether this computer may be closed, and waits until it may."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Mapping
from typing import Any

from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

AFTER_SUBMIT_SECONDS = 3
"""How long a submit at a terminal waits for its jobs to be handed over."""
_LOOK_SECONDS = 0.2
_REMIND_SECONDS = 10


def report_after_submit(client: Client) -> None:
    if client.connection.url:  # that manager stays when this computer is closed
        return
    with contextlib.suppress(UserError):  # the jobs are queued all the same
        outlook = await_handover(client, AFTER_SUBMIT_SECONDS * sys.stderr.isatty(), at_once=False)
        show(outlook["lines"])
        if outlook["sending"] and outlook["lines"]:
            show(["`grid wait --safe` returns when they are there."])


def await_handover(
    client: Client, timeout: float | None = None, at_once: bool = True, with_trials: bool = False
) -> Mapping[str, Any]:
    """The outlook once nothing is being sent. `with_trials` also waits to learn whether nodes can submit."""
    now, was_quiet = time.monotonic(), False
    deadline, reminder = now + (math.inf if timeout is None else timeout), now + AFTER_SUBMIT_SECONDS + 1
    while True:
        outlook = client.offline(at_once)
        is_quiet = not (outlook["sending"] or (with_trials and outlook["untried"]))
        # A job that a site has just handed back is at rest for a moment.
        if outlook["safe"] or (is_quiet and was_quiet) or (now := time.monotonic()) >= deadline:
            return outlook
        if now >= reminder and not is_quiet:
            show(outlook["lines"])
            reminder = now + _REMIND_SECONDS * (1 if outlook["sending"] else 60)
        was_quiet = is_quiet
        time.sleep(_LOOK_SECONDS)


def show(lines: list[str]) -> None:
    sys.stderr.writelines(f"{output.plain(line)}\n" for line in lines)
