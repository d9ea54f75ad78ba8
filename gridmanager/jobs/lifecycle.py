"""The lifecycle: `(job, event) → (job, effects)`, with no I/O. The table at the end is all of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from glidein.status import Cause
from gridmanager.jobs import departure, dependency, doubt, failures, growth, intermediates, losses, policy
from gridmanager.jobs.chirp import take_updates
from gridmanager.jobs.draft import Draft
from gridmanager.jobs.events import (
    Assign,
    AttemptEvent,
    Cancel,
    Collect,
    Collected,
    Doubt,
    Edit,
    Effect,
    Event,
    Finalize,
    Finalized,
    Finished,
    Forget,
    Found,
    Gone,
    Hold,
    HoldCode,
    NotCollected,
    Provided,
    Queued,
    Recall,
    Release,
    Remove,
    Retry,
    Running,
    Staged,
    StagedOut,
    StatusEvent,
    Translated,
    Unblock,
    Updated,
    Upload,
)
from gridmanager.jobs.job import ACTIVE, FINISHED, LIVE, STOPPING, WAITING_AT_SITE, Job, State

_EXIT_ATTRIBUTES = ("ExitCode", "ExitSignal", "ExitBySignal", "ExitUnsure", "CompletionDate")


def step(job: Job, event: Event, now: int) -> tuple[Job, list[Effect]]:
    """An event that has no meaning in the job's state returns the same job."""
    transition = TABLE.get((job.state, type(event)))
    stale = isinstance(event, AttemptEvent) and (job.attempt is None or job.attempt.tag != event.tag)
    if transition is None or stale:
        return job, []
    draft = Draft(job, now)
    if isinstance(event, StatusEvent):
        draft.catch_up(event)
    if isinstance(event, StatusEvent | Updated) and event.outbox:
        take_updates(draft, event.outbox)
    transition(draft, event)
    if doubt.IN_DOUBT in job.own or isinstance(event, Doubt):
        doubt.heed(draft, job, event)
    after = draft.job
    return (job, []) if after == job else (after, draft.effects)


def _progress(job: Draft, event: Queued | Running) -> None:
    job.set(GridJobStatus=event.detail or None, NumDeclines=None)
    if isinstance(event, Queued):
        job.log_eviction("the scheduler requeued it")
    job.go(State.RUNNING if isinstance(event, Running) else State.QUEUED)


def _progress_while_stopping(job: Draft, event: Queued | Running) -> None:
    if _spared(job, event):
        _progress(job, event)


def _spared(job: Draft, event: StatusEvent) -> bool:
    """A gentle stop is called off once the program has started."""
    if not (job.attempt.gently and event.runs):
        return False
    if job.state is State.HOLDING:
        job.mark_released("it had already started")
    job.note(gently=False)
    return True


def _finish(job: Draft, event: Finished) -> None:
    job.take_result(event.result)
    if job.state is State.REMOVING:
        _leave(job, event)
    elif not _spared(job, event) and job.state is State.HOLDING:
        job.go(State.HELD)  # with its result, so a release does not run it again
    else:
        job.go(State.COLLECTING, Collect)


def _stopped(job: Draft, event: Gone) -> None:
    if job.attempt.gently and event.cause is not Cause.REVOKED and _spared(job, event):
        losses.lose(job, event)
    elif job.state is State.REMOVING:
        _leave(job, event)
    elif event.unsaved:
        job.log_eviction("it was stopped on request")
        losses.hold_unsaved(job, event)
    elif event.notes is not None or not job.attempt.unsaved:
        job.log_eviction("it was stopped on request")
        if event.notes is not None:
            job.note_outputs(event.notes)
        job.end_attempt()
        job.go(State.HELD if job.state is State.HOLDING else State.IDLE)


def _upload(job: Draft, event: StagedOut) -> None:
    if not job.attempt.landed:
        job.note(landed=True)
        job.set(UsesUrls=True, GridJobStatus="its outputs are being uploaded")
        job.note_outputs(event.notes)
        job.go(State.COLLECTING, Upload)


def _collected(job: Draft, event: Collected) -> None:
    if job.attempt.finalizing:
        return
    result = job.attempt.result or {}
    job.set(
        ExitBySignal="signal" in result,
        ExitSignal=result.get("signal"),
        ExitCode=result.get("exit_code"),
        ExitUnsure=result.get("unsure"),
        RemoteUserCpu=result.get("user_cpu"),
        RemoteSysCpu=result.get("system_cpu"),
        MemoryUsage=result.get("memory_mb"),
        MemoryUsageIsLowerBound=None,
        DiskUsage=result.get("disk_kb"),
    )
    if not job.attempt.landed:
        job.note_outputs(event.notes)
    if (routing := job.attempt.routing) and routing["finalize"]:
        job.note(landed=True, routing={**routing, "finalizing": True})
        job.set(GridJobStatus="its JOB_FINALIZE hook is running")
        job.go(State.COLLECTING, Finalize)
    else:
        _complete(job)


def _finalized(job: Draft, event: Finalized) -> None:
    if job.attempt.finalizing:
        job.edit(event.changes)
        _complete(job)


def _complete(job: Draft) -> None:
    result = job.attempt.result or {}
    job.add("NumJobCompletions")
    outcome, ended = policy.on_exit(job.job), job.bounded(job.attempt.latest or job.now)
    job.record_at(
        ended,
        "exited",
        site=job.attempt.site,
        again=not isinstance(outcome, State) or outcome is State.IDLE,
        succeeded=policy.succeeded(job.job),
        **result,
    )
    job.end_attempt()
    if isinstance(outcome, Hold):
        _hold(job, outcome)
    else:
        job.set(CompletionDate=None if outcome is State.IDLE else ended)
        job.go(outcome)


def _keep_results(job: Draft, event: NotCollected) -> None:
    if event.notes:
        job.note_outputs(event.notes)
    if event.missing and event.missing == job.attempt.missing:
        job.record(
            "evicted", reason=f"it was released while {event.missing} was missing", **job.give_up_run()
        )
        if event.passing:
            job.add("NumSiteFaults")
        job.end_attempt()
        job.go(State.IDLE)
        return
    job.note(fetches=job.attempt.fetches + 1, missing=event.missing)
    _hold(job, Hold(event.reason, HoldCode.OUTPUT))
    job.set(HeldForFiles=bool(event.missing) or None)
    if event.passing:
        job.set(ReleaseAt=job.now + min(failures.pause(job.job), failures.LONGEST_FETCH_PAUSE))


def _hold(job: Draft, event: Hold) -> None:
    if not (event.gently and job.has_result):
        job.mark_held(event.reason, event.code, event.subcode)
        job.go(State.HELD)


def _stop_and_hold(job: Draft, event: Hold) -> None:
    if event.gently and (job.attempt.runs or job.state is State.HOLDING):
        return
    if job.state is State.HOLDING and not job.attempt.gently:
        _keep_held(job, event)
    else:
        job.mark_held(event.reason, event.code, event.subcode)
        job.note(gently=event.gently and (job.state in ACTIVE or job.attempt.gently))
        job.go(State.HOLDING, Cancel)


def _keep_held(job: Draft, event: Hold) -> None:
    """The user's hold overrides one that would have ended by itself."""
    if event.code == HoldCode.USER and policy.may_release(job.job):
        job.mark_held(event.reason, event.code)


def _release(job: Draft, event: Release) -> None:
    job.mark_released(event.reason)
    job.revise(event.snapshot)
    if job.state is State.HOLDING:
        job.go(State.VACATING)
    elif job.has_result and job.attempt.finalizing:
        job.go(State.COLLECTING, Finalize)
    elif job.has_result:
        job.note(landed=False)
        job.go(State.COLLECTING, Collect)
    elif job.has_unsaved:
        job.go(State.VACATING, Cancel)
    else:
        job.end_attempt()
        job.go(State.IDLE)


def _recall(job: Draft, event: Recall) -> None:
    if not job.attempt.runs:
        job.record("recalled", site=job.attempt.site, reason=event.reason)
        job.note(gently=True)
        job.go(State.VACATING, Cancel)


def _stop_and_remove(job: Draft, event: Remove) -> None:
    job.set(RemoveReason=event.reason)
    job.note(gently=False)
    job.go(State.REMOVING, Cancel)


def _remove(job: Draft, event: Remove | Forget) -> None:
    job.set(RemoveReason=event.reason)
    _leave(job)


def _leave(job: Draft, end: StatusEvent | None = None) -> None:
    if end and end.notes is not None:
        job.note_outputs(end.notes)
    job.record("removed", reason=job.job.text("RemoveReason"), **job.give_up_run())
    job.end_attempt()
    job.go(State.REMOVED)


def _edit(job: Draft, event: Edit) -> None:
    job.revise(event.attributes)
    if not event.quietly:
        job.record("edited", names=sorted(event.attributes))


def _retry(job: Draft, event: Retry) -> None:
    counts = ("NumJobCompletions", "NumSiteFaults", "NumResumes", "NumDeclines", failures.REFUSED_BY)
    job.set(**dict.fromkeys((*_EXIT_ATTRIBUTES, "RemoveReason", *counts)))
    job.set(**dict.fromkeys(resource.raises for resource in growth.BY_CAUSE.values()))
    job.set(**dict.fromkeys((intermediates.REMAKING, intermediates.REMAKES)))
    job.clear_hold()
    job.add("NumRetries")
    job.edit(event.snapshot)
    job.await_dependency()
    job.record("retried", reason=event.reason)
    job.go(State.IDLE)


def _unblock(job: Draft, event: Unblock) -> None:
    has_waited = job.job.flag(dependency.WAITING)
    job.edit({**event.snapshot, dependency.WAITING: None})
    if has_waited and job.state is State.COLLECTING:  # it went ahead, and its outputs have waited too
        job.go(State.COLLECTING, Collect)


Transition = Callable[[Draft, Any], None]
_AT_REST = {State.IDLE, State.COLLECTING, State.HELD}

# fmt: off
_ROWS: list[tuple[Iterable[State], tuple[type[Event], ...], Transition]] = [
    ({State.IDLE},                              (Assign,),          departure.assign),
    (ACTIVE | {State.IDLE, State.COLLECTING},   (Unblock,),         _unblock),
    ({State.SUBMITTING},                        (Translated,),      departure.translated),
    ({State.SUBMITTING},                        (Provided,),        departure.provided),
    ({State.SUBMITTING},                        (Staged,),          departure.send),
    (ACTIVE,                                    (Queued, Running),  _progress),
    (STOPPING,                                  (Queued, Running),  _progress_while_stopping),
    (ACTIVE | STOPPING,                         (Updated,),         lambda job, event: None),
    (ACTIVE | STOPPING,                         (Finished,),        _finish),
    (ACTIVE,                                    (Gone,),            losses.lose),
    (STOPPING,                                  (Gone,),            _stopped),
    ({State.COLLECTING},                        (StagedOut,),       _upload),
    ({State.COLLECTING},                        (Collected,),       _collected),
    ({State.COLLECTING},                        (Finalized,),       _finalized),
    ({State.COLLECTING},                        (NotCollected,),    _keep_results),
    ({State.IDLE, State.COLLECTING},            (Hold,),            _hold),
    (ACTIVE | {State.VACATING, State.HOLDING},  (Hold,),            _stop_and_hold),
    ({State.HELD},                              (Hold,),            _keep_held),
    ({State.HOLDING, State.HELD},               (Release,),         _release),
    (WAITING_AT_SITE,                           (Recall,),          _recall),
    (ACTIVE | {State.VACATING, State.HOLDING},  (Remove,),          _stop_and_remove),
    (_AT_REST,                                  (Remove,),          _remove),
    (LIVE,                                      (Forget,),          _remove),
    (LIVE,                                      (Edit,),            _edit),
    (FINISHED,                                  (Retry,),           _retry),
    (LIVE,                                      (Doubt,),           doubt.begin),
    (ACTIVE | {State.COLLECTING, State.HELD},   (Found,),           doubt.take_up),
]
# fmt: on
TABLE = {
    (state, event): transition for states, events, transition in _ROWS for state in states for event in events
}
