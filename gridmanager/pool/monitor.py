"""Looks after glide-ins from start to end: keeps their links open, and accounts for their attempts.

An attempt is taken from a startd only on evidence: the startd's own word, the end of its batch job or
process, or a lease that ran out a margin ago.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import logging
from collections.abc import Callable

from gahp.server import Failure
from glidein.machine import VACATE_SECONDS
from glidein.status import Cause
from gridmanager.config.pool import PoolConfig
from gridmanager.errors import UserError
from gridmanager.jobs.events import Gone, Record, Remove
from gridmanager.jobs.job import ACTIVE, FINISHED, STOPPING, Job, State
from gridmanager.jobs.launch import checkpointing
from gridmanager.pool.collector import Collector
from gridmanager.pool.dispatch import lease_of
from gridmanager.pool.factory import Factory
from gridmanager.pool.folderlink import FolderLink
from gridmanager.pool.listener import LinkListener
from gridmanager.pool.registry import Glidein, GlideinRegistry
from gridmanager.pool.results import Results
from gridmanager.pool.worker import Worker
from gridmanager.queue.queue import Change, Queue
from gridmanager.queue.timeline import RECOVERED
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites
from gridmanager.tasks import Tasks, pause

log = logging.getLogger(__name__)

SILENCE_SECONDS = 120
FOLDER_SECONDS = (0.05, 5.0)
"""The site's folder is read after a tenth of the time since a folder link last moved, within these bounds."""
TUNNEL_SECONDS = 5
LOOK_SECONDS = 5
"""When a lease has run out, the site's folder gets this long to show a saved result."""
GRACE_SECONDS = 90
"""For results that a killed startd saved to show through NFS. The site's `grace` setting overrides it."""


class GlideinMonitor:
    def __init__(
        self,
        queue: Queue,
        sites: Sites,
        registry: GlideinRegistry,
        collector: Collector,
        results: Results,
        factory: Factory,
        listener: LinkListener,
        config: Callable[[], PoolConfig],
        ended: Callable[[Glidein, Job | None], None],
        tick: Callable[[], bool],
    ) -> None:
        """`tick` is called each second while there are glide-ins, or for as long as it returns True."""
        self.tasks = Tasks()
        self.wake = asyncio.Event()
        self.dormant = False
        self.troubles: dict[str, str] = {}
        """Why a site's glide-ins, or those of a link, cannot connect."""
        self._queue = queue
        self._sites = sites
        self._registry = registry
        self._collector = collector
        self._results = results
        self._factory = factory
        self._listener = listener
        self._config = config
        self._ended = ended
        self._tick = tick
        self._folder_links: dict[str, FolderLink] = {}
        self._busy: set[object] = set()
        """The glide-ins and startds for which a task is under way."""
        queue.listeners.append(self._notice)

    async def run(self) -> None:
        last = self._queue.clock()
        while True:
            if (now := self._queue.clock()) > last + 30:  # this computer slept, and has heard nobody
                for worker in self._collector.workers.values():
                    worker.heard = now
            last = now
            await self._open_listeners()
            for glidein in self._registry:
                self._look_after(glidein)
            for worker in list(self._collector.workers.values()):
                self._check_leases(worker)
            self.dormant = not self._tick() and not any(self._registry)
            await pause(self.wake, None if self.dormant else 1)

    def end(self, glidein: Glidein) -> None:
        """Revoke its secret."""
        if glidein.ended is None:
            glidein.ended = self._queue.clock()
            self._registry.save(glidein)
            self._ended(glidein, self._queue.get(glidein.job) if glidein.kind == "batch" else None)
            self.wake.set()

    def _notice(self, changes: list[Change]) -> None:
        for _, job, effects in changes:
            if not job.id.is_glidein:
                continue
            self.wake.set()
            # A glide-in has one life. If it is evicted, provisioning decides whether another is needed.
            evicted = any(isinstance(effect, Record) and effect.kind == "evicted" for effect in effects)
            if evicted and (current := self._queue.get(job.id)):
                self._queue.apply(current, Remove(current.text("HoldReason") or "it was evicted"))

    async def _open_listeners(self) -> None:
        links = {glidein.spec.link for glidein in self._registry.live()}
        for link in links:
            try:
                await self._listener.open(link, self._config())
                self.troubles.pop(link, None)
            except UserError as error:
                self.troubles[link] = str(error)
        if "tls" not in links:
            self._listener.close("tls")

    def _look_after(self, glidein: Glidein) -> None:
        if glidein.kind == "batch":
            job = self._queue.get(glidein.job)
            if job and job.state is State.HELD:
                job = self._queue.apply(job, Remove(job.text("HoldReason")))
            if job is None or job.state in FINISHED:
                self.end(glidein)
            if glidein.site not in self._folder_links and (driver := self._sites.get(glidein.site)):
                self._folder_links[glidein.site] = FolderLink(driver, self._collector.serve, self.tasks)
                self.tasks.keep(lambda: self._keep_links(driver))
        elif self._is_over(glidein):
            self.end(glidein)
        if glidein.ended is not None and glidein not in self._busy:
            self._busy.add(glidein)
            self.tasks.start(self._settle(glidein)).add_done_callback(lambda _: self._busy.discard(glidein))

    def _is_over(self, glidein: Glidein) -> bool:
        if glidein.kind == "local":
            return not self._factory.is_running(glidein)
        return glidein.draining and not any(map(self._attempts, self._collector.of(glidein)))

    def _attempts(self, worker: Worker) -> list[Job]:
        return [job for job in self._queue.placed[worker.name].values() if job.state in ACTIVE | STOPPING]

    async def _settle(self, glidein: Glidein) -> None:
        """Take in what an ended glide-in left, evict the rest, and forget it."""
        collector, driver = self._collector, self._sites.get(glidein.site)
        assert glidein.ended is not None
        if glidein.kind == "invited":  # its computers may still run, so only their word or leases count
            for worker in collector.of(glidein):
                worker.send({"op": "leave"})
            if any(worker.sender or self._attempts(worker) for worker in collector.of(glidein)):
                return
        try:
            recovered = glidein.created < self._queue.recall(RECOVERED, 0)  # it may have had more attempts
            if recovered or any(map(self._attempts, collector.of(glidein))):
                await self._take_leftovers(glidein)
            grace = (
                driver.config.settings.get("grace", GRACE_SECONDS) if driver and driver.batch != "fork" else 0
            )
            waiting = self._queue.clock() < glidein.ended + grace and glidein.kind == "batch"
            if any(w.undelivered or (waiting and self._attempts(w)) for w in collector.of(glidein)):
                await asyncio.sleep(3)
                return
            for worker in collector.of(glidein):
                if worker.sender:
                    worker.sender.close()
                await collector.write_off(worker, "its glide-in ended with no word")
            self._queue.commit()
            if glidein.kind == "batch" and driver:
                await self._folder_links[glidein.site].remove(f"pool/{glidein.name}")
            self._factory.tidy(glidein)
        except (Failure, OSError, UserError) as error:
            log.info("cannot settle %s yet: %s", glidein.name, error)
            await asyncio.sleep(5)

    async def _take_leftovers(self, glidein: Glidein) -> None:
        collector = self._collector
        for worker in collector.of(glidein):
            worker.undelivered = False
        if source := self._factory if glidein.kind == "local" else self._folder_links.get(glidein.site):
            async for id, reader in await source.results(glidein.name):
                with self._results.replaying():
                    await collector.replay(collector.worker(glidein, id), reader)
        for worker in collector.of(glidein):
            await self._results.settled(worker)

    def _check_leases(self, worker: Worker) -> None:
        silence = self._queue.clock() - worker.heard
        if silence > SILENCE_SECONDS:  # a dead link takes long to close, and no job must be sent down it
            self._collector.disconnect(worker)
        if silence < 5 or worker in self._busy:
            return
        if not worker.sender and not self._queue.placed[worker.name]:
            self._collector.forget(worker)
        elif any(silence > _expiry(job, worker) for job in self._attempts(worker)):
            self._busy.add(worker)
            self.tasks.start(self._expire(worker)).add_done_callback(lambda _: self._busy.discard(worker))

    async def _expire(self, worker: Worker) -> None:
        heard, ad = worker.heard, worker.ad
        self._collector.disconnect(worker)
        looking, progress = self.tasks.start(self._look_for_results(worker.glidein)), None
        # A site that does not answer must not keep the job from running elsewhere.
        while not looking.done() and progress != worker.heard and worker.sender is None:
            progress = worker.heard
            await asyncio.wait([looking], timeout=LOOK_SECONDS)
        looking.cancel()
        await self._results.settled(worker)
        if worker.ad is ad:  # each new link brings a new ad; what it saved is no sign of life
            worker.heard = heard
        for job in self._attempts(worker):
            if job.attempt and self._queue.clock() - worker.heard > _expiry(job, worker):
                self._queue.apply(
                    job, Gone(job.attempt.tag, cause=Cause.EVICTED, detail="its lease ran out", runs=1)
                )

    async def _look_for_results(self, glidein: Glidein) -> None:
        with contextlib.suppress(Failure, OSError):
            await self._take_leftovers(glidein)

    async def _keep_links(self, driver: Driver) -> None:
        """While a site has glide-ins: keep its tunnel up, and carry its folder links."""
        folder_link, clock = self._folder_links[driver.name], self._queue.clock
        moved, tunnelled, restarted = clock(), 0.0, clock()
        while glideins := [one for one in self._registry if one.site == driver.name and one.kind == "batch"]:
            live = [one for one in glideins if one.ended is None]
            linked = {worker.glidein for worker in self._collector.workers.values() if worker.sender}
            running = [
                one for one in live if (job := self._queue.get(one.job)) and job.state not in _NOT_STARTED
            ]
            missing = [one for one in running if one not in linked]
            try:
                tunnels = [one for one in live if one.spec.link == "tunnel" and driver.python]
                if tunnels and clock() > tunnelled + (TUNNEL_SECONDS if missing else 60):
                    tunnelled = clock()
                    restart = bool(missing) and clock() > restarted + 60
                    restarted = clock() if restart or not missing else restarted
                    await self._open_tunnel(driver, restart)
                by_folder = {one.name for one in missing if one.spec.link != "tls"} | {
                    n for n, _ in folder_link.streams
                }
                by_folder |= {one.name for one in running if one.spec.link == "folder"}
                if by_folder and await folder_link.exchange(by_folder):
                    moved = clock()
            except Failure as failure:
                log.debug("%s: %s", driver.name, failure)
                await asyncio.sleep(2)
            shortest, longest = FOLDER_SECONDS
            await asyncio.sleep(shortest)
            await pause(folder_link.wake, min((clock() - moved) / 10, longest if folder_link.streams else 1))
        del self._folder_links[driver.name]
        self.troubles.pop(driver.name, None)
        with contextlib.suppress(Failure):
            await folder_link.remove("pool/tunnel", "pool/nodes", "pool/glidein.pyz")

    async def _open_tunnel(self, driver: Driver, restart: bool) -> None:
        try:
            await self._listener.open("tunnel", self._config())
            await driver.call(
                "TUNNEL",
                path=str(self._listener.paths["tunnel"]),
                python=driver.python,
                program=base64.b64encode(self._factory.program().read_bytes()).decode(),
                address=driver.config.relay_address or "",
                restart=restart,
            )
            self.troubles.pop(driver.name, None)
        except (Failure, UserError) as error:
            self.troubles[driver.name] = f"no tunnel, so its glide-ins use the site's folder: {error}"


_NOT_STARTED = (State.IDLE, State.SUBMITTING, State.QUEUED)


def _expiry(job: Job, worker: Worker) -> float:
    """The margin covers the time that the startd takes to stop the job, and clocks that differ in speed."""
    return 1.05 * lease_of(job, worker) + 8 + (VACATE_SECONDS if checkpointing(job) else 0)
