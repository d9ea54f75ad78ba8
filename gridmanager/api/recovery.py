"""Listing and recovering the files that outputs have replaced."""

from __future__ import annotations

import asyncio
import os
from pathlib import Path
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from gahp.store import Store
from gridmanager.api.base import MANAGER
from gridmanager.api.routing import Json, JsonType, Routes, record
from gridmanager.errors import UserError
from gridmanager.sandbox import replaced
from gridmanager.sandbox.names import in_real_folder

_Path = Annotated[str, Meta(pattern=r"^/[^\x00]*$")]
_VERSION: JsonType = record(
    "ReplacedFile", path=str, version=int, size=int, modified=float, replaced=float, by=str
)

routes = Routes()


@routes.add("POST /v1/replaced/query", list[_VERSION])
async def query(request: web.Request, *, path: _Path = "/") -> list[Json]:
    """List the replaced files at or below a path. Each file's latest version has the number 1."""
    counts: dict[str, int] = {}
    rows = []
    for file in await asyncio.to_thread(_versions, request.app[MANAGER].store, path):
        counts[file.path] = counts.get(file.path, 0) + 1
        times = {"modified": file.member.mtime_ns / 1e9, "replaced": file.replaced}
        rows.append(
            {"path": file.path, "version": counts[file.path], "size": file.member.size, "by": file.by} | times
        )
    return rows


@routes.add("POST /v1/replaced/recover", record(path=str))
async def recover(request: web.Request, *, path: _Path, version: Annotated[int, Meta(ge=1)] = 1) -> Json:
    """Copy a replaced file out of the store: to its path if that is free, and otherwise beside it."""
    return {"path": await asyncio.to_thread(_recover, request.app[MANAGER].store, path, version)}


def _versions(store: Store, path: str) -> list[replaced.ReplacedFile]:
    """If the path is a link, those of both the link and what it leads to."""
    spellings = dict.fromkeys((str(in_real_folder(Path(path))), os.path.realpath(path)))
    return next(filter(None, (list(replaced.versions(store, each)) for each in spellings)), [])


def _recover(store: Store, path: str, version: int) -> str:
    spellings = (str(in_real_folder(Path(path))), os.path.realpath(path))
    found = [file for file in _versions(store, path) if file.path in spellings]
    if version > len(found):
        raise UserError(
            f"the store has {len(found)} earlier versions of {path}; `grid recover` lists them all"
        )
    file = found[version - 1]
    try:
        return str(replaced.copy_out(store, file.member, Path(file.path)))
    except OSError as error:
        raise UserError(f"cannot write in {os.path.dirname(file.path)}: {error.strerror}") from None
