"""One schedule: a manager, its helpers, sites and a user, first under faults and then left in peace."""

import asyncio
import contextlib
import functools
import logging
import random
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

from backends.files import upload
from gahp import inputs
from gahp.client import HelperDied
from gahp.server import Failure
from gridmanager.config.sites import SiteConfig
from gridmanager.delegation.monitor import CredentialMonitor
from gridmanager.errors import StorageError
from gridmanager.jobs import dependency, events
from gridmanager.jobs.job import SNAPSHOT, JobId
from gridmanager.jobs.placename import PlaceKind
from gridmanager.places import PlaceRouter
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from gridmanager.queue.schema import metadata
from gridmanager.sandbox import collection, salvage
from gridmanager.sandbox.destinations import RunOutcome
from gridmanager.sandbox.outputwriter import StageOutReport
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sandbox.stageout import StageOutError
from gridmanager.scheduling import ahead
from gridmanager.scheduling.ancestors import Ancestors
from gridmanager.scheduling.broker import Broker
from gridmanager.scheduling.dependencies import Dependencies
from gridmanager.sites import salvage as site_salvage
from gridmanager.sites import session
from gridmanager.sites.context import SiteContext
from gridmanager.sites.registry import Sites
from gridmanager.tasks import Tasks
from tests.simulation.backlog import Backlog, NoFiles
from tests.simulation.cluster import GRACE, Cluster
from tests.simulation.helper import Helper
from tests.simulation.loop import VirtualLoop, alive
from tests.simulation.promise import Promise, Violation
from tests.simulation.store import LARGE, PIECE, VERSIONS, StoreFolder

PATIENCE = 900
"""The virtual seconds in which everything must end."""

CRASHES = ("manager crash", "helper crash", "paused helper")
ACTIONS = {
    "hold": [events.Hold("by the user")],
    "pause": [events.Hold("by the guard", events.HoldCode.SYSTEM_POLICY, gently=True)],
    "release": [events.Release("by the user")],
    "edit": [events.Edit({"RequestMemory": 2}), events.Recall("it was edited")],
    "remove": [events.Remove("by the user")],
    "forget": [events.Forget("by the user")],
    "retry": [],  # its event has a new snapshot
}
STORE_STRIKES = ("purge", "damage", "site clean")
# fmt: off
FAULTS = {
    **dict.fromkeys(CRASHES, 0.015),
    **dict.fromkeys(ACTIONS, 0.03),
    **dict.fromkeys(["lost request", "late request", "slow request", "repeated request"], 0.15),
    **dict.fromkeys(["lost reply", "slow reply", "slow pipe", "repeated command", "repeated news"], 0.15),
    **dict.fromkeys(["failed commit", "slow staging", "full disk", "slow submit", "killed submit"], 0.3),
    **dict.fromkeys(["busy", "refusal", "scheduler down", "vanish", "stuck", "long wait", "long run"], 0.3),
    **dict.fromkeys(["eviction", "time limit", "dead node", "out of memory"], 0.3),
    **dict.fromkeys(["failed cancel", "renamed job", "reused id"], 1),
    "no room at home": 0.5,
    **dict.fromkeys(["duplicate", "accept, then fail", "requeue", "failed query"], 0.7),
    **dict.fromkeys(["NFS lag", "lost hint", "no token shows"], 0.7),
    "power cut": 0.2,
    **dict.fromkeys(STORE_STRIKES, 0.06),
    "full store": 0.15,
}
"""Each with its greatest chance: at every step for what strikes, and otherwise at every occasion."""
BACKLOG_FAULTS = {
    "closed laptop": 0.01, "purged backlog": 0.01, "killed dispatch": 0.3, "nodes cannot submit": 0.7,
}
# fmt: on

_HOME = SimpleNamespace(state=Path(), spool=Path("spool"), store=Path(), log=Path("log"), sockets=Path)
_SHARED = {"Cmd": "/bin/true", "Iwd": "/", "TransferExecutable": False}


@dataclass(frozen=True)
class Schedule:
    seed: int
    jobs: int = 1
    sites: int = 1
    faults: Mapping[str, float] = field(default_factory=dict)
    seconds: float = 0
    """For how long the faults go on."""
    strike: tuple[int, str] | None = None
    """A step, and the crash or action that comes at it."""
    script: Callable | None = None
    """Awaited with the world. The faults go on until it ends."""
    cluster: type[Cluster] = Cluster
    inputs: bool = False
    """Its jobs send versions of one project, and begin at different times."""
    budget: Mapping[str, int] = field(default_factory=lambda: {"store_size": 0, "store_files": 0})
    store: type[StoreFolder] = StoreFolder
    limits: Mapping[str, int] = field(default_factory=dict)
    """Its sites' max_idle or max_jobs. With any, they keep backlogs."""
    parents: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The jobs that each waits for. With any, each job is a batch."""
    backlog: type[Backlog] = Backlog

    @classmethod
    def random(cls, seed, **fixed):
        """Each schedule has only some kinds of fault, because with all at once few jobs would get far."""
        dice = random.Random(f"schedule {seed}")
        share = dice.choice([0.15, 0.3, 0.6])
        faults = {name: most * dice.uniform(0.3, 1) for name, most in FAULTS.items() if dice.random() < share}
        budget = {"store_size": dice.choice([0, 700, 1500, 9999]), "store_files": dice.choice([1, 3, 99])}
        fixed = {"inputs": dice.random() < 0.5, "budget": budget} | fixed
        plain = cls(seed, dice.randint(1, 3), dice.choice([1, 1, 1, 2]), faults, dice.uniform(3, 15), **fixed)
        if seed % 5 == 1:
            plain = replace(plain, jobs=plain.jobs + 2, faults=faults | {"reuse": 0.9, "long wait": 0.5})
        return plain if seed % 3 else plain._with_backlogs(dice)

    def _with_backlogs(self, dice):
        jobs, edges = dice.randint(2, 5), dice.choice([0, 0.6])
        parents = {job: [other for other in range(job) if dice.random() < edges] for job in range(jobs)}
        faults = {name: most for name, most in BACKLOG_FAULTS.items() if dice.random() < 0.4}
        return replace(
            self,
            jobs=jobs,
            sites=dice.choice([1, 2]),
            faults={**self.faults, **faults},
            limits={dice.choice(["max_idle", "max_jobs"]): dice.choice([1, 1, 2])},
            parents={job: own for job, own in parents.items() if own},
        )


class World:
    def __init__(self, schedule):
        self.schedule = schedule
        self.random = random.Random(schedule.seed)
        self.faults = dict(schedule.faults)
        self.seen = Counter()
        self.steps = []
        self.loop = VirtualLoop()
        self.outside = self.loop.process()
        """The sites, the network and the user."""
        self.manager = self.loop.process()
        self.loop.thread_seconds = lambda: self.random.random() * 0.05
        self.queue = self.sites = None
        self.helpers = []
        self.clusters = {f"site{n}": schedule.cluster(self) for n in range(schedule.sites)}
        self._database, self._sql = _database()
        self.promise = Promise(self._sql, self.loop.errors, schedule.parents)
        strikes = (*CRASHES, *ACTIONS, *STORE_STRIKES, "closed laptop", "purged backlog")
        self._strikes = [name for name in strikes if name in self.faults]

    def run(self):
        """Raises Violation, or whatever the code under test raised."""
        for table in metadata.tables:
            self._sql.execute(f"DELETE FROM {table}")
        with self._seams():
            life = self.outside.start(self._live())
            self.loop.run(life, PATIENCE)
        if self.loop.errors:
            raise self.loop.errors[0]
        if life.cancelled():
            raise Violation(f"stalled with jobs {self.promise.states}, leaving {self._leftovers()}")
        life.result()
        return self

    @property
    def now(self):
        return self.loop.now

    def saw(self, what):
        self.seen[what] += 1

    def fault(self, name):
        if name in self.faults and self.random.random() < self.faults[name]:
            self.saw(name)
            self.steps.append((self.now, f"fault: {name}"))
            return True
        return False

    def delay(self, fault=None):
        return self.random.random() * (2 * GRACE if self.fault(fault) else 0.3)

    async def pass_time(self, step, most):
        await asyncio.sleep(self.random.random() * most)
        self.step(step)

    async def until(self, condition):
        while not condition():
            await asyncio.sleep(0.25)

    def step(self, what):
        """Something has happened that another process could notice. Anything may strike here."""
        if not alive():
            return
        self.steps.append((self.now, what))
        if self.schedule.strike and self.schedule.strike[0] < len(self.steps) and not self.seen["strike"]:
            self.saw("strike")
            self.strike(self.schedule.strike[1])
        for name in self._strikes:
            if self.fault(name):
                self.strike(name)

    def strike(self, name):
        if name in ACTIONS:
            self.manager.later(0, self.act, name, self.random.randrange(self.schedule.jobs))
        elif name == "site clean":
            self.manager.later(0, self._clean, self.random.choice(list(self.clusters)))
        elif name in STORE_STRIKES:
            getattr(self.random.choice(list(self.clusters.values())).store, name)()
        elif name == "purged backlog":
            self.random.choice(list(self.clusters.values())).backlog.purge()
        elif name == "closed laptop" and self.manager.alive:
            self.stop_manager()
            self.outside.later(self.random.random() * 30, self.start_manager)
        elif name == "helper crash":
            for helper in self.helpers:
                helper.kill()
        elif self.manager.alive:
            self.stop_manager(paused_for=self.random.random() * 3 * GRACE if name == "paused helper" else 0)
            self.outside.later(
                self.random.choice([0, 2, 2 * GRACE]) * self.random.random(), self.start_manager
            )

    def stop_manager(self, paused_for=0):
        """Its helpers go on until they read the end of their input."""
        self.manager.kill()
        for helper in self.helpers:
            if paused_for:
                helper.process.pause()
                self.outside.later(paused_for, helper.process.resume)
            self.outside.later(paused_for + self.random.random() * (3 if paused_for else 0.2), helper.kill)
        self.helpers = []

    def start_manager(self):
        self.manager = self.loop.process()
        self.watch(self.manager.start(self._manage()))

    def act(self, name, proc):
        """As the API does."""
        if not alive() or self.queue is None:
            return
        self.steps.append((self.now, f"the user's {name} of job {proc}"))
        if name in ("remove", "forget"):
            self.promise.to_remove.add(proc)
        job = self.queue.get(JobId(proc + 1, 0) if self.schedule.parents else JobId(1, proc))
        for event in [events.Retry("by the user", self._snapshot())] if name == "retry" else ACTIONS[name]:
            job = self.queue.apply(job, event)
        with contextlib.suppress(StorageError):
            self.queue.commit()

    def staged_for(self, cluster):
        links = (helper.link for helper in self.helpers if helper.process.alive and helper.link)
        return [recipes for link in links if link.cluster is cluster for recipes in link.staged.values()]

    def _snapshot(self):
        return {SNAPSHOT: self.random.choice(list(VERSIONS))} if self.schedule.inputs else {}

    def _clean(self, site):
        async def clean():
            with contextlib.suppress(Failure, HelperDied):
                await self.sites.named(site).clean()

        self.watch(asyncio.create_task(clean()))

    def _stagger(self):
        """Later jobs find what earlier ones left in the store."""
        for proc in range(1, self.schedule.jobs):
            if (delay := self.random.uniform(-0.3, 1) * self.schedule.seconds) > 0:
                self.act("hold", proc)
                self.manager.later(delay, self.act, "release", proc)

    def watch(self, task):
        def ended(task):
            if not task.cancelled() and task.exception() and alive():
                self.loop.errors.append(task.exception())

        task.add_done_callback(ended)

    async def _live(self):
        self.start_manager()
        await (self.schedule.script(self) if self.schedule.script else asyncio.sleep(self.schedule.seconds))
        self.faults = {}
        self.step("the faults stop")
        while not self._at_rest():
            for proc, state in self.promise.states.items():
                if state == "held":
                    self.manager.later(0, self.act, "release", proc)
            await asyncio.sleep(1)
        await asyncio.sleep(3 * GRACE)  # for the last of the late requests
        await self.until(self._at_rest)
        self.promise.finish()
        if any("sooner" in reason for reason in self.promise.recalls):
            self.saw("work is taken back for another site")

    def _at_rest(self):
        states = set(self.promise.states.values())
        return states and states <= {"completed", "failed", "removed"} and not self._leftovers()

    def _leftovers(self):
        undone = self._sql.execute("SELECT tag FROM discards").fetchall()
        return undone + [thing for cluster in self.clusters.values() for thing in cluster.leftovers]

    async def _manage(self):
        queue = self.queue = Queue(self._database, self.loop.time)
        if not self.promise.states:
            shared = _SHARED | ({"TransferInput": "project"} if self.schedule.inputs else {})
            self._add_jobs(shared)
            if self.schedule.inputs:
                self.manager.later(0, self._stagger)
        self.promise.committed(queue)
        queue.store.write = functools.partial(self._commit, queue, queue.store.write)
        places, credentials = PlaceRouter(), CredentialMonitor(queue, lambda: 3600)

        def elsewhere(job, site):
            return broker.elsewhere(job, site)

        sites = self.sites = Sites(
            SiteContext(
                queue,
                _HOME,
                None,
                quota := SpoolQuota(queue, None, None),
                credentials,
                places.changed,
                elsewhere,
                lambda job: self.sites.ceilings(job),
                self._start_helper,
                self._in_thread,
            )
        )
        broker = Broker(queue, sites, places, quota)
        places.register(PlaceKind.SITE, sites)
        queue.listeners.append(places.route)
        settings = {**self.schedule.budget, **self.schedule.limits}
        sites.configure({name: _site_config(name, **settings) for name in self.clusters})
        (tasks := Tasks()).keep(broker.run)
        if self.schedule.parents:
            dependencies = Dependencies(queue, Ancestors(queue), handover := NoFiles(self, queue, tasks))
            tasks.keep(dependencies.run)
            tasks.keep(ahead.Ahead(queue, sites, broker, dependencies, handover.snapshots).run)

    def _add_jobs(self, shared):
        jobs, parents = range(self.schedule.jobs), self.schedule.parents
        if not parents:
            self.queue.add(1, "token", shared, [self._snapshot() for _ in jobs])
        for job in jobs if parents else ():
            waits = {
                dependency.ATTRIBUTE: ":".join(
                    ["afterok", *(str(each + 1) for each in parents.get(job, ()))]
                ),
                dependency.ON_FAILURE: "remove",
                dependency.WAITING: True,
            }
            self.queue.add(
                job + 1, f"token{job}", shared | (waits if job in parents else {}), [self._snapshot()]
            )

    def _commit(self, queue, write, changes):
        self.step("before a commit")
        if not alive() or self.fault("failed commit"):
            raise StorageError("the disk is full")
        write(changes)
        self.promise.committed(queue)
        self.step(f"committed {self.promise.states}")

    async def _start_helper(self):
        await asyncio.sleep(0.05)
        self.helpers = [helper for helper in self.helpers if helper.process.alive] + [Helper(self)]
        return self.helpers[-1]

    async def _in_thread(self, work, *arguments):
        await self.pass_time("landing", 0.2)
        return work(*arguments)

    def _stage_out(self, job, sandbox, outcome, store, quota, changed, with_files):
        if outcome is not RunOutcome.STOPPED:
            self.promise.landed(sum(job.id) - 1, *sandbox.delivery["of"])
        elif self.fault("no room at home"):
            self.promise.harm(job.attempt.tag)
            raise StageOutError("there is no room")
        else:
            self.promise.salvaged.add(job.attempt.tag)
        return StageOutReport(SimpleNamespace(is_gone=False))

    def _staging(self, *arguments):
        yield {}
        return self._stage_out(*arguments)

    def _complain(self, record):
        """The manager logs what it did not expect, and goes on."""
        if record.exc_info and alive():
            self.loop.errors.append(record.exc_info[1])

    @contextlib.contextmanager
    def _seams(self):
        names, handler = random.Random(self.schedule.seed), logging.Handler()
        handler.emit = self._complain
        seams = [
            (secrets, "token_hex", lambda size: names.randbytes(size).hex()),
            (ahead, "time", SimpleNamespace(thread_time=lambda: 0)),
            (inputs, "LARGE", LARGE),
            (upload, "SMALLEST_PIECE", PIECE),
            (session, "SWEEP_SECONDS", 5 if self.schedule.inputs else session.SWEEP_SECONDS),
            (collection, "stage_out", self._stage_out),
            (collection, "staging", self._staging),
            (salvage, "stage_out", self._stage_out),
            (site_salvage, "staging_folder", lambda *_: contextlib.nullcontext("landing")),
            (session, "staging_folder", lambda *_: contextlib.nullcontext("landing")),
            (logging.getLogger("gridmanager"), "handlers", [handler]),
            (logging.getLogger("gridmanager"), "propagate", False),
        ]
        with contextlib.ExitStack() as undo:
            for owner, name, value in seams:
                undo.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, value)
            yield


@functools.cache
def _site_config(name, store_size, store_files, **limits):
    budget = {"store_size": f"{store_size}B", "store_files": store_files}
    return SiteConfig.read({"host": name, "batch": "slurm", "max_wait": 5, **budget, **limits})


@functools.cache
def _database():
    """Schedules share one, because making its tables takes longer than a schedule."""
    database = Database(None)
    with database.transaction() as connection:
        return database, connection.connection.driver_connection
