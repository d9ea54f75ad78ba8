"""Which jobs suit which glide-ins, including those that have not been started yet."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import classads
from glidein.allocation import Allocation
from gridmanager.attributes import TASK_WORKER
from gridmanager.home import Home
from gridmanager.jobs import keywords, matching
from gridmanager.jobs.job import Job
from gridmanager.pool.collector import Collector
from gridmanager.pool.registry import Glidein, GlideinRegistry, Spec
from gridmanager.queue.queue import Queue
from gridmanager.scheduling.broker import Broker
from gridmanager.scheduling.negotiator import Negotiator
from gridmanager.scheduling.offers import needs_of, offered
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites


class Suitability:
    def __init__(
        self,
        queue: Queue,
        home: Home,
        sites: Sites,
        broker: Broker,
        registry: GlideinRegistry,
        collector: Collector,
        negotiator: Negotiator,
    ) -> None:
        self.verdicts: dict[tuple[int, str, Spec], bool] = {}
        """By autocluster, site and glide-in. It must be cleared when a site's ad or rules change."""
        self._queue, self._home, self._sites, self._broker = queue, home, sites, broker
        self._registry, self._collector, self._negotiator = registry, collector, negotiator
        self._seen: dict[tuple[object, ...], classads.ClassAd] = {}

    def learn(self, driver: Driver, spec: Spec, ad: classads.ClassAd) -> None:
        """The ad of a startd that such a glide-in brought says more than its request does."""
        self._seen[_kind(driver, spec)] = ad.copy()
        self.verdicts.clear()

    def suits(self, job: Job, driver: Driver, spec: Spec) -> bool:
        """Whether the job could run in such a glide-in."""
        key = (self._queue.store.autoclusters.of(job), driver.name, spec)
        if key not in self.verdicts:
            ad = self.likely_ad(driver, spec)
            fits = needs_of(job).within(offered(ad)) and self._negotiator.may_go(job, driver.name, spec.queue)
            self.verdicts[key] = fits and keywords.served(job.ad, ad) and matching.agree(job, ad)
        return (self.verdicts[key] or self._probes_find(job, driver, spec)) and spec.has_time_for(
            self.run_time(job)
        )

    def _probes_find(self, job: Job, driver: Driver, spec: Spec) -> bool:
        """What probes add, and a node's name, are known only of the startds that are there."""
        if not driver.config.probes and not matching.names_nodes(job):
            return False
        autocluster, glideins = self._queue.store.autoclusters.of(job), self._registry.live(driver.name)
        workers = (worker for one in glideins if one.spec == spec for worker in self._collector.of(one))
        return any(self._negotiator.rank(job, autocluster, worker) is not None for worker in workers)

    def may_park(self, job: Job, driver: Driver, specs: set[Spec]) -> bool:
        """Glide-ins take parked jobs by size alone, and cannot count licences among themselves."""
        if job.cluster.remote_user or self._sites.remote.gives(driver.name):  # nor can they tell owners apart
            return False
        if job.text(TASK_WORKER):  # each would start a process of its own
            return False
        roomy = [spec for spec in specs if needs_of(job).within(offered(self.likely_ad(driver, spec)))]
        agreed = all(matching.agree(job, self.likely_ad(driver, spec)) for spec in roomy)
        unlimited = self._broker.headroom(job) == math.inf and not matching.is_particular(job)
        return agreed and unlimited and any(self.suits(job, driver, spec) for spec in roomy)

    def run_time(self, job: Job) -> float:
        """What the negotiator goes by. By any other measure, glide-ins would be started and stay empty."""
        return self._negotiator.stats(self._queue.store.autoclusters.of(job), job).expected

    def likely_ad(self, driver: Driver, spec: Spec) -> classads.ClassAd:
        if seen := self._seen.get(_kind(driver, spec)):
            ad = seen.copy()
            if driver.batch != "fork":  # the next may start on any node
                ad.pop("Machine", None)
        elif spec.link == "local":
            ad = classads.ClassAd(self.this_computer | ({"Cpus": spec.cpus} if spec.cpus else {}))
        else:
            ad = driver.ad.copy()
            ad.pop("Requirements", None)
            memory = spec.memory_mb or driver.facts.get("Memory", 1 << 30)
            ad.update(Cpus=spec.cpus, Memory=memory, GPUs=spec.gpus, Disk=1 << 40, HasFileTransfer=True)
        ad.update(_site_attributes(driver), Glidein="next", Name="next")
        return ad

    @cached_property
    def this_computer(self) -> dict[str, Any]:
        return Allocation.find({}, str(self._home.state), in_batch_job=False).describe()


def _site_attributes(driver: Driver) -> dict[str, Any]:
    ours = {
        "Site": driver.name,
        "Trusted": driver.config.trusted,
        "HookKeywords": sorted(driver.config.hooks),
    }
    login = {"LoginName": driver.facts["LoginName"]} if "LoginName" in driver.facts else {}
    return {**login, **driver.config.attributes, **ours}


def known_of(sites: Sites, glidein: Glidein) -> dict[str, Any]:
    """The attributes that the manager adds to the ads of its startds."""
    driver = sites.find(glidein.site)
    site = _site_attributes(driver) if driver else {"Site": glidein.site, "Trusted": glidein.trusted}
    return site | {"Glidein": glidein.name}


def _kind(driver: Driver, spec: Spec) -> tuple[object, ...]:
    return driver.name, driver.config.python, spec.cpus, spec.memory_mb, spec.gpus, spec.queue
