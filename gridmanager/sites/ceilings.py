"""The most memory and time that a job's sites are known to give."""

from __future__ import annotations

import functools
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
    most = driver.ceiling(queues)
    if driver.name == LOCAL and driver.batch == "fork":
        return most._replace(memory=min(most.memory, _memory_here(str(driver.home.state))))
    return most


@functools.cache
def _memory_here(folder: str) -> int:
    return Allocation.find({}, folder, in_batch_job=False).memory
