"""A job's own policy expressions: `on_exit_*` and `periodic_*`."""

from __future__ import annotations

from gridmanager.jobs.dependency import HeldAs
from gridmanager.jobs.events import Event, Hold, HoldCode, Release, Remove
from gridmanager.jobs.job import FINISHED, WAITING_AT_SITE, Job, State

WATCHED = ("PeriodicHold", "PeriodicRemove", "TimerRemove", "DeferralWindow")
WATCHED_IF_HELD = ("PeriodicRelease", "ReleaseAt", "PeriodicRemove", "TimerRemove")
LONGEST_REASON = 4096
"""One that quotes the last would otherwise grow with every hold."""


def succeeded(job: Job) -> bool:
    return not job.flag("ExitBySignal") and job.number("ExitCode", -1) == job.number("JobSuccessExitCode")


def on_exit(job: Job) -> Hold | State:
    """What follows an exit: a hold, another run (IDLE), or the end."""
    if job.flag("OnExitHold"):
        return _hold(job, "OnExitHold")
    if not job.flag("OnExitRemove", default=True):
        return State.IDLE
    return State.COMPLETED if succeeded(job) else State.FAILED


def runs_again_after_success(job: Job) -> bool:
    """Whether its policy has it run again, or held, if the present run succeeds."""
    if not any(_may_hold(job, name) or job.value(name) is False for name in ("OnExitRemove", "OnExitHold")):
        return False
    ending = {"ExitCode": job.number("JobSuccessExitCode"), "ExitBySignal": False}
    ended = job.overlaid(ending | {"NumJobCompletions": job.number("NumJobCompletions") + 1})
    return on_exit(ended) is not State.COMPLETED


def periodic(job: Job, now: float) -> Event | None:
    """In HTCondor's order: hold, release, remove."""
    if job.state is State.RUNNING:  # as in HTCondor, the present run counts
        seconds = job.number("RemoteWallClockTime") + max(now - job.number("JobCurrentStartDate", now), 0)
        job = job.overlaid({"RemoteWallClockTime": seconds})
    if 0 < job.number("TimerRemove") <= now:
        return Remove("its lease (TimerRemove) ran out")
    if job.state is State.HELD:
        if 0 < job.number("ReleaseAt") <= now:
            return Release("trying again after a pause")
        if job.flag("PeriodicRelease") and job.number("HoldReasonCode") not in (
            HoldCode.USER,
            HoldCode.DEPENDENCY,
        ):
            return Release(_because(job, "PeriodicRelease"))
    elif (job.state is State.IDLE or job.state in WAITING_AT_SITE) and missed_deferral(job, now):
        mend = f"To run it all the same, `grid edit {job.id} deferral_window=`, then `grid release {job.id}`."
        return Hold(
            f"The job did not start within its deferral_window. {mend}", HoldCode.MISSED_DEFERRAL, gently=True
        )
    elif job.state not in (State.HOLDING, State.REMOVING) and job.flag("PeriodicHold"):
        return _hold(job, "PeriodicHold")
    return Remove(_because(job, "PeriodicRemove")) if job.flag("PeriodicRemove") else None


def latest_start(job: Job) -> float | None:
    """The end of its deferral window, if it has one and has never started."""
    start, window = job.number("DeferralTime"), job.number("DeferralWindow")
    return start + window if start and window and not job.number("NumJobStarts") else None


def missed_deferral(job: Job, now: float) -> bool:
    return now > (latest_start(job) or now)


def is_watched(job: Job) -> bool:
    """Whether `periodic` could have anything to say about the job in its present state."""
    if job.state in FINISHED:
        return False
    return any(_may_hold(job, name) for name in (WATCHED_IF_HELD if job.state is State.HELD else WATCHED))


def may_release(job: Job) -> bool:
    """Whether the job's present hold could end with no word from its user."""
    if job.number("HoldReasonCode") in (HoldCode.CREDENTIAL, HoldCode.SYSTEM_POLICY):
        return True
    if job.number("HoldReasonCode") == HoldCode.DEPENDENCY:
        return job.number("HoldReasonSubCode") == HeldAs.STUCK
    names = ("PeriodicRelease", "ReleaseAt")
    return job.number("HoldReasonCode") != HoldCode.USER and any(_may_hold(job, name) for name in names)


def _may_hold(job: Job, name: str) -> bool:
    spelling = job.cluster.spellings.get(name.lower(), name)
    return job.own.get(spelling, job.cluster.attributes.get(spelling)) not in (None, False)


def _hold(job: Job, name: str) -> Hold:
    reason = job.text(f"{name}Reason")[:LONGEST_REASON] or _because(job, name)
    return Hold(reason, HoldCode.POLICY, int(job.number(f"{name}SubCode")))


def _because(job: Job, name: str) -> str:
    return f"The job attribute {name} expression '{job.ad.lookup(name)}' evaluated to TRUE"
