"""How long the credentials last: those of queued jobs, those of gateways, and the user's usual ones."""

from __future__ import annotations

import asyncio
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from aiohttp import web

from gridmanager.api.base import MANAGER
from gridmanager.delegation import reading, standing
from gridmanager.delegation.reading import Reading
from gridmanager.imports import library
from gridmanager.jobs.credentials import JobCredential

MOST_FILES = 200


async def report(request: web.Request) -> web.Response:
    manager = request.app[MANAGER]
    monitor, sites = manager.credential_monitor, defaultdict[str, list[str]](list)
    for driver in manager.sites:
        if driver.config.credential:
            sites[driver.config.credential].append(driver.name)
    usual, others = await asyncio.to_thread(_look, list(sites))
    now = manager.queue.clock()
    files = {
        use.path: _row(use, seen, standing.of_unwatched(use, seen, monitor.failure(use, seen), now), [])
        for use, seen in {**others, **usual}.items()
    }
    for each, clusters in monitor.watched()[:MOST_FILES]:
        files[each.use.path] = _row(each.use, each.reading, standing.of_watched(each, now), clusters)
    defaults = {use.path for use in usual}
    rows = [row | {"usual": path in defaults, "sites": sites[path]} for path, row in files.items()]
    return web.json_response({"now": now, "files": rows[:MOST_FILES]})


def _look(of_gateways: Iterable[str]) -> list[dict[JobCredential, Reading]]:
    """At the usual files that exist, and at those of gateways, which may be of either kind."""
    with library():
        import credentials
        from credentials.places import token_paths

    token = next(filter(os.path.exists, token_paths()), "")
    places = {"proxy": credentials.default_proxy_path(), "token": token}
    usual = (JobCredential(kind, str(path)) for kind, path in places.items() if os.path.exists(path))
    others = (JobCredential(reading.kind_of(path), path) for path in of_gateways)
    return [{use: reading.look(use) for use in uses} for uses in (usual, others)]


def _row(use: JobCredential, seen: Reading, stands: standing.Standing, batches: list[int]) -> dict[str, Any]:
    """The facts of a credential that are not secret."""
    return {
        **use._asdict(),
        **stands._asdict(),
        "batches": batches,
        "problem": seen.problem,
        "subject": seen.attributes.get("x509userproxysubject"),
        "organisation": seen.attributes.get("x509UserProxyVOName"),
        "issued": seen.issued,
        "expires": None if seen.expires == math.inf else seen.expires,
    }
