"""Background work that the manager owns: it is kept alive, logged if it fails, and ended with its owner."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from gridmanager.errors import StorageError

log = logging.getLogger(__name__)


class Tasks:
    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._ended)
        return task

    def keep(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run it, and run it again whenever it fails."""

        async def forever() -> None:
            while True:
                try:
                    return await work()
                except StorageError:
                    await asyncio.sleep(1)  # the queue has logged it
                except Exception:
                    log.exception("%s failed; starting it again", work)
                    await asyncio.sleep(5)

        self.start(forever())

    async def stop(self) -> None:
        running = list(self._running)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("a task failed", exc_info=error)


async def pause(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until the event is set or the time has passed, and then clear it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
