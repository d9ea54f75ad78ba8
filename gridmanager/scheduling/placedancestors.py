"""The unfinished ancestors of jobs that wait, if a site can tell by itself when they have succeeded."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable

from gridmanager.jobs import dependency, urls
from gridmanager.jobs.dependency import Dependency, Kind
from gridmanager.jobs.heritage import Inheritance, NeedsHome
from gridmanager.jobs.job import ACTIVE, Job, JobId, State
from gridmanager.jobs.terms import exit_rules
from gridmanager.queue.queue import Queue

MOST_ANCESTORS = 2000
"""Of one job, and at its site."""
_FOLLOWED = (Kind.OK, Kind.CORRESPONDING)


class PlacedAncestors:
    """It remembers what it has found, so it is for one pass. Each method may raise NeedsHome."""

    def __init__(self, queue: Queue, dependency_of: Callable[[Job], Dependency]) -> None:
        self.inheritance = Inheritance(self.ancestors)
        self.appended: dict[int, set[str]] = {}
        """By cluster, patterns for the names of the files to which its jobs add lines."""
        self._queue, self._dependency_of = queue, dependency_of
        self._placed: defaultdict[int, list[JobId]] = defaultdict(list)
        self._known: dict[Dependency, dict[JobId, Job]] = {}
        for job in queue.attempts().values():
            self.add(job.id)

    def add(self, id: JobId) -> None:
        self._placed[id.cluster].append(id)

    def parents(self, job: Job) -> list[Job]:
        """Those that have not come home."""
        own = self._dependency_of(job)
        if (own.either and own.conditions[1:]) or any(each.kind not in _FOLLOWED for each in own.conditions):
            raise NeedsHome("a site follows only afterok and aftercorr")
        parents = [parent for each in own.conditions for parent in self._unfinished(*each.ancestor)]
        for parent in parents:
            rules, result = exit_rules(parent), parent.attempt and parent.attempt.result
            has_succeeded = (
                parent.state is State.COLLECTING and result and result.get("exit_code") == rules.success
            )
            if not (parent.state in ACTIVE or has_succeeded) or parent.parked:
                raise NeedsHome(f"they wait for {parent.id}, which is {parent.state} and not at a site")
            if not rules.is_decisive or urls.mentioned(parent) not in ([], ["TransferInput"]):
                raise NeedsHome(f"only this computer can tell whether {parent.id} has succeeded")
        return parents

    def ancestors(self, job: Job) -> dict[JobId, Job]:
        """As they were when first asked for. A chain may be too long for recursion."""
        waiting = [job] * job.flag(dependency.WAITING)
        while waiting:
            if (own := self._dependency_of(waiting[-1])) in self._known:
                waiting.pop()
                continue
            parents = self.parents(waiting[-1])
            blocked = {self._dependency_of(each): each for each in parents if each.flag(dependency.WAITING)}
            if unknown := [each for theirs, each in blocked.items() if theirs not in self._known]:
                waiting += unknown
                continue
            found = {parent.id: parent for parent in parents}
            for theirs in blocked:
                found |= self._known[theirs]
            if len(found) > MOST_ANCESTORS:
                raise NeedsHome("they wait for too many jobs at once")
            self._known[own] = found
        return self._known[self._dependency_of(job)] if job.flag(dependency.WAITING) else {}

    def _unfinished(self, cluster: int, proc: int | None) -> list[Job]:
        """With any that did not succeed."""
        queue = self._queue
        if proc is not None or not queue.get(JobId(cluster, 1)):
            if (job := queue.get(JobId(cluster, proc or 0))) is None:
                raise NeedsHome(f"there is no job {cluster}")
            return [job] * (job.state is not State.COMPLETED)
        live = queue.counters.clusters.get(cluster) or Counter()
        jobs = [] if live[State.IDLE] else [queue.get(id) for id in dict.fromkeys(self._placed[cluster])]
        placed = [job for job in jobs if job and job.attempt]
        if len(placed) < live.total():
            raise NeedsHome(f"they wait for {cluster}, some of whose jobs are not at a site")
        queue.commit()
        if (tally := queue.store.tallies([cluster])[0]).failed or tally.removed:
            raise NeedsHome(f"they wait for {cluster}, some of whose jobs have failed")
        return placed
