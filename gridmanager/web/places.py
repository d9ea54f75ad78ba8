"""The page's view of where jobs run: sites, glide-ins, slots, and the software and files at the sites."""

from __future__ import annotations

from aiohttp import web

from gridmanager.api import pool, sites, slots
from gridmanager.api.base import BUILDS, MANAGER
from gridmanager.api.routing import Json, Routes
from gridmanager.errors import UserError
from gridmanager.queue.selection import Selection
from gridmanager.reporting import output, overview

routes = Routes()


@routes.add("POST /page/places", private=True)
async def report(request: web.Request, *, constraint: str | None = None) -> Json:
    """What `grid site list`, `grid glidein list` and `grid status` show."""
    manager, glideins, refusal = request.app[MANAGER], await pool.listing(request), ""
    try:
        chosen = output.listed_slots(await slots.query(request, constraint=constraint), constraint)
    except UserError as error:
        chosen, refusal = [], str(error)
    return glideins | {
        "sites": [site | {"stored": output.stored(site)} for site in await sites.listing(request)],
        "slots": chosen,
        "refusal": refusal,
        "no_slots": output.no_slots(constraint, glideins["glideins"]),
        "unlinked": output.unlinked(glideins["glideins"]),
        "builds": request.app[BUILDS](),
        "kept": overview.kept(manager, Selection())[::-1],
        "now": manager.queue.clock(),
    }
