"""What there is to say of a job that has ended or is held, and what would get it going."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence

from glidein.status import Cause
from gridmanager.attributes import ERROR_LINE, output_note
from gridmanager.jobs import causes, failures, growth, launch, policy
from gridmanager.jobs.dependency import HeldAs
from gridmanager.jobs.events import HoldCode
from gridmanager.jobs.job import Job, JobId, State
from gridmanager.jobs.script import script_of
from gridmanager.manager import Manager
from gridmanager.reporting.why.finding import Advice, Finding, Kind
from gridmanager.reporting.why.refusals import RequestMends
from gridmanager.sandbox import streams

RAISED = (Kind.MORE_MEMORY, Kind.MORE_TIME, Kind.MORE_DISK)
_RESOURCES = {Kind.MORE_MEMORY: growth.MEMORY, Kind.MORE_TIME: growth.TIME}
_MORE = {Cause.MEMORY_LIMIT.value: Kind.MORE_MEMORY, Cause.DISK_LIMIT.value: Kind.MORE_DISK}
_TOO_LONG = (HoldCode.TOO_LONG, HoldCode.EXECUTED_TOO_LONG)
_ASKED_FOR = (HoldCode.USER, HoldCode.SUBMITTED_ON_HOLD)


def of_ending(manager: Manager, job: Job) -> Finding:
    note = output_note(job.text)
    if job.state is State.COMPLETED:
        return Finding(f"It succeeded, but {note}" if note else "It succeeded.")
    if job.state is State.REMOVED:
        return Finding(f"It was removed: {job.text('RemoveReason')}", _again(manager, job, Kind.RETRY))
    again = _again(manager, job, Kind.RETRY_MENDED)
    if error := job.text("DataError") or job.text("ExitReason"):
        return Finding(f"It failed: {error}", again)
    line = job.text(ERROR_LINE)
    text = f"It failed with {causes.ending(job)}{f'; {note}' * bool(note)}."
    text += f" Its last error: {line}" * bool(line)
    return _failure(job, text, again)


def of_hold(manager: Manager, job: Job) -> Iterator[Finding]:
    code, reason = job.number("HoldReasonCode"), job.text("HoldReason")
    if causes.is_held_for_failing(job):
        yield _failure(job, f"It failed with {causes.cause_of(job)}", Kind.RELEASE_MENDED.on(job.id))
    else:
        reason = reason.replace(failures.SEE_WHY.format(id=job.id), "")
        yield Finding(reason or "It is held.", _for_hold(manager, job))
    if job.number("ReleaseAt"):
        yield Finding("It will be released by itself after a pause.")
    elif (
        code != HoldCode.DEPENDENCY
        and policy.may_release(job)
        and (when := job.ad.lookup("PeriodicRelease")) is not None
    ):
        yield Finding(f"It will be released by itself when {when} holds.")


def neediest(kind: Kind, jobs: Sequence[Job]) -> Job:
    return max(jobs, key=_RESOURCES[kind].too_little if kind in _RESOURCES else _disk)


def raised(manager: Manager, kind: Kind, jobs: Sequence[Job]) -> list[str]:
    """The KEY=VALUE words that give these jobs more of what they ran out of, if there is more to be had."""
    if jobs[0].number("HoldReasonCode") == HoldCode.EXECUTED_TOO_LONG:
        return growth.longer_duration(jobs)
    if kind in _RESOURCES:
        return growth.advice(jobs, _RESOURCES[kind], manager.sites.ceilings(jobs[0]))
    most = max(map(_disk, jobs))
    return [f"request_disk={2 * math.ceil(most)}"] * (most > 0)


def _for_hold(manager: Manager, job: Job) -> Advice | None:
    code, cause, id = job.number("HoldReasonCode"), job.text("HoldCause"), job.id
    if code in _ASKED_FOR:
        dag = _dag_of(manager, job)
        is_dags = dag and dag.state in (State.HELD, State.HOLDING)
        return Kind.RELEASE.on_batch(dag.id.cluster) if dag and is_dags else Kind.RELEASE.on(id)
    if code == HoldCode.CREDENTIAL or (code, job.number("HoldReasonSubCode")) == (
        HoldCode.DEPENDENCY,
        HeldAs.STUCK,
    ):
        return None  # it is released with what it waits for
    if code == HoldCode.MISSED_DEFERRAL:
        return Kind.START_LATE.on(id, "deferral_window=")
    more = Kind.MORE_TIME if code in _TOO_LONG else _MORE.get(cause)
    if more and (words := raised(manager, more, [job])):
        return more.on(id, *words)
    if code == HoldCode.SYSTEM_POLICY and not job.text("DAGFile"):  # its batch is paused
        counts = manager.queue.counters.clusters[id.cluster]
        size = (
            counts[State.HELD] + counts[State.HOLDING] + manager.queue.store.tallies([id.cluster])[0].failed
        )
        return Kind.RETRY_PAUSED.on_batch(id.cluster)._replace(size=size)
    if cause in failures.OF_ITS_REQUEST and script_of(job):  # a release would not read its script again
        return Kind.RETRY_MENDED.on(id)
    if cause in failures.OF_ITS_REQUEST and (mend := RequestMends(manager).of(job)):
        return Kind.MEND_REQUEST.on(id, *mend)
    return Kind.RELEASE_MENDED.on(id)


def _again(manager: Manager, job: Job, kind: Kind) -> Advice | None:
    """A node's job is run again by its DAG, which must have ended for that."""
    whole = manager.queue.get(JobId(manager.queue.store.whole(job.cluster).id, 0))
    if whole is None or not whole.text("DAGFile"):
        return kind.on(job.id)
    has_stopped = whole.state in (State.FAILED, State.REMOVED)
    return Kind.RESUME_DAG.on_batch(whole.id.cluster) if has_stopped else None


def _dag_of(manager: Manager, job: Job) -> Job | None:
    id = 0 if job.cluster.remote_user else int(job.number("DAGManJobId"))
    return manager.queue.get(JobId(id, 0)) if id else None


def _failure(job: Job, text: str, again: Advice | None) -> Finding:
    """The streams of a DAG's script are deleted once the DAG has read them."""
    kept = (launch.stream_destination(job, name) or streams.in_place(job, name) for name in ("Out", "Err"))
    has_logs = any(kept) and not job.text("DAGScript")
    if job.text("Err") in ("", os.devnull) and not (job.text(ERROR_LINE) or launch.joins_streams(job)):
        text = f"{text.rstrip('.')}. It names no `error` file, so its error output was not kept."
    return Finding(text, Kind.LOGS.words(job.id), again) if has_logs else Finding(text, again)


def _disk(job: Job) -> float:
    return max(job.number("RequestDisk"), job.number("DiskUsage"))
