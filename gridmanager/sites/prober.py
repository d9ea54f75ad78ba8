"""Keeps what is known of a site current, with or without jobs there: whether it answers, and its facts."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from gahp.messages import Code
from gahp.server import Failure
from glidein.backoff import backoff
from gridmanager.tasks import pause

PING_SECONDS = 30
"""A site that we log in to is pinged this often, and has this long to answer."""
LONGEST_PAUSE = 15


class Prober:
    def __init__(self, clock: Callable[[], float], changed: asyncio.Event) -> None:
        self.wanted = asyncio.Event()
        """Set while a probe is due."""
        self.failure: tuple[int, str] | None = None
        """The Code and the message, if the site failed the last question."""
        self.answered = 0.0
        """When it last did answer."""
        self._clock = clock
        self._changed = changed

    def note(self, failure: Failure | None) -> None:
        """After a failure, it is probed until it answers."""
        before, self.failure = self.failure, (failure.code, str(failure)) if failure else None
        if failure is None:
            self.answered = self._clock()
        if before != self.failure:
            self._changed.set()
            if failure:
                self.wanted.set()

    async def run(
        self, probe: Callable[[], Awaitable[Any]], ping: Callable[[], Awaitable[Any]] | None
    ) -> None:
        """`probe` notes its own outcome, and clears `wanted` if it succeeds."""
        failures = 0
        while True:
            try:
                await probe()
                failures = 0
                while not self.wanted.is_set():
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(ping and PING_SECONDS):
                            await self.wanted.wait()
                    if ping and not self.wanted.is_set():
                        await self._ping(ping)
            except Failure:
                failures += 1
                self.wanted.clear()
                await pause(self.wanted, backoff(failures, 0.25, LONGEST_PAUSE))

    async def _ping(self, ping: Callable[[], Awaitable[Any]]) -> None:
        """A slow answer is still awaited, since giving up would end the shell that it waits for."""
        silent = Failure(f"it has not answered for {PING_SECONDS} s", Code.UNREACHABLE)
        alarm = asyncio.get_running_loop().call_later(PING_SECONDS, self.note, silent)
        try:
            await ping()
            self.note(None)
        except Failure as failure:
            self.note(failure)
        finally:
            alarm.cancel()
