"""Adds data placement to the manager, and the routes by which `grid data` looks at endpoints."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web

from gridmanager.api.base import MANAGER
from gridmanager.api.routing import Fields, Routes
from gridmanager.data.endpoints.base import Endpoint, FileEntry
from gridmanager.data.logical import ReplicaCatalog
from gridmanager.data.mover import Mover
from gridmanager.data.reach import Access
from gridmanager.data.staging import Stager
from gridmanager.data.work import TransferRuntime
from gridmanager.errors import UserError
from gridmanager.jobs.locations import DIGITS, Location
from gridmanager.tasks import Tasks

TRANSFERS = web.AppKey("transfers", TransferRuntime)
"""For what is built on this: `await app[TRANSFERS].ask(location, lambda at: at.tree(location))`."""
REPLICA_CATALOG = web.AppKey[Callable[[], ReplicaCatalog]]("replica catalog")
"""The catalog extra provides it, and loads itself at the first call."""

routes = Routes()


class DataQuestion(Fields):
    location: str
    token: str = ""
    proxy: str = ""
    recursive: bool = False
    algorithm: str = "sha256"


def install(app: web.Application) -> None:
    app[TRANSFERS] = TransferRuntime(app[MANAGER], lambda: app[REPLICA_CATALOG]())
    app.cleanup_ctx.append(_serve)
    app.add_routes(routes)


async def _serve(app: web.Application) -> AsyncIterator[None]:
    tasks = Tasks()
    Mover(app[TRANSFERS], tasks)
    Stager(app[TRANSFERS], tasks)
    yield
    await tasks.stop()


@routes.add("POST /v1/data/{question:list|checksum|delete}", private=True)
async def ask(request: web.Request, body: DataQuestion) -> Any:
    location = Location.parse(body.location)
    question = {"list": _list, "checksum": _checksum, "delete": _delete}[request.match_info["question"]]
    access = Access(body.proxy, body.token, token_servers=(location.host,))
    return await request.app[TRANSFERS].ask(location, lambda at: question(at, location, body), access)


def _list(endpoint: Endpoint, location: Location, body: DataQuestion) -> list[dict[str, Any]]:
    entry = endpoint.existing(location)
    if not entry.folder:
        return [_shown(location.name, entry)]
    return [_shown(found.name, found) for found in endpoint.tree(location, recursive=body.recursive)]


def _shown(name: str, entry: FileEntry) -> dict[str, Any]:
    return {"name": name, "folder": entry.folder, "size": entry.size}


def _checksum(endpoint: Endpoint, location: Location, body: DataQuestion) -> list[dict[str, str]]:
    if (algorithm := body.algorithm.lower().replace("-", "")) not in DIGITS:
        raise UserError(f"there is no checksum {algorithm!r}; choose from {', '.join(DIGITS)}")
    files = [location]
    if endpoint.existing(location).folder:
        files = [location.child(entry.name) for entry in endpoint.tree(location) if not entry.folder]
    return [{"location": str(file), "checksum": str(endpoint.checksum(file, algorithm))} for file in files]


def _delete(endpoint: Endpoint, location: Location, body: DataQuestion) -> None:
    if not endpoint.existing(location).folder:
        endpoint.delete(location)
    elif not body.recursive:
        raise UserError(f"{location} is a folder; to delete it and all in it, add --recursive")
    elif not location.name:
        raise UserError(f"{location} names no folder by its own name, so it is not deleted")
    else:
        endpoint.delete_tree(location)
