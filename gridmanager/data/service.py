"""Adds data placement to the manager, and the routes by which `grid data` looks at endpoints."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web

from gridmanager.api.access import private
from gridmanager.api.base import MANAGER, body
from gridmanager.data.endpoints.base import Endpoint, FileEntry
from gridmanager.data.logical import ReplicaCatalog
from gridmanager.data.mover import Mover
from gridmanager.data.reach import Access
from gridmanager.data.staging import Stager
from gridmanager.data.work import TransferRuntime
from gridmanager.errors import Invalid, UserError
from gridmanager.jobs.locations import DIGITS, Location
from gridmanager.tasks import Tasks

TRANSFERS = web.AppKey("transfers", TransferRuntime)
"""For what is built on this: `await app[TRANSFERS].ask(location, lambda at: at.tree(location))`."""
REPLICA_CATALOG = web.AppKey[Callable[[], ReplicaCatalog]]("replica catalog")
"""The catalog extra provides it, and loads itself at the first call."""

_FIELDS = {"location": str, "token": str, "proxy": str, "recursive": bool, "algorithm": str}

routes = web.RouteTableDef()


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


@routes.post("/v1/data/{question:list|checksum|delete}")
@private
async def ask(request: web.Request) -> web.Response:
    given = await body(request, _FIELDS)
    try:
        location = Location.parse(given["location"] or "")
    except Invalid as error:
        raise UserError(str(error)) from None
    question = {"list": _list, "checksum": _checksum, "delete": _delete}[request.match_info["question"]]
    access = Access(given["proxy"] or "", given["token"] or "")
    return web.json_response(
        await request.app[TRANSFERS].ask(location, lambda at: question(at, location, given), access)
    )


def _list(endpoint: Endpoint, location: Location, given: dict[str, Any]) -> list[dict[str, Any]]:
    entry = endpoint.existing(location)
    if not entry.folder:
        return [_shown(location.name, entry)]
    return [
        _shown(found.name, found) for found in endpoint.tree(location, recursive=bool(given["recursive"]))
    ]


def _shown(name: str, entry: FileEntry) -> dict[str, Any]:
    return {"name": name, "folder": entry.folder, "size": entry.size}


def _checksum(endpoint: Endpoint, location: Location, given: dict[str, Any]) -> list[dict[str, str]]:
    if (algorithm := (given["algorithm"] or "sha256").lower().replace("-", "")) not in DIGITS:
        raise UserError(f"there is no checksum {algorithm!r}; choose from {', '.join(DIGITS)}")
    files = [location]
    if endpoint.existing(location).folder:
        files = [location.child(entry.name) for entry in endpoint.tree(location) if not entry.folder]
    return [{"location": str(file), "checksum": str(endpoint.checksum(file, algorithm))} for file in files]


def _delete(endpoint: Endpoint, location: Location, given: dict[str, Any]) -> None:
    if not endpoint.existing(location).folder:
        endpoint.delete(location)
    elif not given["recursive"]:
        raise UserError(f"{location} is a folder; to delete it and all in it, add --recursive")
    elif not location.name:
        raise UserError(f"{location} names no folder by its own name, so it is not deleted")
    else:
        endpoint.delete_tree(location)
