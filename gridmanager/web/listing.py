"""Batches and jobs as the page lists them: the newest first, and a bounded piece of work at a time."""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta
from sqlalchemy import ColumnElement, func, or_, select, text

from gridmanager.api.base import MANAGER, MOST_ON_A_PAGE, PageSize, selection
from gridmanager.api.routing import Fields, Json, Routes
from gridmanager.errors import UserError
from gridmanager.jobs.job import FINISHED, Job, JobId, State, is_users
from gridmanager.jobs.placename import is_inner
from gridmanager.jobs.study import with_parameters
from gridmanager.queue.queue import Queue
from gridmanager.queue.schema import UNFINISHED, clusters
from gridmanager.queue.selection import Selection
from gridmanager.queue.store import LAST
from gridmanager.reporting import overview
from gridmanager.reporting.offline import outlook
from gridmanager.reporting.rows import job_row

SEARCH_SECONDS = 0.25
"""After this long a search returns what it has found, so an abandoned one costs no more."""
LONGEST_CELL = 300

_SEARCHED = (
    *("Cmd", "Arguments", "DAGNodeName", "DataSource", "DataDestination"),
    *("GridSite", "AssignedSite", "LastRemoteHost", "HoldReason", "RemoveReason", "DataError"),
)
_CLUSTERS_AT_ONCE = 200

routes = Routes()


class BatchView(Fields):
    batch: Annotated[int, Meta(ge=0, lt=LAST)] = 0
    limit: PageSize = MOST_ON_A_PAGE


@routes.add("POST /page/batches", private=True)
async def batches(request: web.Request, body: BatchView) -> Json:
    """The latest batches and the latest unfinished ones, and how many jobs of `batch`, or of all, are in
    each state."""
    manager = request.app[MANAGER]
    store, most, scope = manager.queue.store, body.limit, _scope(body.batch)
    latest = store.batches(latest=True, most=most + 1)
    tallies = {*latest[-most:], *store.batches(latest=True, unfinished=True, most=most)}
    tallies.update(store.tallies([body.batch]) if body.batch else ())
    rows = [
        overview.batch(manager, tally) | {"dag": manager.places.breakdown(tally.cluster) is not None}
        for tally in sorted(tallies, reverse=True)
    ]
    counts = _counts(manager.queue, scope, whole=not body.batch)
    notes = overview.notes(manager, [body.batch] if body.batch else ())
    reply = {"batches": rows, "more": len(latest) > most, "counts": counts}
    return reply | {"notes": notes, "offline": outlook(manager), "now": manager.queue.clock()}


@routes.add("POST /page/jobs", private=True)
async def jobs(
    request: web.Request,
    body: BatchView,
    *,
    search: str = "",
    constraint: str | None = None,
    states: Sequence[State] = (),
    after: str | None = None,
    only_ids: bool = False,
) -> Json:
    """The jobs that come after `after` and pass every filter. There may be more unless `next` is null."""
    test = selection(request, text=constraint).constraint
    words, most = search.casefold().split(), body.limit
    wanted, start = frozenset(states or State), _place(after)
    found: list[Job] = []
    deadline, examined, last = time.monotonic() + SEARCH_SECONDS, 0, None
    pages = _newest_first(request.app[MANAGER].queue, _scope(body.batch), wanted, start)
    async with contextlib.aclosing(pages) as candidates:
        async for job in candidates:
            examined += 1
            if (not words or _mentions(job, words)) and (not test or test.holds(with_parameters(job))):
                found.append(job)
            if len(found) == most or time.monotonic() > deadline:
                last = str(job.id)
                break
    rows = [{"id": str(job.id)} if only_ids else _row(job) for job in found]
    return {"jobs": rows, "next": last, "examined": examined}


def _scope(batch: int) -> ColumnElement[bool]:
    """The condition on clusters that chooses a batch, with its nodes if it is a DAG, or else all."""
    return (clusters.c.id == batch) | (clusters.c.part_of == batch) if batch else is_users(clusters.c.id)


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
    """The clusters that have jobs in these states, found from their counts with no job read."""
    ended = [clusters.c[state.value] > 0 for state in states & FINISHED]
    query = select(clusters.c.id).where(scope, or_(*ended, *[text(UNFINISHED)] * bool(states - FINISHED)))
    query = query.order_by(clusters.c.id.desc()).limit(_CLUSTERS_AT_ONCE)
    while rows := queue.store.database.rows(query.where(clusters.c.id <= last)):
        for (id,) in rows:
            if states & FINISHED or not states.isdisjoint(queue.counters.clusters.get(id, ())):
                yield id
        last = rows[-1].id - 1


def _mentions(job: Job, words: list[str]) -> bool:
    """Whether the job has all the words. It reads stored attributes, as making the ad is much slower."""
    own, shared = job.own, job.cluster.attributes
    values = [value for name in _SEARCHED if isinstance(value := own.get(name, shared.get(name)), str)]
    whole = "\n".join([str(job.id), job.cluster.name, *values]).casefold()
    return all(word in whole for word in words)


def _row(job: Job) -> dict[str, Any]:
    row = job_row(job, 0)
    cells = {
        "name": job.text("DAGNodeName") or job.cluster.name,
        "command": row.command,
        "detail": row.detail,
    }
    return {
        **{name: value[:LONGEST_CELL] for name, value in cells.items()},
        "id": row.id,
        "state": row.state,
        "site": "" if is_inner(row.site) else row.site,
        "seconds": row.seconds,
        "since": job.number("JobCurrentStartDate") if job.state is State.RUNNING else None,
    }
