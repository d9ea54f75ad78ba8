"""The pool's parts, put together, and what follows when a startd joins, changes or ends."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from gahp.messages import StoreBudget
from gahp.store import Store
from glidein.attach import Attach
from glidein.plan import Launch
from glidein.status import Cause
from gridmanager.config.pool import PoolConfig
from gridmanager.config.sites import SiteConfig
from gridmanager.delegation.monitor import CredentialMonitor
from gridmanager.errors import UserError
from gridmanager.home import Home
from gridmanager.jobs import events
from gridmanager.jobs.growth import Ceilings
from gridmanager.jobs.job import LOCAL, Job, JobId, State
from gridmanager.jobs.launch import checkpointing
from gridmanager.jobs.placename import PlaceName
from gridmanager.places import Channel, Place
from gridmanager.pool.collector import Collector
from gridmanager.pool.dispatch import Dispatcher
from gridmanager.pool.factory import Factory
from gridmanager.pool.identity import PoolKey
from gridmanager.pool.listener import LinkListener
from gridmanager.pool.monitor import GlideinMonitor
from gridmanager.pool.parking import Parking
from gridmanager.pool.provisioner import Provisioner
from gridmanager.pool.registry import Glidein, GlideinRegistry, Spec
from gridmanager.pool.results import Results
from gridmanager.pool.suitability import Suitability, known_of
from gridmanager.pool.terminals import StartdChannel
from gridmanager.pool.worker import Worker
from gridmanager.queue.queue import Change, Queue
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.scheduling.broker import Broker
from gridmanager.scheduling.negotiator import Negotiator, poolable
from gridmanager.scheduling.pickup import pick_up
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites
from gridmanager.sites.routes import routed_launch
from gridmanager.tasks import Tasks

_NO_ROUTES = SiteConfig({})
_FAULTS_TO_DRAIN = 3
_LIFETIMES_TO_HOLD = 3
"""A job that outlasts this many whole glide-ins would go on spending allocations for ever."""


class Pool(Place):
    def __init__(
        self,
        queue: Queue,
        home: Home,
        store: Store,
        quota: SpoolQuota,
        sites: Sites,
        broker: Broker,
        credential_monitor: CredentialMonitor,
        config: Callable[[], PoolConfig],
    ) -> None:
        self._queue = queue
        self._home = home
        self._sites = sites
        self._broker = broker
        self._config = config
        self._tasks = tasks = Tasks()
        self._rules: object = None
        """All that the cached matches depend on, as it was at the last pass."""
        self._outlasted: Counter[JobId] = Counter()
        self._checkpoints: dict[JobId, str] = {}
        """The version of each job's checkpoint when it last outlasted a glide-in."""
        self._born = int(queue.clock())
        (home.state / "pool").mkdir(mode=0o700, exist_ok=True)
        for unfinished in home.spool.glob("arriving-*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        identity = PoolKey(home.state / "pool")
        self.registry = registry = GlideinRegistry(queue)
        self.results = results = Results(queue, home.spool, store, quota, tasks, self._ended, self._ceilings)
        results.pick_up = self._pick_up
        self.collector = collector = Collector(
            queue,
            registry,
            identity,
            results,
            self._joined,
            self._changed,
            partial(known_of, sites),
            self._budget,
        )
        self.negotiator = negotiator = Negotiator(queue, sites, broker, self._at_home, self._dedicate)
        self.suitability = Suitability(queue, home, sites, broker, registry, collector, negotiator)
        self.parking = Parking(queue, sites, broker, registry, negotiator, self.suitability, self.specs_at)
        self.dispatcher = Dispatcher(
            queue, collector, negotiator, results, credential_monitor, self._launch, tasks, store
        )
        self.listener = listener = LinkListener(queue, home.sockets(), identity, collector.serve, tasks)
        self.factory = factory = Factory(queue, home, registry, identity, listener)
        self.monitor = GlideinMonitor(
            queue, sites, registry, collector, results, factory, listener, config, self._retired, self._tick
        )
        self.provisioner = Provisioner(
            queue, sites, broker, registry, negotiator, self.suitability, self.launch
        )
        tasks.keep(self.monitor.run)

    async def stop(self) -> None:
        self.listener.close()
        await self.monitor.tasks.stop()
        await self._tasks.stop()

    def launch(self, driver: Driver, spec: Spec, plan: str | None = None) -> Glidein:
        glidein = self.factory.submit(driver, spec, self._config(), plan)
        self.monitor.wake.set()
        return glidein

    def notes(self) -> list[str]:
        """What keeps glide-ins from starting or joining."""
        backoffs = {
            site: why + f" (left alone for {seconds} s)" * bool(self.provisioner.plans)
            for site, (seconds, _, why) in self.provisioner.backoffs.items()
        }
        return [f"{place}: {why}" for place, why in (*backoffs.items(), *self.monitor.troubles.items())]

    def perform(self, changes: list[Change]) -> None:
        self.dispatcher.perform(changes)

    async def peek(self, job: Job, stream: str, offset: int) -> bytes:
        return await self.dispatcher.peek(job, stream, offset)

    async def exchange(self, site: str, name: str, inboxes: dict[str, str]) -> Mapping[str, str]:
        if not (worker := self.collector.workers.get(site)) or not worker.connected:
            return {}
        jobs = {tag: job for tag in inboxes if (job := self._queue.placed[site].get(tag))}
        peeks = (self.dispatcher.peek(jobs[tag], name, 0, inboxes[tag].encode()) for tag in jobs)
        return dict(zip(jobs, map(os.fsdecode, await asyncio.gather(*peeks)), strict=True))

    async def attach(self, job: Job, wanted: Attach) -> Channel:
        assert job.attempt
        return StartdChannel(self.collector.workers.get(job.attempt.site), job, wanted)

    def pick(self) -> bool:
        sites = [(id(driver.ad), list(driver.avoided)) for driver in self._sites]
        rules = (sites, list(self._sites.configured), self._sites.remote)
        if rules != self._rules or len(self.suitability.verdicts) > 100_000:
            self._rules = rules
            self.suitability.verdicts.clear()
            for worker in self.collector.workers.values():
                self._configure(worker)
                worker.ad.update(known_of(self._sites, worker.glidein))
                worker.matches.clear()
                self.negotiator.open[worker] = None
        complete = self.negotiator.negotiate()
        if self._queue.counters.autoclusters or self._local_fetches():
            self._start_local()
        if self.monitor.dormant and self._needed():
            self.monitor.wake.set()
        return complete

    def withholds(self, job: Job, site: str) -> bool:
        if not poolable(job):
            return False
        driver = self._sites.named(site)
        return site == LOCAL or any(
            self.suitability.suits(job, driver, spec) for spec in self.specs_at(driver, job)
        )

    def specs_at(self, driver: Driver, job: Job | None = None) -> set[Spec]:
        """Of the glide-ins that the site has, or would get: all, or those that serve this job's owner."""
        coming = self.provisioner.offers(driver, job)
        return self.registry.specs(driver.name, job) | ({coming} if coming else set())

    @property
    def local_spec(self) -> Spec:
        return Spec(cpus=self._sites.named(LOCAL).config.max_jobs, link="local")

    def _budget(self, glidein: Glidein) -> StoreBudget:
        driver = self._sites.find(glidein.site) if glidein.kind != "invited" else None
        return (driver.config if driver else _NO_ROUTES).store_budget

    def _at_home(self) -> list[Worker]:
        return [worker for glidein in self.registry.live(LOCAL) for worker in self.collector.of(glidein)]

    def _dedicate(self, job: Job, place: PlaceName) -> None:
        """A batch glide-in serves only the owner of its first job."""
        if (glidein := self.registry.get(place.glidein)) and glidein.kind == "batch" and not glidein.owners:
            glidein.owners.append(job.cluster.remote_user)
            self.registry.save(glidein)
            for each in self.collector.of(glidein):
                each.matches.clear()

    def _launch(self, job: Job, tag: str, worker: Worker) -> Launch:
        driver = self._sites.find(worker.glidein.site)
        return routed_launch(job, tag, driver.config if driver else _NO_ROUTES, worker.ad)

    def _pick_up(self, worker: Worker, tag: str) -> Job | None:
        """An invited computer is not believed, for it could claim any job."""
        if worker.glidein.kind == "invited":
            return None
        driver = self._sites.find(worker.glidein.site)
        return pick_up(self._queue, driver, worker.name, worker.ad, tag, serves=worker.serves)

    def _configure(self, worker: Worker) -> None:
        """An invited computer has its owner's hooks, and none of ours."""
        if worker.glidein.kind != "invited" and (driver := self._sites.find(worker.glidein.site)):
            worker.send({"op": "configure", "settings": driver.config.for_startds})

    def _local_fetches(self) -> bool:
        config = self._sites.configured.get(LOCAL)
        return config is not None and "fetch" in config.for_startds

    def _needed(self) -> bool:
        """Whether there are jobs to provide for, or to take back, although there may be no glide-in."""
        providing = self._queue.counters.autoclusters and (
            self.provisioner.plans or self.provisioner.backoffs
        )
        return bool(providing) or bool(self.parking)

    def _start_local(self) -> None:
        spec, local = self.local_spec, self._sites.named(LOCAL)
        for glidein in self.registry.live(LOCAL):
            workers = self.collector.of(glidein)
            if glidein.spec.cpus != spec.cpus:
                for worker in (worker for worker in workers if worker.takes_work):
                    worker.drain()
            # An earlier release's may run for days, and DAGs' scripts must not wait for that.
            staying = (not worker.draining or worker.jobs for worker in workers if not worker.outdated)
            if not glidein.joined or any(staying):
                return
        rested = self.provisioner.rested(LOCAL)
        probed = bool(local.config.probes)  # then only a startd can tell which jobs suit it
        autoclusters = (
            s
            for s in list(self._queue.counters.autoclusters)
            if probed or self.suitability.verdicts.get((s, LOCAL, spec), True)
        )
        heads = filter(None, map(self._queue.first_in_line, autoclusters))
        jobs = (job for job in heads if self._broker.headroom(job) > 0)
        may_go, suits = self.negotiator.may_go, self.suitability.suits
        wanted = (may_go(job, LOCAL, None) if probed else suits(job, local, spec) for job in jobs)
        if rested and (self._local_fetches() or any(wanted)):
            try:
                self.factory.start_local(spec.cpus, self._config(), local.folder)
            except (UserError, OSError) as error:
                self.provisioner.failed(LOCAL, str(error))
            self.monitor.wake.set()

    def _tick(self) -> bool:
        self.provisioner.provide()
        self.parking.take_back()
        self.parking.park_waiting()
        self._broker.reconsider()
        return self._needed()

    def _changed(self, worker: Worker) -> None:
        self.negotiator.open[worker] = None
        self._broker.wake()
        # After a restart, a new local startd may be started before the old one has called in.
        rivals = self.registry.live(LOCAL) if worker.glidein.site == LOCAL and worker.takes_work else ()
        if any(other.created > worker.glidein.created for other in rivals):
            worker.drain()

    def _joined(self, worker: Worker) -> None:
        glidein = worker.glidein
        self.provisioner.backoffs.pop(glidein.site, None)
        driver = self._sites.find(glidein.site) if glidein.kind == "batch" else None
        self._configure(worker)
        if glidein.draining or worker.outdated:
            worker.drain()
        if driver:
            self.suitability.learn(driver, glidein.spec, worker.ad)
        if not glidein.joined:
            glidein.joined = True
            self.registry.save(glidein)
        self.dispatcher.renew([worker])

    def _ended(self, worker: Worker, tag: str, event: events.StatusEvent) -> None:
        if (autocluster := worker.release(tag)) is None:
            return
        if isinstance(event, events.Finished):
            worker.faults = 0
            self.negotiator.learn(autocluster, event.result.get("wall", 0))
        elif isinstance(event, events.Gone) and event.cause is Cause.UNSENT and worker.asks:
            # Its owner's policy sees more than we do. Ask again when its ad changes.
            worker.matches[autocluster] = None
        elif isinstance(event, events.Gone) and event.cause is Cause.NODE_FAULT:
            worker.faults += 1
            if worker.faults >= _FAULTS_TO_DRAIN:
                self.provisioner.failed(worker.glidein.site, f"jobs cannot start on a node: {event.detail}")
                worker.drain()
        elif isinstance(event, events.Gone) and event.cause is Cause.EVICTED and event.runs:
            self._note_eviction(worker, self._queue.placed[worker.name][tag], event)

    def _ceilings(self, worker: Worker, job: Job) -> Ceilings:
        """No site stands behind an invited computer, so it counts for itself."""
        of_sites = self._sites.ceilings(job)
        if worker.glidein.kind != "invited":
            return of_sites
        return Ceilings(max(worker.total.memory, of_sites.memory if self._sites.candidates(job) else 0))

    def _note_eviction(self, worker: Worker, job: Job, event: events.Gone) -> None:
        length = worker.glidein.spec.seconds
        if not length or "time limit" not in event.detail:
            return
        if checkpointing(job):
            version = self.results.checkpoints.version(job.id)
            if self._checkpoints.get(job.id, "") != version:  # it has got further
                self._checkpoints[job.id], self._outlasted[job.id] = version, 0
                return
        if length / 2 < worker.ends - event.started < math.inf:
            self._outlasted[job.id] += 1
        if self._outlasted[job.id] >= _LIFETIMES_TO_HOLD:
            del self._outlasted[job.id]
            asyncio.get_running_loop().call_soon(self._hold_overlong, job.id, length)

    def _hold_overlong(self, id: JobId, length: int) -> None:
        if not (job := self._queue.get(id)):
            return
        stalled = ", and saved no newer checkpoint" if checkpointing(job) else ""
        reason = (
            f"The job outlasted {_LIFETIMES_TO_HOLD} glide-ins of {length:,} s{stalled}. "
            f"Give them more --time, or give it a batch_runtime with `grid edit`, then `grid release {id}`."
        )
        self._queue.apply(job, events.Hold(reason, events.HoldCode.TOO_LONG))

    def _retired(self, glidein: Glidein, job: Job | None) -> None:
        self.provisioner.ended(glidein, job)
        if glidein.kind == "local" and not glidein.joined:
            self.provisioner.failed(LOCAL, f"its startd did not start; see {self._home.log}")
        if job is None or glidein.joined:
            return
        said = job.text("HoldReason").rpartition(". ")[0]
        # One that lived while the manager was away could not have joined, and may have run parked jobs.
        if job.state is State.FAILED or (job.state is State.COMPLETED and glidein.created >= self._born):
            with contextlib.suppress(OSError):
                said = (self.factory.folder / glidein.name / "log").read_text(errors="replace")[-300:].strip()
            said = f"it ended without joining the pool: {said.rpartition(chr(10))[2]}"
        if said:
            self.provisioner.failed(glidein.site, f"{glidein.name}: {said}")
