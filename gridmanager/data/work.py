"""Blocking work on endpoints, in threads of the manager: its limits, its progress, and how it is stopped.

Threads cost no start-up for each file, share their connections, and cannot outlive a manager that is killed.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import shutil
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gahp.messages import Code
from gahp.server import Failure
from glidein.threads import in_own_thread
from gridmanager.data.endpoints.base import Endpoint, TransferError
from gridmanager.data.logical import ReplicaCatalog
from gridmanager.data.progress import CopyProgress
from gridmanager.data.reach import Access, Reach
from gridmanager.data.replacing import WriteLog
from gridmanager.errors import OverQuota, UserError
from gridmanager.jobs.job import Job
from gridmanager.jobs.locations import Location
from gridmanager.manager import Manager
from gridmanager.sandbox import replaced
from gridmanager.sandbox.names import in_real_folder

log = logging.getLogger(__name__)

REPORT_SECONDS = 2

T = TypeVar("T")


class Stopped(Exception):
    """The work is no longer wanted."""


class NeedsLogin(TransferError):
    """A person must log in to a site, and is waited for."""


class TransferRuntime:
    """What all transfers share: the endpoints, and the count of those in use."""

    def __init__(self, manager: Manager, catalog: Callable[[], ReplicaCatalog]) -> None:
        self.manager = manager
        self.catalog = catalog
        self.loop = asyncio.get_running_loop()
        self.folder = manager.home.spool / "data"
        shutil.rmtree(self.folder / "scratch", ignore_errors=True)
        self.reach = Reach(lambda: manager.config.data, self.folder / "scratch", self._call, self._keep)
        self.writes = WriteLog(manager.home.spool / "writes")
        self.taken: Counter[str] = Counter()
        self.freed = threading.Condition()

    async def ask(
        self, location: Location, question: Callable[[Endpoint], T], access: Access | None = None
    ) -> T:
        """Use an endpoint within its limit, as in `await runtime.ask(url, lambda at: at.stat(url))`."""
        work = Work(self, access or Access())

        def answer() -> T:
            with work.turn([location.endpoint]):
                return question(work.endpoint(location))

        return await work.run(answer)

    def charger(self, job: Job, destination: Location) -> Callable[[int, int], None]:
        """What counts a copy toward the quota, if it goes to a remote user's spool. That blocks."""
        user, spools, quota = job.cluster.remote_user, self.manager.spools, self.manager.quota
        spool = os.path.realpath(spools.of(user, job.id.cluster).place.parent)
        here = destination.scheme == "file" and Path(os.path.realpath(destination.path)).is_relative_to(spool)

        def charge(now: int, in_all: int) -> None:
            if not (user and here):
                return None
            with contextlib.suppress(OverQuota):
                return quota.take(user, now, in_all)
            spools.last_discard = time.monotonic()  # the count may include drafts and inputs that are gone
            try:
                quota.take(user, now, in_all)
            except OverQuota as error:
                raise TransferError(str(error)) from None

        return charge

    def _keep(self, path: str) -> None:
        """Put a file that is about to be replaced in the store, if there is room for it."""
        store, real, status = self.manager.store, in_real_folder(Path(path)), os.lstat(path)
        if replaced.can_keep(store, real, status):
            replaced.keep(store, {real: status}, "transfer")

    def _call(self, site: str, operation: str, **arguments: Any) -> Any:
        try:
            asking = asyncio.run_coroutine_threadsafe(self._at_site(site, operation, arguments), self.loop)
            return asking.result()
        except (concurrent.futures.CancelledError, RuntimeError):  # the manager is stopping
            raise Stopped from None

    async def _at_site(self, site: str, operation: str, arguments: Mapping[str, Any]) -> Any:
        try:
            driver = self.manager.sites.named(site)
        except UserError as error:
            raise TransferError(f"{error}, or for a file of that name write ./{site}:...") from None
        if driver.config.gateway:
            raise TransferError(f"{site} is a gateway, so its files have no SITE:path; use a URL")
        try:
            reply = await driver.call("USERFILES", operation=operation, **arguments)
        except Failure as failure:
            if failure.code in (Code.NEEDS_LOGIN, Code.UNTRUSTED, Code.DENIED):
                raise NeedsLogin(f"{site}: {failure}. Run `grid site login {site}`", passing=True) from None
            raise TransferError(f"{site}: {failure}", passing=True) from None
        if "refused" in reply:
            raise TransferError(f"{site}: {reply['refused']}")
        return reply["value"]


class Work:
    """`run` and `stop` are for the event loop, and the rest for the thread."""

    def __init__(
        self, runtime: TransferRuntime, access: Access, listener: Callable[[CopyProgress], None] | None = None
    ) -> None:
        self.access = access
        self.salt = runtime.manager.queue.id
        """Keeps apart the drafts of two queues that write the same file."""
        self.writes = runtime.writes
        self.keep_drafts = True
        self._runtime = runtime
        self._listener = listener
        self._stopping = threading.Event()
        self._reported = time.monotonic()

    async def run(self, function: Callable[[], T]) -> T:
        def guarded() -> T:
            try:
                return function()
            except (UserError, Stopped):
                raise
            except Exception as fault:
                # Without its message, in which a library may quote a credential.
                kind, where = type(fault).__name__, "".join(traceback.format_tb(fault.__traceback__))
                log.error("a transfer met %s. Traceback:\n%s", kind, where)
                raise TransferError(f"an unexpected {kind}; see {self._runtime.manager.home.log}") from None

        try:
            return await in_own_thread(guarded)
        except asyncio.CancelledError:
            self.stop(self.keep_drafts)
            raise

    def stop(self, keep_drafts: bool) -> None:
        self.keep_drafts = keep_drafts
        self._stopping.set()
        with self._runtime.freed:
            self._runtime.freed.notify_all()

    def endpoint(self, location: Location) -> Endpoint:
        return self._runtime.reach.endpoint(location, self.access, self.check)

    def check(self) -> None:
        self.pause(0)

    def pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise Stopped

    def report(self, progress: CopyProgress, at_once: bool = False) -> None:
        if self._listener and (at_once or time.monotonic() > self._reported + REPORT_SECONDS):
            self._reported = time.monotonic()
            self._runtime.loop.call_soon_threadsafe(self._listener, progress)

    def turn(self, endpoints: Sequence[str]) -> contextlib.AbstractContextManager[None]:
        return self._taking({name: self._runtime.reach.config().limit(name) for name in endpoints})

    def alone_at(self, destination: Location) -> contextlib.AbstractContextManager[None]:
        """Wait until no other copy writes to this place, because the two would share a draft."""
        return self._taking({f"to {destination}": 1})

    @contextlib.contextmanager
    def _taking(self, limits: Mapping[str, int]) -> Iterator[None]:
        """Take a turn within each limit, all at once, so that two copies never wait for each other."""
        runtime, share = self._runtime, Counter(limits.keys())
        with runtime.freed:
            while any(runtime.taken[name] >= most for name, most in limits.items()):
                self.check()
                runtime.freed.wait()
            runtime.taken += share
        try:
            yield
        finally:
            with runtime.freed:
                runtime.taken -= share
                runtime.freed.notify_all()
