"""All the DAGs of one manager: submitting them, taking them up again after a restart, and looking at them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable

import classads
from classads.arguments import join_environment
from gridmanager.attributes import DEFAULTS, INHERITED, Universe
from gridmanager.errors import UserError
from gridmanager.intake.callers import Caller
from gridmanager.intake.submission import Receipt
from gridmanager.jobs.events import Remove
from gridmanager.jobs.job import FINISHED, Attributes, Job, JobId
from gridmanager.jobs.launch import inherited_environment
from gridmanager.manager import Manager
from gridmanager.queue.queue import Change
from gridmanager.sandbox import written
from gridmanager.sandbox.overlay import Overlay
from gridmanager.submit import values
from gridmanager.workflows import rescue, views
from gridmanager.workflows.dagjob import DagJob
from gridmanager.workflows.plan import DagPlan, DagRequest
from gridmanager.workflows.progress import DagProgress, Summary
from gridmanager.workflows.run import DagRun
from gridmanager.workflows.steps import Ad, Steps
from gridmanager.workflows.store import DagStore
from gridmanager.workflows.survey import project_notes, survey
from gridmanager.workflows.tables import SITE


class Workflows:
    def __init__(self, manager: Manager, ids: set[int]) -> None:
        """`ids` has those of all DAGs, and new ones are added to it."""
        self._ids = ids
        self._manager = manager
        self._queue = manager.queue
        self._store = DagStore(manager.queue)
        self._runs: dict[int, DagRun] = {}
        self._files: dict[str, int] = {}
        """The DAG that is running from each file. A second would repeat its nodes."""
        self._admitting = asyncio.Lock()
        self._last_seen: tuple[int, DagPlan, DagProgress] | None = None
        self._queue.listeners.append(self._notice)

    async def submit(
        self, request: DagRequest, token: str, marks: Ad | None = None, outer: Overlay | None = None
    ) -> Receipt:
        """Queue a DAG durably, once for each token.

        A sub-DAG has `marks`, more attributes of its own job, and sees the files that its node does.
        """
        submissions = self._manager.submissions
        if done := submissions.find(token):
            return done
        if request.site:
            self._manager.sites.named(request.site)
        locate, snapshots = outer.locate if outer else str, self._manager.snapshots
        plan, progress, packed = await asyncio.to_thread(_prepare, request, locate)
        with snapshots.collector.paused():
            sources = await asyncio.to_thread(survey, plan, locate)
            warnings = progress.summary.warnings
            warnings += await asyncio.to_thread(project_notes, sources)
            snapshot = await snapshots.take(
                sources, "", outer.record if outer else None, warnings, request.environment
            )
            return await self._admit(plan, progress, packed, token, marks or {}, snapshot)

    async def sources(self, job: Job) -> set[str]:
        """What the snapshot of this DAG's own job is to hold."""
        stored, environment = self._store.read(job.id.cluster), {}
        with contextlib.suppress(ValueError):  # which shows when it is taken up
            environment = inherited_environment(job)
        return await asyncio.to_thread(lambda: survey(stored.load(environment)[0])) if stored else set()

    async def _admit(
        self, plan: DagPlan, progress: DagProgress, packed: bytes, token: str, marks: Ad, snapshot: Attributes
    ) -> Receipt:
        submissions, request = self._manager.submissions, plan.request
        async with self._admitting:
            if done := submissions.find(token):
                return done
            self._refuse_duplicate(request)
            id = self._queue.reserve()
            admission = submissions.admission(Caller.operator())
            ad = admission.shared(_ad(plan, progress) | marks, id, int(self._queue.clock()))
            ad = self._manager.environments.filed(id, ad)
            retire = request.force or request.rescue is not None
            await asyncio.to_thread(self._write_files, id, plan, progress, retire)
            writes = self._store.creation(id, packed, progress.summary)
            await self._queue.submit(id, token, {**ad, **snapshot, "GridSite": SITE}, [{}], writes)
            self._ids.add(id)
            self._start(id, plan, progress)
        return Receipt(id, 1, list(progress.summary.warnings))

    async def resume(self, ids: Iterable[int]) -> None:
        """Take up DAGs that were running when the manager ended, or whose jobs have been retried."""
        for id in ids:
            async with self._admitting:
                if id not in self._runs and (stored := self._store.read(id)):
                    dag_job = DagJob(self._queue, id)
                    try:
                        loaded = await asyncio.to_thread(stored.load, inherited_environment(dag_job.job))
                    except (UserError, ValueError) as error:  # which must not keep the manager from starting
                        dag_job.start()
                        dag_job.stall(f"It cannot be taken up: {error}")
                    else:
                        await self._resume(id, *loaded)

    def jobs(self) -> list[Job]:
        """The own job of every DAG, in order of id."""
        return [job for id in self._store.ids() if (job := self._queue.get(JobId(id, 0)))]

    def unqueued(self) -> Iterable[tuple[int, str]]:
        for run in (run for run in self._runs.values() if not run.dag_job.paused):
            yield from ((number, why) for why, number in run.ahead.unqueued(run.is_busy).items())

    async def look(self, id: int) -> views.DagView:
        """The state of a DAG, whether it is running or has ended."""
        seen = self._last_seen
        if id not in self._runs and (seen is None or seen[0] != id):
            stored = self._store.read(id)
            seen = self._last_seen = (id, *await asyncio.to_thread(stored.load)) if stored else None
        job, run = self._queue.get(JobId(id, 0)), self._runs.get(id)
        if job and run:
            steps = {
                step.node: (step.cluster, step.activity, step.stuck.text("HoldReason") if step.stuck else "")
                for step in run.steps.values()
                if step.kind != "HOLD"
            }
            for node, activity in run.ahead.activities.items():
                first = self._queue.get(JobId(cluster := run.ahead.clusters[node], 0))
                steps[node] = (cluster, activity, first.text("HoldReason") if first else "")
            return views.DagView(job, run.plan, run.progress, steps)
        if job and seen:
            return views.DagView(job, seen[1], seen[2], {})
        raise UserError(f"there is no DAG {id}; `grid dag status --all` lists them")

    async def _resume(self, id: int, plan: DagPlan, progress: DagProgress) -> None:
        job = self._queue.get(JobId(id, 0))
        if job and progress.summary.exit_code is None:
            self._start(id, plan, progress)
        elif job and job.state not in FINISHED:
            progress = progress.again()
            try:
                self._refuse_duplicate(plan.request)
                await asyncio.to_thread(self._write_files, id, plan, progress, False)
            except UserError as error:
                self._queue.apply(self._queue.get(job.id) or job, Remove(str(error)))
                return
            self._store.save_nodes(id, progress)
            self._store.save_summary(id, progress.summary)
            self._start(id, plan, progress)

    def _start(self, id: int, plan: DagPlan, progress: DagProgress) -> None:
        run = self._runs[id] = DagRun(self._manager, self._store, self.submit, id, plan, progress)
        file = os.path.realpath(plan.request.path)
        self._files[file], self._last_seen = id, None

        async def drive() -> None:
            await run.run()
            del self._runs[id]
            self._files.pop(file, None)
            self._last_seen = id, plan, progress

        self._manager.tasks.keep(drive)

    def _refuse_duplicate(self, request: DagRequest) -> None:
        if other := self._files.get(os.path.realpath(request.path)):
            raise UserError(
                f"{request.file} is already running, as DAG {other}; `grid wait {other}` waits for it, "
                f"and `grid rm {other}` ends it"
            )

    def _write_files(self, id: int, plan: DagPlan, progress: DagProgress, retire: bool) -> None:
        try:
            if retire:
                rescue.retire(plan.dag, keeping=plan.resumed_from)
            (steps := Steps(id, plan, progress, self._manager.home.spool)).write_files()
            if not steps.log.path.exists():
                steps.legacy.inherit(progress)
            self._forget_old_logs()
        except OSError as error:
            raise UserError(f"cannot write {error.filename}: {error.strerror}") from None

    def _forget_old_logs(self) -> None:
        """Those of DAGs that failed, once their snapshots are no longer kept."""
        since = time.time() - self._manager.config.store.keep
        for log in (self._manager.home.spool / "dags").glob(f"*{written.SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                if int(log.stem) not in self._queue.counters.clusters and log.stat().st_mtime < since:
                    log.unlink()

    def _notice(self, changes: list[Change]) -> None:
        for change in changes if self._runs else ():
            cluster = change.after.cluster
            outer = cluster.attributes.get("DAGManJobId")
            for id in (cluster.id, outer if isinstance(outer, int) else 0):
                if run := self._runs.get(id):
                    run.notice(change)


def _prepare(request: DagRequest, locate: Callable[[str], str]) -> tuple[DagPlan, DagProgress, bytes]:
    plan = DagPlan.read(request, locate)
    plan.warn_of_missing_files()
    return plan, DagProgress(plan.dag, summary=Summary(warnings=list(plan.dag.warnings))), plan.pack()


def _ad(plan: DagPlan, progress: DagProgress) -> Ad:
    request = plan.request
    ours = {
        "JobUniverse": Universe.SCHEDULER,
        "Cmd": request.path,
        "TransferExecutable": False,
        "Iwd": request.directory,
        "JobBatchName": request.name or os.path.basename(request.file),
        "DAGFile": request.file,
        "PauseAfterFailures": 0,
        INHERITED: join_environment({k: v for k, v in request.environment.items() if values.is_text(k + v)}),
        **views.attributes(progress, Counter()),
    }
    return DEFAULTS | {name: classads.to_json(value) for name, value in ours.items()} | plan.dag.attributes
