"""Drives one DAG: submits the steps that `DagProgress` gives out, and tells it how their jobs end.

A step's jobs are submitted under a token made of the DAG, the node and the step's number, and that number
is committed no later than the jobs. So after a crash the token finds them, or shows that there are none.
An event only says where to look: what happened is always read from the queue.
"""

from __future__ import annotations

import asyncio
import contextlib
import shutil
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from gridmanager.attributes import Universe
from gridmanager.errors import StorageError, UserError
from gridmanager.intake.submission import Receipt
from gridmanager.jobs import limits
from gridmanager.jobs.dependency import WAITING
from gridmanager.jobs.doubt import IN_DOUBT
from gridmanager.jobs.events import Forget, Hold, HoldCode, Remove
from gridmanager.jobs.job import FOR_SITES, JOB_STATUS, LIVE, SNAPSHOT, Job, JobId, State
from gridmanager.manager import Manager
from gridmanager.queue.queue import Change
from gridmanager.sandbox.named import named_by
from gridmanager.sandbox.overlay import Overlay
from gridmanager.sandbox.snapshots import sources_of
from gridmanager.sandbox.written import ANYONE, as_they_are
from gridmanager.tasks import pause
from gridmanager.workflows import endings, rescue, views
from gridmanager.workflows.ahead import NodesAhead, is_void
from gridmanager.workflows.dagjob import DagJob
from gridmanager.workflows.graph import MOST_WARNINGS, DagNode, NodeKind
from gridmanager.workflows.intermediates import free_unwanted, jobs_of
from gridmanager.workflows.jobrules import OWN_RETRIES, is_throttled
from gridmanager.workflows.nodestep import NodeStep
from gridmanager.workflows.plan import DagPlan, DagRequest
from gridmanager.workflows.precedence import Precedence
from gridmanager.workflows.progress import (
    JOB_REMOVED,
    NOT_SUBMITTED,
    DagProgress,
    DagStatus,
    NodeState,
    StepOutcome,
)
from gridmanager.workflows.reports import Reports
from gridmanager.workflows.steps import Ad, Steps, writes_directly
from gridmanager.workflows.store import DagStore

BATCH = 50
"""Steps that are prepared together, and share a commit."""
DESCRIBE_SECONDS = 1.0
"""The counts in the DAG's ad go along with other changes, or else wait this long for a commit."""
_HELD = (State.HOLDING, State.HELD)

SubmitDag = Callable[[DagRequest, str, Ad, Overlay], Awaitable[Receipt]]
_Prepared = tuple[list[Ad], list[str], Overlay]
"""A step's ads, the warnings about them, and the files that it sees."""


class DagRun:
    def __init__(
        self,
        manager: Manager,
        store: DagStore,
        submit_dag: SubmitDag,
        id: int,
        plan: DagPlan,
        progress: DagProgress,
    ) -> None:
        self.id = id
        self.plan = plan
        self.progress = progress
        self.steps: dict[int, NodeStep] = {}
        """The steps that have jobs, by cluster."""
        self.dag_job = DagJob(manager.queue, id)
        self._manager = manager
        self._queue = manager.queue
        self._store = store
        self._submit_dag = submit_dag
        self._builder = Steps(id, plan, progress, manager.home.spool)
        self.ahead = NodesAhead(progress, manager.queue)
        self._has_looked_ahead = self._is_resting = False
        self._reports = Reports(progress)
        self._pending = {step.token: step for step in map(self._step, progress.active)}
        self._hold_scripts: deque[NodeStep] = deque()
        """HOLD scripts that wait for their turn."""
        self._dirty: dict[int, None] = {}
        self._idle = self._holds_running = 0
        self._activities: Counter[str] = Counter()
        self._paused = self.dag_job.job.flag(IN_DOUBT)  # a recovery holds the DAG, and lets its nodes run on
        self._forgotten = False
        self._described: tuple[dict[str, Any], float] = {}, 0.0
        self._saved = repr(progress.summary)
        self._wake = asyncio.Event()

    def notice(self, change: Change) -> None:
        before, job, _ = change
        if job.id.cluster == self.id:
            if job.state is State.REMOVED and self.dag_job.job.state is State.REMOVED:
                self._forgotten = before.attempt is not None
                if not self._forgotten and self.progress.summary.exit_code is None:
                    self.dag_job.wind_down()
            if job.state is before.state and job.state is not State.HELD:
                return
        elif step := self.steps.get(job.id.cluster):
            self._dirty[step.cluster] = None
            step.troubled |= job.state in (State.FAILED, State.REMOVED)
            renewed = job.own.get(SNAPSHOT) != before.own.get(SNAPSHOT)
            # By the user, and not by a dependency.
            if renewed and job.flag(WAITING) >= before.flag(WAITING) and (before.attempt or not job.attempt):
                with contextlib.suppress(OSError):
                    self._builder.log.add(ANYONE, as_they_are({source: source for source in sources_of(job)}))
            newly_held = job.state in _HELD and before.state not in _HELD
            if newly_held and step.kind == "JOB" and step.node.hold and not self.dag_job.paused:
                token = f"dag:{self.id}:hold:{job.id}:{job.number('NumHolds')}"
                self._hold_scripts.append(NodeStep(step.node, "HOLD", step.node.hold, token))
        self.ahead.notice(job.id.cluster)
        self._wake.set()

    async def run(self) -> None:
        """Run the DAG to its end. After an exception it can be called again."""
        progress = self.progress
        for step in list(self._pending.values()):
            if receipt := self._manager.submissions.find(step.token):
                self._follow(step, receipt)
        if self.dag_job.job.flag(FOR_SITES):
            self.ahead.recover(self._cluster_ahead)
        self._dirty = dict.fromkeys(self.steps)
        while True:
            self._wake.clear()
            await self._obey()
            while self._dirty:
                dirty, self._dirty = self._dirty, {}
                for cluster in dirty:
                    await self._examine(self.steps.get(cluster))
            if progress.summary.stopped:
                await self._stop_steps(progress.summary.stopped, progress.is_stopped)
            busy = False
            if not self.dag_job.paused:
                if progress.at_rest and await self._conclude():
                    return
                busy = await self._advance() or await self._go_ahead()
            self._save()
            await self._report()
            if busy or self._dirty:
                await asyncio.sleep(0)
            else:
                self._is_resting = True
                await pause(self._wake, self._next_timeout())
                self._is_resting = False

    @property
    def is_busy(self) -> bool:
        return self._wake.is_set() or not self._is_resting

    async def _obey(self) -> None:
        """Do to the whole DAG what was done to its own job."""
        dag_job, queue = self.dag_job, self._queue
        job = dag_job.job
        if job.state in (State.REMOVING, State.REMOVED):
            self.progress.stop("the DAG was removed", DagStatus.REMOVED)
            if self._forgotten:
                await endings.act(queue, self._clusters(), LIVE, Forget(f"its DAG, {self.id}, was removed"))
        elif dag_job.paused:
            # A script that has started is let be, because it could not be run again unnoticed.
            for scripts in () if self._paused else (False, True):
                clusters = [cluster for cluster, step in self.steps.items() if bool(step.script) is scripts]
                clusters += () if scripts else self.ahead.clusters.values()
                await endings.act(queue, clusters, LIVE, Hold(f"its DAG, {self.id}, is held", gently=scripts))
            self._paused = True
            if dag_job.job.state is State.HOLDING:
                dag_job.confirm_stop()
        elif job.state in (State.VACATING, State.IDLE):
            dag_job.confirm_stop()
            self._paused = False
            await endings.release(self._manager, self._clusters(), f"its DAG, {self.id}, was released")
            self._dirty |= dict.fromkeys(self.steps)
            dag_job.start()

    async def _examine(self, step: NodeStep | None) -> None:
        if step is None:
            return None
        queue, settings = self._queue, self.plan.dag.settings
        tolerance = 0 if step.script else endings.tolerated(step.node, settings, step.size)
        first = queue.get(JobId(step.cluster, 0))
        if not (states := Counter(queue.counters.clusters.get(step.cluster, {}))):
            if is_void(first) and not step.removed:
                return self._start_over(step)
            ending = await endings.ending(queue, self._manager.store, step.cluster, step.size, tolerance)
            runs = int(first.number("NumJobCompletions")) if first and first.flag(OWN_RETRIES) else 0
            return await self._end(step, ending._replace(retries=max(runs - 1, 0)))
        if first and first.attempt and not self._has_looked_ahead:
            await self._look_ahead(first.attempt.site)
        waiting = sum(number for state, number in states.items() if JOB_STATUS[state] == 1)
        held = states[State.HELD] + states[State.HOLDING]
        self._count(step, -1)
        step.idle = 0 if step.script else waiting + held
        step.activity = "running" if states.total() > waiting + held else "idle" if waiting else "held"
        self._count(step, 1)
        only_held = states.keys() == {State.HELD}
        step.stuck = await endings.stuck_job(queue, step.cluster, step.size) if only_held else None
        if step.script and step.stuck and step.stuck.number("HoldReasonCode") != HoldCode.USER:
            why = step.stuck.text("HoldReason")
            await self._end(
                step, StepOutcome(1, f"could not run: {why.rpartition('. ')[0] or why}", cluster=step.cluster)
            )
            if job := queue.get(step.stuck.id):
                queue.apply(job, Remove(why))
        elif step.troubled and step.size > 1 and not step.removed and endings.fails_fast(step.node, settings):
            step.troubled = False
            queue.commit()
            (tally,) = queue.store.tallies([step.cluster])
            if tally.failed + tally.removed > tolerance:
                await endings.act(queue, [step.cluster], LIVE, Remove(endings.SIBLING_FAILED))
                step.removed = True
        return None

    async def _end(self, step: NodeStep, ending: StepOutcome) -> None:
        first = self._queue.get(JobId(step.cluster, 0)) if step.cluster else None
        if first and writes_directly(first):
            await self._write("the DAG's log", self._builder.note_end, step.node, first)
        if step.script and step.cluster:
            if step.script.debug:
                facts = step.node, step.script, step.kind, step.cluster, ending.code
                await self._write(step.script.debug[0], self._builder.add_to_debug_file, *facts)
            self._builder.forget_script(step.cluster)
        if ending.warning:
            self._warn(f"node {step.node.name}: {ending.warning}")
        if self.steps.pop(step.cluster, None):
            self._count(step, -1)
        self._pending.pop(step.token, None)
        if step.kind == "HOLD":
            self._holds_running -= 1
        elif step.node.kind is NodeKind.SERVICE and step.removed:  # which is how a service is meant to end
            self.progress.ended(step.node, ending._replace(code=0), self._queue.clock())
        else:
            self.progress.ended(step.node, ending, self._queue.clock())
            self.ahead.follow(step.node)
        self._save_progress()

    async def _stop_steps(self, why: str, concerns: Callable[[DagNode], bool]) -> None:
        for step in [step for step in self._pending.values() if concerns(step.node)]:
            await self._end(step, StepOutcome(JOB_REMOVED, f"was not started: {why}"))
        steps = [step for step in self.steps.values() if concerns(step.node) and not step.removed]
        clusters = (step.cluster for step in steps)
        await endings.act(self._queue, clusters, LIVE, Remove(why))
        for step in steps:
            step.removed = True
        self._hold_scripts.clear()
        await self.ahead.remove(concerns, why)

    async def _advance(self) -> bool:
        """Start the steps that may begin. Returns whether there is more to do at once."""
        progress, most_holds = self.progress, self.plan.dag.settings.max_hold
        while progress.save_points:
            node = progress.save_points[0]
            await self._write(node.save_point, rescue.save, progress, node)
            del progress.save_points[0]
        nodes = [] if self._pending else progress.take(self._queue.clock(), self._idle, BATCH)
        steps = list(map(self._step, nodes))
        while self._hold_scripts and (not most_holds or self._holds_running < most_holds):
            steps.append(self._hold_scripts.popleft())
            self._holds_running += 1
        self._pending |= {step.token: step for step in steps}
        more = progress.has_more(self._idle)
        if self._pending or more or not (stuck := self._stuck()):
            self.dag_job.go_on()
        else:
            self.dag_job.stall(
                f"It can go no further while job {stuck.id}, of node {stuck.text('DAGNodeName')}, is held: "
                + stuck.text("HoldReason")
            )
        self._save()
        for step in (step for step in steps if step.kind == "JOB" and self.ahead.pop(step.node)):
            if receipt := self._manager.submissions.find(step.token):
                self._follow(step, receipt)
        if self._pending:
            await self._launch(list(self._pending.values()))
        return more or (progress.at_rest and not self._has_steps())

    def _cluster_ahead(self, node: DagNode) -> int | None:
        receipt = self._manager.submissions.find(self._token(node, 1))
        return receipt.cluster if receipt else None

    async def _look_ahead(self, site: str) -> None:
        """Begin to queue nodes before their turn, if this site of one of its jobs keeps a backlog."""
        driver, manager = self._manager.sites.get(site), self._manager
        if not (driver and manager.broker.backlogs.keeps_one(driver)):
            return
        self._has_looked_ahead = allowed = True
        if any(is_throttled(node, self.progress) for node in self.plan.dag.nodes):
            steps = (each for each in self.steps.values() if each.kind == "JOB")
            jobs = (
                self._queue.get(JobId(s.cluster, 0)) for s in steps if is_throttled(s.node, self.progress)
            )
            snapshot = self.dag_job.job.text(SNAPSHOT)
            files = Overlay(manager.store, manager.snapshots, snapshot, self._builder.log)
            allowed = all(job.text(limits.OF_A_DAG) for job in jobs if job and job.state in LIVE)
            allowed = allowed and await asyncio.to_thread(self._builder.has_single_jobs, files.locate)
        self.ahead.begin(allowed)

    async def _go_ahead(self) -> bool:
        """Queue some nodes before their turn. Returns whether there were any."""
        if not self.ahead.is_on or self.progress.summary.stopped:
            return False
        active = {step.node: step.cluster for step in self.steps.values() if step.kind == "JOB"}
        nodes = self.ahead.take(active.get, BATCH)
        for cluster in {cluster for parents in nodes.values() for cluster in parents}:
            self._manager.dependencies.handover.logs.begin(cluster)  # before the DAG's log is read
        steps = [NodeStep(node, "JOB", None, self._token(node, 1), parents=nodes[node]) for node in nodes]
        if steps:
            await self._launch(steps)
        return bool(steps)

    def _start_over(self, step: NodeStep) -> None:
        """Its jobs went ahead, and were removed at the failure of a parent that has since succeeded."""
        self._count(self.steps.pop(step.cluster), -1)
        self.progress.pass_over(step.node)
        fresh = self._step(step.node)
        self._pending[fresh.token] = fresh

    def _clusters(self) -> list[int]:
        return [*self.steps, *self.ahead.clusters.values()]

    def _stuck(self) -> Job | None:
        """A held job, if nothing but such jobs keeps the DAG from its end."""
        busy = self._activities["idle"] or self._activities["running"] or self._holds_running
        if busy or self.progress.next_time:
            return None
        stuck = [step.stuck for step in self.steps.values() if step.node.kind is not NodeKind.SERVICE]
        return stuck[0] if stuck and all(stuck) else None

    async def _launch(self, steps: list[NodeStep]) -> None:
        clusters = [0 if step.is_subdag else self._queue.reserve() for step in steps]
        snapshot, sites = self.dag_job.job.text(SNAPSHOT), self._manager.sites
        drivers = (
            filter(None, [sites.get(self.plan.request.site)])
            if self.plan.request.site
            else sites.open_to_all()
        )
        self._builder.is_site_bound = any(map(self._manager.broker.backlogs.keeps_one, drivers))
        prepared = await asyncio.to_thread(
            lambda: list(map(partial(self._prepare, snapshot), steps, clusters))
        )
        if self.dag_job.paused:
            return
        if self.dag_job.job.state in (State.REMOVING, State.REMOVED) and not self.progress.summary.stopped:
            return
        submits = map(self._submit, steps, clusters, prepared)
        for outcome in await asyncio.gather(*submits, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    def _prepare(self, snapshot: str, step: NodeStep, cluster: int) -> _Prepared | UserError:
        try:
            manager, log = self._manager, self._builder.log
            log.update()
            files = Overlay(manager.store, manager.snapshots, snapshot, log, Precedence(step.node))
            if step.is_subdag:
                return [], [], files
            if step.script:
                ads, warnings = (
                    [self._builder.script(step.node, step.script, step.kind, cluster)],
                    list[str](),
                )
            else:
                ads, warnings = self._builder.jobs(step.node, cluster, files.locate, step.parents)
            ads[0] |= named_by(jobs_of(ads), files)
        except UserError as error:
            return error
        except OSError as error:
            return UserError(f"cannot read {error.filename}: {error.strerror}")
        return ads, warnings, files

    async def _submit(self, step: NodeStep, cluster: int, prepared: _Prepared | UserError) -> None:
        try:
            if isinstance(prepared, UserError):
                raise prepared
            ads, warnings, files = prepared
            inherited = {FOR_SITES: True} if self.dag_job.job.flag(FOR_SITES) else {}
            if step.is_subdag:
                request, marks = self._builder.subdag(step.node), self._builder.marks(step.node)
                receipt = await self._submit_dag(request, step.token, marks | inherited, files)
            else:
                site = None if _has_place(ads[0]) else self.plan.request.site
                ads[0] |= inherited
                receipt = await self._manager.submissions.submit(
                    lambda _: ads, step.token, site=site, cluster=cluster, recorder=files.record
                )
        except StorageError:
            raise
        except UserError as error:
            if step.parents is None:
                return await self._end(step, StepOutcome(NOT_SUBMITTED, f"could not be submitted: {error}"))
            self.ahead.reasons[step.node] = str(error)
            return None
        self._warn(*warnings, *receipt.warnings)
        if step.parents is None:
            return self._follow(step, receipt)
        self.ahead.add(step.node, receipt.cluster)
        return self.ahead.follow(step.node)

    def _follow(self, step: NodeStep, receipt: Receipt) -> None:
        del self._pending[step.token]
        step.cluster, step.size = receipt.cluster, receipt.count
        step.idle = 0 if step.script else receipt.count
        self.steps[step.cluster], self._dirty[step.cluster] = step, None
        self._count(step, 1)
        self.ahead.forget_void(step.node)
        self.ahead.follow(step.node)

    def _has_steps(self) -> bool:
        return bool(self.steps or self._pending or self._hold_scripts)

    async def _conclude(self) -> bool:
        """Write the rescue file, run the FINAL node, and end the DAG. Returns True once it has ended."""
        progress, summary, final = self.progress, self.progress.summary, self.plan.dag.final
        await self._stop_steps(
            "a node above it failed", lambda node: progress[node].state is NodeState.FUTILE
        )
        if progress.exit_code and self.plan.dag.settings.max_rescue:
            file = await self._write("the rescue file", rescue.write, progress)
            summary.rescue_file = file or summary.rescue_file
        if final and not self._forgotten and progress.start_final():
            return False
        await self._stop_steps("the DAG was over", lambda node: node.kind is NodeKind.SERVICE)
        if self._has_steps():
            return False
        await self._report(last=True)
        logs, failed = self._manager.dependencies.handover.logs, bool(progress.exit_code)
        await self._write("the log of its outputs", logs.note_dag, self.id, self._builder.log, failed)
        if not (progress.exit_code or summary.rescue_file):  # or the next submit would skip nodes
            await self._write("the old rescue files", rescue.retire, self.plan.dag, None)
        ending = self._builder.legacy.conclude, failed, bool(self.plan.request.outer)
        makers = await self._write("the list of intermediate files", *ending)
        if self.dag_job.paused or self.dag_job.job.state in (State.VACATING, State.IDLE):
            return False
        free_unwanted(self._manager.kept, self.id, makers)
        summary.exit_code = progress.exit_code
        self._save(last=True)
        self.dag_job.finish(summary.exit_code)
        shutil.rmtree(self._builder.folder, ignore_errors=True)
        if not summary.exit_code and not self.plan.request.outer:
            self._builder.log.path.unlink(missing_ok=True)
        return True

    def _save_progress(self) -> bool:
        """Returns whether there was anything to save. A node's ending and the stop it causes go together."""
        changed, summary = bool(self.progress.changed), repr(self.progress.summary)
        if changed:
            self._reports.outdated()
            self._store.save_nodes(self.id, self.progress)
        if summary != self._saved:
            self._store.save_summary(self.id, self.progress.summary)
            self._saved, changed = summary, True
        return changed

    def _attributes(self) -> dict[str, Any]:
        return views.attributes(self.progress, self._activities + Counter(self.ahead.activities.values()))

    def _save(self, last: bool = False) -> None:
        now, attributes = self._queue.clock(), self._attributes()
        timely = self._save_progress() or last or now >= self._described[1] + DESCRIBE_SECONDS
        if timely and attributes != self._described[0]:
            self.dag_job.describe(attributes)
            self._described = attributes, now

    async def _report(self, last: bool = False) -> None:
        for path, write in self._reports.due(self._queue.clock(), last):
            await self._write(path, write)

    def _next_timeout(self) -> float | None:
        times = [self._reports.next_time, None if self.dag_job.paused else self.progress.next_time]
        if self._attributes() != self._described[0]:
            times.append(self._described[1] + DESCRIBE_SECONDS)
        soonest = min(filter(None, times), default=None)
        return soonest and max(soonest - self._queue.clock(), 0.01)

    async def _write(self, what: str, write: Callable[..., Any], *arguments: Any) -> Any:
        """Write a file in a thread. A failure is a warning, and does not stop the DAG."""
        try:
            return await asyncio.to_thread(write, *arguments)
        except OSError as error:
            return self._warn(f"cannot write {what}: {error.strerror}")

    def _warn(self, *messages: str) -> None:
        known = self.progress.summary.warnings
        known += [text for text in dict.fromkeys(messages) if text not in known][: MOST_WARNINGS - len(known)]

    def _count(self, step: NodeStep, number: int) -> None:
        self._idle += number * step.idle
        if step.kind != "HOLD" and step.node.kind is not NodeKind.SERVICE:
            self._activities[step.activity] += number

    def _step(self, node: DagNode) -> NodeStep:
        record = self.progress[node]
        kind = "JOB" if record.state is NodeState.SUBMITTED else record.state.name
        return NodeStep(node, kind, self.progress.script(node), self._token(node))

    def _token(self, node: DagNode, steps_on: int = 0) -> str:
        return f"dag:{self.id}:{node.index}:{self.progress[node].steps + steps_on}"


def _has_place(ad: Ad) -> bool:
    return "GridSite" in ad or "GridResource" in ad or ad.get("JobUniverse") in Universe.BESIDE_THE_MANAGER
