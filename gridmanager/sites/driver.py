"""One site, as the manager sees it: its ad, its condition, and a helper whenever there is work."""

from __future__ import annotations

import asyncio
import functools
import logging
import shlex
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from classads import ClassAd
from gahp.client import HelperDied
from gahp.messages import NO_BUDGET, Code, History
from gahp.server import Failure
from glidein.backoff import backoff
from glidein.plan import CHECKPOINT, Launch, runs_python
from gridmanager.config.sites import SiteConfig
from gridmanager.errors import timestamp
from gridmanager.jobs import failures, keywords, matching
from gridmanager.jobs.events import Order
from gridmanager.jobs.growth import Ceilings
from gridmanager.jobs.job import STOPPING, Job, State
from gridmanager.jobs.launch import checkpointing
from gridmanager.jobs.terms import add_terms
from gridmanager.queue.timeline import UNSURVEYED, superseded
from gridmanager.sandbox.checkpoints import Checkpoints
from gridmanager.sites.context import SiteContext
from gridmanager.sites.nodes import NodeChoice, SiteNodes
from gridmanager.sites.opening import folder_of, site_settings
from gridmanager.sites.prober import Prober
from gridmanager.sites.queuelimits import ceiling_at, time_to_ask
from gridmanager.sites.routes import routed_launch
from gridmanager.sites.session import HelperSession, unneeded
from gridmanager.sites.throttle import SubmitThrottle
from gridmanager.tasks import Tasks, pause

log = logging.getLogger(__name__)

LOAD_SECONDS = 120
"""How old a site's load may be while the broker has a choice to make."""
_LEARNED = {"NodesSubmit"}
"""The facts that jobs find out, and not a probe."""
ANSWER_SECONDS = 10
"""How long a choice between sites waits for one of them to tell its load."""


class Exclusion(NamedTuple):
    """Why jobs of one autocluster stay away from a site or one of its nodes."""

    until: float
    why: str
    firm: bool = True
    """They stay away even while no other site answers."""


class Driver:
    def __init__(self, name: str, config: SiteConfig, context: SiteContext) -> None:
        self.name = name
        self.config = config
        self.context = context
        self.queue = context.queue
        self.home = context.home
        self.throttle = SubmitThrottle()
        self.avoided: dict[tuple[int, str], Exclusion] = {}
        """By autocluster and node. The whole site has the node ""."""
        self.answer_due = 0.0
        """Until this time, the broker waits for the site to report its load."""
        self.session: HelperSession | None = None
        self.environment: Mapping[str, str] = {}
        """That of the user's shell at the last `grid site add` or `login`. It is never stored."""
        self.capacity = 1
        """The cores that we could be using there, when last asked."""
        stored = self.queue.recall(self._key, {})
        self.facts: dict[str, Any] = stored.get("facts", {})
        self._unswept: bool = stored.get("unswept", False)
        self._holds: Sequence[int] = stored.get("holds", (0, 0))
        self._in_use = SiteConfig.read(stored["table"]) if stored else config
        """The settings of the present helper, and of the folder where our attempts are."""
        self._probed: float | None = None
        self._prober = Prober(self.queue.clock, context.changed)
        self._misconfigured = False
        self._configured = asyncio.Event()
        self._wanted = asyncio.Event()
        self._opened = asyncio.Event()
        self._tasks = Tasks()
        self.ad = self._describe()

    def start(self) -> None:
        self._tasks.keep(self._run)
        if self.queue.placed[self.name] or self._unswept or self.queue.store.discards(self.name):
            self._wanted.set()

    async def stop(self) -> None:
        await self._tasks.stop()

    def configure(self, config: SiteConfig) -> None:
        if config.python != self.config.python:  # no job goes there until the probe has found the new one
            self._probed = None
            self.recheck()
        self.config = config
        self.ad = self._describe()
        self.throttle.resume()
        self.avoided.clear()
        self._misconfigured = False
        self._configured.set()
        self._restart_if_outdated()

    def want(self, fresh_load: bool = False) -> None:
        """Start its helper, because there are jobs for it. With `fresh_load`, also update its load."""
        now = self.queue.clock()
        if not self._wanted.is_set():
            self._wanted.set()
            self.answer_due = now + ANSWER_SECONDS
        elif (
            fresh_load
            and self._probed
            and now > self._probed + LOAD_SECONDS
            and not self._prober.wanted.is_set()
        ):
            self._prober.wanted.set()
            self.answer_due = now + ANSWER_SECONDS

    def avoids(self, autocluster: int, node: str = "") -> Exclusion | None:
        exclusion = self.avoided.get((autocluster, node))
        return exclusion if exclusion and exclusion.until > self.queue.clock() else None

    def put_off(self, job: Job, said: str) -> None:
        """Keep this job and its like away for a while, after a refusal that may pass."""
        autocluster = self.queue.store.autoclusters.of(job)
        if not self.avoids(autocluster):
            until = self.queue.clock() + failures.pause_after_decline(job)
            self.avoided[autocluster, ""] = Exclusion(
                until, f"it takes no jobs like {job.id} for now: {said}"
            )

    def reconsider(self) -> None:
        """Have jobs matched with it afresh, since more is known of it."""
        self.ad = self._describe()
        self.context.changed.set()

    def recheck(self) -> None:
        """Find out soon whether it answers."""
        self._prober.wanted.set()

    async def tidy(self) -> bool:
        """Leave nothing of ours at the site, if that can be done now."""
        return await self._tidy_through(self.call)

    async def clean(self, call: Callable[..., Awaitable[Any]] | None = None) -> None:
        """Free all at the site that no job needs. Raises Failure."""
        await (call or self.call)("DISCARD", tags=unneeded(self.queue, self.queue.store.discards(self.name)))
        self.holds = await (call or self.call)("SWEEP", budget=NO_BUDGET)

    async def _tidy_through(self, call: Callable[..., Awaitable[Any]]) -> bool:
        try:
            if self._unswept or any(self._holds) or self.queue.store.discards(self.name):
                async with asyncio.timeout(20):
                    await self.clean(call)
        except (Failure, HelperDied, TimeoutError):
            return False
        return True

    def perform(self, orders: Sequence[Order]) -> None:
        """With no helper, the orders can be dropped: the next one starts from the state of the queue."""
        self._wanted.set()
        self.unswept = True
        if self.session:
            self.session.perform(orders)
        self._restart_if_outdated()

    @property
    def python(self) -> str | None:
        """None if the site has none that is new enough. Then a glide-in brings its own, as software."""
        return self.config.python or self.facts.get("Python")

    def launch(self, job: Job, tag: str) -> Launch:
        launch = routed_launch(job, tag, self.config, self.ad)
        if "hooked" in launch and "hooks" not in launch:
            raise ValueError(f"it has no hooks for the HookKeyword {keywords.wanted(job.ad)}")
        if runs_python(launch):
            launch["python"] = self.python or "python3"
        if job.id.is_glidein:
            launch["default_env"] = {}  # each of its jobs has its own
        if saves := checkpointing(job):
            saved = Checkpoints(self.context.store).as_input(job.id, CHECKPOINT)
            launch["checkpoint"], launch["inputs"] = saves, [*launch["inputs"], *filter(None, [saved])]
        launch["request"]["parked"] = job.parked
        launch["request"]["seconds"] = time_to_ask(job, launch, self.ceiling)
        if job.attempt and job.attempt.terms is not None:
            counters = self.queue.counters
            batch = counters.clusters.get(job.id.cluster, ())
            is_followed = bool(counters.backlogs[self.name]) or State.IDLE in batch
            add_terms(launch, job, self.limits, self.config.store_budget, self.nodes_submit, is_followed)
        if nodes := {node for _, node in self.avoided if node}:
            autocluster = self.queue.store.autoclusters.of(job)
            launch["request"]["avoid"] = sorted(node for node in nodes if self.avoids(autocluster, node))
        if not job.parked:
            self.nodes.restrict(job, self.choice(job), launch["request"])
        return launch

    def ceiling(self, queues: str) -> Ceilings:
        return ceiling_at(queues, self.config, self.ad, self.facts)

    def choice(self, job: Job) -> NodeChoice:
        return self.nodes.choose(job, self.queue.store.autoclusters.of(job))

    def suits(self, job: Job, ad: ClassAd) -> bool:
        """Whether it has what the job requires, as a batch job. `ad` is its `live_ad`."""
        clauses = (clause for clause in matching.clauses(job) if not self.nodes.decides(clause))
        met = all(clause.holds(ad) for clause in clauses) and not any(matching.shortfalls(job, ad))
        return met and not self.choice(job).obstacle

    async def call(self, command: str, **arguments: Any) -> Any:
        """Ask the helper something on a user's behalf. Raises Failure."""
        self._wanted.set()
        try:
            async with asyncio.timeout(60):
                while not self._opened.is_set() or self.session is None:
                    if self._misconfigured:
                        raise HelperDied
                    self._opened.clear()
                    await self._opened.wait()
            return await self.session.helper.call(command, **arguments)
        except (HelperDied, TimeoutError):
            raise Failure(
                self._prober.failure[1] if self._prober.failure else f"its helper failed; see {self.home.log}"
            ) from None

    async def probe(self, thorough: bool) -> None:
        python = self.config.python
        try:
            facts = await self.call("PROBE", thorough=thorough, python=python)
            if python != self.config.python:
                return await self.probe(thorough)
            self.facts = facts | {
                name: self.facts[name] for name in _LEARNED & self.facts.keys() if not thorough
            }
        except Failure as failure:
            self._prober.note(failure)
            raise
        else:
            self._probed = self.queue.clock()
            self._prober.note(None)
            self.capacity = self.facts.get("IdleCpus", 1) + self.count(State.RUNNING)
            self.ad = self._describe()
            self._save()
            self._prober.wanted.clear()
            if thorough:  # the user is trying the site afresh
                self.avoided.clear()
        finally:
            self.answer_due = 0
            self.context.changed.set()

    def count(self, *states: State) -> int:
        counts = self.queue.counters.sites[self.name]
        return sum(counts[state] for state in states)

    @property
    def live_ad(self) -> ClassAd:
        """The ad, and what changes with every job."""
        live = {
            "State": self.condition[0],
            "IdleJobs": self.waiting,
            "RunningJobs": self.count(State.RUNNING),
        }
        return ClassAd.from_json(live, parent=self.ad)

    @property
    def waiting(self) -> int:
        return self.count(State.SUBMITTING, State.QUEUED)

    @property
    def occupied(self) -> int:
        return self.waiting + self.count(State.RUNNING, *STOPPING)

    @property
    def limits(self) -> dict[str, int]:
        """Its max_idle and max_jobs, by their names in its backlog."""
        return {"i": self.config.max_idle} | ({"j": self.config.max_jobs} if self.config.max_jobs else {})

    @property
    def nodes_submit(self) -> bool | None:
        """Whether its jobs can submit others. None until one of them has tried."""
        return self.facts.get("NodesSubmit") if self.config.nodes_submit is None else self.config.nodes_submit

    def learn(self, **facts: Any) -> None:
        self.facts = self.facts | facts
        self._save()
        self.reconsider()

    @property
    def batch(self) -> str | None:
        return self.config.batch or self.facts.get("BatchSystem")

    @property
    def folder(self) -> str:
        return folder_of(self.name, self._in_use, self.queue.id, self.home)

    @property
    def condition(self) -> tuple[str, str]:
        """One of ready, connecting, unused, set aside, unreachable, needs login or faulty; and why."""
        if trouble := self._prober.failure or (self.session and self.session.trouble):
            code, message = trouble
            if code in (Code.UNTRUSTED, Code.DENIED) and self.config.gateway:
                return "needs login", message
            if code in (Code.NEEDS_LOGIN, Code.UNTRUSTED, Code.DENIED):
                return "needs login", f"{message}. Run `grid site login {shlex.quote(self.name)}`"
            return "unreachable" if code == Code.UNREACHABLE else "faulty", message
        if self.session is None or self._probed is None:
            return "connecting" if self._wanted.is_set() else "unused", ""
        if (now := self.queue.clock()) < self.throttle.until:
            return "set aside", self.throttle.why
        notes = [exclusion.why for exclusion in self.avoided.values() if exclusion.until > now]
        if self.config.gateway and not self.occupied and now > self._prober.answered + LOAD_SECONDS:
            notes.append(f"it was last asked at {timestamp(self._prober.answered)}")
        return "ready", next(iter(notes), "")

    @property
    def unswept(self) -> bool:
        """Whether it has had attempts since its store was last brought within its budget."""
        return self._unswept

    @unswept.setter
    def unswept(self, value: bool) -> None:
        if value != self._unswept:
            self._unswept = value
            self._save()

    @property
    def holds(self) -> Sequence[int]:
        """The bytes and entries in its store, when last seen."""
        return self._holds

    @holds.setter
    def holds(self, value: Sequence[int] | None) -> None:
        if value and list(value) != list(self._holds):
            self._holds = value
            self._save()

    @property
    def _key(self) -> str:
        return f"site:{self.name}"

    def forget(self) -> None:
        if self._in_use.gateway:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.queue.remember(self._key, None)
        self.queue.discarded(self.queue.store.discards(self.name))

    def _save(self) -> None:
        known = {"table": self._in_use.table, "facts": self.facts}
        self.queue.remember(self._key, known | {"unswept": self._unswept, "holds": self._holds})

    def _describe(self) -> ClassAd:
        ad = ClassAd({"Name": self.name, "Site": self.name, "MyType": "Site", **self.facts})
        reached = {"Host": self.config.host, "BatchSystem": self.batch, "Transport": "local"}
        reached |= {"Transport": self.config.transport} if self.config.host else {}
        reached |= (
            {"Transport": "gateway", "GridResource": self.config.gateway} if self.config.gateway else {}
        )
        ad.update({name: value for name, value in reached.items() if value})
        ad.update(self.config.attributes, Trusted=self.config.trusted)
        if self.config.hooks:
            ad["HookKeywords"] = sorted(self.config.hooks)
        if self.config.requirements:
            ad["Requirements"] = self.config.requirements
        self.nodes = SiteNodes(self.facts, self.config, ad)
        return ad

    def _usable_config(self) -> SiteConfig:
        """Attempts stay with the folder and scheduler that they were given to, whatever the file says now."""
        if not self.queue.placed[self.name]:
            return self.config
        old = self._in_use
        if old.gateway or self.config.gateway:
            return self.config if self.config.gateway == old.gateway else old
        table = {key.lower(): value for key, value in self.config.table.items() if key.lower() != "batch"}
        return SiteConfig.read(table | {"workdir": old.workdir} | ({"batch": old.batch} if old.batch else {}))

    def _restart_if_outdated(self) -> None:
        if self.session is None or self.config is self._in_use:
            return
        if self._link(self._usable_config()) != self._link(self._in_use):
            session, self.session = self.session, None
            self._opened.clear()
            self._tasks.start(self._retire(session))

    async def _retire(self, session: HelperSession) -> None:
        """The next helper may work in another folder, and would never find what this one left."""
        if not self.queue.placed[self.name] and (
            self.config.workdir != self._in_use.workdir or self.config.gateway != self._in_use.gateway
        ):
            await self._tidy_through(session.helper.call)
        await session.helper.close()

    async def _run(self) -> None:
        deaths = 0
        while True:
            await self._wanted.wait()
            born = self.queue.clock()
            session = HelperSession(self, await self.context.start_helper())
            probing = Tasks()
            try:
                await self._open(session)
                probing.keep(self._keep_probed)
                await session.listen()
            except HelperDied:
                log.warning("%s: the helper ended; starting another", self.name)
                if deaths >= 3 and not self._opened.is_set():
                    self._prober.failure = (Code.FAULT, f"its helper fails as it starts; see {self.home.log}")
            except Failure as failure:
                if failure.code == Code.SUPERSEDED:
                    self.queue.timeline.halt(superseded(f"the site {self.name}"))
                self._prober.failure = (Code.FAULT, str(failure))
                self._misconfigured = not self._opened.is_set() and not self._configured.is_set()
            finally:
                self.session, self._probed = None, None
                self._opened.clear()
                await probing.stop()
                await session.close()
            self.context.changed.set()
            if self._misconfigured:  # the helper refused the settings, and so would the next
                self._opened.set()
                await pause(self._configured, 60)
                self._misconfigured = False
                continue
            deaths = deaths + 1 if self.queue.clock() < born + 5 else 0
            await asyncio.sleep(backoff(deaths, 0.05, 10))

    async def _open(self, session: HelperSession) -> None:
        config = self._usable_config()
        self._configured.clear()
        self._opened.clear()
        if self._link(config)[:2] != self._link(self._in_use)[:2] and not self.queue.placed[self.name]:
            self.facts = {}
        self._in_use = config
        generation = max(self.queue.recall("generation", 0) + 1, int(self.queue.clock()))
        self.queue.remember("generation", generation)
        self._save()
        self.queue.commit()
        batch, timeline = config.batch or self.facts.get("BatchSystem"), self.queue.timeline
        site = site_settings(self.name, config, batch, self.queue.id, self.home, generation, self.environment)
        recovered = self.queue.recall(UNSURVEYED + self.name, False)
        site["history"] = History(mark=str(timeline.head), runs=timeline.runs, take_over=recovered)
        opening = session.open(site)
        self.session = session
        await opening
        self._prober.failure = None
        self._opened.set()

    async def _keep_probed(self) -> None:
        ping = functools.partial(self.call, "PING") if self.config.host else None
        await self._prober.run(functools.partial(self.probe, thorough=False), ping)

    def _link(self, config: SiteConfig) -> tuple[object, ...]:
        """The settings that a helper is started with."""
        batch = config.batch or self.facts.get("BatchSystem")
        return (
            config.gateway or config.host,
            batch,
            config.credential,
            config.transport,
            config.ssh_config,
            config.workdir,
            config.setup,
            config.settings,
        )
