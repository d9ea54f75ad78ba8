"""The event table as a feed. A reader says how far it has got, so none is missed and none comes twice."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from aiohttp import web

from gridmanager.api.access import caller, for_remote, still_welcome
from gridmanager.api.base import MANAGER, body, parameters, send_lines, start_lines, whole_number
from gridmanager.errors import UserError
from gridmanager.jobs.job import is_users
from gridmanager.tasks import pause

MOST_EVENTS = 2000
LONGEST_WAIT = 600
HEARTBEAT_SECONDS = 60

routes = web.RouteTableDef()


@routes.post("/v1/events/query")
@for_remote
async def feed(request: web.Request) -> web.Response:
    """With no `after`, the reply has no events, and its `last` is the place to start from."""
    given = await body(request, {"after": int, "timeout": (int, float)})
    if (after := given["after"]) is None:
        return web.json_response({"last": request.app[MANAGER].queue.store.last_event(), "events": []})
    if not 0 <= after < 1 << 62:
        raise UserError("after must be the id of an event, or 0")
    last, events = await _next(request, after, min(given["timeout"] or 0, LONGEST_WAIT))
    return web.json_response({"last": last, "events": events})


@routes.get("/v1/events")
@for_remote
async def stream(request: web.Request) -> web.StreamResponse:
    """A line with only an `id` says how far the stream has got. One comes first, and when all is quiet."""
    if (last := whole_number(parameters(request, "after"), "after")) is None:
        last = request.app[MANAGER].queue.store.last_event()
    response, events = await start_lines(request), list[dict[str, Any]]()
    while await still_welcome(request):
        await send_lines(response, events or [{"id": last}])
        last, events = await _next(request, last, HEARTBEAT_SECONDS)
    return response


async def _next(request: web.Request, last: int, seconds: float) -> tuple[int, list[dict[str, Any]]]:
    """The caller's next events, as soon as there are any, and the last id that was looked at."""
    queue, who, loop = request.app[MANAGER].queue, caller(request), asyncio.get_running_loop()
    deadline, more = loop.time() + seconds, asyncio.Event()
    queue.listeners.append(listener := lambda changes: more.set())
    try:
        while True:
            rows = queue.store.events_after(last, MOST_EVENTS)
            last = rows[-1].id if rows else last
            events = [
                {**json.loads(row.data), "id": row.id, "time": row.time, "kind": row.kind}
                | {"job": f"{row.cluster}.{row.proc}"}
                for row in rows
                if is_users(row.cluster) and (not who.remote or who.owns(queue.store.cluster(row.cluster)))
            ]
            if events or (len(rows) < MOST_EVENTS and not loop.time() < deadline):
                return last, events
            await (asyncio.sleep(0) if len(rows) == MOST_EVENTS else pause(more, deadline - loop.time()))
    finally:
        queue.listeners.remove(listener)
