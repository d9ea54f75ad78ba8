"""gridmanager's own GAHP commands, for one site. `gahp.messages` describes them."""

from __future__ import annotations

import asyncio
import base64
import json
import os
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from backends.backlog.listing import WithBacklog
from backends.batch.shellsite import ShellSite
from backends.batch.submitter import Submitter
from backends.batch.terminals import Terminals
from backends.batch.tracker import Tracker
from backends.dialects import DIALECTS, load
from backends.dialects.base import Dialect
from backends.dialects.parked import WithParked
from backends.dialects.process import Processes
from backends.errors import checked_settings, writing_in
from backends.files.claim import Claim
from backends.files.folder import Folder
from backends.files.kept import KeptFolder
from backends.files.outputs import OutputFetcher
from backends.files.pool import PoolFolder
from backends.files.retention import Retention
from backends.files.store import SiteStore
from backends.files.upload import Progress
from backends.files.userfiles import UserFiles
from backends.following import start_vital, wait_at_most
from backends.runner.statefile import StateFile
from backends.shell import probe
from backends.shell.connection import SiteConnection
from backends.shell.environment import LoginEnvironment
from backends.shell.login import InteractiveLogin
from backends.shell.lookup import look_up
from backends.transports import transport_for
from gahp.messages import (
    Challenge,
    Delivery,
    Fetch,
    LookupAnswer,
    SiteRecords,
    SiteSettings,
    StatusReport,
    StoreBudget,
    Tracked,
)
from gahp.server import Failure, GahpCommand
from gahp.store import Store
from glidein.chirp import LONGEST_MAIL
from glidein.messages import KeptOutputs
from glidein.peek import PEEK_BYTES
from glidein.plan import Launch

if TYPE_CHECKING:
    from backends.gateways.service import GatewayService


_COMMANDS = """
open probe ping login submit commit cancel status fetch peek excerpt discard sweep delegate tunnel files read
userfiles keep recover free locate checkpoint mark marks records lookup word
exchange holds stock attach send receive detach
"""


class SiteService:
    """Passes each command GRID_NAME to the method `name` of the service that GRID_OPEN chose."""

    def __init__(self) -> None:
        self._site: _BatchService | GatewayService | None = None

    def commands(self) -> dict[str, GahpCommand]:
        return {
            f"GRID_{name.upper()}": GahpCommand(partial(self._run, name), 1) for name in _COMMANDS.split()
        }

    async def open(self, site: SiteSettings, attempts: list[Tracked]) -> None:
        if "gateway" in site:
            from backends.gateways.service import GatewayService  # it imports cryptography, which is slow

            self._site = GatewayService(
                site["gateway"], site["settings"], attempts, Store(Path(site["store"]))
            )
        else:
            self._site = _BatchService(site, attempts)

    async def close(self) -> None:
        if self._site:
            await self._site.close()

    async def _run(self, name: str, payload: str) -> list[str]:
        if (service := self if name == "open" else self._site) is None:
            raise Failure("GRID_OPEN must come first")
        if (method := getattr(service, name, None)) is None:
            raise Failure(f"this kind of site has no use for GRID_{name.upper()}")
        return [json.dumps(await method(**json.loads(payload)), separators=(",", ":"))]


class _BatchParts(NamedTuple):
    """The parts that need to know the batch system."""

    dialect: Dialect
    site: ShellSite
    tracker: Tracker
    submitter: Submitter
    fetcher: OutputFetcher
    kept: KeptFolder


class _BatchService:
    def __init__(self, site: SiteSettings, attempts: list[Tracked]) -> None:
        load(site["batch"])
        os.environ.update(site["environment"])
        profile = probe.profile_for(DIALECTS.get(site["batch"] or ""), site["setup"])
        self.connection = SiteConnection(transport_for(site), profile)
        self._settings, self._remote = site["settings"], bool(site["host"])
        self._claim = Claim(site["history"]) if "history" in site else None
        self._folder = Folder(self.connection, site["folder"], site["generation"], self._claim)
        self.marks = self._folder.marks
        self._batch: _BatchParts | None = None
        self._login: InteractiveLogin | None = None
        self._environment: LoginEnvironment | None = None
        self._progress: Progress = {}
        self._store = SiteStore(
            self._folder, self._progress, Store(Path(site["store"])), lambda: self.batch.tracker
        )
        self._python: str | None = None
        self._machine: dict[str, Any] = {}
        self._ready = asyncio.Event()
        pool = PoolFolder(self._folder)
        self.tunnel, self.files, self.read = pool.tunnel, pool.files, pool.read
        shells = Terminals(self._folder, lambda: (self.batch.dialect, self.batch.tracker))
        self.attach, self.detach = shells.attach, shells.detach
        self.send, self.receive = shells.send, shells.receive
        self.userfiles = UserFiles(self.connection).perform
        self.close, self.stock = self.connection.close, self._store.stock
        if site["batch"]:
            self._follow(site["batch"], attempts)

    @property
    def batch(self) -> _BatchParts:
        if self._batch is None:
            raise Failure("the site has not been probed")
        return self._batch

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
            await probe.check_execution(self.connection, self._folder.word)
        return facts

    async def lookup(self, modules: list[list[str]], paths: list[str], projects: bool) -> LookupAnswer:
        if self._batch is None:
            await self.probe(thorough=False)
        return await look_up(self.connection, self._environment, self.batch.dialect, modules, paths, projects)

    async def word(self, request: dict[str, Any], count: int) -> str:
        try:
            return self.batch.site.wording(request, count)
        except ValueError as error:
            raise Failure(str(error)) from None

    async def ping(self) -> None:
        await self.connection.run("true")

    async def login(self, answers: list[str] | None, environment: dict[str, str]) -> Challenge | None:
        if answers is None or self._login is None:
            if self._login:
                self._login.abandon()
            os.environ.update(environment)  # the agent that the manager inherited may be long gone
            self._login = InteractiveLogin(self.connection)
        challenge = await self._login.step(answers)
        if challenge is None and self._batch:
            self._batch.tracker.wake()
        return challenge

    async def submit(self, launches: list[Launch], mark: str) -> None:
        await self.mark(mark)
        await self.batch.submitter.submit(launches)

    async def mark(self, mark: str) -> None:
        if self._claim:
            self._claim.mark = mark

    async def records(self) -> SiteRecords:
        listing = await self._folder.run("gm_all_states")
        states = (
            line.partition(" ") for line in listing.checked("read the queue's folder").text.splitlines()
        )
        tags = [tag for tag, _, name in states if StateFile.parse(name).state in ("ticket", "claim", "done")]
        attempts = [Tracked(tag=tag, batch_id=None) for tag in tags]
        return SiteRecords(attempts=attempts, cluster=self._claim.cluster if self._claim else 0)

    async def cancel(self, tags: list[str], gently: bool, fate: str) -> None:
        self.batch.tracker.cancel(tags, gently, fate)

    async def status(self) -> StatusReport:
        await self._ready.wait()
        tracker = self.batch.tracker
        before = dict(self._progress)
        while not (tracker.changed.is_set() or self._progress != before or self._refusal):
            await wait_at_most(tracker.changed, 0.5 if tracker.attempts or before else 5)
        if self._refusal:  # in place of the updates, which would send its jobs elsewhere
            raise self._refusal
        report = tracker.take_report(*((name, *moved) for name, moved in self._progress.items()))
        if tracker.nodes_submit is not None:
            report["nodes_submit"], tracker.nodes_submit = tracker.nodes_submit, None
        return report | {"holds": self._store.holds} if self._store.holds else report

    async def fetch(self, fetch: Fetch) -> Delivery:
        return await self.batch.fetcher.fetch(fetch, await self.batch.tracker.state_file(fetch["tag"]))

    async def checkpoint(self, tag: str, folder: str) -> Delivery:
        return await self.batch.fetcher.checkpoint(tag, Path(folder))

    async def keep(self, tag: str) -> None:
        await self.batch.kept.keep(tag, (await self.batch.tracker.state_file(tag)).runs)

    async def recover(
        self, tag: str, paths: list[str], folder: str, store: StoreBudget | None = None
    ) -> Delivery:
        return await self.batch.kept.fetch(tag, paths, Path(folder), store)

    async def free(self, tag: str, paths: list[str]) -> KeptOutputs | None:
        return await self.batch.kept.free(tag, paths)

    async def locate(self, paths: list[str]) -> tuple[str, dict[str, int | None]]:
        return await self._folder.absolute(), await self.batch.kept.sizes(paths) if paths else {}

    async def peek(self, tag: str, stream: str, offset: int) -> str:
        runs = (await self.batch.tracker.state_file(tag)).runs
        (data,) = await self._folder.read([(f"attempts/{tag}/run.{runs}/{stream}", offset, PEEK_BYTES)])
        return base64.b64encode(data).decode()

    async def excerpt(self, tag: str, stream: str, offset: int, path: str) -> None:
        """As `peek`, for as much as one request should carry, which goes to a file on this computer."""
        runs = (await self.batch.tracker.state_file(tag)).runs
        most = max(self._folder.connection.piece, PEEK_BYTES)
        (data,) = await self._folder.read(
            [(f"attempts/{tag}/run.{runs}/{stream}", offset, most)], transfer=True
        )
        with writing_in(Path(path).parent):
            await asyncio.to_thread(Path(path).write_bytes, data)

    async def exchange(self, files: list[str], inboxes: dict[str, str]) -> dict[str, str]:
        """A pattern makes an NFS client read the folder, and not recall that the file was absent."""
        patterns = " ".join(f"attempts/{shlex.quote(file[:-1])}[{file[-1]}]" for file in files)
        mail = "".join(f"{tag} {text}\n" for tag, text in inboxes.items() if text).encode()
        reply = await self._folder.run(f"gm_exchange {LONGEST_MAIL} {patterns}", mail)
        return dict(line.partition(" ")[::2] for line in reply.text.split("\n") if line)

    async def discard(self, tags: list[str]) -> None:
        await self.batch.tracker.discard(tags)

    async def sweep(self, budget: StoreBudget) -> tuple[int, int] | None:
        await self._store.sweep(budget)
        await self.batch.site.credentials.store()  # an earlier helper may have left some
        return self._store.holds

    async def holds(self, key: str) -> tuple[bool, str]:
        if not self._folder.path:
            await self.batch.tracker.fence()
        return await self._store.has(key), f"{self._folder.path}/store"

    async def delegate(self, credentials: dict[str, str | None]) -> None:
        self.batch.site.credentials.want(credentials)

    @property
    def _refusal(self) -> Failure | None:
        return self._claim.refusal if self._claim else None

    def _follow(self, name: str, attempts: list[Tracked]) -> None:
        if self._batch:
            return
        kind = DIALECTS[name]
        settings = checked_settings(name, self._settings, {"grace": kind.grace, **kind.defaults}, zero=True)
        grace, dialect = settings.pop("grace"), kind(settings)
        login = self._environment = (
            LoginEnvironment(self.connection) if self._remote or name != Processes.name else None
        )
        whole = cast(
            Dialect, WithBacklog(cast(Dialect, WithParked(dialect, self._folder.word)), self._folder.word)
        )
        site = ShellSite(self._folder, whole, self._store, login)
        tracker = Tracker(site, grace, attempts)
        start_vital(tracker.run())
        fetcher = OutputFetcher(self._folder, self._progress, grace, Retention(self._folder, self._store))
        self._batch = _BatchParts(
            dialect, site, tracker, Submitter(site, tracker), fetcher, KeptFolder(self._folder, fetcher)
        )
        self._ready.set()
