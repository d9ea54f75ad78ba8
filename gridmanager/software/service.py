"""Adds to the manager the locking of jobs' software, and its building at the places where they run."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import AsyncIterator

from aiohttp import web

from classads import ClassAd
from gridmanager.api.base import BUILDS, MANAGER
from gridmanager.api.why import EXPLAINERS
from gridmanager.errors import UserError
from gridmanager.jobs.job import LOCAL
from gridmanager.manager import Manager
from gridmanager.software.kits import Kits
from gridmanager.software.locks import Locks, Resolvers
from gridmanager.software.model import Platform
from gridmanager.software.provider import Provider
from gridmanager.software.why import Reporter
from gridmanager.tasks import Tasks


def install(app: web.Application) -> None:
    manager, resolvers, tasks = app[MANAGER], Resolvers(), Tasks()
    folder = manager.home.state / "software"
    for unfinished in folder.glob("downloads/*/"):
        shutil.rmtree(unfinished, ignore_errors=True)
    manager.snapshots.locker = locks = Locks(manager.store, resolvers, lambda: _platforms(manager))
    kits = Kits(manager.store, resolvers, folder / "downloads")
    reporter = Reporter(manager, Provider(manager, locks, kits, str(folder), tasks), kits)
    manager.notes.append(reporter.notes)
    app[BUILDS] = reporter.builds
    app.setdefault(EXPLAINERS, []).append(reporter.explain)

    async def serve(_: web.Application) -> AsyncIterator[None]:
        yield
        await tasks.stop()
        resolvers.stop()

    app.cleanup_ctx.append(serve)


def _platforms(manager: Manager) -> list[Platform]:
    """The sites'. This computer's counts only if there are none, or a laptop would hold versions back."""
    found = set()
    for ad in [
        driver.ad for driver in list(manager.sites) if driver.name != LOCAL and not driver.config.gateway
    ]:
        with contextlib.suppress(UserError):
            found.add(Platform.of(ad))
    return sorted(found) or [Platform.of(ClassAd(manager.pool.suitability.this_computer))]
