"""The application: its routes, and how errors are answered."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections import defaultdict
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
    kept,
    listings,
    logs,
    offline,
    openapi,
    origins,
    pool,
    preview,
    recovery,
    results,
    shells,
    sites,
    slots,
    spools,
    transactions,
    waits,
    why,
)
from gridmanager.api.access import CALLER, RATE_LIMITS, REMOTE_ACCESS, caller, identify, rate_limit
from gridmanager.api.base import MANAGER, STOPPING, TRANSACTIONS
from gridmanager.api.bodies import LINES, MAX_REQUEST, send_lines
from gridmanager.api.routing import Json, Routes, operation_of, record
from gridmanager.errors import CodeChanged, Damaged, Forbidden, OverQuota, StorageError, Unproven, UserError
from gridmanager.intake.transactions import Ended, Transactions
from gridmanager.manager import Manager
from gridmanager.queue.timeline import UNSURVEYED
from gridmanager.remote.access import RemoteAccess
from gridmanager.remote.ratelimit import RateLimit, TooMany

log = logging.getLogger(__name__)

_STATUS = {
    Unproven: 401,
    Forbidden: 403,
    Ended: 410,
    TooMany: 429,
    OverQuota: 507,
    CodeChanged: CodeChanged.STATUS,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_VERSION = metadata.version("gridmanager")
_STARTED = web.AppKey("started", int)

routes = Routes()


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
    app[_STARTED], app[shells.SESSIONS] = int(time.time()), {}
    app.add_routes(routes)
    for module in (jsdl, transactions, ads, spools, listings, why, waits, actions, sites, pool, slots, feed):
        app.add_routes(module.routes)
    app.add_routes(kept.routes)
    app.add_routes(logs.routes)
    app.add_routes(shells.routes)
    app.add_routes(recovery.routes)
    app.add_routes(results.routes)
    app.add_routes(origins.routes)
    app.add_routes(preview.routes)
    app.add_routes(offline.routes)
    return app


@routes.add(
    "GET /v1/manager", record(running=bool, version=str, started=int, user=str, more=True), remote=True
)
async def status(request: web.Request) -> Json:
    """The manager's state, and who the caller is."""
    app, manager = request.app, request.app[MANAGER]
    public = {"running": True, "version": _VERSION, "started": app[_STARTED], "user": caller(request).user}
    if caller(request).remote:
        return public
    return {
        **public,
        "pid": os.getpid(),
        "remote": app[REMOTE_ACCESS].status(),
        "state": str(manager.home.state),
        "config": str(manager.home.config),
        "log": str(manager.home.log),
        "jobs": manager.queue.counters.total,
        "helpers": {site.name: site.session.helper.pid for site in manager.sites if site.session},
        "unsurveyed": list(manager.queue.store.settings(UNSURVEYED)),
        "trouble": manager.queue.failure and str(manager.queue.failure),
    }


@routes.add("DELETE /v1/manager", record(pid=int))
async def stop(request: web.Request) -> Json:
    """Stop the manager."""
    request.app[STOPPING].set()
    return {"pid": os.getpid()}


@routes.add("GET /v1/openapi.json", Json, remote=True)
async def description(request: web.Request) -> Json:
    """This description."""
    return _description(request.app)


@functools.lru_cache(1)
def _description(app: web.Application) -> Json:
    return openapi.document(app, _VERSION)


@web.middleware
async def _admit(request: web.Request, handler: Handler) -> web.StreamResponse:
    manager = request.app[MANAGER]
    who = request[CALLER] = await identify(request)
    if who.grants is None:
        if request.path != "/v1/manager":
            await manager.reload()
        return await handler(request)
    with rate_limit(request).request(who.grants.max_rate):
        if not request.match_info.http_exception and not operation_of(request.match_info.route).remote:
            raise Forbidden("only the manager's operator can do that, on its own host")
        return await handler(request)


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except StorageError as error:
        cause = error if _is_operator(request) else "the manager cannot use its queue"
        mend = "Nothing is lost; make room and try again"
        if _is_operator(request) and (halted := request.app[MANAGER].queue.timeline.halted):
            return await _refusal(request, 507, halted)
        if _is_operator(request) and isinstance(error, Damaged):
            mend = "Run `grid daemon stop`, and then `grid database recover`"
        return await _refusal(request, 507, f"{cause}. {mend}")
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
