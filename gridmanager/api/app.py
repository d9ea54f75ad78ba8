"""The application: its routes, and how errors are answered."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections import defaultdict
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from gahp.server import Failure
from gridmanager.api import (
    actions,
    ads,
    feed,
    jsdl,
    listings,
    openapi,
    pool,
    sites,
    slots,
    spools,
    transactions,
    waits,
    why,
)
from gridmanager.api.access import (
    CALLER,
    RATE_LIMITS,
    REMOTE_ACCESS,
    caller,
    for_remote,
    identify,
    is_marked,
    rate_limit,
)
from gridmanager.api.base import LINES, MANAGER, MAX_REQUEST, STOPPING, TRANSACTIONS, send_lines
from gridmanager.errors import Forbidden, OverQuota, StorageError, Unproven, UserError
from gridmanager.intake.transactions import Ended, Transactions
from gridmanager.manager import Manager
from gridmanager.remote.access import RemoteAccess
from gridmanager.remote.ratelimit import RateLimit, TooMany

log = logging.getLogger(__name__)

_STATUS = {Unproven: 401, Forbidden: 403, Ended: 410, TooMany: 429, OverQuota: 507}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(manager: Manager, stopping: asyncio.Event) -> web.Application:
    app = web.Application(middlewares=[answer_errors, _admit], client_max_size=MAX_REQUEST)
    app[MANAGER], app[STOPPING] = manager, stopping
    app[TRANSACTIONS] = Transactions(
        manager.queue,
        manager.submissions,
        manager.spools,
        manager.home.spool / "transactions",
        lambda: manager.config,
        manager.tasks,
    )
    app[REMOTE_ACCESS], app[RATE_LIMITS] = RemoteAccess(manager, app[TRANSACTIONS]), defaultdict(RateLimit)
    started, version = int(time.time()), metadata.version("gridmanager")

    @for_remote
    async def status(request: web.Request) -> web.Response:
        public = {"running": True, "version": version, "started": started, "user": caller(request).user}
        if caller(request).remote:
            return web.json_response(public)
        return web.json_response(
            {
                **public,
                "pid": os.getpid(),
                "remote": app[REMOTE_ACCESS].status(),
                "state": str(manager.home.state),
                "config": str(manager.home.config),
                "log": str(manager.home.log),
                "jobs": manager.queue.counters.total,
                "helpers": {site.name: site.session.helper.pid for site in manager.sites if site.session},
                "trouble": manager.queue.failure and str(manager.queue.failure),
            }
        )

    async def stop(request: web.Request) -> web.Response:
        stopping.set()
        return web.json_response({"pid": os.getpid()})

    @for_remote
    async def description(request: web.Request) -> web.Response:
        remote = [name for name, handler in operations(app).items() if is_marked(handler, "for_remote")]
        return web.json_response(openapi.document(app[openapi.FRAGMENTS], remote, version))

    openapi.describe(app, _core_fragment)
    app.add_routes([web.get("/v1/manager", status), web.delete("/v1/manager", stop)])
    app.add_routes([web.get("/v1/openapi.json", description)])
    openapi.describe(app, jsdl.described)
    for module in (jsdl, transactions, ads, spools, listings, why, waits, actions, sites, pool, slots, feed):
        app.add_routes(module.routes)
    return app


def operations(app: web.Application) -> dict[str, Handler]:
    """The handlers of the public API, by `METHOD /v1/path/{name}`."""
    routes = (route for route in app.router.routes() if not is_marked(route.handler, "private"))
    return {
        f"{route.method} {route.resource.canonical}": route.handler
        for route in routes
        if route.resource and route.method != "HEAD"
    }


def _core_fragment() -> Mapping[str, Any]:
    from gridmanager.api import description

    return description.FRAGMENT


@web.middleware
async def _admit(request: web.Request, handler: Handler) -> web.StreamResponse:
    manager = request.app[MANAGER]
    who = request[CALLER] = await identify(request)
    if who.grants is None:
        if request.path != "/v1/manager":
            await manager.reload()
        return await handler(request)
    with rate_limit(request).request(who.grants.max_rate):
        if not is_marked(request.match_info.handler, "for_remote") and not request.match_info.http_exception:
            raise Forbidden("only the manager's operator can do that, on its own host")
        return await handler(request)


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except StorageError as error:
        cause = error if _is_operator(request) else "the manager cannot use its queue"
        return await _refusal(request, 507, f"{cause}. Nothing is lost; make room and try again")
    except UserError as error:
        return await _refusal(request, _STATUS.get(type(error), 400), str(error))
    except Failure as failure:
        return await _refusal(request, 502, str(failure), code=failure.code)
    except web.HTTPException as error:
        return await _refusal(request, error.status, error.text or error.reason)
    except ConnectionError:  # the client has left
        return web.Response(status=499)
    except Exception:
        log.exception("%s %r failed", request.method, request.path)
        where = f"see {request.app[MANAGER].home.log}" if _is_operator(request) else "tell its operator"
        return await _refusal(request, 500, f"the manager failed; {where}")


def _is_operator(request: web.Request) -> bool:
    return CALLER in request and not caller(request).remote


async def _refusal(request: web.Request, status: int, message: str, **more: Any) -> web.StreamResponse:
    if LINES in request:
        with contextlib.suppress(ConnectionError):
            await send_lines(request[LINES], [{"!error": message, "status": status}])
        return request[LINES]
    response = web.json_response({"error": message, **more}, status=status, headers=_HEADERS.get(status))
    if CALLER not in request:
        response.force_close()
    return response
