"""What becomes of a job whose attempt ended with no result, and what its user is told."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from glidein.backoff import backoff
from glidein.status import Cause
from gridmanager.jobs import growth
from gridmanager.jobs.events import Gone, HoldCode, NotCollected, Progress
from gridmanager.jobs.job import Job, State
from gridmanager.jobs.script import script_of

MAX_FAULTS = 3
"""How often a job is submitted again after a fault that was not its own."""
LONGEST_FETCH_PAUSE = 45
"""Seconds between tries to bring home results for which there was no room."""
QUICK_SECONDS = 60
MAX_QUICK_EVICTIONS = 20
"""So many in a row, each within QUICK_SECONDS of the start, are likely the job's own doing."""
MAX_UNSEEN_RESUMES = 100
"""How often in a row a job goes on after its time limit, if its checkpoints cannot show its progress."""
UNSEEN_RESUMES = "NumUnseenResumes"
MAX_DECLINES = 8
"""How often a refusal that we do not know is tried again, which takes about six minutes."""
REFUSED_BY = "RefusedBy"
"""The sites that a job keeps away from, since they have refused it."""
PUT_OFF = (Cause.DECLINED, Cause.CLOSED)
"""The site may take the job later."""


@dataclass(frozen=True)
class FailurePolicy:
    reason: str
    code: HoldCode | None = None
    """None if the job simply waits for another attempt."""
    fault: bool = False
    """It counts towards MAX_FAULTS."""
    passing: bool = False
    """The hold ends by itself after a pause, in case the cause was mended."""


_AGAIN = {
    Cause.REVOKED: "it was taken back from {site}",
    Cause.UNSENT: "it did not reach {site}",
    Cause.BUSY: "{site} takes no more jobs for now",
    Cause.NO_ROOM: "{site} has no room for more jobs' inputs for now",
    Cause.NEEDS_HOME: "{site} cannot start it by itself",
    Cause.DECLINED: "{site} refused it, and will be asked again",
    Cause.CLOSED: "its queue at {site} is closed for now",
    Cause.MISSHAPEN: "{site} takes it only in another form",
    Cause.EVICTED: "{site} evicted it",
    Cause.NOT_FETCHED: "its URLs will go through this computer, as {site} could not fetch one",
}
SEE_WHY = "; see `grid why {id}`"
"""It ends the reason for a hold that an edit would mend, since `grid why` works out the values."""
_EDIT = "Change its request with `grid edit`" + SEE_WHY
_RAISE = "Raise its {} with `grid edit`"
_EDIT_SCRIPT = (
    "Mend the script's directives, then `grid retry {id}`; if a command line asked for this, submit it anew"
)
_HOLDS = {
    Cause.REFUSED: (HoldCode.OTHER, "{site} refused the job", _EDIT),
    Cause.STUCK: (HoldCode.OTHER, "{site} cannot start the job", _EDIT),
    Cause.BAD_INPUT: (HoldCode.INPUT, "An input could not be sent", "See that it is as you want it"),
    Cause.SITE_FAULT: (
        HoldCode.INPUT,
        "The job's files do not fit at {site}",
        "Make room or mend its `workdir`",
    ),
    Cause.NODE_FAULT: (
        HoldCode.INPUT,
        "The job's sandbox could not be made at {site}",
        "Check your quota there",
    ),
    Cause.VANISHED: (
        HoldCode.OTHER,
        "The job keeps leaving {site} without starting",
        "Try `grid site test {site}`",
    ),
    Cause.CANNOT_RUN: (HoldCode.CANNOT_START, "The job could not start at {site}", "Mend that"),
    Cause.NO_SOFTWARE: (
        HoldCode.INPUT,
        "The job's software was gone at {site}",
        "See that its nodes can read the site's `workdir`",
    ),
    Cause.BUILD_FAILED: (
        HoldCode.CANNOT_START,
        "The job's software could not be made for {site}",
        "Mend that",
    ),
    Cause.HOOK_FAILED: (HoldCode.HOOK, "A hook kept the job from starting at {site}", "Mend that"),
    Cause.HOOK_DECLINED: (
        HoldCode.HOOK,
        "A hook put the job off at {site}",
        "Wait for its next try, or mend that",
    ),
    Cause.TIME_LIMIT: (
        HoldCode.TOO_LONG,
        "The job reached its time limit at {site}",
        _RAISE.format("batch_runtime") + SEE_WHY,
    ),
    Cause.DURATION_LIMIT: (
        HoldCode.EXECUTED_TOO_LONG,
        "The job ran for longer than its allowed_execute_duration at {site}",
        _RAISE.format("allowed_execute_duration") + SEE_WHY,
    ),
    Cause.MEMORY_LIMIT: (
        HoldCode.OUT_OF_RESOURCES,
        "The job went over its memory limit at {site}",
        _RAISE.format("request_memory") + SEE_WHY,
    ),
    Cause.DISK_LIMIT: (
        HoldCode.OUT_OF_RESOURCES,
        "The job went over its disk limit at {site}",
        _RAISE.format("request_disk") + SEE_WHY,
    ),
    Cause.INPUT_ALTERED: (
        HoldCode.INPUT,
        "The job's results may be wrong, as it or another at {site} overwrote a large file that they shared",
        "Name that in transfer_input_files of the jobs that write it",
    ),
    Cause.CANCELLED: (HoldCode.OTHER, "The job was cancelled at {site}", "To run it again, find out why"),
    Cause.LOST: (
        HoldCode.OTHER,
        "The job left {site} with no exit record, and may have run in part",
        "Look at `grid logs {id}`; if it is safe to run again",
    ),
}
_STALLED = {
    Progress.NONE: "It saved no new checkpoint in that time",
    Progress.SAME: "It made no progress in that time, as its checkpoint's files are unchanged",
    Progress.UNSEEN: f"That has happened {MAX_UNSEEN_RESUMES} times, with no files in its checkpoints",
}
_AT_CEILING = {
    Cause.TIME_LIMIT: "Its queue allows no more. Have it checkpoint sooner, or name a longer batch_queue",
    Cause.MEMORY_LIMIT: "No node that it may use has more. Make it smaller, or name another site or queue",
}
_FAULTS = (Cause.VANISHED, Cause.NODE_FAULT, Cause.HOOK_DECLINED, Cause.NO_SOFTWARE)
OF_ITS_FILES = (Cause.BAD_INPUT, Cause.CANNOT_RUN, Cause.BUILD_FAILED)
"""A job that is held for one of these gets a new snapshot when it is released."""
OF_ITS_REQUEST = (Cause.REFUSED, Cause.STUCK, Cause.DECLINED)
"""A job that is held for one of these asks for what its scheduler will not give."""
OF_A_BUILD = {
    Cause.BUILD_FAILED: "",
    Cause.TIME_LIMIT: "the build took longer than the job's batch_runtime",
    Cause.MEMORY_LIMIT: "the build took more than the job's request_memory",
    Cause.LOST: "the job that was building it ended with no word",
}
"""How a build of software can fail, with words for the causes whose details do not say."""
_PASSING = (Cause.SITE_FAULT, Cause.HOOK_DECLINED)


def judge(gone: Gone, site: str, job: Job) -> FailurePolicy:
    detail = f": {gone.detail}" if gone.detail else ""
    if gone.cause is Cause.EVICTED and job.number("NumQuickEvictions") >= MAX_QUICK_EVICTIONS:
        return FailurePolicy(
            f"The job was evicted {MAX_QUICK_EVICTIONS} times in a row soon after it started{detail}. "
            f"If it is not ending its own slot, `grid release {job.id}`.",
            HoldCode.OTHER,
        )
    if gone.cause is Cause.EVICTED and gone.runs and (script := script_of(job)) and not script.rerunnable:
        reason = f"The job was evicted{detail.rstrip('.')}, and its script forbids a second start."
        return FailurePolicy(f"{reason} To run it again, `grid release {job.id}`.", HoldCode.OTHER)
    if gone.resumes:
        return FailurePolicy(f"it reached its time limit at {site}, and goes on from its checkpoint")
    if gone.raised:
        resource = growth.BY_CAUSE[gone.cause]
        more = f"{resource.command} = {resource.written(gone.raised)}"
        return FailurePolicy(f"it ran out of {resource.name} at {site}, and runs again with {more}")
    refused = is_refusal(gone, job)
    if gone.cause in _AGAIN and not refused:
        return FailurePolicy(_AGAIN[gone.cause].format(site=site) + detail)
    code, what, mend = _HOLDS[Cause.REFUSED if gone.cause is Cause.DECLINED else gone.cause]
    what = what.format(site=site) + detail
    if gone.cause is Cause.MEMORY_LIMIT and gone.memory_mb and "it used" not in gone.detail:
        what = f"{what.rstrip('.')}. It used at least {gone.memory_mb} MiB"
    if gone.progress:
        what = f"{what.rstrip('.')}. {_STALLED[gone.progress]}"
    if gone.is_at_ceiling:
        mend = _AT_CEILING[gone.cause]
    if gone.elsewhere:
        return FailurePolicy(what)
    if refused and (others := [name for name in refusers(job) if name != site]):
        what = f"{what.rstrip('.')}. It was refused by {', '.join(others)} too"
    fault = gone.cause in _FAULTS
    if fault and job.number("NumSiteFaults") < MAX_FAULTS:
        return FailurePolicy(what, fault=True)
    if gone.cause in OF_ITS_REQUEST and script_of(job):
        mend = _EDIT_SCRIPT
    elif not mend.endswith(SEE_WHY):
        mend += ", then `grid release {id}`"
    mend = mend.format(site=site, id=job.id)
    return FailurePolicy(f"{what.rstrip('.')}. {mend}.", code, fault, passing=gone.cause in _PASSING)


def is_refusal(gone: Gone, job: Job) -> bool:
    """Whether it is of no use to offer the job to that site again."""
    if gone.cause is Cause.DECLINED:
        return job.number("NumDeclines") >= MAX_DECLINES
    return gone.cause in (Cause.REFUSED, Cause.STUCK, Cause.BUILD_FAILED) and not gone.runs


def refusers(job: Job) -> list[str]:
    return job.text(REFUSED_BY).splitlines()


def pause_after_decline(job: Job) -> float:
    return backoff(job.number("NumDeclines"), 2, 120)


def send(job: Job, tag: str, hand_over: Callable[[], None]) -> Gone | None:
    """Carry out a Submit order by `hand_over`. Returns the end of the attempt if it cannot be sent."""
    if job.state is not State.SUBMITTING:
        return Gone(tag, cause=Cause.REVOKED)
    try:
        hand_over()
    except ValueError as error:
        return Gone(tag, cause=Cause.REFUSED, detail=str(error))
    except OSError as error:
        return Gone(tag, cause=Cause.BAD_INPUT, detail=f"cannot read {error.filename}: {error.strerror}")
    return None


def purged(job: Job, detail: str) -> NotCollected:
    """The site no longer has a finished job's results. If that is still so later, the job runs again."""
    assert job.attempt
    passing = job.number("NumSiteFaults") < MAX_FAULTS
    then = (
        "Unless they show again, the job runs again"
        if passing
        else f"To run it again, `grid release {job.id}`"
    )
    reason = f"Cannot fetch the job's outputs: {detail}. {then}."
    return NotCollected(job.attempt.tag, reason, missing="what it left at the site", passing=passing)


def pause(job: Job) -> int:
    """Seconds until a passing hold ends: 10 at first, and up to half an hour."""
    return int(backoff(job.number("NumHolds"), 5, 1800))
