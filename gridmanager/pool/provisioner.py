"""`grid glidein auto`: starts glide-ins for the jobs that could use them, within the user's limits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from glidein.backoff import backoff
from gridmanager.errors import UserError
from gridmanager.jobs.events import Remove
from gridmanager.jobs.job import WAITING_AT_SITE, Job, State
from gridmanager.pool.registry import Glidein, GlideinRegistry, Spec
from gridmanager.pool.sizing import Demand, completed, sized
from gridmanager.pool.suitability import Suitability
from gridmanager.queue.queue import Queue
from gridmanager.scheduling.broker import Broker
from gridmanager.scheduling.negotiator import Negotiator
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites

WORTH_A_CORE = 30
"""Seconds of waiting work for which one more core is asked."""
SHORTEST_SECONDS = 60
"""The last of the core-hours buys a shorter glide-in, down to this."""
UNWANTED_SECONDS = 3
"""A glide-in that has not started is cancelled when it has not been needed for this long."""


@dataclass
class ProvisioningPlan:
    """What the user has allowed."""

    sites: list[str]
    spec: Spec
    most: int
    core_hours: float | None
    spent: float = 0
    """Core-hours of the glide-ins that have ended."""


class Provisioner:
    def __init__(
        self,
        queue: Queue,
        sites: Sites,
        broker: Broker,
        registry: GlideinRegistry,
        negotiator: Negotiator,
        suitability: Suitability,
        launch: Callable[[Driver, Spec], object],
    ) -> None:
        stored = queue.recall("auto")
        self.plan = ProvisioningPlan(**stored | {"spec": Spec(**stored["spec"])}) if stored else None
        self.backoffs: dict[str, tuple[int, float, str]] = {}
        """For a site whose glide-ins fail: for how long and until when it is left alone, and why."""
        self._queue = queue
        self._sites = sites
        self._registry = registry
        self._broker = broker
        self._negotiator = negotiator
        self._suitability = suitability
        self._launch = launch
        self._needed_at: dict[str, float] = {}

    def adopt(self, plan: ProvisioningPlan | None) -> None:
        self.plan = plan
        self.backoffs.clear()
        self._save()

    def describe(self) -> dict[str, Any] | None:
        return asdict(self.plan) | {"committed": self._committed()} if self.plan else None

    def offers(self, driver: Driver, job: Job | None = None) -> Spec | None:
        """The largest glide-in that would be started at this site, for this job, if any can be."""
        if self.plan is None or driver.name not in self.plan.sites:
            return None
        return self._affordable(self._wanted(driver, job))

    def _wanted(self, driver: Driver, job: Job | None) -> Spec:
        assert self.plan
        return completed(self.plan.spec, driver, self._suitability.run_time(job) if job else 0)

    def _affordable(self, spec: Spec) -> Spec | None:
        assert self.plan and spec.cpus and spec.seconds
        if self.plan.core_hours is None:
            return spec
        affordable = int((self.plan.core_hours - self._committed()) * 3600 / (spec.cpus * spec.nodes))
        seconds = min(spec.seconds, affordable // 60 * 60)  # schedulers count whole minutes
        return replace(spec, seconds=seconds) if affordable >= SHORTEST_SECONDS else None

    def ended(self, glidein: Glidein, job: Job | None) -> None:
        if glidein.auto and self.plan and job and job.number("NumJobStarts"):
            unseen = self._queue.clock() - job.number("JobCurrentStartDate")
            seconds = min(job.number("RemoteWallClockTime", unseen), glidein.spec.seconds or 0)
            self.plan.spent += glidein.cores * seconds / 3600
            self._save()

    def failed(self, site: str, why: str) -> None:
        """Glide-ins that were asked for together fail together, and that counts once."""
        seconds, until, _ = self.backoffs.get(site, (15, 0, ""))
        if (now := self._queue.clock()) >= until:
            seconds = int(backoff(1, seconds, 3600))
            until = now + seconds
        self.backoffs[site] = (seconds, until, why)

    def rested(self, site: str) -> bool:
        return self._queue.clock() >= self.backoffs.get(site, (0, 0))[1]

    def provide(self) -> None:
        now = self._queue.clock()
        own = [glidein for glidein in self._registry.live() if glidein.auto]
        waiting = [glidein for glidein in own if not self._started(glidein)]
        drivers = [
            driver for name in (self.plan.sites if self.plan else ()) if (driver := self._sites.find(name))
        ]
        demands = {driver.name: self._demand(driver) for driver in drivers}
        wanted = {name: sum(each.cores for each in demand) for name, demand in demands.items()}
        for glidein in waiting:
            if wanted.get(glidein.site):
                self._needed_at[glidein.site] = now
            unwanted = now > self._needed_at.setdefault(glidein.site, now) + UNWANTED_SECONDS
            if unwanted and (job := self._queue.get(glidein.job)):
                self._queue.apply(job, Remove("it was no longer needed"))
        if self.plan is None:
            return
        # Each site is asked for all that is needed, in turns, and the first to deliver gets the work.
        coming: Counter[str] = Counter()
        for glidein in own:
            coming[glidein.site] += 0 if glidein.joined else glidein.cores
        for _ in range(self.plan.most - len(own)):
            short = [
                driver
                for driver in drivers
                if coming[driver.name] < wanted[driver.name] and self._usable(driver)
            ]
            if not (driver := min(short, key=lambda driver: coming[driver.name], default=None)):
                return
            lacking = wanted[driver.name] - coming[driver.name]
            spec = self._affordable(
                sized(self.plan.spec, demands[driver.name], lacking, driver.facts.get("Memory"))
            )
            if not spec:
                return
            assert spec.cpus
            try:
                self._launch(driver, spec)
            except UserError as error:
                self.failed(driver.name, str(error))
            coming[driver.name] += spec.cpus * spec.nodes
            self._needed_at[driver.name] = now

    def _usable(self, driver: Driver) -> bool:
        driver.want()
        return self.rested(driver.name) and driver.condition[0] == "ready" and self.offers(driver) is not None

    def _started(self, glidein: Glidein) -> bool:
        job = self._queue.get(glidein.job)
        return job is None or job.state not in (State.IDLE, *WAITING_AT_SITE)

    def _demand(self, driver: Driver) -> list[Demand]:
        demand = []
        for job, autocluster, count in self._waiting(driver):
            spec = self.offers(driver, job) or self._wanted(driver, job)
            if not driver.facts:
                driver.want()
            elif self._suitability.suits(job, driver, spec):
                kind = self._negotiator.stats(autocluster, job)
                busy = count if kind.seconds is None else math.ceil(count * kind.seconds / WORTH_A_CORE)
                if cores := int(min(count, max(busy, 1), self._broker.headroom(job)) * kind.needs.cpus):
                    demand.append(Demand(cores, kind.needs, spec))
        return demand

    def _waiting(self, driver: Driver) -> Iterator[tuple[Job, int, int]]:
        queue = self._queue
        for autocluster, count in list(queue.counters.autoclusters.items()):
            if job := queue.first_in_line(autocluster):
                yield job, autocluster, count
        if parked := queue.counters.parked[driver.name][State.QUEUED]:
            placed = queue.placed[driver.name].values()
            job = next(job for job in placed if job.parked and job.state is State.QUEUED)
            yield job, queue.store.autoclusters.of(job), parked

    def _committed(self) -> float:
        """Core-hours spent, and those that live glide-ins could still spend."""
        assert self.plan
        live = (glidein for glidein in self._registry.live() if glidein.auto)
        return self.plan.spent + sum(glidein.cores * (glidein.spec.seconds or 0) for glidein in live) / 3600

    def _save(self) -> None:
        self._queue.remember("auto", asdict(self.plan) if self.plan else None)
