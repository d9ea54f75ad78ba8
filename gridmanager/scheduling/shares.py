"""Fair share: whose job is placed next."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping

from gridmanager.config.remote import RemoteConfig
from gridmanager.jobs.job import Job, JobId
from gridmanager.queue.changes import urgency
from gridmanager.queue.lines import Head
from gridmanager.queue.queue import Queue

Owner = str | None
"""A remote user, or None for the operator."""


class Shares:
    """The turn goes to the owner who has the fewest cores for their share. Of those who are level, as all
    are when there is one core, it goes to the one who was served longest ago."""

    def __init__(self, queue: Queue, config: Callable[[], RemoteConfig]) -> None:
        self._counters = queue.counters
        self._config = config
        self._served: dict[Owner, int] = {}
        self._clock = itertools.count(1)

    def served(self, job: Job) -> None:
        self._served[job.cluster.remote_user] = next(self._clock)

    def claim(self, owner: Owner) -> tuple[float, int]:
        """The lowest is the best."""
        share = 1 if owner is None else self._config().grants(owner).share
        return self._counters.busy[owner] / share, self._served.get(owner, 0)


class Turns:
    """Autoclusters in the order of their next jobs. Priority and age decide only among one owner's."""

    def __init__(self, shares: Shares, heads: Mapping[Owner, list[Head]]) -> None:
        self._shares = shares
        self._heaps = {owner: ordered.copy() for owner, ordered in heads.items()}  # a sorted list is a heap

    @classmethod
    def among(cls, shares: Shares, firsts: Iterable[tuple[Job, int]]) -> Turns:
        turns = cls(shares, {})
        for job, autocluster in firsts:
            turns.push(job, autocluster)
        return turns

    def __bool__(self) -> bool:
        return bool(self._heaps)

    def push(self, job: Job, autocluster: int) -> None:
        heapq.heappush(
            self._heaps.setdefault(job.cluster.remote_user, []), (urgency(job), job.id, autocluster)
        )

    def pop(self) -> int:
        heaps = self._heaps
        owner = min(heaps, key=self._rank) if len(heaps) > 1 else next(iter(heaps))
        autocluster = heapq.heappop(heaps[owner])[-1]
        if not heaps[owner]:
            del heaps[owner]
        return autocluster

    def _rank(self, owner: Owner) -> tuple[float, int, JobId]:
        return *self._shares.claim(owner), self._heaps[owner][0][1]
