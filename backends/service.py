"""gridmanager's own GAHP commands, for one site. `gahp.messages` describes them."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import functools
import json
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from backends.batch.shellsite import ShellSite
from backends.batch.submitter import Submitter
from backends.batch.tracker import Tracker
from backends.dialects import DIALECTS, load
from backends.dialects.backlog import WithBacklog
from backends.dialects.base import Dialect
from backends.files.cache import Progress
from backends.files.folder import Folder, Range
from backends.files.outputs import OutputFetcher
from backends.files.pool import PoolFolder
from backends.files.userfiles import UserFiles
from backends.shell import probe
from backends.shell.connection import SiteConnection
from backends.shell.login import InteractiveLogin
from backends.transports import transport_for
from gahp.messages import Challenge, Code, Delivery, Fetch, SiteSettings, StatusReport, Tracked
from gahp.server import Failure, GahpCommand
from glidein.plan import Launch

if TYPE_CHECKING:
    from backends.gateways.service import GatewayService

log = logging.getLogger(__name__)

PEEK_BYTES = 1 << 20


@dataclass(frozen=True)
class _BatchParts:
    """The parts that need to know the batch system."""

    dialect: Dialect
    site: ShellSite
    tracker: Tracker
    submitter: Submitter
    fetcher: OutputFetcher
    following: asyncio.Task[None]


class SiteService:
    def __init__(self) -> None:
        self._connection: SiteConnection | None = None
        self._batch: _BatchParts | None = None
        self._login: InteractiveLogin | None = None
        self._progress: Progress = {}
        self._python: str | None = None
        self._machine: dict[str, Any] = {}
        self._ready = asyncio.Event()
        self._gateway: GatewayService | None = None

    def commands(self) -> dict[str, GahpCommand]:
        names = (
            "open",
            "probe",
            "login",
            "submit",
            "commit",
            "cancel",
            "status",
            "fetch",
            "peek",
            "discard",
            "sweep",
            "delegate",
            "tunnel",
            "files",
            "read",
            "userfiles",
        )
        return {f"GRID_{name.upper()}": _json_command(functools.partial(self._run, name)) for name in names}

    async def _run(self, name: str, /, **arguments: Any) -> Any:
        if (method := getattr(self._gateway or self, name, None)) is None:
            raise Failure(f"this kind of site has no use for GRID_{name.upper()}")
        return await method(**arguments)

    @property
    def connection(self) -> SiteConnection:
        if self._connection is None:
            raise Failure("GRID_OPEN must come first")
        return self._connection

    @property
    def batch(self) -> _BatchParts:
        if self._batch is None:
            raise Failure("the site has not been probed")
        return self._batch

    async def open(self, site: SiteSettings, attempts: list[Tracked]) -> None:
        if "gateway" in site:
            from backends.gateways.service import GatewayService  # it imports cryptography, which is slow

            self._gateway = GatewayService(site["gateway"], site["settings"], attempts)
            self._gateway.following.add_done_callback(_die)
            return
        load(site["batch"])
        profile = probe.profile_for(DIALECTS.get(site["batch"] or ""), site["setup"])
        self._settings = site
        self._connection = SiteConnection(transport_for(site), profile)
        self._folder = Folder(self._connection, site["folder"], site["generation"])
        self._pool = PoolFolder(self._folder)
        if site["batch"]:
            self._follow(site["batch"], attempts)

    async def close(self) -> None:
        if self._gateway:
            await self._gateway.close()
        if self._connection:
            await self._connection.close()

    async def probe(self, thorough: bool, python: str | None = None) -> dict[str, Any]:
        """A thorough probe connects afresh, looks at the machine again, and tries to write."""
        if thorough:
            await self.connection.log_in()
        if self._batch is None:
            self._follow((await probe.find_dialect(self.connection)).name, [])
        if thorough or not self._machine or python != self._python:
            self._machine = await probe.describe_machine(self.connection, self.batch.dialect, python)
            self._python = python
            self._machine |= await probe.describe_folder(self.connection, self._folder.word)
        facts = self._machine | await probe.describe_scheduler(self.connection, self.batch.dialect)
        if thorough:
            await self.batch.tracker.fence()
        return facts

    async def login(self, answers: list[str] | None, agent: str | None) -> Challenge | None:
        if answers is None or self._login is None:
            if self._login:
                self._login.abandon()
            if agent:  # the agent that the manager inherited may be long gone
                os.environ["SSH_AUTH_SOCK"] = agent
            self._login = InteractiveLogin(self.connection)
        challenge = await self._login.step(answers)
        if challenge is None and self._batch:
            self._batch.tracker.wake()
        return challenge

    async def submit(self, launches: list[Launch]) -> None:
        await self.batch.submitter.submit(launches)

    async def cancel(self, tags: list[str], gently: bool, fate: str) -> None:
        self.batch.tracker.cancel(tags, gently, fate)

    async def status(self) -> StatusReport:
        await self._ready.wait()
        tracker = self.batch.tracker
        before = dict(self._progress)
        while not tracker.changed.is_set() and self._progress == before:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(tracker.changed.wait(), 0.5 if tracker.attempts else 5)
        trouble = tracker.trouble
        return StatusReport(
            updates=tracker.take_updates(),
            trouble=(trouble.code, str(trouble)) if trouble else None,
            transfers=[(name, *moved) for name, moved in self._progress.items()],
        )

    async def fetch(self, fetch: Fetch) -> Delivery:
        return await self.batch.fetcher.fetch(fetch, await self.batch.tracker.state_file(fetch["tag"]))

    async def peek(self, tag: str, stream: str, offset: int) -> str:
        runs = (await self.batch.tracker.state_file(tag)).runs
        (data,) = await self._folder.read([(f"attempts/{tag}/run.{runs}/{stream}", offset, PEEK_BYTES)])
        return base64.b64encode(data).decode()

    async def discard(self, tags: list[str]) -> None:
        await self.batch.tracker.discard(tags)

    async def sweep(self, linger: float) -> None:
        await self.batch.site.cache.sweep(linger)
        await self.batch.site.credentials.store()  # an earlier helper may have left some

    async def delegate(self, credentials: dict[str, str | None]) -> None:
        self.batch.site.credentials.want(credentials)

    async def tunnel(self, **arguments: Any) -> None:
        await self._pool.tunnel(**arguments)

    async def files(self, **arguments: Any) -> dict[str, int]:
        return await self._pool.files(**arguments)

    async def read(self, ranges: list[Range]) -> list[str]:
        return await self._pool.read(ranges)

    async def userfiles(self, **arguments: Any) -> dict[str, Any]:
        return await UserFiles(self.connection).perform(**arguments)

    def _follow(self, name: str, attempts: list[Tracked]) -> None:
        if self._batch:
            return
        settings = dict(self._settings["settings"])
        grace = settings.pop("grace", DIALECTS[name].grace)
        if unknown := settings.keys() - DIALECTS[name].defaults.keys():
            known = ", ".join(["grace", *DIALECTS[name].defaults])
            raise Failure(f"{name} has no setting {min(unknown)!r}; it has {known}", Code.DENIED)
        dialect = DIALECTS[name](settings)
        site = ShellSite(self._folder, WithBacklog(dialect, self._folder.word), self._progress)
        tracker = Tracker(site, grace, attempts)
        following = asyncio.create_task(tracker.run())
        following.add_done_callback(_die)
        fetcher = OutputFetcher(self._folder, self._progress, grace)
        self._batch = _BatchParts(dialect, site, tracker, Submitter(site, tracker), fetcher, following)
        self._ready.set()


def _json_command(method: Callable[..., Awaitable[Any]]) -> GahpCommand:
    async def run(payload: str) -> list[str]:
        return [json.dumps(await method(**json.loads(payload)), separators=(",", ":"))]

    return GahpCommand(run, arguments=1)


def _die(task: asyncio.Task[None]) -> None:
    """A helper that no longer follows its jobs must end, so that the manager starts another."""
    if not task.cancelled():
        log.critical("stopped following the site", exc_info=task.exception())
        os._exit(70)
