"""The outcome of one step of a node, read from its jobs in the queue."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Collection, Iterable

from gahp.store import Store
from gridmanager.attributes import output_note
from gridmanager.jobs import causes, launch, policy
from gridmanager.jobs.events import Event, Release
from gridmanager.jobs.job import FINISHED, Job, JobId, State
from gridmanager.manager import Manager
from gridmanager.queue.queue import Queue
from gridmanager.queue.selection import Selection
from gridmanager.sandbox import streams
from gridmanager.workflows.graph import DagNode
from gridmanager.workflows.progress import JOB_REMOVED, StepOutcome
from gridmanager.workflows.settings import Settings
from gridmanager.workflows.steps import tail

SIBLING_FAILED = "other jobs of its node failed"
"""The RemoveReason of jobs that are not the cause of their node's failure."""


def tolerated(node: DagNode, settings: Settings, size: int) -> int:
    if node.tolerance is None:
        return settings.tolerance
    return size * node.tolerance.failures // 100 if node.tolerance.percent else node.tolerance.failures


def fails_fast(node: DagNode, settings: Settings) -> bool:
    given = node.tolerance.fail_fast if node.tolerance else None
    return settings.fail_fast if given is None else given


async def act(queue: Queue, clusters: Iterable[int], states: Collection[State], event: Event) -> None:
    if chosen := frozenset(clusters):
        async for page in Selection(chosen).pages(queue, states):
            for job in page:
                queue.apply(job, event)


async def release(manager: Manager, clusters: Iterable[int], reason: str) -> None:
    queue, held = manager.queue, (State.HOLDING, State.HELD)
    if chosen := frozenset(clusters):
        async with manager.snapshots.releasing(Selection(chosen).pages(queue, held)) as snapshot:
            async for page in Selection(chosen).pages(queue, held):
                for job in page:
                    queue.apply(job, Release(reason, snapshot(job)))


async def stuck_job(queue: Queue, cluster: int, size: int) -> Job | None:
    """One of the cluster's held jobs, unless that is about to be released by its own policy."""
    job = queue.get(JobId(cluster, 0))
    if size > 1:
        async with contextlib.aclosing(Selection(frozenset({cluster})).pages(queue, {State.HELD})) as pages:
            job = next(iter(await anext(pages, [])), None)
    return None if job is None or job.number("ReleaseAt") or policy.periodic(job, queue.clock()) else job


async def ending(queue: Queue, store: Store, cluster: int, size: int, tolerance: int) -> StepOutcome:
    """The outcome of a finished cluster. If too many jobs failed, it is that of the earliest failure."""
    codes: list[int | None] = []
    failures: list[tuple[bool, float, JobId]] = []
    skipped: list[str] = []

    def count(job: Job | None) -> None:
        assert job is not None
        codes.append(None if job.state is State.REMOVED else _code(job))
        if job.state is not State.COMPLETED:
            failures.append(
                (job.text("RemoveReason") == SIBLING_FAILED, job.number("EnteredCurrentStatus"), job.id)
            )
        elif output_note(job.own.get) and not skipped:
            skipped.append(causes.cause_of(job))

    if size == 1:
        count(queue.get(JobId(cluster, 0)))
    else:
        async for page in Selection(frozenset({cluster})).pages(queue, FINISHED):
            for job in page:
                count(job)
    if len(failures) <= tolerance or not (first := queue.get(min(failures)[-1])):
        return StepOutcome(0, cluster=cluster, exit_codes=codes, warning="".join(skipped))
    who = "" if "DAGScript" in first.ad else f"job {first.id} "
    if first.state is State.REMOVED:
        said = f"{who}was removed: {first.text('RemoveReason')}"
        return StepOutcome(JOB_REMOVED, said, "", cluster, codes)
    stderr = await asyncio.to_thread(_last_errors, first, store)
    said = "; ".join(filter(None, (causes.ending(first), first.text("ProjectHint"))))
    return StepOutcome(_code(first) or 1, f"{who}failed: {said}", stderr, cluster, codes)


def _last_errors(job: Job, store: Store) -> str:
    if launch.stream_destination(job, "Err") is None:  # it ran here, and wrote the file itself
        return tail(os.path.join(job.text("Iwd"), job.text("Err")))
    return tail(stream) if (stream := streams.find(job, "Err", store)) else ""


def _code(job: Job) -> int:
    return -int(job.number("ExitSignal")) if job.flag("ExitBySignal") else int(job.number("ExitCode"))
