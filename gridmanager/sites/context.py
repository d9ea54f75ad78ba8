"""What the driver of every site, and its helper sessions, need of the rest of the manager."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from gahp.store import Store
from gridmanager.delegation.monitor import CredentialMonitor
from gridmanager.home import Home
from gridmanager.jobs.growth import Ceilings
from gridmanager.jobs.job import Job
from gridmanager.queue.queue import Queue
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sites.helper import Helper, HelperProcess


class SiteContext(NamedTuple):
    queue: Queue
    home: Home
    store: Store
    quota: SpoolQuota
    credential_monitor: CredentialMonitor
    changed: asyncio.Event
    """To set when a site may have more room, or a new ad."""
    elsewhere: Callable[[Job, str], list[str]]
    """The state of each site, other than this one, where the job may run."""
    ceilings: Callable[[Job], Ceilings]
    start_helper: Callable[[], Awaitable[Helper]] = HelperProcess.start
    in_thread: Callable[..., Awaitable[Any]] = asyncio.to_thread
