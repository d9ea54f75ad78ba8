"""The manager's parts, put together."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from gahp.store import Store
from glidein import files
from gridmanager.config import Config
from gridmanager.delegation.monitor import CredentialMonitor
from gridmanager.errors import StorageError, UserError
from gridmanager.home import Home
from gridmanager.intake.dependencies import DependencyRule
from gridmanager.intake.sitepaths import note_data_site
from gridmanager.intake.submission import Submissions
from gridmanager.jobs.job import Job
from gridmanager.jobs.placename import PlaceKind
from gridmanager.places import PlaceRouter
from gridmanager.pool.pool import Pool
from gridmanager.queue.database import Database
from gridmanager.queue.eventlog import UserLogs
from gridmanager.queue.queue import Queue
from gridmanager.sandbox.activity import ActivityWatcher
from gridmanager.sandbox.checkpoints import Checkpoints
from gridmanager.sandbox.environments import Environments
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sandbox.snapshots import Snapshots
from gridmanager.sandbox.spools import Spools
from gridmanager.sandbox.streaming import Streamer
from gridmanager.scheduling.ahead import Ahead
from gridmanager.scheduling.ancestors import Ancestors
from gridmanager.scheduling.blackholes import BlackHoleDetector
from gridmanager.scheduling.broker import Broker
from gridmanager.scheduling.dependencies import Dependencies
from gridmanager.scheduling.handover import Handover
from gridmanager.scheduling.periodic import Periodic
from gridmanager.sites.context import SiteContext
from gridmanager.sites.kept import KeptIndex
from gridmanager.sites.registry import Sites
from gridmanager.tasks import Tasks

log = logging.getLogger(__name__)

CONFIG_SECONDS = 2


class Manager:
    def __init__(self, home: Home, database: Database) -> None:
        self.home = home
        self._version = files.version(home.config)
        self.config = Config.read(home.config)
        home.spool.mkdir(exist_ok=True)
        self.store = Store(home.store)
        self.queue = Queue(database)
        self.credential_monitor = CredentialMonitor(self.queue, lambda: self.config.credentials.lifetime)
        self.spools = Spools(home.spool)
        self.quota = SpoolQuota(
            self.queue, self.spools, lambda user: self.config.remote.grants(user).max_spool
        )
        self.places = PlaceRouter()
        self.sites = Sites(
            SiteContext(
                self.queue,
                home,
                self.store,
                self.quota,
                self.credential_monitor,
                self.places.changed,
                self._elsewhere,
                lambda job: self.sites.ceilings(job),
            )
        )
        self.broker = Broker(self.queue, self.sites, self.places, self.quota)
        self.black_holes = BlackHoleDetector(self.queue, self.sites, self.broker)
        self.kept = KeptIndex(self.queue, self.sites, self.store, self.quota)
        self.snapshots = Snapshots(self.store, self.queue, lambda: self.config.store)
        self.environments = Environments(home.spool, self.queue, lambda: self.config.store.keep)
        self.submissions = Submissions(
            self.queue, self.sites, self.credential_monitor, self.spools, self.snapshots, self.environments
        )
        self.logs = UserLogs(self.queue)
        self.notes: list[Callable[[], list[str]]] = []
        """What the extras want the operator to know, below the queue."""
        self.waits: list[Callable[[int], bool]] = []
        """For each wait that is under way, whether it covers a cluster."""
        self.tasks = Tasks()
        ancestors = Ancestors(self.queue)
        handover = Handover(self.queue, self.store, self.snapshots, self.kept, self.tasks)
        self.dependencies = Dependencies(self.queue, ancestors, handover)
        self.ahead = Ahead(self.queue, self.sites, self.broker, self.dependencies, self.snapshots)
        self.submissions.rules.append(DependencyRule(ancestors, handover.logs))
        self.submissions.rules.append(note_data_site)
        self.waits.append(self.dependencies.needs)
        self.reconfigured: list[Callable[[], None]] = []
        self.finishing: list[Callable[[], Awaitable[None]]] = []
        """Called after the last commit."""
        self._reading: asyncio.Task[None] | None = None
        self._configure()
        self.pool = Pool(
            self.queue,
            home,
            self.store,
            self.quota,
            self.sites,
            self.broker,
            self.credential_monitor,
            lambda: self.config.pool,
        )
        self.places.register(PlaceKind.SITE, self.sites)
        self.places.register(PlaceKind.POOL, self.pool)
        self.queue.listeners.append(Checkpoints(self.store).follow)
        self.queue.listeners.append(self.places.route)  # after those that may stop a job from being sent
        for work in (self.broker.run, self.logs.run, Periodic(self.queue).run, self._follow_config):
            self.tasks.keep(work)
        self.tasks.keep(self.snapshots.collector.run)
        self.tasks.keep(self.environments.run)
        self.tasks.keep(self.ahead.run)
        self.tasks.keep(self.kept.free_spent)
        self.tasks.keep(self.dependencies.run)
        self.activity = ActivityWatcher(self.queue, self.places.exchange)
        self.tasks.keep(self.activity.run)
        self.notes.append(self.activity.notes)
        self.tasks.keep(Streamer(self.queue, self.store, self.quota, self.places.peek).run)

    def is_awaited(self, cluster: int) -> bool:
        return any(covers(cluster) for covers in self.waits)

    async def reload(self) -> None:
        """Follow the configuration file if it has changed. If it is wrong, raise and go on as before."""
        while (version := files.version(self.home.config)) != self._version:
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._read_config(version))
            await asyncio.shield(self._reading)

    async def _read_config(self, version: object) -> None:
        """The file may name a program, for which the jobs must not wait."""
        self.config = await asyncio.to_thread(Config.read, self.home.config)
        self._version = version
        self._configure()

    async def stop(self) -> None:
        await self.tasks.stop()
        await self.credential_monitor.tasks.stop()
        await self.pool.stop()
        await self.black_holes.tasks.stop()
        await self.sites.stop()
        with contextlib.suppress(StorageError):  # nothing has acted on what is not committed
            self.queue.commit()
        for finish in self.finishing:
            await finish()
        self.queue.store.database.close()

    async def _follow_config(self) -> None:
        """A change counts once it has lasted, because an editor may empty the file before it writes it."""
        seen = tried = self._version
        while True:
            await asyncio.sleep(CONFIG_SECONDS)
            try:
                before, seen = seen, files.version(self.home.config)
                if before == seen != tried:
                    tried = seen
                    await self.reload()
            except UserError as error:
                log.warning("%s; going on with the earlier settings", error)

    def _elsewhere(self, job: Job, site: str) -> list[str]:
        return self.broker.elsewhere(job, site)

    def _configure(self) -> None:
        self.sites.remote = self.config.remote
        self.sites.configure(self.config.sites)
        self.broker.backlogs.limits = self.config.pool.limits
        self.broker.wake()
        for follow in self.reconfigured:
            follow()
