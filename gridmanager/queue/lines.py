"""The first few idle jobs of each autocluster. A line here is always the start of the whole line on disk."""

from __future__ import annotations

import bisect
from collections import deque

from gridmanager.jobs.job import Job, JobId
from gridmanager.jobs.launch import is_coreless
from gridmanager.queue.changes import urgency

LONGEST = 256

Head = tuple[int, JobId, int]
"""The urgency and id of an autocluster's next job, and the autocluster."""


class Lines(dict[int, deque[Job]]):
    def join(self, autocluster: int, job: Job, waiting: int) -> None:
        """The job has become idle, and `waiting` others of its autocluster were."""
        line = self.get(autocluster)
        if autocluster < 0:
            return
        if not waiting:
            self[autocluster] = deque([job])
        elif not line or _turn(job) < _turn(line[-1]):
            self.pop(autocluster, None)
        elif len(line) == waiting < LONGEST:
            line.append(job)

    def leave(self, autocluster: int, job: Job, waiting: int) -> None:
        """The job is no longer idle as it was, and `waiting` others of its autocluster are."""
        if waiting and (line := self.get(autocluster)) and line[0].id == job.id:
            line.popleft()
        else:
            self.pop(autocluster, None)


class Heads(dict[str | None, list[Head]]):
    """Each owner's autoclusters, kept in the order of their next jobs."""

    def __init__(self) -> None:
        self.coreless: set[int] = set()
        """The autoclusters whose jobs need not wait for a core."""
        self._places: dict[int, tuple[str | None, Head]] = {}

    def move(self, autocluster: int, first: Job | None) -> None:
        (self.coreless.add if first and is_coreless(first) else self.coreless.discard)(autocluster)
        if autocluster in self._places:
            owner, head = self._places.pop(autocluster)
            del self[owner][bisect.bisect_left(self[owner], head)]
            if not self[owner]:
                del self[owner]
        if first:
            owner, head = self._places[autocluster] = first.cluster.remote_user, (*_turn(first), autocluster)
            bisect.insort(self.setdefault(owner, []), head)


def _turn(job: Job) -> tuple[int, JobId]:
    return urgency(job), job.id
