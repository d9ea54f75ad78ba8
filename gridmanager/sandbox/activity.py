"""Keeps the ads of long-running jobs up to date with what their nodes measure. It never asks a scheduler."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence

from gahp.server import Failure
from glidein.activity import STREAM
from gridmanager.attributes import INTERACTIVE
from gridmanager.jobs import activity
from gridmanager.jobs.job import Job, JobId, State
from gridmanager.queue.queue import Queue

SHORTEST_PAUSE, LONGEST_PAUSE = 30, 300
"""A job is first asked about after the one. Then the pause grows with its age, up to the other."""
_PATIENCE = 20
_AT_ONCE = 500

Exchange = Callable[[str, str, dict[str, str]], Awaitable[Mapping[str, str]]]
"""As that of a `Place`."""


class ActivityWatcher:
    def __init__(self, queue: Queue, exchange: Exchange) -> None:
        self._queue = queue
        self._exchange = exchange
        self._asked: dict[str, float] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SHORTEST_PAUSE / 2)
            await self.look()

    async def look(self) -> None:
        """Ask about each job that is due."""
        now, running = self._queue.clock(), self._running()
        self._asked = {tag: self._asked[tag] for jobs in running for tag in jobs if tag in self._asked}
        due = ([job for tag, job in jobs.items() if self._is_due(tag, job, now)] for jobs in running)
        await asyncio.gather(*(self.refresh(jobs, _PATIENCE) for jobs in due if jobs))

    async def refresh(self, jobs: Sequence[Job], patience: float) -> dict[JobId, activity.Usage]:
        """Ask now about these running jobs of one place. It returns what it hears in time."""
        found: dict[JobId, activity.Usage] = {}
        with contextlib.suppress(Failure, TimeoutError):
            for start in range(0, len(jobs), _AT_ONCE):
                part = jobs[start : start + _AT_ONCE]
                attempts = [job.attempt for job in part if job.attempt]
                tags = {each.tag: "" for each in attempts}
                self._asked |= dict.fromkeys(tags, self._queue.clock())
                async with asyncio.timeout(patience):
                    lines = await self._exchange(attempts[0].site, STREAM, tags)
                found |= {job.id: usage for job in part if (usage := self._take(job, lines))}
        return found

    def notes(self) -> list[str]:
        hung = [job.id for jobs in self._running() for job in jobs.values() if activity.seems_hung(job)]
        jobs = f"{len(hung):,} running jobs have" if hung[1:] else "A running job has"
        long = f"{activity.HANG_SECONDS // 60} minutes or more"
        return [f"{jobs} done no work for {long}; see `grid why {min(hung)}`"] if hung else []

    def _take(self, asked: Job, lines: Mapping[str, str]) -> activity.Usage:
        assert asked.attempt
        usage = activity.parse(lines.get(asked.attempt.tag, ""))
        job = self._queue.placed[asked.attempt.site].get(asked.attempt.tag)
        if not (usage and job and job.state is State.RUNNING and job.attempt == asked.attempt):
            return {}
        self._queue.annotate(job, activity.attributes(job, usage, self._queue.clock()))
        return usage

    def _running(self) -> list[dict[str, Job]]:
        """Of each place."""
        return [
            {tag: job for tag, job in jobs.items() if job.state is State.RUNNING and is_measured(job)}
            for jobs in self._queue.placed.values()
        ]

    def _is_due(self, tag: str, job: Job, now: float) -> bool:
        start = job.number("JobCurrentStartDate", now)
        pause = min(max((now - start) / 4, SHORTEST_PAUSE), LONGEST_PAUSE)
        return now >= max(self._asked.get(tag, 0), start) + pause


def is_measured(job: Job) -> bool:
    """A glide-in, or an allocation for a shell, may well have nothing to do."""
    return not job.id.is_glidein and not job.flag(INTERACTIVE)
