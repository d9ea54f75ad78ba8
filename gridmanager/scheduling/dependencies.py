"""Follows the jobs that wait for others, and lets them go, holds them or removes them.

Nothing is stored but the jobs' own attributes. Jobs of one batch that wait for the same are judged together,
and again only when one of their ancestors has changed.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gridmanager.jobs import dependency
from gridmanager.jobs.dependency import (
    Ancestor,
    Condition,
    Dependency,
    HeldAs,
    Kind,
    Outcome,
    Phase,
    Progress,
    Verdict,
)
from gridmanager.jobs.events import Event, Hold, HoldCode, Release, Remove
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.queue.queue import Change, Queue
from gridmanager.queue.selection import Selection
from gridmanager.scheduling.ancestors import UNSTARTED, Ancestors
from gridmanager.scheduling.handover import Handover
from gridmanager.tasks import pause

AT_ONCE = 500
"""The groups that are judged, or jobs that are changed, between two chances for other work."""
_LONGEST_PAUSE = 30
"""A pause does not count the time for which this computer sleeps."""


class Group(NamedTuple):
    cluster: int
    dependency: Dependency
    held: bool
    """Its jobs are held until an ancestor is released."""


class Dependencies:
    def __init__(self, queue: Queue, ancestors: Ancestors, handover: Handover) -> None:
        self.ancestors = ancestors
        self.handover = handover
        self._queue = queue
        self._wake = asyncio.Event()
        self._is_in_use = False
        self._reset()
        queue.listeners.append(self._notice)

    def _reset(self) -> None:
        self._read: set[int] = set()
        """The clusters whose waiting jobs have been read from the queue."""
        self._groups: defaultdict[Group, set[int]] = defaultdict(set)
        """The procs of each. One may have changed since it was added."""
        self._due: dict[Group, None] = {}
        self._watchers: defaultdict[Ancestor, set[Group]] = defaultdict(set)
        self._seen: dict[int, tuple[object, dict[bool, Progress]]] = {}
        """For each cluster that is watched as a whole: its `_outline`, and its progress by `with_start`."""
        self._timers: list[tuple[float, int, Group]] = []

    def needs(self, cluster: int) -> bool:
        """Whether a job may yet ask how this cluster ended."""
        return bool(self._queue.counters.waiting or self._groups) and self.handover.logs.has(cluster)

    def awaited_by(self, job: Job) -> str:
        """In words, what keeps a waiting job from being placed."""
        why = self._judge(job.cluster, self.ancestors.of(job), self.ancestors.progress).why
        return why or self.handover.delays.get(job.id.cluster, "its ancestors' outputs to be gathered")

    async def run(self) -> None:
        self._reset()
        for job in self._queue.attempts().values():  # one may have gone ahead
            self._is_in_use |= job.flag(dependency.WAITING)  # even if it is being stopped, which may fail
            self._add(job)
        async for page in Selection().pages(self._queue, [State.HELD], mentioning="HoldReasonSubCode"):
            for job in page:
                self._add(job)
        while True:
            await self._read_new_clusters()
            while self._timers and self._timers[0][0] <= self._queue.clock():
                self._due[heapq.heappop(self._timers)[-1]] = None
            due, self._due = self._due, {}
            for number, group in enumerate(due, 1):
                if group in self._groups:
                    await self._settle(group)
                if not number % AT_ONCE:
                    await asyncio.sleep(0)
            soonest = min(self._timers[0][0] - self._queue.clock(), _LONGEST_PAUSE) if self._timers else None
            await pause(self._wake, soonest)

    def _notice(self, changes: list[Change]) -> None:
        if not (self._is_in_use or self._queue.counters.waiting):
            return
        for before, job, _ in changes:
            self._add(job)
            if before.state is not job.state or job.state is State.HELD:
                self._due.update(dict.fromkeys(self._watchers.pop(Ancestor(*job.id), ())))
        for cluster in {job.id.cluster for _, job, _ in changes} & self._seen.keys():
            if (outline := self._outline(cluster)) is None or outline != self._seen[cluster][0]:
                del self._seen[cluster]
                self._due.update(dict.fromkeys(self._watchers.pop(Ancestor(cluster), ())))
        if self._due or not changes:
            self._wake.set()

    def _outline(self, cluster: int) -> object:
        """It stays the same for as long as the cluster's progress does. None if that cannot be told."""
        states = self._queue.counters.clusters.get(cluster) or Counter()
        if not states.keys() - {State.HELD}:
            return None
        return (states[State.HELD], states[State.REMOVING]) if states.keys().isdisjoint(UNSTARTED) else ()

    async def _read_new_clusters(self) -> None:
        waiting = self._queue.counters.waiting.keys()
        new, self._read = waiting - self._read, set(waiting)
        if new:
            async for page in Selection(frozenset(new)).pages(self._queue, [State.IDLE]):
                for job in page:
                    self._add(job)

    def _add(self, job: Job) -> None:
        if group := self._group_of(job):
            self._is_in_use = True
            self._groups[group].add(job.id.proc)
            self._due[group] = None

    def _group_of(self, job: Job) -> Group | None:
        if not job.flag(dependency.WAITING) or not (
            job.state in dependency.FOLLOWED or job.state is State.HELD
        ):
            return None
        hold = job.number("HoldReasonCode"), job.number("HoldReasonSubCode")
        if job.state is State.HELD and hold != (HoldCode.DEPENDENCY, HeldAs.STUCK):
            return None
        return Group(job.id.cluster, self.ancestors.of(job), job.state is State.HELD)

    async def _settle(self, group: Group) -> None:
        def watch(ancestor: Ancestor, with_start: bool) -> Progress:
            self._watchers[ancestor].add(group)
            if ancestor.proc is not None:
                return self.ancestors.progress(ancestor)
            _, known = self._seen.setdefault(ancestor.cluster, (self._outline(ancestor.cluster), {}))
            if with_start not in known:
                known[with_start] = self.ancestors.progress(ancestor, with_start)
            return known[with_start]

        verdict = self._judge(self._queue.store.cluster(group.cluster), group.dependency, watch)
        is_stuck = verdict.outcome in (Outcome.STUCK, Outcome.DOOMED)
        if is_stuck if group.held else verdict.outcome is Outcome.WAITING:
            if verdict.until < math.inf:
                heapq.heappush(self._timers, (verdict.until, id(group), group))
            return
        procs = iter(sorted(self._groups.pop(group)))
        while some := list(itertools.islice(procs, AT_ONCE)):
            found = (self._queue.get(JobId(group.cluster, proc)) for proc in some)
            for job in (job for job in found if job and self._group_of(job) == group):
                if group.held:
                    self._queue.apply(job, Release("the job that it waits for is no longer held"))
                elif verdict.outcome is Outcome.MET:
                    self.handover.add(job, (*verdict.ancestors, *self._predecessors(job)))
                else:
                    self._queue.apply(job, _consequence(job, verdict))
            if len(some) == AT_ONCE:
                await asyncio.sleep(0)
        if not self._groups:
            self._watchers.clear()
            self._seen.clear()

    def _judge(
        self, cluster: Cluster, own: Dependency, look: Callable[[Ancestor, bool], Progress]
    ) -> Verdict:
        def progress(condition: Condition) -> Progress:
            if condition.kind is Kind.SINGLETON:
                theirs = (look(Ancestor(id), False) for id in reversed(self.ancestors.rivals(cluster)))
                unended = (each for each in theirs if each.phase not in (Phase.SUCCEEDED, Phase.FAILED))
                return next(unended, Progress(Phase.SUCCEEDED, ""))
            if condition.ancestor.cluster >= cluster.id:  # which an edit can ask for, and could be a circle
                return Progress(Phase.UNKNOWN, "a job can wait only for batches before its own")
            return look(condition.ancestor, condition.kind is Kind.AFTER)

        return dependency.judge(own, progress, self._queue.clock())

    def _predecessors(self, job: Job) -> list[Ancestor]:
        if not (since := int(job.number(dependency.SINGLETON_SINCE))):
            return []
        ids = self.ancestors.namesakes(job.cluster.name, job.cluster.remote_user, since)
        return [Ancestor(id) for id in ids if id < job.id.cluster]


def _consequence(job: Job, verdict: Verdict) -> Event:
    never = f"{dependency.NEVER_MET}: it waits for {verdict.why}"
    if verdict.outcome is not Outcome.STUCK and job.text(dependency.ON_FAILURE).upper() == "REMOVE":
        return Remove(never)
    if verdict.outcome is Outcome.NEVER:
        mend = (
            f"`grid retry` that job or change the dependency with `grid edit`, then `grid release {job.id}`."
        )
        return Hold(f"{never}. To go on, {mend}", HoldCode.DEPENDENCY, HeldAs.NEVER)
    return Hold(
        f"It waits for {verdict.why}. It is released when that is.", HoldCode.DEPENDENCY, HeldAs.STUCK
    )
