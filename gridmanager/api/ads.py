"""Help for a program that writes ads itself. Nothing here reads the manager's files or environment."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from typing import Annotated

from aiohttp import web
from msgspec import Meta

import classads
from classads.arguments import join_arguments
from gridmanager.api.base import AD
from gridmanager.api.routing import Json, Routes, record
from gridmanager.attributes import DEFAULTS
from gridmanager.client import paths
from gridmanager.client.quoting import unmatched

routes = Routes()


@routes.add("POST /v1/ads/template", AD, remote=True)
async def template(
    request: web.Request,
    *,
    program: Annotated[str, Meta(min_length=1)],
    arguments: Sequence[str] = (),
    send_program: bool = True,
) -> Json:
    """An ad to start from."""
    ad = DEFAULTS | {
        "Cmd": unmatched(program),
        "Arguments": unmatched(join_arguments(arguments)),
        "TransferExecutable": send_program,
        "Out": "stdout",
        "Err": "stderr",
    }
    return {name: classads.to_json(value) for name, value in ad.items()}


@routes.add("POST /v1/ads/files", record(files=list[str]), remote=True)
async def needed_files(request: web.Request, *, ad: AD | None = None) -> Json:
    """The files that a job needs in its spool."""
    spellings = {name.lower(): name for name in (*paths.READ, *paths.SENT_IF.values(), "Iwd")}
    ad = {spellings.get(name.lower(), name): value for name, value in (ad or {}).items()}
    home = ad["Iwd"] if isinstance(ad.get("Iwd"), str) else ""
    files = (posixpath.normpath(posixpath.join(home, path)) for path in paths.inputs(ad))
    return {"files": list(dict.fromkeys(files))}
