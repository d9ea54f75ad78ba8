"""Reading: jobs, batches, and a job's output."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from gridmanager.api.access import caller, for_remote
from gridmanager.api.base import (
    MANAGER,
    PAGING,
    SELECTION,
    body,
    first_part,
    page_size,
    projected,
    selection,
    send_lines,
    start_lines,
)
from gridmanager.errors import UserError
from gridmanager.jobs import launch
from gridmanager.jobs.job import FINISHED, Job, JobId, State
from gridmanager.queue.database import encode
from gridmanager.queue.selection import LIVE, Selection
from gridmanager.reporting import overview

LONGEST_PAGE = 4 << 20
MOST_BATCHES = 1000
RECENT = 5
"""The failures of this many of the latest batches stay in the overview after they have finished."""
_SCOPES = {"queue": LIVE, "history": FINISHED, "all": LIVE | FINISHED}

routes = web.RouteTableDef()


@routes.post("/v1/jobs/query")
@for_remote
async def query(request: web.Request) -> web.StreamResponse:
    """One ad on each line."""
    given = await body(
        request, SELECTION | {"scope": str, "limit": int, "attributes": list, "missing_ok": bool}
    )
    states, chosen, left = _states(given), selection(request, given), given["limit"]
    response = await start_lines(request)
    async for page in chosen.pages(request.app[MANAGER].queue, states):
        await send_lines(response, (projected(job.attributes(), given) for job in page[:left]))
        if left is not None and (left := left - len(page)) <= 0:
            break
    await response.write_eof()
    return response


@routes.post("/v1/jobs/page")
@for_remote
async def one_page(request: web.Request) -> web.Response:
    given, jobs = await body(request, SELECTION | PAGING | {"scope": str, "missing_ok": bool}), list[Job]()
    if not (place := re.fullmatch(r"([0-9]{1,15})\.([0-9]{1,9})", given["after"] or "0.0")):
        raise UserError("after must be the `next` of an earlier page")
    size, after = page_size(given), JobId(int(place[1]), int(place[2]))
    pages = selection(request, given).pages(request.app[MANAGER].queue, _states(given), after)
    async with contextlib.aclosing(pages):
        async for page in pages:
            if len(jobs := jobs + page) > size:
                break
    ads = first_part((encode(projected(job.attributes(), given)) for job in jobs[:size]), LONGEST_PAGE)
    last = str(jobs[len(ads) - 1].id) if len(jobs) > len(ads) else None
    return web.json_response(text=f'{{"ads":[{",".join(ads)}],"next":{encode(last)}}}')


@routes.post("/v1/batches/query")
@for_remote
async def batches(request: web.Request) -> web.Response:
    manager = request.app[MANAGER]
    given = await body(request, {"ids": list, "finished": bool})
    chosen, store = selection(request, given), manager.queue.store
    notes = overview.notes(manager, caller=caller(request))
    if not chosen.everything:
        tallies = store.tallies(chosen.clusters | {job.cluster for job in chosen.jobs})
    elif given["finished"]:
        tallies = store.batches(chosen.owner)
    else:
        counters, oldest = (
            manager.queue.counters,
            store.batches(chosen.owner, unfinished=True, most=MOST_BATCHES + 1),
        )
        recent = store.batches(chosen.owner, latest=True, most=RECENT)
        tallies = sorted(
            {*oldest[:MOST_BATCHES], *(t for t in recent if t.failed or t.cluster in counters.clusters)}
        )
        if oldest and oldest[-1] not in tallies:
            jobs = counters.owners[chosen.owner] if chosen.owner else counters.total.total()
            shown = f"only the oldest {MOST_BATCHES:,} batches and the latest few are shown"
            notes.insert(0, f"{jobs:,} jobs are in the queue, and {shown}; `grid q --all` lists every batch")
    rows = [overview.batch(manager, tally) for tally in tallies]
    troubled = Selection(
        frozenset(row["cluster"] for row in rows if row["counts"].keys() & overview.TROUBLED)
    )
    causes = []
    if not troubled.everything:
        causes = await overview.causes(manager, troubled if chosen.everything else chosen, overview.TROUBLED)
    return web.json_response({"batches": rows, "causes": causes, "notes": notes})


@routes.get(r"/v1/jobs/{id}/{stream:stdout|stderr}/{offset:[0-9]{1,18}}")
@for_remote
async def output(request: web.Request) -> web.StreamResponse:
    """The next part, from the site while the job is there and from its file afterwards."""
    job, stream, offset = _one_job(request), request.match_info["stream"], int(request.match_info["offset"])
    name = "Out" if stream == "stdout" else "Err"
    path, data = launch.stream_destination(job, name), ""
    if path is None or (name == "Err" and launch.joins_streams(job)):
        pass
    elif job.attempt and job.attempt.runs:
        if (part := await request.app[MANAGER].places.peek(job, stream, offset)) is None:
            return await output(request)
        data = base64.b64encode(part).decode()
    elif job.number("NumJobCompletions"):
        if path.startswith(f"{request.app[MANAGER].home.spool}/") and not os.path.exists(path):
            raise UserError(f"the output of {job.id} was shown when it ran, and is not kept")
        data = await asyncio.to_thread(_read, path, offset)
    settled = job.state in FINISHED or job.state is State.HELD
    reply = {"data": data, "kept": path is not None, "settled": settled, "starts": job.number("NumJobStarts")}
    return web.json_response(reply)


def _states(given: Mapping[str, Any]) -> frozenset[State]:
    if (states := _SCOPES.get(given["scope"] or "queue")) is None:
        raise UserError(f"the scope must be one of {', '.join(_SCOPES)}")
    return states


def _one_job(request: web.Request) -> Job:
    queue = request.app[MANAGER].queue
    chosen = selection(request, {"ids": [request.match_info["id"]]})
    job = queue.get(min(chosen.jobs) if chosen.jobs else JobId(max(chosen.clusters), 0))
    assert job is not None
    return job


def _read(path: str, offset: int) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return base64.b64encode(file.read(1 << 20)).decode()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
