"""The event table as a feed. A reader says how far it has got, so none is missed and none comes twice."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta

from gridmanager.api.access import caller, still_authorised
from gridmanager.api.base import MANAGER
from gridmanager.api.routing import Json, JsonType, Lines, Routes, record
from gridmanager.jobs.job import is_users
from gridmanager.queue.store import told
from gridmanager.tasks import pause

MOST_EVENTS = 2000
LONGEST_WAIT = 600
HEARTBEAT_SECONDS = 60
_EVENT: JsonType = record("Event", id=int, time=int, job=str, kind=str, more=True)
_EventId = Annotated[int, Meta(ge=0, lt=1 << 62, description="The id of an event, or 0")]

routes = Routes()


@routes.add("POST /v1/events/query", record(last=int, events=list[_EVENT]), remote=True)
async def feed(
    request: web.Request, *, after: _EventId | None = None, timeout: float = 0, kinds: Sequence[str] = ()
) -> Json:
    """The events after one, waiting for the first if need be.

    With no `after`, the reply has no events, and its `last` is the place to start from. With `kinds`, others
    are passed over.
    """
    if after is None:
        return {"last": request.app[MANAGER].queue.store.last_event(), "events": []}
    last, events = await _next(request, after, min(timeout, LONGEST_WAIT), kinds)
    return {"last": last, "events": events}


@routes.add("GET /v1/events", (_EVENT, record(id=int)), remote=True)
async def stream(request: web.Request, *, after: _EventId | None = None) -> Lines:
    """The events after one, or from now on, as they happen.

    A line with only an id says how far the stream has got. To resume, give the last id seen.
    """
    last = request.app[MANAGER].queue.store.last_event() if after is None else after
    events: list[Json] = []
    while await still_authorised(request):
        yield events or [{"id": last}]
        last, events = await _next(request, last, HEARTBEAT_SECONDS)


async def _next(
    request: web.Request, last: int, seconds: float, kinds: Sequence[str] = ()
) -> tuple[int, list[dict[str, Any]]]:
    """The caller's next events, as soon as there are any, and the last id that was looked at."""
    queue, who, loop = request.app[MANAGER].queue, caller(request), asyncio.get_running_loop()
    deadline, more = loop.time() + seconds, asyncio.Event()
    queue.listeners.append(listener := lambda changes: more.set())
    try:
        while True:
            rows = queue.store.events_after(last, MOST_EVENTS)
            last = rows[-1].id if rows else last
            events = [
                told(row)
                for row in rows
                if (not kinds or row.kind in kinds)
                and is_users(row.cluster)
                and (not who.remote or who.owns(queue.store.cluster(row.cluster)))
            ]
            if events or (len(rows) < MOST_EVENTS and not loop.time() < deadline):
                return last, events
            await (asyncio.sleep(0) if len(rows) == MOST_EVENTS else pause(more, deadline - loop.time()))
    finally:
        queue.listeners.remove(listener)
