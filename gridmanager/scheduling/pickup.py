"""Gives a recovered queue's jobs the attempts that were made for them after its backup."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from classads import ClassAd
from gridmanager.jobs.doubt import IN_DOUBT
from gridmanager.jobs.events import Found
from gridmanager.jobs.job import Attributes, Job
from gridmanager.jobs.matched import substitutions
from gridmanager.jobs.tags import is_tag_of, job_of
from gridmanager.queue.queue import Queue
from gridmanager.queue.timeline import RECOVERED
from gridmanager.sites.driver import Driver
from gridmanager.sites.routes import routing_for


def pick_up(
    queue: Queue,
    driver: Driver | None,
    place: str,
    ad: ClassAd,
    tag: str,
    batch_id: str | None = None,
    serves: Callable[[Job], bool] = lambda job: True,
) -> Job | None:
    """The job whose attempt this has become, if any. `ad` is that of the site or startd that has it."""
    id = job_of(tag)
    job = queue.get(id) if id and not id.is_glidein else None
    if job is None or not job.flag(IN_DOUBT) or not is_tag_of(tag, job) or not serves(job):
        return None
    if job.attempt and (job.attempt.tag == tag or job.attempt.assigned >= int(queue.recall(RECOVERED, 0))):
        return None
    attributes: Attributes = {}
    with contextlib.suppress(ValueError):
        attributes = substitutions(job, ad)
    routing = routing_for(job, driver.name, driver.config, ad) if driver else None
    after = queue.apply(
        job, Found(place, tag, batch_id, attributes, routing and {**routing, "translate": []})
    )
    return None if after is job else after
