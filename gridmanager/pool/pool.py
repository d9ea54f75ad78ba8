"""The pool's parts, put together, and the rules for which jobs are the pool's to run."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import shutil
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import classads
from gahp.messages import Cause, Launch
from glidein.allocation import Allocation
from gridmanager.config.pool import PoolConfig
from gridmanager.config.sites import SiteConfig
from gridmanager.errors import UserError
from gridmanager.home import Home
from gridmanager.jobs import events, keywords
from gridmanager.jobs.job import LOCAL, WAITING_AT_SITE, Job, JobId, State
from gridmanager.pool.collector import Collector
from gridmanager.pool.dispatch import Dispatcher, checkpointing
from gridmanager.pool.factory import Factory
from gridmanager.pool.identity import PoolKey
from gridmanager.pool.listener import LinkListener
from gridmanager.pool.monitor import GlideinMonitor
from gridmanager.pool.negotiator import Negotiator
from gridmanager.pool.provisioner import Provisioner
from gridmanager.pool.registry import Glidein, GlideinRegistry, Spec
from gridmanager.pool.results import Results
from gridmanager.pool.worker import Worker, needs_of, offered, within
from gridmanager.queue.queue import Queue
from gridmanager.scheduling.broker import Broker
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites
from gridmanager.sites.routes import routed_launch
from gridmanager.tasks import Tasks

log = logging.getLogger(__name__)

_BATCH_ONLY = (9, 11)
"""The grid and parallel universes."""
_NO_ROUTES = SiteConfig({})
_FAULTS_TO_DRAIN = 3
_LIFETIMES_TO_HOLD = 3
"""A job that outlasts this many whole glide-ins would go on spending allocations for ever."""


def poolable(job: Job) -> bool:
    return job.number("JobUniverse") not in _BATCH_ONLY


class Pool:
    def __init__(
        self, queue: Queue, home: Home, sites: Sites, broker: Broker, config: Callable[[], PoolConfig]
    ) -> None:
        self._queue = queue
        self._home = home
        self._sites = sites
        self._broker = broker
        self._config = config
        self._tasks = Tasks()
        self._suited: dict[tuple[int, str, Spec], bool] = {}
        self._seen: dict[tuple[object, ...], classads.ClassAd] = {}
        """The ad of the last startd that a kind of glide-in brought, which says more than its request."""
        self._rules: object = None
        self._outlasted: Counter[JobId] = Counter()
        self._born = int(queue.clock())
        (home.state / "pool").mkdir(mode=0o700, exist_ok=True)
        for unfinished in home.spool.glob("arriving-*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        identity = PoolKey(home.state / "pool")
        self.registry = GlideinRegistry(queue)
        self.results = Results(queue, home.spool, self._tasks)
        self.collector = Collector(queue, self.registry, identity, self.results)
        self.negotiator = Negotiator(queue, broker.shares, self._admits, self._assign)
        self.dispatcher = Dispatcher(
            queue, self.collector, self.negotiator, self.results, self._launch, self._tasks
        )
        self.listener = LinkListener(queue, home.sockets(), identity, self.collector.serve, self._tasks)
        self.factory = Factory(queue, home, self.registry, identity, self.listener)
        self.monitor = GlideinMonitor(
            queue, sites, self.registry, self.collector, self.results, self.factory, self.listener, config
        )
        self.provisioner = Provisioner(
            queue,
            sites,
            self.registry,
            self.collector,
            self.negotiator,
            self.suits,
            lambda d, s: self.launch(d, s, auto=True),
        )
        self.collector.on_change, self.collector.on_join = self._changed, self._joined
        self.collector.known_of = self._known_of
        self.results.on_end = self._ended
        self.monitor.on_end, self.monitor.on_tick = self._glidein_ended, self._tick
        self.monitor.needed = self._needed
        self.negotiator.may_start = lambda job: broker.headroom(job) > 0
        self.negotiator.at_home = self._at_home
        self.provisioner.limit = broker.headroom
        broker.first_pick, broker.withholds = self._first_pick, self.withholds
        self._tasks.keep(self.monitor.run)

    async def stop(self) -> None:
        self.listener.close()
        await self.monitor.tasks.stop()
        await self._tasks.stop()

    def launch(self, driver: Driver, spec: Spec, auto: bool = False) -> Glidein:
        glidein = self.factory.submit(driver, spec, self._config(), auto)
        self.monitor.wake.set()
        return glidein

    def notes(self) -> list[str]:
        """What keeps glide-ins from starting or joining."""
        backoffs = {
            site: why + f" (left alone for {seconds} s)" * bool(self.provisioner.plan)
            for site, (seconds, _, why) in self.provisioner.backoffs.items()
        }
        return [f"{place}: {why}" for place, why in (*backoffs.items(), *self.monitor.troubles.items())]

    def withholds(self, job: Job, driver: Driver) -> bool:
        """Whether the job should wait for the site's startds, rather than go there as a batch job."""
        if not poolable(job):
            return False
        return (
            driver.name == LOCAL
            or bool(keywords.wanted(job.ad))
            or any(self.suits(job, driver, spec) for spec in self.specs_at(driver, job))
        )

    def specs_at(self, driver: Driver, job: Job | None = None) -> set[Spec]:
        """Of the glide-ins that the site has, or would get: all, or those that serve this job's owner."""
        coming = self.provisioner.offers(driver)
        return self.registry.specs(driver.name, job) | ({coming} if coming else set())

    def suits(self, job: Job, driver: Driver, spec: Spec) -> bool:
        """Whether the job could run in such a glide-in."""
        key = (self._queue.store.autoclusters.of(job), driver.name, spec)
        if key not in self._suited:
            ad = self.likely_ad(driver, spec)
            fits = within(needs_of(job), offered(ad)) and self._may_go(job, driver.name)
            self._suited[key] = fits and keywords.served(job.ad, ad) and classads.matches(job.ad, ad)
        return (self._suited[key] or self._probes_find(job, driver, spec)) and spec.has_time_for(
            self.run_time(job)
        )

    def _probes_find(self, job: Job, driver: Driver, spec: Spec) -> bool:
        """What probes add is known only of the startds that are there."""
        if not driver.config.probes:
            return False
        autocluster, glideins = self._queue.store.autoclusters.of(job), self.registry.live(driver.name)
        workers = (worker for one in glideins if one.spec == spec for worker in self.collector.of(one))
        return any(self.negotiator.rank(job, autocluster, worker) is not None for worker in workers)

    def may_park(self, job: Job, driver: Driver, specs: set[Spec]) -> bool:
        """Glide-ins take parked jobs by size alone, and cannot count licences among themselves."""
        if job.cluster.remote_user or self._sites.remote.gives(driver.name):  # nor can they tell owners apart
            return False
        if keywords.wanted(job.ad):  # a parked job is a batch job
            return False
        roomy = [spec for spec in specs if within(needs_of(job), offered(self.likely_ad(driver, spec)))]
        agreed = all(classads.matches(job.ad, self.likely_ad(driver, spec)) for spec in roomy)
        unlimited = self._broker.headroom(job) == math.inf
        return agreed and unlimited and any(self.suits(job, driver, spec) for spec in roomy)

    def run_time(self, job: Job) -> float:
        """What the negotiator goes by. By any other measure, glide-ins would be started and stay empty."""
        return self.negotiator.kind(self._queue.store.autoclusters.of(job), job).expected

    def likely_ad(self, driver: Driver, spec: Spec) -> classads.ClassAd:
        if seen := self._seen.get(_kind(driver, spec)):
            ad = seen.copy()
        elif spec.link == "local":
            ad = classads.ClassAd(self._this_computer | ({"Cpus": spec.cpus} if spec.cpus else {}))
        else:
            ad = driver.ad.copy()
            ad.pop("Requirements", None)
            memory = spec.memory_mb or driver.facts.get("Memory", 1 << 30)
            ad.update(Cpus=spec.cpus, Memory=memory, GPUs=spec.gpus, Disk=1 << 40, HasFileTransfer=True)
        ad.update(self._site_attributes(driver), Glidein="next", Name="next")
        return ad

    @property
    def local_spec(self) -> Spec:
        return Spec(cpus=self._sites.named(LOCAL).config.max_jobs, link="local")

    @cached_property
    def _this_computer(self) -> dict[str, Any]:
        return Allocation.find({}, str(self._home.state), in_batch_job=False).describe()

    def _at_home(self) -> list[Worker]:
        return [worker for glidein in self.registry.live(LOCAL) for worker in self.collector.of(glidein)]

    def _may_go(self, job: Job, site: str) -> bool:
        pinned, driver = job.text("GridSite"), self._sites.find(site)
        if not poolable(job) or not self._sites.permits(job, site):
            return False
        choosy = site == LOCAL or site in self._sites.remote.reserved
        if pinned != site if pinned else choosy and driver and driver not in self._sites.open_to(job):
            return False
        if driver and driver.config.requirements and not driver.config.requirements.holds(driver.ad, job.ad):
            return False
        return not (driver and _excludes(driver, self._queue.store.autoclusters.of(job), ""))

    def _admits(self, job: Job, worker: Worker) -> bool:
        driver = self._sites.find(worker.glidein.site)
        node = str(worker.ad.evaluate("Machine")).partition(".")[0]
        avoided = driver is not None and _excludes(driver, self._queue.store.autoclusters.of(job), node)
        stranger = worker.glidein.kind == "invited" and not worker.glidein.trusted
        if stranger and (job.text("x509userproxy") or job.text("ScitokensFile")):
            return False
        serves = worker.glidein.serves(job.cluster.remote_user)
        equipped = keywords.served(job.ad, worker.ad)
        return serves and equipped and not avoided and self._may_go(job, worker.glidein.site)

    def _assign(self, job: Job, worker: Worker, tag: str) -> bool:
        if (glidein := worker.glidein).kind == "batch" and not glidein.owners:
            glidein.owners.append(job.cluster.remote_user)
            self.registry.save(glidein)
            for each in self.collector.of(glidein):
                each.matches.clear()
        return self._broker.assign(job, worker.name, tag, worker.ad)

    def _launch(self, job: Job, tag: str, worker: Worker) -> Launch:
        driver = self._sites.find(worker.glidein.site)
        return routed_launch(job, tag, driver.config if driver else _NO_ROUTES, worker.ad)

    def _site_attributes(self, driver: Driver) -> dict[str, Any]:
        ours = {
            "Site": driver.name,
            "Trusted": driver.config.trusted,
            "HookKeywords": sorted(driver.config.hooks),
        }
        return {**driver.config.attributes, **ours}

    def _known_of(self, glidein: Glidein) -> dict[str, Any]:
        driver = self._sites.find(glidein.site)
        site = self._site_attributes(driver) if driver else {"Site": glidein.site, "Trusted": glidein.trusted}
        return site | {"Glidein": glidein.name}

    def _first_pick(self) -> bool:
        """Runs before each of the broker's passes. False if the pool has not had its fill yet."""
        sites = [(id(driver.ad), list(driver.avoided)) for driver in self._sites]
        rules = (sites, list(self._sites.configured), self._sites.remote)
        if rules != self._rules or len(self._suited) > 100_000:
            self._rules = rules
            self._suited.clear()
            for worker in self.collector.workers.values():
                self._configure(worker)
                worker.ad.update(self._known_of(worker.glidein))
                worker.matches.clear()
                self.negotiator.open[worker] = None
        complete = self.negotiator.negotiate()
        if self._queue.counters.autoclusters or self._local_fetches():
            self._start_local()
        if self.monitor.dormant and self._needed():
            self.monitor.wake.set()
        return complete

    def _configure(self, worker: Worker) -> None:
        """An invited computer has its owner's hooks, and none of ours."""
        if worker.glidein.kind != "invited" and (driver := self._sites.find(worker.glidein.site)):
            worker.send({"op": "configure", "settings": driver.config.for_startds})

    def _local_fetches(self) -> bool:
        config = self._sites.configured.get(LOCAL)
        return config is not None and "fetch" in config.for_startds

    def _needed(self) -> bool:
        """Whether there are jobs to provide for, or to take back, although there may be no glide-in."""
        providing = self._queue.counters.autoclusters and (self.provisioner.plan or self.provisioner.backoffs)
        return bool(providing) or any(map(self._has_parked, self._sites))

    def _has_parked(self, driver: Driver) -> bool:
        counts = self._queue.counters.parked[driver.name]
        return any(counts[state] for state in WAITING_AT_SITE)

    def _start_local(self) -> None:
        spec, local = self.local_spec, self._sites.named(LOCAL)
        for glidein in self.registry.live(LOCAL):
            workers = self.collector.of(glidein)
            if glidein.spec.cpus != spec.cpus:
                for worker in (worker for worker in workers if worker.takes_work):
                    worker.drain()
            if not glidein.joined or any(not worker.draining or worker.jobs for worker in workers):
                return
        rested = self._queue.clock() >= self.provisioner.backoffs.get(LOCAL, (0, 0))[1]
        probed = bool(local.config.probes)  # then only a startd can tell which jobs suit it
        autoclusters = (
            s
            for s in list(self._queue.counters.autoclusters)
            if probed or self._suited.get((s, LOCAL, spec), True)
        )
        jobs = filter(None, map(self._queue.first_in_line, autoclusters))
        wanted = (self._may_go(job, LOCAL) if probed else self.suits(job, local, spec) for job in jobs)
        if rested and (self._local_fetches() or any(wanted)):
            try:
                self.factory.start_local(spec.cpus, self._config())
            except (UserError, OSError) as error:
                self.provisioner.failed(LOCAL, str(error))
            self.monitor.wake.set()

    def _tick(self) -> None:
        self.provisioner.provide()
        self._take_back_parked()
        self._broker.reconsider()

    def _take_back_parked(self) -> None:
        """Parked jobs that no glide-in will come for return to the queue."""
        for driver in self._sites:
            if self._has_parked(driver) and not self.specs_at(driver):
                for job in [job for job in self._queue.placed[driver.name].values() if job.parked]:
                    self._queue.apply(job, events.Recall("it was parked, and no glide-in is left"))

    def _changed(self, worker: Worker) -> None:
        self.negotiator.open[worker] = None
        self._broker.wake()

    def _joined(self, worker: Worker) -> None:
        glidein = worker.glidein
        self.provisioner.backoffs.pop(glidein.site, None)
        driver = self._sites.find(glidein.site) if glidein.kind == "batch" else None
        self._configure(worker)
        if glidein.draining:
            worker.drain()
        if driver:
            self._seen[_kind(driver, glidein.spec)] = worker.ad.copy()
            self._suited.clear()
        if not glidein.joined:
            glidein.joined = True
            self.registry.save(glidein)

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

    def _note_eviction(self, worker: Worker, job: Job, event: events.Gone) -> None:
        length = worker.glidein.spec.seconds
        if not length or "time limit" not in event.detail or checkpointing(job):
            return
        if length / 2 < worker.ends - event.started < math.inf:
            self._outlasted[job.id] += 1
        if self._outlasted[job.id] >= _LIFETIMES_TO_HOLD:
            del self._outlasted[job.id]
            asyncio.get_running_loop().call_soon(self._hold_overlong, job.id, length)

    def _hold_overlong(self, id: JobId, length: int) -> None:
        reason = (
            f"The job outlasted {_LIFETIMES_TO_HOLD} glide-ins of {length:,} s. Give them more --time, or "
            f"say how long it takes with `grid edit {id} batch_runtime=SECONDS`, then `grid release {id}`."
        )
        if job := self._queue.get(id):
            self._queue.apply(job, events.Hold(reason, events.HoldCode.TOO_LONG))

    def _glidein_ended(self, glidein: Glidein, job: Job | None) -> None:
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


def _kind(driver: Driver, spec: Spec) -> tuple[object, ...]:
    return driver.name, driver.config.python, spec.cpus, spec.memory_mb, spec.gpus, spec.queue


def _excludes(driver: Driver, autocluster: int, node: str) -> bool:
    """A long wait in the site's batch queue says nothing against its glide-ins."""
    exclusion = driver.avoids(autocluster, node)
    return exclusion is not None and exclusion.firm
