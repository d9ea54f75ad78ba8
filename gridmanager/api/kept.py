"""Fetching and discarding the outputs that are kept at sites."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import Sequence
from typing import NotRequired

from aiohttp import web

from gahp.server import Failure
from gridmanager.api.base import COUNTS, MANAGER, Ids, selection
from gridmanager.api.routing import Lines, Routes, noted, record
from gridmanager.errors import UserError
from gridmanager.jobs.job import JobId, State

_PROGRESS = record(
    counts=noted(COUNTS, "Of the jobs that have outputs kept: those to come are idle"),
    notes=list[str],
    transfers=NotRequired[noted(list, "Each has a name, the bytes so far, and the size")],
)

routes = Routes()


@routes.add("POST /v1/jobs/fetch", _PROGRESS)
async def fetch(request: web.Request, *, ids: Ids, paths: Sequence[str] = (), discard: bool = False) -> Lines:
    """Bring home the outputs that are kept at sites, or `discard` them, and report progress.

    With `paths`, only those files and folders of each job's latest run that has any kept.
    """
    manager, paths = request.app[MANAGER], [_inside(path) for path in paths]
    if not ids:
        raise UserError("name a job or a batch")
    jobs = list(manager.kept.among(selection(request, ids)))
    counts = {State.IDLE: len(jobs), State.COMPLETED: 0, State.FAILED: 0}

    async def settle(id: JobId) -> tuple[State, list[str]]:
        try:
            return State.COMPLETED, await manager.kept.settle(id, [] if "." in paths else paths, discard)
        except (Failure, UserError) as error:
            return State.FAILED, [f"{id}: {error}"]

    yield [{"counts": dict(counts), "notes": []}]
    for id in jobs:
        task = manager.tasks.start(settle(id))  # one that has begun is finished, even if the caller leaves
        while not (await asyncio.wait([task], timeout=0.5))[0]:
            transfers = [
                moving for site in manager.sites if site.session for moving in site.session.transfers
            ]
            yield [{"counts": dict(counts), "notes": [], "transfers": transfers}]
        state, notes = task.result()
        counts[State.IDLE] -= 1
        counts[state] += 1
        yield [{"counts": dict(counts), "notes": notes}]


def _inside(path: str) -> str:
    plain = posixpath.normpath(path)
    if not path or "\0" in path or plain.split("/")[0] in ("", ".."):
        raise UserError(f"{path!r} is not a path inside the job's sandbox")
    return plain
