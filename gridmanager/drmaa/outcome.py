"""What DRMAA makes of a job's ad."""

import signal
from typing import NamedTuple

from gridmanager.client.client import Json

from .const import JobState

START_TIME = "EarliestStartTime"
"""The attribute that keeps a template's `startTime`."""

# Values of HoldReasonCode.
HELD_AT_SUBMIT = 15
RESULTS_KEPT = 12
_BY_USER = (1, HELD_AT_SUBMIT)
_BY_POLICY_OR_CREDENTIAL = (3, 4, 26)
_NEVER_RAN = (6, 13)

# Grid Engine's names, which programs read.
_USAGE = {
    "submission_time": "QDate",
    "start_time": "JobCurrentStartDate",
    "end_time": "EnteredCurrentStatus",
    "ru_wallclock": "RemoteWallClockTime",
    "ru_utime": "RemoteUserCpu",
    "ru_stime": "RemoteSysCpu",
    "exit_status": "ExitCode",
    "signal": "ExitSignal",
}


class JobInfo(NamedTuple):
    jobId: str
    hasExited: bool
    hasSignal: bool
    terminatedSignal: str
    hasCoreDump: bool
    wasAborted: bool
    exitStatus: int
    resourceUsage: dict[str, str]


def id_of(ad: Json) -> str:
    return f"{ad['ClusterId']}.{ad['ProcId']}"


def has_ended(ad: Json) -> bool:
    return ad["GridState"] in ("completed", "failed", "removed") or is_stuck(ad)


def is_stuck(ad: Json) -> bool:
    """Held until somebody mends it, as after a time limit. DRMAA calls that a failure."""
    passing = ad.get("ReleaseAt") or ad.get("PeriodicRelease")
    chosen = ad.get("HoldReasonCode") in (*_BY_USER, *_BY_POLICY_OR_CREDENTIAL)
    return ad["GridState"] == "held" and not passing and not chosen


def state_of(ad: Json) -> str:
    if has_ended(ad) or ad["GridState"] == "removing":
        return JobState.DONE if ad["JobStatus"] == 4 and not ad["ExitBySignal"] else JobState.FAILED
    if ad["JobStatus"] != 5:
        return JobState.RUNNING if ad["JobStatus"] == 2 else JobState.QUEUED_ACTIVE
    if ad.get("HoldReasonCode") not in _BY_USER:
        return JobState.SYSTEM_ON_HOLD
    return JobState.QUEUED_ACTIVE if ad.get("ReleaseAt") else JobState.USER_ON_HOLD


def info_of(ad: Json) -> JobInfo:
    """How a job ended, from its ad."""
    figures = {name: ad.get(attribute, 0) for name, attribute in _USAGE.items()}
    figures["end_time"] = ad.get("CompletionDate") or figures["end_time"]
    figures["cpu"] = figures["ru_utime"] + figures["ru_stime"]
    figures["ru_maxrss"] = ad.get("MemoryUsage", 0) * 1024
    usage = {name: f"{figure:.4f}" for name, figure in figures.items()}
    info = JobInfo(id_of(ad), False, False, "", False, False, 0, usage)
    if ad["JobStatus"] == 4:
        if ad["ExitBySignal"]:
            return info._replace(hasSignal=True, terminatedSignal=_signal_name(ad["ExitSignal"]))
        return info._replace(hasExited=True, exitStatus=ad["ExitCode"])
    usage["reason"] = ad.get("RemoveReason") or ad.get("HoldReason", "")
    if not ad.get("NumJobStarts") or ad.get("HoldReasonCode") in _NEVER_RAN:
        return info._replace(wasAborted=True)
    if ad.get("HoldReasonCode") == RESULTS_KEPT:
        return info
    # Sites do not tell which signal they stopped it with.
    return info._replace(hasSignal=True, terminatedSignal="SIGKILL")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"SIG{number}"
