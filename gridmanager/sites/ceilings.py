"""The most memory and time that a job's sites are known to give."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from glidein.allocation import Allocation
from gridmanager.jobs.growth import Ceilings
from gridmanager.jobs.job import LOCAL, Job
from gridmanager.sites.driver import Driver


def ceilings(job: Job, sites: Iterable[Driver]) -> Ceilings:
    """At the most generous of them. One that refuses a raised request leaves the job to the others."""
    each = [of_queues(job.text("BatchQueue"), driver) for driver in sites]
    return Ceilings(*map(max, zip(*each, strict=True)))


def of_queues(queues: str, driver: Driver) -> Ceilings:
    """The limits of these queues there, within the attributes `Memory` and `MaxRuntime` of the site."""
    config = driver.config
    names = config.names.queues(queues)
    names = names or (config.queue or driver.facts.get("DefaultQueue", "")).split(",")
    known = {queue["Name"]: queue for queue in driver.facts.get("QueueLimits", ())}

    def most(name: str) -> float:
        of_site = driver.ad.evaluate(name)
        own: float = max(known.get(queue, {}).get(name, math.inf) for queue in names)
        return min(own, of_site) if isinstance(of_site, int | float) and of_site > 0 else own

    is_this_computer = driver.name == LOCAL and driver.batch == "fork"
    here = _memory_here(str(driver.home.state)) if is_this_computer else math.inf
    return Ceilings(min(most("Memory"), here), most("MaxRuntime"))


@functools.cache
def _memory_here(folder: str) -> int:
    return Allocation.find({}, folder, in_batch_job=False).memory
