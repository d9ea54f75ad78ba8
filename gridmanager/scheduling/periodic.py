"""Evaluates `periodic_*` policies and ends passing holds. It sleeps while no job has either."""

from __future__ import annotations

import asyncio
import time

from gridmanager.jobs import policy
from gridmanager.jobs.job import JobId
from gridmanager.queue.queue import Change, Queue

SHORTEST_PAUSE = 1.0
SHARE = 0.05
"""Of one core, at most. With very many such jobs, each is looked at less often."""


class Periodic:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._wake = asyncio.Event()
        queue.listeners.append(self._notice)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            watched = await self._scan()
            await asyncio.sleep(SHORTEST_PAUSE)
            if not watched:
                await self._wake.wait()

    async def _scan(self) -> bool:
        queue, last, start = self._queue, JobId(0, -1), time.thread_time()
        queue.commit()
        while page := queue.store.page(False, last, 200, watched=True):
            for job in page:
                if event := policy.periodic(job, queue.clock()):
                    queue.apply(job, event)
            last = page[-1].id
            await asyncio.sleep((time.thread_time() - start) / SHARE)
            start = time.thread_time()
            queue.commit()
        return last.cluster > 0

    def _notice(self, changes: list[Change]) -> None:
        if not self._wake.is_set() and (not changes or any(policy.is_watched(job) for _, job, _ in changes)):
            self._wake.set()
