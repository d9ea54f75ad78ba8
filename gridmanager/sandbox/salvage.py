"""What is taken from an attempt that ended with no result, before its end is recorded and its sandbox goes.

Its place does this first, and then reports the end with `notes` or `unsaved`. After a restart the place
hears of the end again, and repeats it.
"""

from __future__ import annotations

from enum import Enum, auto
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from gahp.store import Store
from glidein.status import LIMITS, Cause
from gridmanager.attributes import SCRIPT
from gridmanager.jobs import kept, launch
from gridmanager.jobs.events import Gone, Progress, StatusEvent
from gridmanager.jobs.failures import MAX_UNSEEN_RESUMES, UNSEEN_RESUMES
from gridmanager.jobs.job import STOPPING, Job, State
from gridmanager.sandbox.checkpoints import saves_on_request
from gridmanager.sandbox.collection import notes_of
from gridmanager.sandbox.delivery import OutputSandbox
from gridmanager.sandbox.destinations import RunOutcome
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sandbox.stageout import stage_out

End = TypeVar("End", bound=StatusEvent)

_CUT_SHORT = (*LIMITS, Cause.INPUT_ALTERED, Cause.CANCELLED, Cause.LOST)


class Remains(Enum):
    STREAMS = auto()
    FILES = auto()
    """Along with the streams."""


def wants_checkpoint(job: Job, end: StatusEvent) -> bool:
    return isinstance(end, Gone) and _ran(job, end) and job.state is not State.REMOVING and _saves(job)


def wanted(job: Job, end: StatusEvent) -> Remains | None:
    """None if the program never ran, or the job simply goes on with another attempt."""
    if job.id.is_glidein or not _ran(job, end):
        return None
    if job.state is State.REMOVING:
        streams = launch.stream_destination(job, "Out") or launch.stream_destination(job, "Err")
        return Remains.STREAMS if streams else None
    if not isinstance(end, Gone):
        return None
    assert job.attempt
    asked = (job.state in STOPPING and not job.attempt.gently) or job.attempt.unsaved
    not_saved = end.cause is Cause.CANNOT_RUN and _saves(job)
    if not (asked or not_saved or (end.cause in _CUT_SHORT and not end.goes_on)):
        return None
    return Remains.STREAMS if job.text("WhenToTransferOutput").upper() == "ON_SUCCESS" else Remains.FILES


def with_checkpoint(job: Job, end: End, progress: Progress) -> End:
    """A job that reaches its time limit goes on if it has got further since the last time."""
    if not (isinstance(end, Gone) and end.cause is Cause.TIME_LIMIT and may_resume(job)):
        return end
    is_trusted = progress is Progress.UNSEEN and job.number(UNSEEN_RESUMES) < MAX_UNSEEN_RESUMES
    return replace(end, resumes=progress is Progress.MADE or is_trusted, progress=progress)


def may_resume(job: Job) -> bool:
    """If it saves checkpoints. A batch script's time limit is its end, as under its own scheduler."""
    return saves_on_request(job) or not job.text(SCRIPT)


def salvage(
    job: Job,
    end: End,
    remains: Remains,
    sandbox: OutputSandbox,
    store: Store,
    quota: SpoolQuota,
    changed: set[Path] | None = None,
) -> End:
    """Stage them out as unfinished, and return the event with its notes. It blocks. Raises StageOutError."""
    with_files = remains is Remains.FILES
    notes = notes_of(
        stage_out(job, sandbox, RunOutcome.STOPPED, store, quota, changed, with_files=with_files)
    )
    return replace(end, notes={**notes, **kept.noted(job, False, sandbox.delivery)})


def unsaved(end: End, why: object, where: str) -> End:
    return replace(end, unsaved=f"What it made so far is kept {where}: {str(why).rstrip('.')}")


def _ran(job: Job, end: StatusEvent) -> bool:
    return bool(end.runs or (job.attempt and job.attempt.runs))


def _saves(job: Job) -> bool:
    return launch.checkpointing(job) is not None
