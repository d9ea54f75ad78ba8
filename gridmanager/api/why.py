"""A job's story, and what it waits for."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NotRequired

from aiohttp import web

from gridmanager.api.access import caller
from gridmanager.api.base import AD, CAUSE, MANAGER, one_job, selection
from gridmanager.api.routing import Json, JsonType, Routes, noted, record
from gridmanager.errors import UserError
from gridmanager.jobs.causes import TROUBLED
from gridmanager.jobs.job import FINISHED, Job, JobId, State
from gridmanager.queue.queue import Queue
from gridmanager.queue.selection import Selection
from gridmanager.reporting import activity
from gridmanager.reporting.causes import causes
from gridmanager.reporting.why import Advice, Finding, advice_of, explain

Explainer = Callable[[web.Request, Job, str | None], Awaitable[tuple[Job, list[Finding]] | None]]
"""Given a job and perhaps the name of one of its nodes, it returns the job whose story is to be told and
what there is to say; or None, for a job that is not its business."""
EXPLAINERS = web.AppKey("explainers", list[Explainer])

_WORST_FIRST = (
    *(State.HELD, State.HOLDING, State.QUEUED, State.SUBMITTING, State.IDLE),
    *(State.COLLECTING, State.RUNNING, State.FAILED),
)
_STEP: JsonType = record(time=int, kind=str, more=True)
_ADVICE: JsonType = record(
    "Advice",
    kind=str,
    when=noted(str, "Next, or what must come first"),
    command=str,
    jobs=noted(int, "How many jobs it is for"),
)
_STORY = record(
    ad=AD,
    events=list[_STEP],
    reasons=list[str],
    advice=noted(list[_ADVICE], "The steps that would help, in order"),
    command=NotRequired[noted(str, "That of the first step")],
    causes=noted(list[CAUSE], "With `typical`, those of the batch's failures and holds"),
)

routes = Routes()


class Story(NamedTuple):
    job: Job
    events: list[Json]
    reasons: list[str]
    advice: list[Advice]


@routes.add("GET /v1/jobs/{id}/why", _STORY, remote=True)
async def why(request: web.Request, *, node: str | None = None, typical: str = "") -> Json:
    """A job's ad, its events, what it waits for, and what would help it and those like it.

    `node` names a node of a DAG. With `typical`, a batch means its job in most trouble.
    """
    chosen = selection(request, [request.match_info["id"]])
    job, events, reasons, advice = await story(request, chosen, node, bool(typical))
    batch = Selection(frozenset({job.id.cluster}))
    return {
        "ad": job.attributes(),
        "events": events,
        "reasons": reasons,
        "advice": list(map(advice_json, advice)),
        "command": str(advice[0]) if advice else None,
        "causes": causes(request.app[MANAGER].queue, batch, TROUBLED) if typical and not chosen.jobs else [],
    }


async def story(request: web.Request, chosen: Selection, node: str | None, typical: bool) -> Story:
    manager, job = request.app[MANAGER], one_job(request, chosen)
    if typical and not chosen.jobs:
        job = most_troubled(manager.queue, job.id.cluster) or job
    for explainer in request.app.get(EXPLAINERS, ()):
        if explained := await explainer(request, job, node):
            job, findings = explained
            break
    else:
        if node is not None:
            raise UserError(f"{job.id} is no DAG, so it has no node {node[:80]!r}")
        findings = explain(manager, job, caller(request)) + await activity.findings(manager, job)
    rows = manager.queue.store.story(job.id)
    events = [{"time": row.time, "kind": row.kind, **json.loads(row.data)} for row in rows]
    advice = await advice_of(manager, findings, caller(request))
    return Story(job, events, [finding.text for finding in findings], advice)


def advice_json(advice: Advice) -> Json:
    kind = advice.kind
    return {"kind": kind.name.lower(), "when": kind.when, "command": str(advice), "jobs": advice.size}


def most_troubled(queue: Queue, cluster: int) -> Job | None:
    """The job of a batch that most needs explaining. It has the commonest cause in its state."""
    queue.commit()
    present = set(queue.counters.clusters.get(cluster, ()))
    present |= {State.FAILED for tally in queue.store.tallies([cluster]) if tally.failed}
    for state in (state for state in _WORST_FIRST if state in present):
        commonest = causes(queue, Selection(frozenset({cluster})), {state} & TROUBLED, most=1)
        cause = commonest[0]["id"] if commonest else None
        for job in queue.store.page(state in FINISHED, JobId(cluster, -1), 1, cluster, [state], cause=cause):
            return job
    return queue.get(JobId(cluster, 0))
