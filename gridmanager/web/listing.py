"""Batches and jobs as the page lists them: the newest first, and a bounded piece of work at a time."""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from aiohttp import web
from sqlalchemy import ColumnElement, func, or_, select, text

from gridmanager.api.base import MANAGER, body, page_size, selection
from gridmanager.errors import UserError
from gridmanager.jobs.job import FINISHED, Job, JobId, State, is_users
from gridmanager.jobs.placename import is_inner
from gridmanager.queue.queue import Queue
from gridmanager.queue.schema import UNFINISHED, clusters
from gridmanager.queue.selection import Selection
from gridmanager.queue.store import LAST
from gridmanager.reporting import overview

SEARCH_SECONDS = 0.25
"""Then a search says how far it has got, so one that its user has given up costs no more."""
LONGEST_CELL = 300

_SEARCHED = (
    *("Cmd", "Arguments", "DAGNodeName", "DataSource", "DataDestination"),
    *("GridSite", "AssignedSite", "LastRemoteHost", "HoldReason", "RemoveReason", "DataError"),
)
_CLUSTERS_AT_ONCE = 200


async def batches(request: web.Request) -> web.Response:
    """The latest batches and the latest unfinished ones, and how many jobs of `batch`, or of all, are in
    each state."""
    manager, given = request.app[MANAGER], await body(request, {"batch": int, "limit": int})
    store, most, scope = manager.queue.store, page_size(given), _scope(given["batch"])
    latest = store.batches(latest=True, most=most + 1)
    tallies = {*latest[-most:], *store.batches(latest=True, unfinished=True, most=most)}
    tallies.update(store.tallies([given["batch"]]) if given["batch"] else ())
    rows = [
        overview.batch(manager, tally) | {"dag": manager.places.breakdown(tally.cluster) is not None}
        for tally in sorted(tallies, reverse=True)
    ]
    counts = _counts(manager.queue, scope, whole=not given["batch"])
    notes = overview.notes(manager, [given["batch"]] if given["batch"] else ())
    reply = {"batches": rows, "more": len(latest) > most, "counts": counts}
    return web.json_response(reply | {"notes": notes, "now": manager.queue.clock()})


async def jobs(request: web.Request) -> web.Response:
    """The jobs that come after `after` and pass every filter. There may be more unless `next` is null."""
    texts = dict.fromkeys(("search", "constraint", "after"), str)
    given = await body(request, {**texts, "batch": int, "states": list, "limit": int, "only_ids": bool})
    constraint = selection(request, {"ids": [], "constraint": given["constraint"]}).constraint
    words, most = (given["search"] or "").casefold().split(), page_size(given)
    states, after = _states(given["states"]), _place(given["after"])
    found: list[Job] = []
    deadline, examined, last = time.monotonic() + SEARCH_SECONDS, 0, None
    pages = _newest_first(request.app[MANAGER].queue, _scope(given["batch"]), states, after)
    async with contextlib.aclosing(pages) as candidates:
        async for job in candidates:
            examined += 1
            if (not words or _mentions(job, words)) and (not constraint or constraint.holds(job.ad)):
                found.append(job)
            if len(found) == most or time.monotonic() > deadline:
                last = str(job.id)
                break
    rows = [{"id": str(job.id)} if given["only_ids"] else _row(job) for job in found]
    return web.json_response({"jobs": rows, "next": last, "examined": examined})


def _scope(batch: int | None) -> ColumnElement[bool]:
    """A DAG's batch takes in the jobs of its nodes."""
    if not 0 <= (batch or 0) < LAST:
        raise UserError(f"there is no batch {batch}")
    return (clusters.c.id == batch) | (clusters.c.part_of == batch) if batch else is_users(clusters.c.id)


def _states(names: list[Any] | None) -> frozenset[State]:
    try:
        return frozenset(map(State, names or State))
    except ValueError:
        raise UserError(f"the states are {', '.join(State)}") from None


def _place(after: str | None) -> JobId:
    if not (place := re.fullmatch(r"([0-9]{1,19})\.([0-9]{1,9})", after or f"{LAST}.0")):
        raise UserError("after must be a job's id")
    return JobId(min(int(place[1]), LAST), int(place[2]))


def _counts(queue: Queue, scope: ColumnElement[bool], whole: bool) -> Counter[State]:
    queue.commit()
    read, endings = queue.store.database.rows, sorted(FINISHED)
    (sums,) = read(select(*(func.sum(clusters.c[state.value]) for state in endings)).where(scope))
    counts = Counter({state: int(number or 0) for state, number in zip(endings, sums, strict=True)})
    if whole:
        return counts + queue.counters.total
    for (id,) in read(select(clusters.c.id).where(scope, text(UNFINISHED))):
        counts.update(queue.counters.clusters.get(id, {}))
    return +counts


async def _newest_first(
    queue: Queue, scope: ColumnElement[bool], states: frozenset[State], after: JobId
) -> AsyncGenerator[Job, None]:
    """Clusters go from the last to the first, and the jobs of each from the first to the last."""
    for id in _clusters(queue, scope, states, after.cluster):
        pages = Selection(frozenset({id})).pages(queue, states, after if id == after.cluster else None)
        async with contextlib.aclosing(pages):
            async for page in pages:
                for job in page:
                    yield job


def _clusters(queue: Queue, scope: ColumnElement[bool], states: frozenset[State], last: int) -> Iterator[int]:
    """Those that have jobs in these states, which their counts tell without a job being read."""
    ended = [clusters.c[state.value] > 0 for state in states & FINISHED]
    query = select(clusters.c.id).where(scope, or_(*ended, *[text(UNFINISHED)] * bool(states - FINISHED)))
    query = query.order_by(clusters.c.id.desc()).limit(_CLUSTERS_AT_ONCE)
    while rows := queue.store.database.rows(query.where(clusters.c.id <= last)):
        for (id,) in rows:
            if states & FINISHED or not states.isdisjoint(queue.counters.clusters.get(id, ())):
                yield id
        last = rows[-1].id - 1


def _mentions(job: Job, words: list[str]) -> bool:
    """It reads attributes as they are stored, which is several times quicker than making the job's ad."""
    own, shared = job.own, job.cluster.attributes
    values = [value for name in _SEARCHED if isinstance(value := own.get(name, shared.get(name)), str)]
    whole = "\n".join([str(job.id), job.cluster.name, *values]).casefold()
    return all(word in whole for word in words)


def _row(job: Job) -> dict[str, Any]:
    if source := job.text("DataSource"):
        command = f"{source} → {job.text('DataDestination')}"
    else:
        command = f"{job.text('Cmd').rpartition('/')[2]} {job.text('Arguments')}"
    if job.state in overview.TROUBLED or job.state is State.REMOVED:
        detail = overview.cause_of(job)[1]
    else:
        detail = job.text("GridJobStatus") or job.text("GridMessage") or job.text("OutputSkipped")
    site = (job.state is not State.IDLE and job.text("AssignedSite")) or job.text("GridSite")
    cells = {"name": job.text("DAGNodeName") or job.cluster.name, "command": command, "detail": detail}
    return {
        **{name: value[:LONGEST_CELL] for name, value in cells.items()},
        "id": str(job.id),
        "state": job.state,
        "site": "" if is_inner(site) else site,
        "seconds": job.number("RemoteWallClockTime") if job.number("NumJobStarts") else None,
        "since": job.number("JobCurrentStartDate") if job.state is State.RUNNING else None,
    }
