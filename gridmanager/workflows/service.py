"""The routes for DAGs. The engine is imported only once there is a DAG to run or to look at."""

from __future__ import annotations

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aiohttp import web
from sqlalchemy import select

from gridmanager.api import openapi as o
from gridmanager.api.access import caller
from gridmanager.api.base import MANAGER, body, send_lines, start_lines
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

_LIMITS = ("max_jobs", "max_idle", "max_pre", "max_post")
_SETTINGS: dict[str, type] = {**dict.fromkeys((*_LIMITS, "priority"), int), "always_run_post": bool}
_TEXTS = ("file", "directory", "name", "site", "rescue", "key")
_PAGE = 1000

routes = web.RouteTableDef()


class DagService(Place):
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._earlier = {row.id for row in manager.queue.store.database.rows(select(dags.c.id))}
        manager.places.register(SITE, self)

    @cached_property
    def workflows(self) -> Workflows:
        from gridmanager.workflows.workflows import Workflows

        return Workflows(self._manager)

    async def life(self, app: web.Application) -> AsyncIterator[None]:
        """DAGs are taken up before any request is served, so none sees their jobs unattended."""
        queue = self._manager.queue
        queued = select(jobs.c.cluster).where(jobs.c.cluster == dags.c.id).exists()
        if live := queue.store.database.rows(
            select(dags.c.id).where(dags.c.live | queued).order_by(dags.c.id)
        ):
            await self.workflows.resume(row.id for row in live)
        yield
        if "workflows" in self.__dict__:
            await self.workflows.tasks.stop()

    def breakdown(self, cluster: int) -> Breakdown | None:
        known = cluster in self._earlier or (
            "workflows" in self.__dict__ and cluster in self.workflows.submitted
        )
        if not (job := known and self._manager.queue.get(JobId(cluster, 0))):
            return None
        from gridmanager.workflows import views

        return views.as_batch(job)

    def perform(self, changes: list[Change]) -> None:
        """Take up a DAG that was retried. One that is running follows its own job along with its nodes."""
        for before, job, _ in changes:
            if job.state is State.IDLE and before.state is not State.IDLE:
                self.workflows.tasks.start(self.workflows.resume([job.id.cluster]))


SERVICE = web.AppKey("workflows", DagService)


def install(app: web.Application) -> None:
    app[SERVICE] = DagService(app[MANAGER])
    app.cleanup_ctx.append(app[SERVICE].life)
    app.add_routes(routes)
    app.setdefault(EXPLAINERS, []).append(_explain)
    o.describe(app, _description)


@routes.post("/v1/dags")
async def submit(request: web.Request) -> web.Response:
    from gridmanager.workflows.plan import DagRequest

    given = await body(
        request, {**dict.fromkeys(_TEXTS, str), "environment": dict, "force": bool, **_SETTINGS}
    )
    environment = given["environment"] or {}
    if not given["file"] or not os.path.isabs(given["directory"] or ""):
        raise UserError("a DAG needs its `file`, and the absolute `directory` that it runs in")
    if not all(
        isinstance(text, str) and "\0" not in text for text in (*environment.values(), *_texts(given))
    ):
        raise UserError("names and the values of the environment must be text with no NUL")
    for name in (*_LIMITS, "priority"):
        if not (-(2**31) if name == "priority" else 0) <= (given[name] or 0) < 2**31:
            raise UserError(f"{name} is out of range")
    wanted = DagRequest(
        **{name: given[name] for name in _TEXTS if name != "key"},
        environment=environment,
        settings={name: given[name] for name in _SETTINGS if given[name] is not None},
        force=bool(given["force"]),
    )
    workflows = request.app[SERVICE].workflows
    receipt = await workflows.submit(wanted, f"dag/{given['key'] or secrets.token_hex(16)}")
    return web.json_response((await workflows.look(receipt.cluster)).whole())


@routes.get("/v1/dags")
async def listing(request: web.Request) -> web.Response:
    from gridmanager.workflows import views

    return web.json_response([views.brief(job) for job in request.app[SERVICE].workflows.jobs()])


@routes.get("/v1/dags/{id}")
async def status(request: web.Request) -> web.Response:
    return web.json_response((await _look(request)).whole())


@routes.get("/v1/dags/{id}/nodes")
async def nodes(request: web.Request) -> web.StreamResponse:
    sight, response = await _look(request), await start_lines(request)
    for start in range(0, len(sight.plan.dag.nodes), _PAGE):
        await send_lines(response, map(sight.node, sight.plan.dag.nodes[start : start + _PAGE]))
        await asyncio.sleep(0)
    await response.write_eof()
    return response


@routes.get("/v1/dags/{id}/graph")
async def graph(request: web.Request) -> web.Response:
    from gridmanager.workflows import drawing

    if (draw := {"dot": drawing.dot, "svg": drawing.svg}.get(request.query.get("format", "dot"))) is None:
        raise UserError("the format must be dot or svg")
    return web.json_response({"graph": await asyncio.to_thread(draw, (await _look(request)).progress)})


async def _look(request: web.Request) -> DagView:
    """A DAG goes by its id, or by its name or file for the latest such. A node's job stands for its DAG."""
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

    manager, sight = request.app[MANAGER], await request.app[SERVICE].workflows.look(job.id.cluster)
    return why.of_dag(manager, sight) if node is None else why.of_node(manager, sight, node)


def _texts(given: dict[str, Any]) -> list[str]:
    return [given[name] for name in _TEXTS if given[name] is not None]


def _description() -> dict[str, Any]:
    texts = dict.fromkeys(("name", "file", "directory", "state", "reason"), o.TEXT)
    brief = {"id": o.INTEGER, "submitted": o.INTEGER, "counts": o.table_of(o.INTEGER), **texts}
    brief |= {"part_of": o.nullable(o.INTEGER), "rescue_file": o.nullable(o.TEXT)}
    listed = dict.fromkeys(("failed", "held"), o.list_of(o.named("DagNode")))
    node = dict.fromkeys(("name", "kind", "state", "activity", "reason", "stderr"), o.TEXT)
    options = {
        **dict.fromkeys(_TEXTS[2:], o.TEXT),
        **dict.fromkeys((*_LIMITS, "priority"), o.INTEGER),
        **dict.fromkeys(("force", "always_run_post"), o.FLAG),
        "environment": o.table_of(o.TEXT),
    }
    return {
        "Dag": o.record(
            {**brief, **listed, "resumed_from": o.nullable(o.TEXT), "warnings": o.list_of(o.TEXT)}
        ),
        "DagNode": o.record(
            {**node, "cluster": o.nullable(o.INTEGER), "retries": o.INTEGER, "waits_for": o.list_of(o.TEXT)}
        ),
        "POST /v1/dags": o.operation(
            "Run a DAG file, once for each key",
            o.named("Dag"),
            o.record({"file": o.TEXT, "directory": o.TEXT}, **options),
        ),
        "GET /v1/dags": o.operation("List all DAGs", o.list_of(o.record(brief))),
        "GET /v1/dags/{id}": o.operation("A DAG's progress, and its failed and held nodes", o.named("Dag")),
        "GET /v1/dags/{id}/nodes": o.operation("List a DAG's nodes", o.named("DagNode"), reply_type=o.LINES),
        "GET /v1/dags/{id}/graph": o.operation(
            "A picture of a DAG", o.record({"graph": o.TEXT}), query={"format": {"enum": ["dot", "svg"]}}
        ),
    }
