"""Reading: jobs and batches."""

from __future__ import annotations

import contextlib
import re
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta

from gridmanager.api.access import caller
from gridmanager.api.base import (
    AD,
    CAUSE,
    COUNTS,
    MANAGER,
    MOST_ON_A_PAGE,
    PAGE,
    After,
    Attributes,
    Ids,
    JobChoice,
    PageSize,
    one_job,
    projected,
    selection,
)
from gridmanager.api.bodies import first_part
from gridmanager.api.routing import Json, JsonType, Lines, Routes, record
from gridmanager.errors import UserError
from gridmanager.jobs.causes import TROUBLED
from gridmanager.jobs.job import FINISHED, LIVE, Job, JobId
from gridmanager.queue.database import encode
from gridmanager.queue.selection import Selection
from gridmanager.reporting import overview
from gridmanager.reporting.causes import causes
from gridmanager.reporting.offline import outlook

LONGEST_PAGE = 4 << 20
MOST_BATCHES = 1000
RECENT = 5
"""The failures of this many of the latest batches stay in the overview after they have finished."""
_SCOPES = {"queue": LIVE, "history": FINISHED, "all": LIVE | FINISHED}
_BATCH: JsonType = record(cluster=int, name=str, size=int, counts=COUNTS, more=True)
_BATCHES = record(batches=list[_BATCH], causes=list[CAUSE], notes=list[str], offline=list[str], more=True)

routes = Routes()


class JobListing(JobChoice):
    scope: Literal["queue", "history", "all"] = "queue"
    missing_ok: Annotated[bool, Meta(description="Pass over the ids that name nothing")] = False
    attributes: Attributes | None = None


@routes.add("POST /v1/jobs/query", AD, remote=True)
async def query(request: web.Request, body: JobListing, *, limit: int | None = None) -> Lines:
    """List jobs."""
    chosen, left = body.selection(request, body.missing_ok), limit
    yield ()  # the first match may be long in coming
    async for page in chosen.pages(request.app[MANAGER].queue, _SCOPES[body.scope]):
        yield (projected(job.attributes(), body.attributes) for job in page[:left])
        if left is not None and (left := left - len(page)) <= 0:
            break


@routes.add("POST /v1/jobs/page", PAGE, remote=True)
async def one_page(
    request: web.Request, body: JobListing, *, limit: PageSize = MOST_ON_A_PAGE, after: After = ""
) -> web.Response:
    """List jobs, a page at a time."""
    if not (place := re.fullmatch(r"([0-9]{1,15})\.([0-9]{1,9})", after or "0.0")):
        raise UserError("after must be the `next` of an earlier page")
    start, jobs = JobId(int(place[1]), int(place[2])), list[Job]()
    chosen = body.selection(request, body.missing_ok)
    pages = chosen.pages(request.app[MANAGER].queue, _SCOPES[body.scope], start)
    async with contextlib.aclosing(pages):
        async for page in pages:
            if len(jobs := jobs + page) > limit:
                break
    texts = (encode(projected(job.attributes(), body.attributes)) for job in jobs[:limit])
    ads = first_part(texts, LONGEST_PAGE)
    last = str(jobs[len(ads) - 1].id) if len(jobs) > len(ads) else None
    return web.json_response(text=f'{{"ads":[{",".join(ads)}],"next":{encode(last)}}}')


@routes.add("POST /v1/batches/query", _BATCHES, remote=True)
async def batches(request: web.Request, *, ids: Ids = (), finished: bool = False) -> Json:
    """Count the jobs of each cluster, and say what went wrong."""
    manager = request.app[MANAGER]
    chosen, store = selection(request, ids), manager.queue.store
    notes = overview.notes(manager, caller=caller(request)) + overview.kept_notes(manager, chosen)
    if not chosen.everything:
        tallies = store.tallies(chosen.clusters | {job.cluster for job in chosen.jobs})
    elif finished:
        tallies = store.batches(chosen.owner)
    else:
        counters = manager.queue.counters
        oldest = store.batches(chosen.owner, unfinished=True, most=MOST_BATCHES + 1)
        recent = store.batches(chosen.owner, latest=True, most=RECENT)
        tallies = sorted(
            {*oldest[:MOST_BATCHES], *(t for t in recent if t.failed or t.cluster in counters.clusters)}
        )
        if oldest and oldest[-1] not in tallies:
            jobs = counters.owners[chosen.owner] if chosen.owner else counters.total.total()
            shown = f"only the oldest {MOST_BATCHES:,} batches and the latest few are shown"
            notes.insert(0, f"{jobs:,} jobs are in the queue, and {shown}; `grid q --all` lists every batch")
    rows = [overview.batch(manager, tally) for tally in tallies]
    troubled = Selection(frozenset(r["cluster"] for r in rows if r["counts"].keys() & TROUBLED))
    found = (
        []
        if troubled.everything
        else causes(manager.queue, troubled if chosen.everything else chosen, TROUBLED)
    )
    away = [] if caller(request).remote or not chosen.everything else outlook(manager)["lines"]
    return {"batches": rows, "causes": found, "notes": notes, "offline": away}


@routes.add("GET /v1/batches/{id}/description", record(record=str | None), remote=True, private=True)
async def description(request: web.Request) -> Json:
    """What a batch's jobs were made from."""
    job = one_job(request, selection(request, [request.match_info["id"]]))
    return {"record": request.app[MANAGER].queue.store.description(job.id.cluster)}
