"""A job's story, and what it waits for."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable

from aiohttp import web

from gridmanager.api.access import caller, for_remote
from gridmanager.api.base import MANAGER, parameters, selection
from gridmanager.errors import UserError
from gridmanager.jobs.job import FINISHED, Job, JobId, State
from gridmanager.queue.queue import Queue
from gridmanager.reporting.why import Finding, explain

Explainer = Callable[[web.Request, Job, str | None], Awaitable[tuple[Job, list[Finding]] | None]]
"""Given a job and perhaps the name of one of its nodes, it returns the job whose story is to be told and
what there is to say; or None, for a job that is not its business."""
EXPLAINERS = web.AppKey("explainers", list[Explainer])

_TELLING = (
    *(State.HELD, State.HOLDING, State.QUEUED, State.SUBMITTING, State.IDLE),
    *(State.COLLECTING, State.RUNNING, State.FAILED),
)

routes = web.RouteTableDef()


@routes.get("/v1/jobs/{id}/why")
@for_remote
async def why(request: web.Request) -> web.Response:
    manager, given = request.app[MANAGER], parameters(request, "node", "typical")
    chosen, queue = selection(request, {"ids": [request.match_info["id"]]}), manager.queue
    job = queue.get(min(chosen.jobs) if chosen.jobs else JobId(max(chosen.clusters), 0))
    assert job is not None
    if given["typical"] and not chosen.jobs:
        job = typical(queue, job.id.cluster) or job
    for explainer in request.app.get(EXPLAINERS, ()):
        if explained := await explainer(request, job, given["node"]):
            job, findings = explained
            break
    else:
        if given["node"] is not None:
            raise UserError(f"{job.id} is no DAG, so it has no node {given['node'][:80]!r}")
        findings = explain(manager, job, caller(request))
    story = [
        {"time": row.time, "kind": row.kind, **json.loads(row.data)} for row in queue.store.story(job.id)
    ]
    return web.json_response(
        {
            "ad": job.attributes(),
            "events": story,
            "reasons": [finding.text for finding in findings],
            "command": next((finding.command for finding in findings if finding.command), None),
        }
    )


def typical(queue: Queue, cluster: int) -> Job | None:
    """The job of a batch that most needs explaining."""
    queue.commit()
    present = set(queue.counters.clusters.get(cluster, ()))
    present |= {State.FAILED for tally in queue.store.tallies([cluster]) if tally.failed}
    for state in (state for state in _TELLING if state in present):
        for job in queue.store.page(state in FINISHED, JobId(cluster, -1), 1, cluster, [state]):
            return job
    return queue.get(JobId(cluster, 0))
