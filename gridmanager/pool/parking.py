"""Puts jobs that wait for glide-ins in the site's folder, where those take them with no manager."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gridmanager.jobs import events
from gridmanager.jobs.job import LOCAL, WAITING_AT_SITE, Job, State
from gridmanager.jobs.tags import new_tag
from gridmanager.pool.registry import GlideinRegistry, Spec
from gridmanager.pool.suitability import Suitability
from gridmanager.queue.queue import Queue
from gridmanager.scheduling.broker import Broker
from gridmanager.scheduling.negotiator import Negotiator
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites

PARK_SECONDS = 60
"""How long a job waits for a slot before it is parked, which costs files at the site."""
FILES_OF_A_JOB = 3


class Parking:
    def __init__(
        self,
        queue: Queue,
        sites: Sites,
        broker: Broker,
        registry: GlideinRegistry,
        negotiator: Negotiator,
        suitability: Suitability,
        specs_at: Callable[[Driver], set[Spec]],
    ) -> None:
        """`specs_at` tells of the glide-ins that a site has, or would get."""
        self._queue, self._sites, self._broker, self._registry = queue, sites, broker, registry
        self._negotiator, self._suitability, self._specs_at = negotiator, suitability, specs_at

    def __bool__(self) -> bool:
        """Whether any job is parked, and has not started."""
        return any(map(self._count, self._sites))

    def park(self, job: Job, driver: Driver, specs: set[Spec]) -> bool:
        may_park = self._suitability.may_park(job, driver, specs)
        return may_park and self._broker.assign(job, driver.name, new_tag(job), driver.ad, parked=True)

    def park_waiting(self, at_once: bool = False) -> None:
        """Divide the jobs that have waited long among the sites that have glide-ins."""
        queue = self._queue
        if queue.failure or not queue.counters.autoclusters:
            return
        since = queue.clock() - PARK_SECONDS * (not at_once)
        usable = (driver for driver in self._sites if driver.name != LOCAL and not driver.config.gateway)
        specs = {driver: own for driver in usable if (own := self._registry.specs(driver.name, None))}
        for autocluster in list(queue.counters.autoclusters) if specs else ():
            while (job := queue.first_in_line(autocluster)) and _idle_since(job) <= since:
                roomy = sorted(filter(self._has_room, specs), key=self._count)
                if self._has_free_slot(job) or not any(self.park(job, one, specs[one]) for one in roomy):
                    break
        queue.commit()

    def take_back(self) -> None:
        """Those that no glide-in will come for, and those for which another site has a free slot."""
        for driver in filter(self._count, self._sites):
            if not self._specs_at(driver):
                for job in list(self._parked(driver)):
                    self._queue.apply(job, events.Recall("it was parked, and no glide-in is left"))
            elif not self._queue.counters.parked[driver.name][State.VACATING]:
                others = [one for one in self._negotiator.open if one.place.site not in (driver.name, LOCAL)]
                free = sum(max(one.free.cpus, 0) for one in others)
                waiting = [job for job in self._parked(driver) if job.state is State.QUEUED] if free else []
                for job in waiting[: -int(max(free, len(waiting) // 2)) - 1 : -1]:
                    if self._has_free_slot(job, but_at=driver.name):
                        self._queue.apply(job, events.Recall("another site has a free slot"))

    def _has_free_slot(self, job: Job, but_at: str = "") -> bool:
        negotiator, autocluster = self._negotiator, self._queue.store.autoclusters.of(job)
        return any(
            offer.takes_work
            and offer.place.site != but_at
            and negotiator.stats(autocluster, job).needs.within(offer.free)
            and negotiator.rank(job, autocluster, offer) is not None
            for offer in negotiator.open
        )

    def _has_room(self, driver: Driver) -> bool:
        most = min(driver.config.max_backlog, driver.config.store_budget["files"] // FILES_OF_A_JOB)
        return driver.condition[0] == "ready" and self._count(driver) < most

    def _count(self, driver: Driver) -> int:
        counts = self._queue.counters.parked[driver.name]
        return sum(counts[state] for state in WAITING_AT_SITE)

    def _parked(self, driver: Driver) -> Iterator[Job]:
        return (job for job in self._queue.placed[driver.name].values() if job.parked)


def _idle_since(job: Job) -> float:
    return max(job.number("EnteredCurrentStatus"), job.number("QDate"))
