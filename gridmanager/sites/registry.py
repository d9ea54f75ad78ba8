"""The sites that there are: those in the configuration, this computer, and those that jobs name in full."""

from __future__ import annotations

import asyncio
import base64
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from gahp.gateways import resource_of, site_name
from gahp.server import Failure
from glidein.attach import Attach
from glidein.chirp import OUTBOX
from gridmanager.config.remote import RemoteConfig
from gridmanager.config.sites import SiteConfig, is_resource, site_table
from gridmanager.errors import UserError
from gridmanager.jobs.credentials import JobCredential
from gridmanager.jobs.events import Order, Record
from gridmanager.jobs.growth import Ceilings
from gridmanager.jobs.job import FOR_SITES, LOCAL, Job
from gridmanager.places import Channel, Place
from gridmanager.queue.queue import Change
from gridmanager.sites.ceilings import ceilings
from gridmanager.sites.context import SiteContext
from gridmanager.sites.driver import Driver
from gridmanager.sites.eligibility import Eligibility
from gridmanager.sites.terminals import SiteChannel


class Sites(Place):
    def __init__(self, context: SiteContext) -> None:
        self.configured: Mapping[str, SiteConfig] = {}
        self.inner: set[str] = set()
        """The parts of the manager, such as `(data)`, that jobs were submitted for since it started."""
        self.remote = RemoteConfig()
        self._context = context
        self._queue = context.queue
        self._drivers: dict[str, Driver] = {}
        self.eligibility = Eligibility(self.candidates, context.queue.clock)
        context.credential_monitor.listeners.append(self._renew)

    def __iter__(self) -> Iterator[Driver]:
        return iter(list(self._drivers.values()))

    def configure(self, configured: Mapping[str, SiteConfig]) -> None:
        self.configured = configured
        workdir = str(self._context.home.state / "site")
        local = SiteConfig.read({"batch": "fork", "trusted": True, "workdir": workdir})
        wanted = {LOCAL: local, **configured}
        if LOCAL in configured:
            own = {key.lower(): value for key, value in configured[LOCAL].table.items()}
            wanted[LOCAL] = SiteConfig.read({**local.table, **own})
        for name, config in wanted.items():
            if (driver := self._drivers.get(name)) is None:
                self.make(name, config)
            elif driver.config.table != config.table:
                driver.configure(config)
        # A site that left the file while it had attempts is still followed, with the settings it had.
        for name, placed in list(self._queue.placed.items()):
            if placed and name not in self._drivers and (stored := self._queue.recall(f"site:{name}")):
                self.make(name, SiteConfig.read(stored["table"]))
        for name in set(self._queue.store.discards().values()):
            self.find(name)

    def open_to_all(self) -> list[Driver]:
        """Where a job may go if it names no site. This computer may be a login node, so it comes last."""
        return [self._drivers[name] for name in self.configured if name != LOCAL] or [self._drivers[LOCAL]]

    def open_to(self, job: Job) -> list[Driver]:
        """The same, for this job and its owner."""
        drivers = [self._drivers[name] for name in self.others(job.cluster.remote_user)]
        return drivers or [self._drivers[LOCAL]] * (self.permits(job, LOCAL) and not job.flag(FOR_SITES))

    def candidates(self, job: Job) -> list[Driver]:
        """The one that the job names, or else those that are open to it."""
        if site := job.text("GridSite"):
            return [driver] if (driver := self.find(site)) and self.permits(job, site) else []
        return self.open_to(job)

    def ceilings(self, job: Job) -> Ceilings:
        """The most memory and time that the job can be given."""
        return ceilings(job, self.candidates(job))

    def others(self, user: str | None) -> list[str]:
        """A user's sites but for this computer. The operator keeps away from other people's accounts."""
        names = (name for name in self.configured if name != LOCAL)
        if user is None:
            return [name for name in names if name not in self.remote.reserved]
        return [name for name in names if name in self.remote.grants(user).sites]

    def permits(self, job: Job, site: str) -> bool:
        """A remote user's program runs only where the operator has chosen."""
        return (user := job.cluster.remote_user) is None or site in self.remote.grants(user).sites

    def get(self, name: str) -> Driver | None:
        """Any site that has a driver now, even if it has left the configuration."""
        return self._drivers.get(name)

    def find(self, name: str) -> Driver | None:
        """A site that takes new jobs. One that is named by its `grid_resource` needs no configuration."""
        if is_resource(name) and name not in self._drivers:
            self.make(name, SiteConfig.read(site_table(resource_of(name))))
        return self._drivers[name] if name in (LOCAL, *self.configured) or is_resource(name) else None

    def named(self, name: str) -> Driver:
        """Any site that a user can ask about."""
        if driver := self._drivers.get(name) or self.find(name):
            return driver
        known = ", ".join(dict.fromkeys([*self.configured, LOCAL]))
        raise UserError(
            f"there is no site {name!r}; you have {known}. Add one with `grid site add NAME HOST`"
        )

    def for_resource(self, resource: str) -> Driver:
        """The site that a `grid_resource` means. Its host may be the name or the host of an added site."""
        table = site_table(resource)
        try:
            wanted = SiteConfig.read(table)
        except ValueError as error:
            raise UserError(f"grid_resource {resource!r}: {error}") from None
        if wanted.gateway:
            added = (name for name, config in self.configured.items() if config.gateway == wanted.gateway)
            return self.named(next(added, site_name(wanted.gateway)))
        for name in (name for name, config in self.configured.items() if not config.gateway):
            driver = self._drivers[name]
            host = driver.config.host
            names = (name, host, host.rpartition("@")[2]) if host else (name, None)
            if wanted.host in names and driver.batch in (wanted.batch, None):
                return driver
        if table == {"batch": "fork"}:
            return self._drivers[LOCAL]
        return self.named(" ".join(["batch", *table.values()]))

    def try_out(self, name: str, config: SiteConfig) -> Driver:
        """A driver for a site that is not in the configuration yet, and so gets no jobs."""
        if driver := self._drivers.get(name):
            driver.configure(config)
        return driver or self.make(name, config)

    def make(self, name: str, config: SiteConfig) -> Driver:
        driver = self._drivers[name] = Driver(name, config, self._context)
        driver.start()
        return driver

    async def drop(self, driver: Driver) -> None:
        self._drivers.pop(driver.name, None)
        await driver.stop()
        driver.forget()

    async def stop(self) -> None:
        await self.eligibility.stop()
        for driver in self:
            await driver.stop()

    def perform(self, changes: list[Change]) -> None:
        orders: defaultdict[str, list[Order]] = defaultdict(list)
        recorded: defaultdict[str, list[str]] = defaultdict(list)
        for change in changes:
            for effect in change.effects:
                if isinstance(effect, Order):
                    orders[effect.attempt.site].append(effect)
                elif isinstance(effect, Record) and effect.kind == "queued" and change.after.attempt:
                    recorded[change.after.attempt.site].append(change.after.attempt.tag)
        for name, theirs in orders.items():
            if driver := self._drivers.get(name):
                driver.perform(theirs)
        for name, tags in recorded.items():
            if (driver := self._drivers.get(name)) and driver.session:
                driver.session.confirm(tags)

    async def peek(self, job: Job, stream: str, offset: int) -> bytes | None:
        assert job.attempt
        tag, placed = job.attempt.tag, self._queue.placed[job.attempt.site]
        try:
            data = await self.named(job.attempt.site).call("PEEK", tag=tag, stream=stream, offset=offset)
        except Failure:
            if tag in placed:
                raise
        return base64.b64decode(data) if tag in placed else None  # its sandbox may have gone meanwhile

    async def excerpt(self, job: Job, stream: str, offset: int) -> bytes | None:
        """It comes by way of a file, as the helper's lines are slow to carry much."""
        assert job.attempt
        tag, driver = job.attempt.tag, self.named(job.attempt.site)
        placed = self._queue.placed[job.attempt.site]
        if driver.config.gateway:
            return await self.peek(job, stream, offset)
        with tempfile.TemporaryDirectory(
            prefix="arriving-", dir=self._context.home.spool, ignore_cleanup_errors=True
        ) as folder:
            await driver.call("EXCERPT", tag=tag, stream=stream, offset=offset, path=f"{folder}/part")
            data = await asyncio.to_thread(Path(folder, "part").read_bytes)
        return data if tag in placed else None

    async def exchange(self, site: str, name: str, inboxes: dict[str, str]) -> Mapping[str, str]:
        driver, placed = self._drivers.get(site), self._queue.placed[site]
        if driver is None or driver.config.gateway or driver.condition[0] not in ("ready", "set aside"):
            return {}
        attempts = (job.attempt for tag in inboxes if (job := placed.get(tag)) and job.attempt)
        files = [f"{a.tag}/{name}" if name == OUTBOX else f"{a.tag}/run.{a.runs}/{name}" for a in attempts]
        return dict.fromkeys(inboxes, "") | dict(await driver.call("EXCHANGE", files=files, inboxes=inboxes))

    async def attach(self, job: Job, wanted: Attach) -> Channel:
        assert job.attempt
        return await SiteChannel.open(self.named(job.attempt.site), job, wanted)

    def _renew(self, use: JobCredential) -> None:
        for driver in self:
            if driver.session:
                driver.session.credentials.renewed(use)
