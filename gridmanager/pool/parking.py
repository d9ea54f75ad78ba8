"""Puts jobs that wait for glide-ins in the site's folder, where those take them with no manager."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator

from gridmanager.attributes import INTERACTIVE, SOFTWARE
from gridmanager.jobs import events, matching
from gridmanager.jobs.job import LOCAL, WAITING_AT_SITE, Job, State
from gridmanager.jobs.launch import checkpointing
from gridmanager.jobs.tags import new_tag
from gridmanager.pool.registry import GlideinRegistry, Spec
from gridmanager.pool.suitability import Suitability
from gridmanager.queue.changes import urgency
from gridmanager.queue.queue import Queue
from gridmanager.scheduling.broker import Broker
from gridmanager.scheduling.negotiator import Negotiator
from gridmanager.scheduling.offers import ResourceOffer
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites

PARK_SECONDS = 60
"""How long a job waits for a slot before it is parked, which costs files at the site."""
SHORT_SECONDS = 10
"""Shorter jobs go much faster by the link, so they are parked only when the manager is about to leave."""
AT_ONCE = 500
FILES_OF_A_JOB = 3
_UNASKED = "ParkedUnasked"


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
        self._started = queue.clock()
        """Waits count from here at the earliest, as a new manager has yet to learn which jobs are short."""

    def __bool__(self) -> bool:
        """Whether any job is parked, and has not started."""
        return any(map(self._count, self._sites))

    def park(self, job: Job, driver: Driver, specs: set[Spec], unasked: bool = False) -> bool:
        return self._suitability.may_park(job, driver, specs) and self._broker.assign(
            job, driver.name, new_tag(job), driver.ad, parked=True, more={_UNASKED: unasked}
        )

    def park_waiting(self, at_once: bool = False) -> None:
        """Divide the jobs that have waited long, or else all, among the sites that have glide-ins."""
        queue = self._queue
        if queue.failure or not queue.counters.autoclusters:
            return
        specs = {driver: own for driver in self._sites if (own := self._takers(driver))}
        is_level, room = functools.cache(self._has_one_priority), AT_ONCE
        for autocluster in list(queue.counters.autoclusters) if specs else ():
            while room and (job := queue.first_in_line(autocluster)) and (at_once or self._is_due(job)):
                if not _runs_alike_parked(job) or self._has_free_slot(job):
                    break
                drivers = (
                    driver
                    for driver in sorted(filter(self._has_room, specs), key=self._count)
                    if self._any_may_take(job, driver, specs[driver]) and is_level(driver)
                )
                if not any(self.park(job, driver, specs[driver], unasked=True) for driver in drivers):
                    break
                room -= 1

    def take_back(self) -> None:
        for driver in filter(self._count, self._sites):
            if not self._queue.counters.parked[driver.name][State.VACATING] or not self._specs_at(driver):
                for job, why in list(self._misplaced(driver)):
                    self._queue.apply(job, events.Recall(why))

    def _misplaced(self, driver: Driver) -> Iterator[tuple[Job, str]]:
        if not self._specs_at(driver):
            yield from ((job, "it was parked, and no glide-in is left") for job in self._waiting(driver))
        elif self._queue.counters.autoclusters and not self._has_one_priority(driver):
            unasked = (job for job in self._waiting(driver) if job.flag(_UNASKED))
            yield from ((job, "it was parked, and jobs of another priority wait") for job in unasked)
        elif free := sum(offer.free.cpus for offer in self._free_offers() if offer.place.site != driver.name):
            queued = [job for job in self._waiting(driver) if job.state is State.QUEUED]
            # Half of them, so that a site that has run dry need not ask again for each job.
            for job in queued[::-1][: max(free, len(queued) // 2)]:
                if self._has_free_slot(job, but_at=driver.name):
                    yield job, "it was parked, and another site has a free slot"

    def _takers(self, driver: Driver) -> set[Spec]:
        """The site's glide-ins, if some will take parked jobs, and any may run what another may."""
        glideins = self._registry.live(driver.name) if driver.name != LOCAL else []
        specs = {one.spec for one in glideins if not one.draining}
        is_uneven = driver.config.probes or driver.avoided or any(spec.lease for spec in specs)
        return set() if is_uneven else specs

    def _is_due(self, job: Job) -> bool:
        seconds = self._negotiator.stats(self._queue.store.autoclusters.of(job), job).seconds
        since = max(job.number("EnteredCurrentStatus"), job.number("QDate"), self._started)
        return since + PARK_SECONDS <= self._queue.clock() and (seconds is None or seconds >= SHORT_SECONDS)

    def _any_may_take(self, job: Job, driver: Driver, specs: set[Spec]) -> bool:
        return all(self._negotiator.may_go(job, driver.name, spec.queue) for spec in specs)

    def _has_one_priority(self, driver: Driver) -> bool:
        """Among the jobs that wait for the site's glide-ins, which take parked jobs in no such order."""
        queue, specs = self._queue, self._specs_at(driver)
        unstarted = self._waiting(driver, WAITING_AT_SITE | {State.VACATING})
        found: set[int | None] = {urgency(job) for job in unstarted if job.flag(_UNASKED)}
        for autocluster in list(queue.counters.autoclusters):
            job = queue.first_in_line(autocluster)
            if job and any(self._suitability.suits(job, driver, spec) for spec in specs):
                found |= {urgency(job), queue.store.last_urgency(autocluster)}
        return len(found - {None}) <= 1

    def _free_offers(self) -> Iterator[ResourceOffer]:
        """The cores that parked jobs use are not counted, so a startd that runs any is taken to be full."""
        offers = (offer for offer in self._negotiator.open if offer.takes_work and offer.free.cpus > 0)
        return (offer for offer in offers if not offer.ad.get("ParkedJobs"))

    def _has_free_slot(self, job: Job, but_at: str = "") -> bool:
        negotiator, autocluster = self._negotiator, self._queue.store.autoclusters.of(job)
        return any(
            offer.place.site != but_at
            and negotiator.stats(autocluster, job).needs.within(offer.free)
            and negotiator.rank(job, autocluster, offer) is not None
            for offer in self._free_offers()
        )

    def _has_room(self, driver: Driver) -> bool:
        most = min(driver.config.max_backlog, driver.config.store_budget["files"] // FILES_OF_A_JOB)
        return driver.condition[0] == "ready" and self._count(driver) < most

    def _count(self, driver: Driver) -> int:
        counts = self._queue.counters.parked[driver.name]
        return sum(counts[state] for state in WAITING_AT_SITE)

    def _waiting(self, driver: Driver, states: Container[State] = WAITING_AT_SITE) -> Iterator[Job]:
        jobs = self._queue.placed[driver.name].values()
        return (job for job in jobs if job.parked and job.state in states)


def _runs_alike_parked(job: Job) -> bool:
    """False if it needs something that only the manager's link to a startd, or a slot's own ad, gives."""
    texts = (text for text in job.own.values() if isinstance(text, str))
    reads_its_slot = (
        job.cluster.templates or any("$$(" in text for text in texts) or matching.names_nodes(job)
    )
    has_rank = (rank := job.ad.lookup("Rank")) is not None and rank.references()
    is_watched = job.number("JobLeaseDuration") or job.number("RequestDisk") or checkpointing(job)
    return not (reads_its_slot or has_rank or is_watched or job.flag(INTERACTIVE) or job.text(SOFTWARE))
