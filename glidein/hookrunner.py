"""Runs the machine's own hooks under the startd, which reaps every child and ends any unknown one."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Coroutine, Sequence
from typing import Any

from glidein.hooks import Call, Hook, HookError, HookReply
from glidein.processes import Watchdog

log = logging.getLogger(__name__)


class HookRunner:
    def __init__(self, watchdog: Watchdog) -> None:
        self.marks: dict[int, int] = {}
        """Of the hooks that run, by pid."""
        self.tasks: set[asyncio.Task[None]] = set()
        self.troubles: dict[str, str] = {}
        """Why each of the machine's own hooks failed, if it did when it last ran."""
        self._watchdog = watchdog
        self._codes: dict[int, list[int]] = {}

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self.tasks.discard)
        return task

    async def call(self, hook: Hook, arguments: Sequence[str] = (), text: str = "") -> HookReply:
        with self._watchdog.passing_on(mark := self._watchdog.new_mark(), []):
            call = Call(hook, arguments, text, os.path.expanduser("~"))
        pid, codes = call.process.pid, list[int]()
        call.process.returncode = 0  # so that Popen never waits for it
        call.poll = lambda: codes[0] if codes else None
        self.marks[pid], self._codes[pid] = mark, codes
        self._watchdog.toggle(pid)
        return await call.reply()

    def reaped(self, pid: int, status: int) -> None:
        if self.marks.pop(pid, None):
            self._watchdog.toggle(pid)
            self._codes.pop(pid).append(os.waitstatus_to_exitcode(status))

    def note(self, hook: Hook, error: HookError | None) -> None:
        if error is None:
            self.troubles.pop(hook["name"], None)
        elif self.troubles.get(hook["name"]) != str(error):
            self.troubles[hook["name"]] = str(error)
            log.warning("%s", error)

    async def tell(self, hook: Hook, arguments: Sequence[str] = (), text: str = "") -> None:
        """Run one whose output does not matter."""
        try:
            (await self.call(hook, arguments, text)).checked()
        except HookError as error:
            self.note(hook, error)
        else:
            self.note(hook, None)
