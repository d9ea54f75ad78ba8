"""The routes for DAGs. The engine is imported only once there is a DAG to run or to look at."""

from __future__ import annotations

import asyncio
import os
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Literal

from aiohttp import web
from msgspec import Meta
from sqlalchemy import select

from gridmanager.api.access import caller
from gridmanager.api.base import MANAGER
from gridmanager.api.routing import Fields, Json, JsonType, Lines, Routes, record
from gridmanager.api.why import EXPLAINERS
from gridmanager.errors import UserError
from gridmanager.jobs.job import Job, JobId, State
from gridmanager.manager import Manager
from gridmanager.places import Breakdown, Place
from gridmanager.queue.queue import Change
from gridmanager.queue.schema import jobs
from gridmanager.reporting.why import Finding
from gridmanager.workflows.tables import SITE, dags

if TYPE_CHECKING:
    from gridmanager.workflows.views import DagView
    from gridmanager.workflows.workflows import Workflows

_PAGE = 1000
_NODE: JsonType = record(
    "DagNode",
    name=str,
    kind=str,
    state=str,
    activity=str,
    group=str,
    reason=str,
    stderr=str,
    cluster=int | None,
    retries=int,
    waits_for=list[str],
)
_BRIEF: dict[str, JsonType] = {
    **dict.fromkeys(("name", "file", "directory", "state", "group", "reason"), str),
    "id": int,
    "submitted": int,
    "counts": dict[str, int],
    "groups": dict[str, int],
    "part_of": int | None,
    "rescue_file": str | None,
}
_LISTED: JsonType = record(**_BRIEF)
_DAG = record(
    "Dag", **_BRIEF, failed=list[_NODE], held=list[_NODE], resumed_from=str | None, warnings=list[str]
)
_Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
_Limit = Annotated[int, Meta(ge=0, lt=2**31)]

routes = Routes()


class DagOverrides(Fields):
    max_jobs: _Limit | None = None
    max_idle: _Limit | None = None
    max_pre: _Limit | None = None
    max_post: _Limit | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None
    always_run_post: bool | None = None


class DagService(Place):
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._ids = {row.id for row in manager.queue.store.database.rows(select(dags.c.id))}
        manager.places.register(SITE, self)
        manager.snapshots.surveys[SITE] = lambda job: self.workflows.sources(job)

    @cached_property
    def workflows(self) -> Workflows:
        from gridmanager.workflows.workflows import Workflows

        return Workflows(self._manager, self._ids)

    async def resume(self, app: web.Application) -> None:
        """Resume the unfinished DAGs. This runs before any request is served."""
        queue = self._manager.queue
        queued = select(jobs.c.cluster).where(jobs.c.cluster == dags.c.id).exists()
        if live := queue.store.database.rows(select(dags.c.id).where(dags.c.live | queued).order_by("id")):
            await self.workflows.resume(row.id for row in live)

    def breakdown(self, cluster: int) -> Breakdown | None:
        if not (job := cluster in self._ids and self._manager.queue.get(JobId(cluster, 0))):
            return None
        from gridmanager.workflows import views

        return views.as_batch(job)

    def unqueued(self) -> Iterable[tuple[int, str]]:
        return self.workflows.unqueued() if "workflows" in vars(self) else ()

    def perform(self, changes: list[Change]) -> None:
        """Take up a DAG that was retried. One that is running follows its own job along with its nodes."""
        for before, job, _ in changes:
            if job.state is State.IDLE and before.state is not State.IDLE:
                self._manager.tasks.start(self.workflows.resume([job.id.cluster]))


SERVICE = web.AppKey("workflows", DagService)


def install(app: web.Application) -> None:
    app[SERVICE] = DagService(app[MANAGER])
    app.on_startup.append(app[SERVICE].resume)
    app.add_routes(routes)
    app.setdefault(EXPLAINERS, []).append(_explain)


@routes.add("POST /v1/dags", _DAG)
async def submit(
    request: web.Request,
    body: DagOverrides,
    *,
    file: _Text,
    directory: _Text,
    environment: Mapping[str, _Text] = {},
    name: _Text | None = None,
    site: _Text | None = None,
    rescue: _Text | None = None,
    key: _Text = "",
    force: bool = False,
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None,
) -> Json:
    """Run a DAG file, once for each key."""
    from gridmanager.workflows.plan import DagRequest

    if not file or not os.path.isabs(directory):
        raise UserError("a DAG needs its `file`, and the absolute `directory` that it runs in")
    overrides = {field: getattr(body, field) for field in DagOverrides.__struct_fields__}
    settings = {field: value for field, value in overrides.items() if value is not None}
    wanted = DagRequest(file, directory, environment, name, site, settings, force, rescue, umask=umask)
    workflows = request.app[SERVICE].workflows
    receipt = await workflows.submit(wanted, f"dag/{key or secrets.token_hex(16)}")
    view = await workflows.look(receipt.cluster)
    if view.plan.request.path != wanted.path:
        raise UserError(
            f"the key {key} was used for another file, in DAG {receipt.cluster}; choose a new one"
        )
    return view.whole()


@routes.add("GET /v1/dags", list[_LISTED])
async def listing(request: web.Request) -> list[Json]:
    """List all DAGs."""
    from gridmanager.workflows import views

    return [views.brief(job) for job in request.app[SERVICE].workflows.jobs()]


@routes.add("GET /v1/dags/{id}", _DAG)
async def status(request: web.Request) -> Json:
    """A DAG's progress, and its failed and held nodes."""
    return (await _look(request)).whole()


@routes.add("GET /v1/dags/{id}/nodes", _NODE)
async def nodes(request: web.Request) -> Lines:
    """List a DAG's nodes."""
    view = await _look(request)
    for start in range(0, len(view.plan.dag.nodes), _PAGE):
        yield map(view.node, view.plan.dag.nodes[start : start + _PAGE])
        await asyncio.sleep(0)


@routes.add("GET /v1/dags/{id}/graph", record(graph=str))
async def graph(request: web.Request, *, format: Literal["dot", "svg"] = "dot") -> Json:
    """A picture of a DAG."""
    from gridmanager.workflows import drawing

    draw = drawing.svg if format == "svg" else drawing.dot
    return {"graph": await asyncio.to_thread(draw, (await _look(request)).progress)}


async def _look(request: web.Request) -> DagView:
    """Find a DAG by its id, the id of a node's job, or a name or file, which means the latest."""
    workflows, wanted = request.app[SERVICE].workflows, request.match_info["id"]
    if wanted.isascii() and wanted.isdecimal() and len(wanted) < 16:
        job = request.app[MANAGER].queue.get(JobId(int(wanted), 0))
        outer = job and job.text("GridSite") != SITE and int(job.number("DAGManJobId"))
        return await workflows.look(outer or int(wanted))
    for job in reversed(workflows.jobs()):
        if wanted in (job.cluster.name, job.text("DAGFile"), job.text("Cmd")):
            return await workflows.look(job.id.cluster)
    raise UserError(f"no DAG has the id, name or file {wanted!r}; `grid dag status --all` lists them")


async def _explain(request: web.Request, job: Job, node: str | None) -> tuple[Job, list[Finding]] | None:
    if job.text("GridSite") != SITE or caller(request).remote:
        return None
    from gridmanager.workflows import why

    manager, view = request.app[MANAGER], await request.app[SERVICE].workflows.look(job.id.cluster)
    return why.of_dag(manager, view) if node is None else why.of_node(manager, view, node)
