"""Sends a job that waits for others to the site that has them all, which then starts it by itself.

It stays a waiting job here. Its outputs come home once its dependency has been seen to be met, and so after
its ancestors'. If one of their attempts ends in another way than the site can follow, it is taken back.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from gridmanager.jobs import dependency, intermediates
from gridmanager.jobs.dependency import Ancestor, Dependency, Kind
from gridmanager.jobs.events import Recall
from gridmanager.jobs.heritage import NeedsHome
from gridmanager.jobs.job import FINISHED, SNAPSHOT, WAITING_AT_SITE, Attributes, Job, JobId, State
from gridmanager.jobs.tags import job_of, new_tag
from gridmanager.queue.queue import Change, Queue
from gridmanager.sandbox.snapshots import Snapshots, names_sources, sources_of
from gridmanager.scheduling import pacing
from gridmanager.scheduling.broker import Broker
from gridmanager.scheduling.dependencies import Dependencies
from gridmanager.scheduling.handover import Awaited
from gridmanager.scheduling.placedancestors import PlacedAncestors
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites
from gridmanager.tasks import pause

AT_ONCE = 500
MOST_EDGES = 200_000
"""A batch's jobs, times the ancestors of each."""
_SHORTEST_PAUSE = 0.05


class Ahead:
    def __init__(
        self, queue: Queue, sites: Sites, broker: Broker, dependencies: Dependencies, snapshots: Snapshots
    ) -> None:
        self.reasons: dict[int, str] = {}
        """Why the waiting jobs of a cluster stay here. One that has none has yet to be looked at."""
        self._placements = self._considered = 0
        self._queue, self._sites, self._broker, self._snapshots = queue, sites, broker, snapshots
        self._ancestors, self._handover = dependencies.ancestors, dependencies.handover
        self._wake = asyncio.Event()
        self._broken: set[str] = set()
        """The attempts that have ended, or been held, with no success."""
        self._retried: set[Ancestor] = set()
        """The jobs that had finished and are to run again, and their batches."""
        queue.listeners.append(self._notice)

    @property
    def is_current(self) -> bool:
        """Whether the `reasons` take account of all the jobs that have gone to sites."""
        return self._considered == self._placements

    async def run(self) -> None:
        for job in self._queue.attempts().values():
            self._review(job)
        while True:
            began, placements = time.thread_time(), self._placements
            self._recall()
            self.reasons = {id: why for id, why in self.reasons.items() if id in self._queue.counters.waiting}
            if self._queue.counters.waiting and not self._queue.failure:
                await self._send_all()
            self._considered = placements
            # Most of the time is left to other work.
            await asyncio.sleep(min(max(3 * (time.thread_time() - began), _SHORTEST_PAUSE), 2))
            await pause(self._wake, 30 if self._queue.counters.waiting else None)

    def _notice(self, changes: list[Change]) -> None:
        counters = self._queue.counters
        for before, job, _ in changes if counters.ancestors else ():
            is_over = (
                not job.attempt
                or job.state is State.HELD
                or (before.attempt or job.attempt).tag != job.attempt.tag
            )
            if (
                before.attempt
                and is_over
                and job.state is not State.COMPLETED
                and job.id.cluster in counters.ancestors
            ):
                self._broken.add(before.attempt.tag)
        for before, job, _ in changes if counters.ancestors else ():
            if before.state in FINISHED and job.state not in FINISHED:
                self._retried |= {Ancestor(*job.id), Ancestor(job.id.cluster)}
        if self._broken or self._retried or counters.waiting:
            self._placements += any(job.attempt and not before.attempt for before, job, _ in changes)
            self._wake.set()

    def _review(self, job: Job) -> None:
        """After a restart, find what has become of its parents since it went ahead."""
        queue = self._queue
        if not (tags := (job.attempt.terms or {}).get("parents") if job.attempt else None):
            return
        self._broken.update(filter(self._is_broken, tags))
        parents = (queue.get(id) for id in filter(None, map(job_of, tags)))
        live = [parent.id for parent in parents if parent and parent.state not in FINISHED]
        for cluster, proc in (each.ancestor for each in self._ancestors.of(job).conditions):
            if proc is None:
                now = queue.counters.clusters.get(cluster) or Counter()
                is_retried = now.total() > sum(id.cluster == cluster for id in live)
            else:
                parent = queue.get(JobId(cluster, proc))
                is_retried = bool(parent and parent.state not in FINISHED and parent.id not in live)
            self._retried.update([Ancestor(cluster, proc)] * is_retried)

    def _is_broken(self, tag: str) -> bool:
        job = (id := job_of(tag)) and self._queue.get(id)
        if not job or job.state is State.COMPLETED:
            return not job
        return job.state is State.HELD or not job.attempt or job.attempt.tag != tag

    def _recall(self) -> None:
        broken, self._broken = self._broken, set()
        retried, self._retried = self._retried, set()
        for job in list(self._queue.attempts().values()) if broken or retried else ():
            parents = (job.attempt.terms or {}).get("parents", ()) if job.attempt else ()
            if job.state in WAITING_AT_SITE and not broken.isdisjoint(parents):
                self._queue.apply(job, Recall("a job that it waits for has left the site"))
            elif parents and any(each.ancestor in retried for each in self._ancestors.of(job).conditions):
                self._queue.apply(job, Recall("a job that it waits for runs again"))

    async def _send_all(self) -> None:
        if not any(map(self._broker.backlogs.keeps_one, self._sites)):
            self.reasons = dict.fromkeys(self._queue.counters.waiting, "no site keeps a backlog")
            return
        placed = PlacedAncestors(self._queue, self._ancestors.of)
        for number, cluster in enumerate(sorted(self._queue.counters.waiting)):
            while cluster in self._queue.counters.waiting and await self._send_some(cluster, placed):
                self.reasons.pop(cluster, None)
            if not number % 20:
                await asyncio.sleep(0)

    async def _send_some(self, cluster: int, placed: PlacedAncestors) -> bool:
        """Returns whether any went."""
        try:  # as a rule its jobs all wait for the same, and then this saves reading them
            first = self._queue.get(JobId(cluster, 0))
            if (
                first
                and first.flag(dependency.WAITING)
                and Kind.CORRESPONDING not in first.text(dependency.ATTRIBUTE)
            ):
                placed.parents(first)
        except NeedsHome as why:
            self.reasons[cluster] = str(why)
            return False
        alike: defaultdict[tuple[Dependency, str], list[Job]] = defaultdict(list)
        for job in itertools.islice(self._ancestors.jobs(cluster, [State.IDLE], AT_ONCE), AT_ONCE):
            if job.flag(dependency.WAITING):
                alike[self._ancestors.of(job), job.text(SNAPSHOT)].append(job)
        sent = 0
        for (own, _), jobs in alike.items():
            try:
                sent += await self._send(own, jobs, placed)
            except NeedsHome as why:
                self.reasons[cluster] = str(why)
        return bool(sent)

    async def _send(self, own: Dependency, jobs: Sequence[Job], placed: PlacedAncestors) -> int:
        """These jobs wait for the same. Raises NeedsHome."""
        queue = self._queue
        if not (parents := placed.parents(jobs[0])):  # they are about to be let go
            return 0
        now = (queue.get(id) for id in placed.ancestors(jobs[0]))
        ancestors = {job.id: job for job in now if job and job.attempt}
        size = queue.counters.clusters[jobs[0].id.cluster].total()
        if len(ancestors) * size > MOST_EDGES and len(jobs) > 1:
            raise NeedsHome("they wait for too many jobs at once")
        driver = self._site_of(ancestors)
        self._check(jobs[0], driver)
        pinned = {id.cluster for id in ancestors}
        queue.counters.ancestors.update(pinned)
        try:
            with self._snapshots.collector.paused():
                named = tuple(condition.ancestor for condition in own.conditions)
                snapshot = await self._handover.so_far(jobs, Awaited(named, ancestors))
                unread = (job for id, job in ancestors.items() if id.cluster not in placed.appended)
                placed.appended |= await self._handover.appended_by(unread)
                if any(self._is_broken(job.attempt.tag) for job in ancestors.values() if job.attempt):
                    return 0
                current = (job for job in jobs if queue.get(job.id) == job)
                sent = [self._place(job, driver, snapshot, parents, ancestors, placed) for job in current]
                await queue.durable()
        finally:
            queue.counters.ancestors.subtract(pinned)
            for id in (id for id in pinned if not queue.counters.ancestors[id]):
                del queue.counters.ancestors[id]
        return sum(sent)

    def _place(
        self,
        job: Job,
        driver: Driver,
        snapshot: Attributes,
        parents: Sequence[Job],
        ancestors: Mapping[JobId, Job],
        placed: PlacedAncestors,
    ) -> bool:
        backlogs = self._broker.backlogs
        self._check(job.overlaid(snapshot), driver)
        if (shares := backlogs.shares(job, driver, ())) is None:
            raise NeedsHome("other jobs have all of a limit that they share")
        heritage, givers = placed.inheritance.of(job, ancestors)
        heritage["joined"] = sorted({name for each in givers for name in placed.appended[each.id.cluster]})
        known = self._snapshots.trees(job.overlaid(snapshot).text(SNAPSHOT))
        unmade = [path for path in sources_of(job) if path not in known and not os.path.lexists(path)]
        if unmade and not givers:
            raise NeedsHome(f"no job at {driver.name} makes {unmade[0]}")
        terms: dict[str, Any] = dict(backlogs.terms(job, driver, shares) or {})
        terms["parents"] = [parent.attempt.tag for parent in parents if parent.attempt]
        terms["ancestors"] = sorted({each.id.cluster for each in (*parents, *givers)})
        terms |= {"heritage": heritage, "unmade": unmade} if givers else {}
        if is_sent := self._broker.assign(
            job, driver.name, new_tag(job), driver.ad, terms=terms, more=snapshot
        ):
            placed.add(job.id)
        return is_sent

    def _site_of(self, ancestors: Mapping[JobId, Job]) -> Driver:
        attempts = [job.attempt for job in ancestors.values() if job.attempt]
        if len(sites := sorted({attempt.place.site for attempt in attempts})) > 1:
            raise NeedsHome(f"they wait for jobs at {' and '.join(sites)}")
        driver = self._sites.find(sites[0])
        if driver is None or any(attempt.terms is None for attempt in attempts):
            raise NeedsHome("the jobs that they wait for are not batch jobs at a site that keeps a backlog")
        if any(route.finalize or names_sources(route.set) for route in driver.config.routes):
            raise NeedsHome(f"{driver.name}'s routes change jobs' files")
        return driver

    def _check(self, job: Job, driver: Driver) -> None:
        if job.flag(dependency.STAYS_HOME) or pacing.deferral(job, self._queue.clock()):
            raise NeedsHome("the site cannot start them by itself")
        if intermediates.are_read(job):
            raise NeedsHome("they read intermediate files of jobs that have ended")
        if not any(match.driver is driver for match in self._broker.matches(job)):
            raise NeedsHome(f"they cannot run at {driver.name}, where the jobs before them are")
        if why := self._broker.backlogs.obstacle(job, driver):
            raise NeedsHome(why)
