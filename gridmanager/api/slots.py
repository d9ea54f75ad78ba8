"""The pool's slots. A remote user sees those that could run their jobs, and not who else is using them."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aiohttp import web

import classads
from glidein.starter import RESOURCES
from gridmanager.api.access import caller
from gridmanager.api.base import (
    AD,
    MANAGER,
    MOST_ON_A_PAGE,
    PAGE,
    After,
    Attributes,
    ConstraintText,
    PageSize,
    projected,
    selection,
)
from gridmanager.api.routing import Json, Routes
from gridmanager.intake.callers import Caller
from gridmanager.jobs.job import State
from gridmanager.manager import Manager
from gridmanager.pool.worker import Worker

routes = Routes()


@routes.add("POST /v1/slots/query", list[AD], remote=True)
async def query(request: web.Request, *, constraint: ConstraintText = None) -> list[Json]:
    """List slots."""
    return [ad.to_json() async for ad in _chosen(request, constraint)]


@routes.add("POST /v1/slots/page", PAGE, remote=True)
async def page(
    request: web.Request,
    *,
    constraint: ConstraintText = None,
    limit: PageSize = MOST_ON_A_PAGE,
    after: After = "",
    attributes: Attributes | None = None,
) -> Json:
    """List slots, a page at a time."""
    later = {name: ad async for ad in _chosen(request, constraint) if (name := ad["Name"]) > after}
    names = sorted(later)[:limit]
    ads = [projected(later[name].to_json(), attributes) for name in names]
    return {"ads": ads, "next": names[-1] if len(later) > limit else None}


async def _chosen(request: web.Request, text: str | None) -> AsyncIterator[classads.ClassAd]:
    manager, who = request.app[MANAGER], caller(request)
    constraint = selection(request, text=text).constraint
    for number, worker in enumerate(list(manager.pool.collector.workers.values()), 1):
        visible = who.grants is None or (
            worker.glidein.site in who.grants.sites and worker.glidein.serves(who.user)
        )
        for ad in _slots(manager, worker, who) if worker.sender and visible else ():
            if constraint is None or constraint.holds(ad):
                yield ad
        if not number % 100:
            await asyncio.sleep(0)


def _slots(manager: Manager, worker: Worker, who: Caller) -> Iterator[classads.ClassAd]:
    """As in HTCondor: a partitionable slot with what is free, and a dynamic one for each running job."""
    shared = classads.ClassAd(
        {f"Total{name}": n for name, n in zip(RESOURCES, worker.total, strict=True)}, worker.ad
    )
    shared.update(Link=worker.link)
    if worker.ends < math.inf:
        shared["TimeToLive"] = max(int(worker.ends - manager.queue.clock()), 0)
    placed, free = manager.queue.placed[worker.name], list(worker.total)
    assigned = ((placed[tag], needs) for tag, (needs, *_) in worker.jobs.items() if tag in placed)
    running = [(job, needs) for job, needs in assigned if job.state is State.RUNNING]
    dynamic: list[dict[str, Any]] = []
    for number, (job, needs) in enumerate(running, 1):
        free = [max(have - need, 0) for have, need in zip(free, needs, strict=True)]
        suspended = job.attempt and job.attempt.tag in (worker.ad.get("SuspendedTags") or ())
        own: Json = {"Name": f"slot{number}_{worker.ad['Name']}", "SlotType": "Dynamic"}
        if who.owns(job):
            own["JobId"] = str(job.id)
        own |= dict(zip(RESOURCES, needs, strict=True))
        dynamic.append(own | {"State": "Claimed", "Activity": "Suspended" if suspended else "Busy"})
    state = "Drained" if worker.draining else "Owner" if worker.ad.evaluate("Start") is False else "Unclaimed"
    whole: Json = {"SlotType": "Partitionable", "PartitionableSlot": True, "State": state, "Activity": "Idle"}
    whole |= {"RunningJobs": len(running), "WaitingJobs": len(worker.jobs) - len(running)}
    for attributes in (whole | dict(zip(RESOURCES, free, strict=True)), *dynamic):
        yield classads.ClassAd(attributes, shared)
