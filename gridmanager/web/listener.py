"""The page's own listener. It has the few operations of the API that the page uses, and no others."""

from __future__ import annotations

import os
from pathlib import Path

from aiohttp import web

from gridmanager.api.app import answer_errors
from gridmanager.api.loopback import Port
from gridmanager.api.routing import Routes, public_operations
from gridmanager.errors import UserError
from gridmanager.web import authentication, lifetimes, listing, places, story
from gridmanager.web.actions import Actions
from gridmanager.web.throughput import Throughput

OFFERED = (
    "POST /v1/events/query",
    "POST /v1/results/query",
    "GET /v1/jobs/{id}/{stream}/{offset}",
    "GET /v1/dags",
    "GET /v1/dags/{id}",
    "GET /v1/dags/{id}/nodes",
    "GET /v1/dags/{id}/graph",
)
"""They only read. What the page can change is in `actions.py`."""

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


async def listen(api: web.Application, keys: authentication.Keys, port: int) -> Port:
    try:
        return await Port.open(_make_app(api, keys), port)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UserError(f"cannot listen on port {port}: {cause}; choose another, or none") from None


def _make_app(api: web.Application, keys: authentication.Keys) -> web.Application:
    app = web.Application(middlewares=[answer_errors, authentication.admit])
    app.update(api)  # the API's handlers find the manager there
    app[authentication.KEYS] = keys
    app.on_response_prepare.append(authentication.confine)
    routes, operations = (
        Routes([*listing.routes, *story.routes, *places.routes, *Actions().routes]),
        public_operations(api),
    )
    routes.add("POST /page/throughput", private=True)(Throughput().report)
    app.add_routes(routes)
    for operation in (operations[name] for name in OFFERED):
        app.router.add_route(operation.method, operation.path, operation.serve)
    app.router.add_post("/page/enter", authentication.enter, name="enter")
    app.router.add_get("/page/credentials", lifetimes.report)
    app.router.add_get(r"/{name:(enter|(views/)?[a-z]+\.(css|js|svg))?}", _file, name="file")
    return app


async def _file(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    if not (path := _STATIC / (name if "." in name else "index.html")).is_file():
        raise web.HTTPNotFound
    return web.Response(body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8")
