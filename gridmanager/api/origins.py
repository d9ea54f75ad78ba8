"""The job that wrote a file, and the files of its snapshot."""

from __future__ import annotations

import asyncio
import re
from pathlib import Path
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from gridmanager.api.access import caller
from gridmanager.api.base import MANAGER, one_job, selection
from gridmanager.api.routing import Json, JsonType, Routes, noted, record
from gridmanager.errors import UserError
from gridmanager.jobs.job import SNAPSHOT
from gridmanager.reporting.origin import origin_of
from gridmanager.sandbox.checkout import check_out
from gridmanager.sandbox.snapshots import ID_DIGITS

_Path = Annotated[str, Meta(pattern=r"^/[^\x00]*$")]
_Digest = Annotated[
    str, Meta(pattern="^[0-9a-f]*$", description="The first 40 digits of its SHA-256, if it has up to 1 MiB")
]
_ORIGIN: JsonType = record(
    "Origin",
    job=str,
    site=str,
    parameters=dict[str, str],
    snapshot=str | None,
    commit=str | None,
    now=noted(str, "The file is the `same`, `changed`, `touched` or `gone`, or is a `copy` of the job's"),
    more=True,
)

routes = Routes()


@routes.add("POST /v1/outputs/origin", record(origin=_ORIGIN | None), remote=True)
async def origin(request: web.Request, *, path: _Path, digest: _Digest = "") -> Json:
    """Name the job that wrote a file, or that wrote its content elsewhere."""
    return {"origin": await origin_of(request.app[MANAGER], path, digest, caller(request).remote_user)}


@routes.add("POST /v1/snapshots/checkout", record(snapshot=str, files=int, lacking=list[str]))
async def checkout(request: web.Request, *, id: str, folder: _Path) -> Json:
    """Write a snapshot, or that of a job, in a new folder."""
    manager, snapshot = request.app[MANAGER], id
    if not re.fullmatch(f"[0-9a-f]{{{ID_DIGITS}}}", id):
        job = one_job(request, selection(request, [id]))
        if not (snapshot := job.text(SNAPSHOT)):
            raise UserError(f"{job.id} has no snapshot: it sent no files, or came from an earlier version")
    with manager.snapshots.collector.paused():
        files, lacking = await asyncio.to_thread(check_out, manager.store, snapshot, Path(folder))
    return {"snapshot": snapshot, "files": files, "lacking": lacking}
