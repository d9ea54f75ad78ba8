"""Serves the API on the user's socket until the manager is told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiohttp import web

from glidein import logs
from gridmanager import chirp
from gridmanager.accounting import service as accounting
from gridmanager.amqp import service as amqp
from gridmanager.api.access import REMOTE_ACCESS
from gridmanager.api.app import make_app
from gridmanager.catalog import service as catalog
from gridmanager.daemon.lock import HEARTBEAT_SECONDS, Lock
from gridmanager.data import service as data
from gridmanager.home import Home
from gridmanager.hooks import service as hooks
from gridmanager.manager import Manager
from gridmanager.notifications import service as notifications
from gridmanager.software import service as software
from gridmanager.state.checks import admit
from gridmanager.state.guard import Guard
from gridmanager.web import service as page
from gridmanager.workflows import service as workflows

if TYPE_CHECKING:
    from gridmanager.daemon.leaderlock import LeaderLock

log = logging.getLogger(__name__)

EXTRAS: list[Callable[[web.Application], None]] = [
    accounting.install,
    notifications.install,
    amqp.install,
    data.install,
    catalog.install,
    hooks.install,
    chirp.install,
    software.install,
    workflows.install,
    page.install,
]
"""What is built on the core, which knows none of it. Each adds its routes, and starts its tasks."""


def run(home: Home, lock: Lock | LeaderLock, ready: Callable[[], None]) -> None:
    logs.configure("manager")
    logging.getLogger("gridmanager").setLevel(logging.INFO)
    gc.set_threshold(20_000)  # at the usual 700, a busy manager spends a twentieth of its time collecting
    logging.raiseExceptions = False  # the log may be on a full disk
    _allow_many_links()
    asyncio.run(_serve(home, lock, ready))


def _allow_many_links() -> None:
    """Each startd and client has a socket, and the usual soft limit is 1,024, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (1 << 16, 10_240):  # the second is the most that some versions of macOS allow
        with contextlib.suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))
    return None


async def _serve(home: Home, lock: Lock | LeaderLock, ready: Callable[[], None]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    manager = Manager(home, await admit(home, lock.place))
    Guard(manager, stopping.set)
    app = make_app(manager, stopping)
    for install in EXTRAS:
        install(app)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    try:
        await runner.setup()
        socket = home.socket
        socket.unlink(missing_ok=True)
        await web.UnixSite(runner, socket, backlog=1024).start()
        socket.chmod(0o600)
        assert runner.server
        app[REMOTE_ACCESS].serve(runner.server)
        log.info("started as process %d", os.getpid())
        ready()
        # If the socket is deleted, nobody can reach us, and yet our lock keeps another manager out.
        while not stopping.is_set() and socket.exists() and lock.beat():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), HEARTBEAT_SECONDS)
    finally:
        app[REMOTE_ACCESS].close()
        await runner.cleanup()
        await manager.stop()
        log.info("stopped")
