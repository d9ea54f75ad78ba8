"""Adds accounting to the manager. Reports, metrics and retention are imported when first needed."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NotRequired, get_args

from aiohttp import web
from msgspec import Meta

from gridmanager.accounting.recorder import UsageRecorder
from gridmanager.accounting.tables import COUNTS, HOUR, HOURS, Grouping
from gridmanager.api.access import caller, rate_limit
from gridmanager.api.base import MANAGER
from gridmanager.api.routing import Json, JsonType, Routes, record
from gridmanager.errors import StorageError, UserError
from gridmanager.manager import Manager
from gridmanager.queue import studies
from gridmanager.sandbox.provenance import index_of
from gridmanager.tasks import pause

if TYPE_CHECKING:
    from gridmanager.accounting.metrics import Metrics

log = logging.getLogger(__name__)

_FIGURES: Json = dict.fromkeys(COUNTS, int) | dict.fromkeys(HOURS, float)
_LABELS: Json = {name: NotRequired[int if name == "batch" else str] for name in (*get_args(Grouping), "name")}
_ROW: JsonType = record(**_FIGURES, **_LABELS)
_Time = Annotated[int, Meta(ge=0, lt=1 << 40, description="In seconds from 1970 on")]

routes = Routes()


class AccountingService:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._trouble = ""
        self.postgresql = manager.config.database.url
        """The database's URL, or None for SQLite. Later changes to config.toml do not affect it."""
        self.recorder = UsageRecorder(manager.queue, self._is_batch_job)
        manager.notes.append(lambda: [self._trouble] if self._trouble else [])

    @cached_property
    def metrics(self) -> Metrics:
        from gridmanager.accounting.metrics import Metrics

        return Metrics(self._manager, self.recorder)

    def start(self) -> None:
        if self.postgresql:
            from gridmanager.accounting import views

            try:
                views.publish(self._manager.queue)
            except StorageError as error:
                log.warning("cannot make the SQL views: %s", error)
        self._manager.tasks.keep(self._forget)
        self._manager.tasks.keep(self._serve_metrics)

    def _is_batch_job(self, name: str) -> bool:
        glidein = self._manager.pool.registry.get(name)
        return glidein is not None and glidein.kind == "batch"

    def _reconfigured(self) -> asyncio.Event:
        self._manager.reconfigured.append((event := asyncio.Event()).set)
        return event

    async def _forget(self) -> None:
        manager, changed = self._manager, self._reconfigured()
        while True:
            if keep := manager.config.history.keep:
                await self._sweep(manager.queue.clock() - keep)
            await pause(changed, HOUR if keep else None)

    async def _sweep(self, before: float) -> None:
        from gridmanager.accounting.retention import forget

        manager = self._manager
        listed = {glidein.job.cluster for glidein in manager.pool.registry}

        def spared(id: int) -> bool:
            """Keep a batch that is in use, or has files that only its id can reach: spooled, or at a site."""
            if id in listed or id in manager.kept or manager.is_awaited(id):
                return True
            if studies.is_extended(manager.queue.store, id):  # or its points would be lacking
                return True
            spool = manager.spools.of(manager.queue.store.cluster(id).remote_user, id)
            return any(spool.files.glob("*"))

        await forget(manager.queue, before, spared)
        manager.dependencies.handover.logs.drop(lambda id: not manager.queue.store.tallies([id]))
        index, store = index_of(manager.store), manager.queue.store
        indexed = set(await asyncio.to_thread(index.clusters))
        await asyncio.to_thread(index.drop, indexed - {tally.cluster for tally in store.tallies(indexed)})

    async def _serve_metrics(self) -> None:
        manager, changed = self._manager, self._reconfigured()
        while True:
            served, self._trouble = None, ""
            if port := manager.config.metrics.port:
                from gridmanager.accounting.metrics import listen

                try:
                    served = await listen(self.metrics, manager, port)
                except OSError as error:
                    self._trouble = f"cannot serve metrics on port {port}: {os.strerror(error.errno or 0)}"
                    await pause(changed, 30)
                    continue
            try:
                while manager.config.metrics.port == port:
                    await pause(changed, None)
            finally:
                if served:
                    await served.close()


SERVICE = web.AppKey("accounting", AccountingService)


def install(app: web.Application) -> None:
    app[SERVICE] = AccountingService(app[MANAGER])
    app[SERVICE].start()
    app.add_routes(routes)


@routes.add("POST /v1/usage/query", record(rows=list[_ROW], total=record(**_FIGURES)), remote=True)
async def usage(
    request: web.Request, *, by: Sequence[Grouping] = ("site",), since: _Time = 0, until: _Time | None = None
) -> Json:
    """Add up what the caller's jobs have used; for the operator, everyone's."""
    from gridmanager.accounting.report import report

    queue, recorder = request.app[MANAGER].queue, request.app[SERVICE].recorder
    return await report(queue, recorder, by, since, until, caller(request).remote_user)


@routes.add("GET /metrics", remote=True, private=True)
@routes.add("GET /v1/metrics", remote=True, private=True)
async def metrics(request: web.Request) -> web.Response:
    caller(request).require("metrics", "/metrics")
    with rate_limit(request).charging():
        return request.app[SERVICE].metrics.response()


@routes.add("POST /v1/snapshot", private=True)
async def snapshot(request: web.Request, *, path: str, replace: bool = False) -> Json:
    from gridmanager.accounting import views

    manager = request.app[MANAGER]
    if url := request.app[SERVICE].postgresql:
        raise UserError(f"the queue is in {url}, where the views can be read at any time")
    if not os.path.isabs(path) or "\0" in path:
        raise UserError("a snapshot needs a full path")
    if (file := Path(os.path.realpath(path))).is_relative_to(manager.home.state):
        raise UserError(f"{manager.home.state} is the manager's own folder; name a file elsewhere")
    if os.path.exists(file) and not (replace and file.is_file()):
        raise UserError(f"{file} exists; name a new file, or replace an old one with --force")
    await views.snapshot(manager.queue, file)
    return {"path": str(file)}
