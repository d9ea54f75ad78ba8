"""Whether this computer may be closed."""

from __future__ import annotations

from aiohttp import web

from gridmanager.api.base import MANAGER
from gridmanager.api.routing import Json, JsonType, Routes, noted, record
from gridmanager.reporting.offline import outlook

_OUTLOOK: JsonType = record(
    safe=noted(bool, "All work goes on without the manager"),
    sending=noted(int, "Jobs that are being handed to sites"),
    untried=noted(int, "Jobs in the backlog of a site whose nodes have yet to try a submit"),
    at_home=noted(int, "Jobs and DAG nodes that wait for the manager"),
    lines=list[str],
)

routes = Routes()


@routes.add("POST /v1/offline", _OUTLOOK)
async def offline(request: web.Request, *, hand_over: bool = False) -> Json:
    """Say what would go on with the manager away. With `hand_over`, first park what waits for glide-ins."""
    manager = request.app[MANAGER]
    if hand_over:
        manager.pool.parking.park_waiting(at_once=True)
    return dict(outlook(manager))
