"""The limit on the bytes in each remote user's spools, for uploads and for jobs' outputs alike."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from gridmanager.errors import OverQuota
from gridmanager.jobs.job import Job, JobId
from gridmanager.queue.queue import Queue
from gridmanager.sandbox.spools import BLOCK, Spools

MEASURE_SECONDS = 30
"""How long a count is trusted. Event logs grow without it."""


class SpoolQuota:
    def __init__(self, queue: Queue, spools: Spools, limit: Callable[[str], int]) -> None:
        self._queue = queue
        self._spools = spools
        self._limit = limit
        self._lock = threading.Lock()
        self._usage: dict[str, tuple[int, float]] = {}
        self._refused: defaultdict[str, set[JobId]] = defaultdict(set)

    def take(self, user: str, now: int, in_all: int) -> None:
        """Count `now` more bytes. Raises OverQuota unless there is room for `in_all`. It blocks."""
        with self._lock:
            most, (used, measured) = self._limit(user), self._usage.get(user, (0, -MEASURE_SECONDS))
            is_old = time.monotonic() >= measured + MEASURE_SECONDS
            if is_old or (used + max(in_all, BLOCK) > most and measured < self._spools.last_discard):
                used, measured = self._usage[user] = self._spools.size(user), time.monotonic()
            if used + max(in_all, BLOCK) > most:
                raise OverQuota(
                    f"the spools of {user} hold {used:,} bytes, and {in_all:,} more would pass the limit of "
                    f"{most:,}; `grid fetch --remove` frees those of finished batches"
                )
            self._usage[user] = (used + max(now, BLOCK), measured)

    def take_outputs(self, job: Job, sizes: Iterable[int]) -> None:
        """The same for the files that a job is about to put in its spool. The operator has no limit."""
        if user := job.cluster.remote_user:
            size = sum(max(size, BLOCK) for size in sizes)
            try:
                self.take(user, size, size)
            except OverQuota:
                self._refused[user].add(job.id)
                raise
            self._refused[user].discard(job.id)

    def is_full(self, job: Job) -> bool:
        """Whether outputs of this job's owner wait for room, so that no more should be made."""
        for id in list(refused := self._refused.get(job.cluster.remote_user or "", set())):
            if (waiting := self._queue.get(id)) and waiting.attempt:
                return True
            refused.discard(id)
        return False
