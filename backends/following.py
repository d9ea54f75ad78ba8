"""What following attempts takes at any site, be it a batch system or a gateway."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import Coroutine
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

from gahp.messages import StatusReport
from gahp.server import Failure
from glidein.status import StatusUpdate

_vital: set[asyncio.Task[None]] = set()


@dataclass(eq=False)
class FollowedAttempt:
    tag: str
    _: KW_ONLY
    cancel: bool = False
    gently: bool = False
    """Cancel it only if it has not started."""
    reported: StatusUpdate | None = None

    @property
    def over(self) -> bool:
        return self.reported is not None and is_final(self.reported)

    def ask_to_cancel(self, gently: bool) -> None:
        self.gently = gently and (self.gently or not self.cancel)  # a firm cancel stays firm
        self.cancel = True
        self.reported = None  # the manager waits for an answer, even if that is "still running"

    def update(self, state: str, **fields: object) -> StatusUpdate:
        """An update for the manager, without the fields that are empty."""
        return cast(StatusUpdate, {"tag": self.tag, "state": state} | {k: v for k, v in fields.items() if v})


class StatusReporter:
    """Keeps what the manager has yet to be told, and paces the loop that looks at the site."""

    def __init__(self, *sources: str) -> None:
        """`sources` names what can be in trouble, the gravest first."""
        self.now = asyncio.get_running_loop().time
        self.changed = asyncio.Event()
        """Set when there is an update or the trouble has changed."""
        self.look = asyncio.Event()
        """Wakes the loop."""
        self.last_activity = self.now()
        self._updates: dict[str, StatusUpdate] = {}
        self._troubles: dict[str, Failure | None] = dict.fromkeys(sources)

    @property
    def trouble(self) -> Failure | None:
        return next(filter(None, self._troubles.values()), None)

    def note_trouble(self, source: str, failure: Failure | None) -> None:
        before, self._troubles[source] = str(self.trouble), failure
        if str(self.trouble) != before:
            self.changed.set()

    def report(self, attempt: FollowedAttempt, update: StatusUpdate) -> None:
        if update != attempt.reported and not attempt.over:
            attempt.reported = self._updates[attempt.tag] = update
            self.changed.set()

    def take_updates(self) -> list[StatusUpdate]:
        updates, self._updates = list(self._updates.values()), {}
        self.changed.clear()
        return updates

    def take_report(self, *transfers: tuple[str, int, int]) -> StatusReport:
        trouble = (self.trouble.code, str(self.trouble)) if self.trouble else None
        return StatusReport(updates=self.take_updates(), trouble=trouble, transfers=list(transfers))

    def wake(self) -> None:
        self.last_activity = self.now()
        self.look.set()

    async def pause(self, shortest: float, longest: float, share: float) -> None:
        """Sleep for `shortest`, and then for a `share` of the time since anything happened, unless woken."""
        await asyncio.sleep(shortest)
        await wait_at_most(self.look, min((self.now() - self.last_activity) * share, longest))


def is_final(update: StatusUpdate) -> bool:
    return update["state"] in ("finished", "gone")


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def start_vital(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Run a task whose failure ends the helper. The manager, or HTCondor, then starts another."""

    def ended(task: asyncio.Task[None]) -> None:
        _vital.discard(task)
        if not task.cancelled() and task.exception():
            logging.critical("stopped following the site", exc_info=task.exception())
            os._exit(70)

    _vital.add(task := asyncio.create_task(work))
    task.add_done_callback(ended)
    return task
