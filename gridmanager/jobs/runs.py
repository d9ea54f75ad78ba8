"""How long a job's runs took, and how each ended. Listings, `grid usage` and the web page all go by this."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from gridmanager.jobs.job import STOPPING, Job, State

LAST = "LastRemoteWallClockTime"
"""The length of the last run, from when that has ended until the next begins."""
TOTAL = "RemoteWallClockTime"
"""That of all the runs that have ended."""
ENDINGS = ("exited", "evicted", "removed")
"""The kinds of event that may end a run."""


class Outcome(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    RETRIED = "retried"
    """It exited, and the job's policy has it run again or held."""
    EVICTED = "evicted"
    """It gave no result, as after a hold, a preemption or a limit."""
    REMOVED = "removed"


class Run(NamedTuple):
    place: str
    start: float
    seconds: float
    cpu: float = 0
    outcome: Outcome | None = None
    """None until the queue has recorded one."""

    @property
    def end(self) -> float:
        return self.start + self.seconds


def ended_by(kind: str, data: Mapping[str, Any], time: float) -> Run | None:
    """The run that an event of this time ends, if any."""
    if kind not in ENDINGS or "site" not in data:
        return None
    if kind != "exited":
        outcome, time = Outcome(kind), data.get("ended", time)
    elif data.get("again"):
        outcome = Outcome.RETRIED
    else:
        outcome = Outcome.COMPLETED if data.get("succeeded", data.get("exit_code") == 0) else Outcome.FAILED
    seconds = amount(data.get("wall"))
    return Run(data["site"], time - seconds, seconds, _cpu(data), outcome)


def unrecorded(job: Job, now: float) -> Run | None:
    """The job's run that no event has ended: it is under way, or its result has yet to be collected."""
    if (attempt := job.attempt) is None:
        return None
    if (result := attempt.result) is not None:
        seconds = amount(result.get("wall"))
        return Run(attempt.site, (attempt.latest or now) - seconds, seconds, _cpu(result))
    if attempt.ends < attempt.runs:
        return Run(attempt.site, job.number("JobCurrentStartDate", now), so_far(job, now))
    return None


def so_far(job: Job, end: float) -> float:
    """Of the present run. We may hear late of its end, but it ran no longer than it was allowed to."""
    seconds = max(end - job.number("JobCurrentStartDate", end), 0)
    return min(seconds, job.number("BatchRuntime") or seconds)


def last(job: Job, now: float) -> float | None:
    """The length of its present or last run. None if it has never started."""
    if not job.number("NumJobStarts"):
        return None
    return so_far(job, now) if _is_open(job) else job.number(LAST, job.number(TOTAL))


def total(job: Job, now: float) -> float:
    return job.number(TOTAL) + (so_far(job, now) if _is_open(job) else 0)


def amount(value: object) -> float:
    """A figure that a site gave, or 0 if it makes no sense."""
    return value if isinstance(value, int | float) and 0 < value < 1e15 else 0


def _is_open(job: Job) -> bool:
    """It needs only the job's ad."""
    has_run = job.state is State.RUNNING or (job.state in STOPPING and job.text("RemoteHost"))
    return bool(has_run) and job.number(LAST, -1) < 0


def _cpu(figures: Mapping[str, Any]) -> float:
    return amount(figures.get("user_cpu")) + amount(figures.get("system_cpu"))
