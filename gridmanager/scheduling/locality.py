"""Placement prefers the site that already has a job's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable

from gridmanager.jobs import failures, keywords, matching
from gridmanager.jobs.job import Job
from gridmanager.sandbox.whereabouts import DATA_SITE, MUCH_DATA
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites

ATTRIBUTES = (DATA_SITE, MUCH_DATA)


def ranked(job: Job, site: str, rank: float) -> float:
    """The job's own rank of a site. Of those that it ranks alike, the one with its data comes first."""
    return math.nextafter(rank, math.inf) if job.text(DATA_SITE) == site else rank


def is_too_far(job: Job, site: str, sites: Sites, fits: Callable[[Job, Driver], bool]) -> bool:
    """Whether the startds of this site should leave the job, since it can run where much of its data is.

    They pick before the broker does, so no rank would keep them from it.
    """
    if not job.flag(MUCH_DATA) or job.text(DATA_SITE) == site or job.text("GridSite"):
        return False
    near = sites.find(job.text(DATA_SITE))
    if near is None or near not in sites.open_to(job) or sites.eligibility.obstacle(job, near):
        return False
    if not fits(job, near) or near.avoided or near.name in failures.refusers(job):
        return False
    return keywords.served(job.ad, near.ad) and matching.welcomes(near.ad, job) and near.suits(job, near.ad)
