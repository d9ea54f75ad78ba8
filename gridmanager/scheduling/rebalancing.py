"""Takes back attempts that have not started, when another site or the pool would start them sooner."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from glidein.terms import FOR_PARENTS
from gridmanager.jobs.dependency import WAITING
from gridmanager.jobs.events import Recall
from gridmanager.jobs.job import WAITING_AT_SITE, Job, JobId, State
from gridmanager.places import PlaceRouter
from gridmanager.queue.queue import Queue
from gridmanager.scheduling import load
from gridmanager.scheduling.backlogs import Backlogs
from gridmanager.sites.driver import Driver, Exclusion
from gridmanager.sites.registry import Sites

REVIEW_SECONDS = 30
LOOK_SECONDS = 2
"""The least time between two looks through a site's attempts that find nothing to move."""
BLOCKED_SECONDS = 180
"""How long a site may go on saying that a job waits for parents that have succeeded."""


class Rebalancer:
    def __init__(
        self,
        queue: Queue,
        sites: Sites,
        places: PlaceRouter,
        backlogs: Backlogs,
        matches: Callable[[Job], Sequence[Driver]],
    ) -> None:
        self._queue, self._sites, self._places = queue, sites, places
        self._backlogs, self._matches = backlogs, matches
        self._reviewed = self._looked = 0.0
        self._is_due = False
        self._blocked: dict[str, dict[JobId, float]] = {}
        """By site, since when each such job has been seen."""

    def run(self) -> None:
        now = self._queue.clock()
        if self._could_move() and now >= self._reviewed + self._review_seconds():
            self._reviewed = now
            self._move_the_overdue()
        self._is_due = now < self._looked + LOOK_SECONDS
        donors = [driver for driver in self._sites if load.movable(driver) or self._backlogs.size(driver)]
        self._is_due &= bool(donors)
        if donors and not self._is_due and not sum(map(self._relieve, donors)):
            self._looked = now

    def times(self) -> Iterator[float]:
        """When to run again, though nothing has changed."""
        if self._could_move():
            yield self._reviewed + self._review_seconds()
        if self._is_due:
            yield self._looked + LOOK_SECONDS
        yield from (min(since.values()) + BLOCKED_SECONDS for since in self._blocked.values() if since)

    def _relieve(self, donor: Driver) -> int:
        """Take back what the site should no longer have, from the end of its line. Returns how many."""
        queue, now, taken = self._queue, self._queue.clock(), 0
        was_blocked, blocked = self._blocked.get(donor.name, {}), dict[JobId, float]()
        if donor.condition[0] != "ready" or donor.count(State.VACATING):
            return 0
        wanted = {target: load.transfer(donor, target) for target in self._sites.open_to_all()}
        wanted = {target: count for target, count in wanted.items() if count > 0}
        if not wanted and not self._backlogs.size(donor):
            return 0
        self._blocked[donor.name] = blocked
        movable, examples = load.movable(donor), dict[int, Job]()

        @functools.cache
        def outlook(autocluster: int) -> tuple[bool, list[Driver]]:
            job = examples[autocluster]
            others = (driver for driver in self._matches(job) if driver in wanted)
            usable = [driver for driver in others if self._backlogs.shares(job, driver, ()) is not None]
            return self._places.withholds(job, donor.name), usable

        for job in reversed([job for job in queue.placed[donor.name].values() if _is_waiting(job)]):
            why = "the limits of its backlog have changed" * self._backlogs.is_outdated(job, donor)
            if FOR_PARENTS in job.text("GridJobStatus") and not job.flag(WAITING):
                blocked[job.id] = was_blocked.get(job.id, now)
                why = why or "its parents have succeeded" * (now >= blocked[job.id] + BLOCKED_SECONDS)
            if not why and not job.flag(WAITING) and job.id.cluster not in queue.counters.ancestors:
                examples.setdefault(autocluster := queue.store.autoclusters.of(job), job)
                is_pooled, targets = outlook(autocluster)
                if is_pooled and job.is_in_backlog:
                    why = "the pool can run it"
                elif movable > 0 and (target := next((each for each in targets if wanted[each] > 0), None)):
                    wanted[target], movable = wanted[target] - 1, movable - 1
                    why = f"{target.name} would start it sooner"
            if why:
                queue.apply(job, Recall(why))
                taken += 1
        return taken

    def _move_the_overdue(self) -> None:
        """Take back jobs that have waited too long, as far as other sites could start them now."""
        now, queue = self._queue.clock(), self._queue
        spare = {driver: load.spare(driver) for driver in self._sites.open_to_all()}
        moving = sum(driver.count(State.VACATING) for driver in self._sites if driver.condition[0] == "ready")
        for driver in self._sites:
            for job in list(queue.placed[driver.name].values()):
                if job.state not in WAITING_AT_SITE or not job.attempt or job.parked or job.flag(WAITING):
                    continue
                if now < job.attempt.assigned + driver.config.max_wait or job.attempt.runs:
                    continue
                others = [other for other in self._matches(job) if other is not driver]
                for other in others:
                    other.want(fresh_load=True)
                if target := next((other for other in others if spare.get(other, 0) > moving), None):
                    spare[target] -= 1
                    wait = driver.config.max_wait
                    if not driver.avoids(autocluster := queue.store.autoclusters.of(job)):
                        why = f"jobs like {job.id} go elsewhere for now, as it waited more than {wait:g} s"
                        driver.avoided[autocluster, ""] = Exclusion(now + max(wait, 60), why, firm=False)
                    queue.apply(job, Recall(f"it waited more than {wait:g} s, and {target.name} has room"))

    def _could_move(self) -> bool:
        targets = set(self._sites.open_to_all())
        return any(driver.waiting and targets - {driver} for driver in self._sites)

    def _review_seconds(self) -> float:
        soonest = min((driver.config.max_wait / 2 for driver in self._sites), default=math.inf)
        return max(min(REVIEW_SECONDS, soonest), 0.5)


def _is_waiting(job: Job) -> bool:
    return job.state is State.QUEUED and not (
        job.parked or job.id.is_glidein or (job.attempt and job.attempt.runs)
    )
