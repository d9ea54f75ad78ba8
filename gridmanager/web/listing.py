"""Batches and jobs as the page lists them: the newest first, and a bounded piece of work at a time."""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta
from sqlalchemy import ColumnElement, func, or_, select, text

from gridmanager import parameters
from gridmanager.api.base import MANAGER, MOST_ON_A_PAGE, CauseId, PageSize, selection
from gridmanager.api.routing import Fields, Json, Routes
from gridmanager.attributes import ERROR_LINE, PARAMETERS
from gridmanager.errors import UserError
from gridmanager.jobs.causes import TROUBLED
from gridmanager.jobs.job import FINISHED, Job, JobId, State, is_users
from gridmanager.jobs.placename import is_inner
from gridmanager.jobs.study import meets
from gridmanager.queue.queue import Queue
from gridmanager.queue.schema import UNFINISHED, clusters
from gridmanager.queue.selection import Selection
from gridmanager.queue.store import LAST
from gridmanager.reporting import output, overview
from gridmanager.reporting.causes import causes
from gridmanager.reporting.offline import outlook
from gridmanager.web.story import row
from gridmanager.web.verbs import useful

SEARCH_SECONDS = 0.25
"""After this long a search returns what it has found, so an abandoned one costs no more."""
LONGEST_CELL = 400
MOST_CAUSES = 50

_SEARCHED = (
    *("Cmd", "Arguments", "DAGNodeName", "DataSource", "DataDestination"),
    *("GridSite", "AssignedSite", "LastRemoteHost", "HoldReason", "RemoveReason", "DataError", ERROR_LINE),
)
_CLUSTERS_AT_ONCE = 200

routes = Routes()


BatchId = Annotated[int, Meta(ge=0, lt=LAST)]


class JobFilter(Fields):
    """What the page's address says of the jobs to show."""

    batch: BatchId = 0
    group: Literal[tuple(output.GROUPS)] | None = None  # type: ignore[valid-type]
    cause: CauseId | None = None
    search: str = ""
    constraint: str | None = None

    async def examine(
        self, request: web.Request, states: Iterable[State] = State, after: str | None = None
    ) -> AsyncGenerator[tuple[Job, bool], None]:
        """Each job that might pass, and whether it does. Clusters go from the last to the first."""
        queue, test = request.app[MANAGER].queue, selection(request, text=self.constraint).constraint
        words, start = self.search.casefold().split(), _place(after)
        wanted = frozenset(state for state in states if self.group in (None, output.GROUP_OF[state]))
        wanted &= TROUBLED if self.cause else wanted
        for id in _clusters(queue, _scope(self.batch), wanted, start.cluster) if wanted else ():
            chosen = Selection(frozenset({id}), cause=self.cause)
            async with contextlib.aclosing(
                chosen.pages(queue, wanted, start if id == start.cluster else None)
            ) as pages:
                async for page in pages:
                    for job in page:
                        yield (
                            job,
                            (not words or _mentions(job, words)) and (not test or meets(job, test)),
                        )


@routes.add("POST /page/batches", private=True)
async def batches(request: web.Request, *, batch: BatchId = 0, limit: PageSize = MOST_ON_A_PAGE) -> Json:
    """The latest batches and the latest unfinished ones, and how the jobs of `batch`, or all, are doing."""
    manager = request.app[MANAGER]
    queue, store, scope = manager.queue, manager.queue.store, _scope(batch)
    latest = store.batches(latest=True, most=limit + 1)
    tallies = {*latest[-limit:], *store.batches(latest=True, unfinished=True, most=limit)}
    tallies.update(store.tallies([batch]) if batch else ())
    rows = [overview.batch(manager, tally) for tally in sorted(tallies, reverse=True)]
    for each in rows:
        each |= {
            "counts": output.grouped(each["counts"]),
            "dag": bool(manager.places.breakdown(each["cluster"])),
        }
    counts = _counts(queue, scope, whole=not batch)
    parts = store.database.rows(select(clusters.c.id).where(scope)) if batch else ()
    chosen = Selection(frozenset({batch, *(id for (id,) in parts)})) if batch else Selection()
    return {
        "batches": rows,
        "more": len(latest) > limit,
        "counts": output.grouped(counts),
        "verbs": useful(counts),
        "causes": causes(queue, chosen, TROUBLED & counts.keys(), MOST_CAUSES),
        "notes": [*overview.notes(manager, [batch]), *overview.kept_notes(manager, chosen)]
        if batch
        else overview.notes(manager),
        "offline": outlook(manager),
        "now": queue.clock(),
    }


@routes.add("POST /page/jobs", private=True)
async def jobs(
    request: web.Request,
    body: JobFilter,
    *,
    limit: PageSize = MOST_ON_A_PAGE,
    after: str | None = None,
    only_ids: bool = False,
) -> Json:
    """The jobs that come after `after` and pass every filter. There may be more unless `next` is null."""
    found: list[Job] = []
    deadline, examined, last = time.monotonic() + SEARCH_SECONDS, 0, None
    async with contextlib.aclosing(body.examine(request, after=after)) as candidates:
        async for job, passes in candidates:
            examined += 1
            found += [job] * passes
            if len(found) == limit or time.monotonic() > deadline:
                last = str(job.id)
                break
    now = request.app[MANAGER].queue.clock()
    rows = [{"id": str(job.id)} if only_ids else _row(job, now) for job in found]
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
    given = parameters.decode(own.get(PARAMETERS, shared.get(PARAMETERS)))
    point = (f"{name}={value}" for name, value in given.items())
    whole = "\n".join([str(job.id), job.cluster.name, *values, *point]).casefold()
    return all(word in whole for word in words)


def _row(job: Job, now: float) -> Json:
    cells = row(job, now) | {"name": job.text("DAGNodeName") or job.cluster.name}
    cells |= {name: cells[name][:LONGEST_CELL] for name in ("name", "parameters", "command", "detail")}
    return cells | ({"site": ""} if is_inner(cells["site"]) else {})
