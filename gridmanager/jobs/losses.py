"""The lifecycle's transition for an attempt that ended with no result."""

from __future__ import annotations

import signal

from glidein.status import Cause
from gridmanager.attributes import ERROR_LINE, SOFTWARE, TASK_CALL
from gridmanager.jobs import dependency, failures, growth
from gridmanager.jobs.draft import Draft
from gridmanager.jobs.events import Gone, HoldCode, Progress
from gridmanager.jobs.job import State


def lose(job: Draft, event: Gone) -> None:
    if event.cause is Cause.EVICTED and event.runs:
        quick = (job.ended or job.now) < job.job.number("JobCurrentStartDate") + failures.QUICK_SECONDS
        before = job.job.number("NumQuickEvictions") % failures.MAX_QUICK_EVICTIONS
        job.set(NumQuickEvictions=before + 1 if quick else None)
    failure = failures.judge(event, job.attempt.place.site, job.job)
    is_at_limit = event.cause in growth.BY_CAUSE and failure.code and event.runs and not event.unsaved
    if is_at_limit and job.job.text(TASK_CALL):
        return _fail_task(job, event)
    job.log_eviction(failure.reason)
    _count_refusal(job, event, held=failure.code is not None)
    if event.cause is Cause.NEEDS_HOME:
        job.set(**{dependency.STAYS_HOME: True})
    if event.cause is Cause.NOT_FETCHED:
        job.set(UrlsFailedAt=job.attempt.place.site)
    if job.attempt.software is None and job.job.text(SOFTWARE):
        job.set(GridMessage=None)
    elif job.attempt.software and not event.runs and event.cause in failures.OF_A_BUILD:
        job.set(SoftwareError=failures.OF_A_BUILD[event.cause] or event.detail)
    if failure.fault:
        job.add("NumSiteFaults")
    if event.resumes:
        job.add("NumResumes")
    if event.resumes and event.progress is Progress.UNSEEN:
        job.add(failures.UNSEEN_RESUMES)
    elif event.progress:
        job.set(**{failures.UNSEEN_RESUMES: None})
    if event.runs:
        job.set(**growth.shown_by(job.job, event))
    if event.raised and not event.resumes:
        resource = growth.BY_CAUSE[event.cause]
        job.edit({resource.request: event.raised})
        job.add(resource.raises)
    if event.notes is not None:
        job.note_outputs(event.notes)
    if failure.code is None and event.unsaved:
        return hold_unsaved(job, event)
    if failure.code is None:
        job.set(GridMessage=failure.reason if event.detail or event.goes_on else None)
        job.end_attempt()
        return job.go(State.IDLE)
    job.mark_held(failure.reason, failure.code, cause=event.cause.value)
    job.set(HeldForFiles=event.cause in failures.OF_ITS_FILES or None)
    if failure.passing:
        job.set(ReleaseAt=job.now + failures.pause(job.job))
    if event.unsaved:
        return hold_unsaved(job, event)
    has_log = event.runs or (event.cause is Cause.BUILD_FAILED and job.attempt.batch_id)
    if not has_log or event.notes is not None or event.cause is Cause.NODE_FAULT:
        job.end_attempt()  # otherwise the sandbox stays, for `grid logs` and `grid why`
    return job.go(State.HELD)


def _fail_task(job: Draft, event: Gone) -> None:
    """An executor's task is not held at a limit, since its program goes on without it."""
    resource, ended = growth.BY_CAUSE[event.cause], job.ended or job.now
    asked = job.job.number(resource.request)
    reason = f"it went over its {resource.command}" + f" of {resource.written(asked)}" * bool(asked)
    job.note_outputs(event.notes or {})
    job.set(**growth.shown_by(job.job, event), **{ERROR_LINE: reason})
    job.set(ExitBySignal=True, ExitSignal=signal.SIGKILL.value, CompletionDate=ended)
    job.count_run(wall := max(ended - job.job.number("JobCurrentStartDate", ended), 0))
    ending = {"signal": signal.SIGKILL.value, "wall": wall, "reason": reason}
    job.record_at(ended, "exited", site=job.attempt.site, again=False, **ending)
    job.end_attempt()
    job.go(State.FAILED)


def _count_refusal(job: Draft, event: Gone, held: bool) -> None:
    """A job that is released from a hold tries every site afresh."""
    if held:
        job.set(RefusedBy=None, NumDeclines=None)
    elif event.elsewhere:
        sites = dict.fromkeys([*failures.refusers(job.job), job.attempt.place.site])
        job.set(RefusedBy="\n".join(sites), NumDeclines=None)
    elif event.cause in failures.PUT_OFF:  # a long closure leaves one more try for an unknown refusal
        most = failures.MAX_DECLINES - (event.cause is Cause.CLOSED)
        job.set(NumDeclines=min(job.job.number("NumDeclines") + 1, most))


def hold_unsaved(job: Draft, event: Gone) -> None:
    """The sandbox stays, and a release first tries again to bring home what is in it."""
    job.note(unsaved=True)
    reason = f"{event.unsaved}. `grid release {job.job.id}` brings it home first, and `grid rm` discards it."
    if why := job.job.text("HoldReason"):
        job.set(HoldReason=f"{why.rstrip('.')}. {reason}")
    else:
        job.mark_held(reason, HoldCode.OUTPUT)
        job.set(ReleaseAt=job.now + failures.pause(job.job))
    job.go(State.HELD)
