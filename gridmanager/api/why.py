"""A job's story, and what it waits for."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import NotRequired

from aiohttp import web

from gridmanager.api.access import caller
from gridmanager.api.base import AD, MANAGER, one_job, selection
from gridmanager.api.routing import Json, JsonType, Routes, record
from gridmanager.errors import UserError
from gridmanager.jobs.job import FINISHED, Job, JobId, State
from gridmanager.queue.queue import Queue
from gridmanager.reporting.why import Finding, explain

Explainer = Callable[[web.Request, Job, str | None], Awaitable[tuple[Job, list[Finding]] | None]]
"""Given a job and perhaps the name of one of its nodes, it returns the job whose story is to be told and
what there is to say; or None, for a job that is not its business."""
EXPLAINERS = web.AppKey("explainers", list[Explainer])

_WORST_FIRST = (
    *(State.HELD, State.HOLDING, State.QUEUED, State.SUBMITTING, State.IDLE),
    *(State.COLLECTING, State.RUNNING, State.FAILED),
)
_STEP: JsonType = record(time=int, kind=str, more=True)
_STORY = record(ad=AD, events=list[_STEP], reasons=list[str], command=NotRequired[str])

routes = Routes()


@routes.add("GET /v1/jobs/{id}/why", _STORY, remote=True)
async def why(request: web.Request, *, node: str | None = None, typical: str = "") -> Json:
    """A job's ad, its events, and what it waits for.

    `node` names a node of a DAG. With `typical`, a batch means its job in most trouble.
    """
    manager, chosen = request.app[MANAGER], selection(request, [request.match_info["id"]])
    queue, job = manager.queue, one_job(request, chosen)
    if typical and not chosen.jobs:
        job = most_troubled(queue, job.id.cluster) or job
    for explainer in request.app.get(EXPLAINERS, ()):
        if explained := await explainer(request, job, node):
            job, findings = explained
            break
    else:
        if node is not None:
            raise UserError(f"{job.id} is no DAG, so it has no node {node[:80]!r}")
        findings = explain(manager, job, caller(request))
    story = [
        {"time": row.time, "kind": row.kind, **json.loads(row.data)} for row in queue.store.story(job.id)
    ]
    return {
        "ad": job.attributes(),
        "events": story,
        "reasons": [finding.text for finding in findings],
        "command": next((finding.command for finding in findings if finding.command), None),
    }


def most_troubled(queue: Queue, cluster: int) -> Job | None:
    """The job of a batch that most needs explaining."""
    queue.commit()
    present = set(queue.counters.clusters.get(cluster, ()))
    present |= {State.FAILED for tally in queue.store.tallies([cluster]) if tally.failed}
    for state in (state for state in _WORST_FIRST if state in present):
        for job in queue.store.page(state in FINISHED, JobId(cluster, -1), 1, cluster, [state]):
            return job
    return queue.get(JobId(cluster, 0))
