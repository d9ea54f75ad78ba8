"""`grid glidein auto`: starts glide-ins for the jobs that could use them, within the user's limits."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from glidein.backoff import backoff
from gridmanager.attributes import GLIDEIN_PLAN
from gridmanager.errors import UserError
from gridmanager.jobs.events import Hold, HoldCode, Remove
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
HOPELESS_SECONDS = 120
"""A site is left alone for this long after its third failure in a row."""
MOST_NAMED = 100
HELD_AT_ONCE = 2000


@dataclass
class ProvisioningPlan:
    """What the user has allowed."""

    sites: list[str]
    spec: Spec
    most: int
    core_hours: float | None
    spent: float = 0
    """Core-hours of the glide-ins that have ended."""
    name: str = ""
    """With one, it is only for the jobs whose GlideinPlan that is. They are held if it can start none."""


class Provisioner:
    def __init__(
        self,
        queue: Queue,
        sites: Sites,
        broker: Broker,
        registry: GlideinRegistry,
        negotiator: Negotiator,
        suitability: Suitability,
        launch: Callable[[Driver, Spec, str], object],
    ) -> None:
        stored = filter(None, [queue.recall("auto"), *queue.recall("named_plans", ())])
        plans = (ProvisioningPlan(**each | {"spec": Spec(**each["spec"])}) for each in stored)
        self.plans = {plan.name: plan for plan in plans}
        self.backoffs: dict[str, tuple[int, float, str]] = {}
        """For a site whose glide-ins fail: for how long and until when it is left alone, and why."""
        self._queue = queue
        self._sites = sites
        self._registry = registry
        self._broker = broker
        self._negotiator = negotiator
        self._suitability = suitability
        self._launch = launch
        self._needed_at: dict[tuple[str, str], float] = {}

    def adopt(self, name: str, plan: ProvisioningPlan | None) -> None:
        """Programs that are killed leave their plans behind, so the oldest give way."""
        self.plans.pop(name, None)
        self.plans |= {name: plan} if plan else {}
        for old in [each for each in self.plans if each][:-MOST_NAMED]:
            del self.plans[old]
        self.backoffs.clear()
        self._save()

    def describe(self, name: str = "") -> dict[str, Any] | None:
        plan = self.plans.get(name)
        return asdict(plan) | {"committed": self._committed(plan)} if plan else None

    def plan_for(self, site: str, job: Job | None) -> ProvisioningPlan | None:
        """That of `grid glidein auto` comes before a job's own."""
        plans = map(self.plans.get, ("", job.text(GLIDEIN_PLAN) if job else ""))
        return next((plan for plan in plans if plan and site in plan.sites), None)

    def offers(self, driver: Driver, job: Job | None = None) -> Spec | None:
        """The largest glide-in that would be started at this site, for this job, if any can be."""
        plan = self.plan_for(driver.name, job)
        return self._affordable(plan, self._wanted(plan, driver, job)) if plan else None

    def _wanted(self, plan: ProvisioningPlan, driver: Driver, job: Job | None) -> Spec:
        return completed(plan.spec, driver, self._suitability.run_time(job) if job else 0)

    def _affordable(self, plan: ProvisioningPlan, spec: Spec) -> Spec | None:
        assert spec.cpus and spec.seconds
        if plan.core_hours is None:
            return spec
        affordable = int((plan.core_hours - self._committed(plan)) * 3600 / (spec.cpus * spec.nodes))
        seconds = min(spec.seconds, affordable // 60 * 60)  # schedulers count whole minutes
        return replace(spec, seconds=seconds) if affordable >= SHORTEST_SECONDS else None

    def ended(self, glidein: Glidein, job: Job | None) -> None:
        if glidein.auto and (plan := self.plans.get(glidein.plan)) and job and job.number("NumJobStarts"):
            unseen = self._queue.clock() - job.number("JobCurrentStartDate")
            seconds = min(job.number("RemoteWallClockTime", unseen), glidein.spec.seconds or 0)
            plan.spent += glidein.cores * seconds / 3600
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
        demands: defaultdict[str, dict[str, list[Demand]]] = defaultdict(dict)
        for name in dict.fromkeys(site for plan in self.plans.values() for site in plan.sites):
            for plan, demand in self._demand(driver) if (driver := self._sites.find(name)) else ():
                demands[plan.name].setdefault(name, []).append(demand)
        now = self._queue.clock()
        for glidein in [each for each in self._registry.live() if each.auto and not self._started(each)]:
            if glidein.site in demands.get(glidein.plan, ()):
                self._needed_at[glidein.plan, glidein.site] = now
            unwanted = now > self._needed_at.setdefault((glidein.plan, glidein.site), now) + UNWANTED_SECONDS
            if unwanted and (job := self._queue.get(glidein.job)):
                self._queue.apply(job, Remove("it was no longer needed"))
        for name, by_site in demands.items():
            self._start(self.plans[name], by_site)
            if name:
                self._hold_if_hopeless(self.plans[name], by_site)

    def _start(self, plan: ProvisioningPlan, demands: Mapping[str, list[Demand]]) -> None:
        """Each site is asked for all that is needed, in turns, and the first to deliver gets the work."""
        wanted = {name: sum(each.cores for each in demand) for name, demand in demands.items()}
        drivers, coming = list(map(self._sites.named, demands)), Counter[str]()
        for glidein in (own := self._own(plan)):
            coming[glidein.site] += 0 if glidein.joined else glidein.cores
        for _ in range(plan.most - len(own)):
            short = [each for each in drivers if coming[each.name] < wanted[each.name] and self._usable(each)]
            if not (driver := min(short, key=lambda driver: coming[driver.name], default=None)):
                return
            lacking, memory = wanted[driver.name] - coming[driver.name], driver.facts.get("Memory")
            if not (spec := self._affordable(plan, sized(plan.spec, demands[driver.name], lacking, memory))):
                return
            assert spec.cpus
            try:
                self._launch(driver, spec, plan.name)
            except UserError as error:
                self.failed(driver.name, str(error))
            coming[driver.name] += spec.cpus * spec.nodes
            self._needed_at[plan.name, driver.name] = self._queue.clock()

    def _hold_if_hopeless(self, plan: ProvisioningPlan, demands: Mapping[str, list[Demand]]) -> None:
        """Otherwise their program would wait for ever."""
        reason = f"Its {plan.core_hours or 0:g} core-hours for glide-ins are spent."
        for site, demand in demands.items():
            seconds, _, why = self.backoffs.get(site, (0, 0, ""))
            if self._registry.live(site):
                return
            if seconds >= HOPELESS_SECONDS:
                reason = f"Glide-ins keep failing at {site}: {why}"
            elif any(self._affordable(plan, each.spec) for each in demand):
                return
        hold = Hold(reason, HoldCode.OTHER)
        for autocluster in {each.autocluster for demand in demands.values() for each in demand}:
            for _ in range(HELD_AT_ONCE):
                if job := self._queue.first_in_line(autocluster):
                    self._queue.apply(job, hold)

    def _own(self, plan: ProvisioningPlan) -> list[Glidein]:
        return [glidein for glidein in self._registry.live() if glidein.auto and glidein.plan == plan.name]

    def _usable(self, driver: Driver) -> bool:
        driver.want()
        return self.rested(driver.name) and driver.condition[0] == "ready"

    def _started(self, glidein: Glidein) -> bool:
        job = self._queue.get(glidein.job)
        return job is None or job.state not in (State.IDLE, *WAITING_AT_SITE)

    def _demand(self, driver: Driver) -> Iterator[tuple[ProvisioningPlan, Demand]]:
        for job, autocluster, count in self._waiting(driver):
            if not (plan := self.plan_for(driver.name, job)):
                continue
            spec = self.offers(driver, job) or self._wanted(plan, driver, job)
            if not driver.facts:
                driver.want()
            elif self._suitability.suits(job, driver, spec):
                kind = self._negotiator.stats(autocluster, job)
                busy = count if kind.seconds is None else math.ceil(count * kind.seconds / WORTH_A_CORE)
                if cores := int(min(count, max(busy, 1), self._broker.headroom(job)) * kind.needs.cpus):
                    yield plan, Demand(autocluster, cores, kind.needs, spec)

    def _waiting(self, driver: Driver) -> Iterator[tuple[Job, int, int]]:
        queue = self._queue
        for autocluster, count in list(queue.counters.autoclusters.items()):
            if job := queue.first_in_line(autocluster):
                yield job, autocluster, count
        if parked := queue.counters.parked[driver.name][State.QUEUED]:
            placed = queue.placed[driver.name].values()
            job = next(job for job in placed if job.parked and job.state is State.QUEUED)
            yield job, queue.store.autoclusters.of(job), parked

    def _committed(self, plan: ProvisioningPlan) -> float:
        """Core-hours spent, and those that live glide-ins could still spend."""
        return plan.spent + sum(each.cores * (each.spec.seconds or 0) for each in self._own(plan)) / 3600

    def _save(self) -> None:
        plans = {name: asdict(plan) for name, plan in self.plans.items()}
        self._queue.remember("auto", plans.pop("", None))
        self._queue.remember("named_plans", list(plans.values()) or None)
