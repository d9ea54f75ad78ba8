"""Studies: their tables, and their jobs."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, NotRequired

from aiohttp import web
from msgspec import Meta

from gridmanager.api.base import MANAGER, JobChoice, selection
from gridmanager.api.routing import Json, JsonType, Lines, Routes, noted, record
from gridmanager.errors import UserError
from gridmanager.queue import studies
from gridmanager.queue.selection import Selection
from gridmanager.reporting.results import StudyTable

_COLUMN: JsonType = record("Column", name=str, group=str, field=str, numeric=bool)
_LINE = record(
    job=NotRequired[noted(Json, "Its id, outcome, exit code, site, run time, memory, snapshot and code")],
    parameters=NotRequired[noted(dict[str, str], "As they were typed")],
    results=NotRequired[noted(Json, "The fields of its file")],
    columns=NotRequired[list[_COLUMN]],
    notes=NotRequired[list[str]],
    files=NotRequired[noted(list[str], "If no `file` was given: some that could be")],
)
_File = Annotated[str, Meta(max_length=1000, description="Each job's own JSON or CSV output of this name")]

routes = Routes()


@routes.add("POST /v1/results/query", _LINE, remote=True)
async def query(request: web.Request, body: JobChoice, *, file: _File = "") -> Lines:
    """Give a study's table.

    A batch stands for its whole study, and a name for the latest batch that has it. Each line but the last is
    a job's row. The last has the `columns`, each of which is one `field` of a row's `group`, and the `notes`.
    """
    table = StudyTable(request.app[MANAGER], _latest(request, body), file)
    yield ()
    async for rows in table.rows():
        yield rows
    yield [{"columns": table.columns(), "notes": list(table.notes()), "files": await table.files()}]


@routes.add("POST /v1/studies/query", record(batches=list[int]), remote=True)
async def batches(request: web.Request, *, id: str | int) -> Json:
    """List the batches of the study that a batch begins or extends."""
    chosen = _latest(request, JobChoice([id]))
    if chosen.jobs:
        raise UserError(f"{id} is one job; name its batch, {min(chosen.jobs).cluster}")
    return {"batches": sorted(studies.whole(request.app[MANAGER].queue.store, chosen).clusters)}


def _latest(request: web.Request, body: JobChoice) -> Selection:
    if not body.ids:
        raise UserError("name a batch; `grid q --all` lists them")
    each = [selection(request, [id]) for id in body.ids]
    clusters = frozenset(max(one.clusters) for one in each if one.clusters)
    return replace(selection(request, body.ids, body.constraint), clusters=clusters)
