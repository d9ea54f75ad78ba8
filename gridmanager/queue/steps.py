"""The steps that an extra adds to attempts: one before a place gets the job, and one after it has ended."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from glidein.status import Cause
from gridmanager.jobs.events import Cancel, Discard, Effect, Event, Gone, Order
from gridmanager.jobs.job import STOPPING, Job, State
from gridmanager.queue.queue import Queue
from gridmanager.tasks import Tasks

Step = tuple[type[Order], Callable[[Job], Awaitable[Event]]]
"""An order, and the work that carries it out."""


class AttemptSteps:
    def __init__(self, queue: Queue, tasks: Tasks, first: Step, last: Step | None = None) -> None:
        self._queue = queue
        self._tasks = tasks
        self._first, self._last = first, last
        self._working: dict[str, asyncio.Task[None]] = {}

    def obey(self, order: Effect) -> None:
        (opening, before), (closing, after) = self._first, self._last or self._first
        if not isinstance(order, (opening, closing, Cancel, Discard)):
            return
        tag = order.attempt.tag
        if (job := self._queue.placed[order.attempt.site].get(tag)) is None:
            self.stop(tag)
        elif isinstance(order, opening) and job.state is State.SUBMITTING:
            self.start(job, before)
        elif self._last and isinstance(order, closing) and job.state is State.COLLECTING:
            self.start(job, after)
        elif job.state in STOPPING and (isinstance(order, opening) or tag in self._working):
            self.stop(tag)
            self._queue.apply(job, Gone(tag, cause=Cause.REVOKED))  # no place has heard of it

    def start(self, job: Job, work: Callable[[Job], Awaitable[Event]]) -> None:
        assert job.attempt
        tag, site = job.attempt.tag, job.attempt.site

        async def run() -> None:
            event = await work(job)
            del self._working[tag]
            if now := self._queue.placed[site].get(tag):
                self._queue.apply(now, Gone(tag, cause=Cause.REVOKED) if now.state in STOPPING else event)

        self.stop(tag)
        self._working[tag] = self._tasks.start(run())

    def stop(self, tag: str) -> None:
        if task := self._working.pop(tag, None):
            task.cancel()
