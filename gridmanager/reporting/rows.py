"""A job's row in a listing and the lines of its story, for the `grid` command and the web page alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gridmanager.attributes import output_note
from gridmanager.jobs import causes, runs
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.jobs.kept import ATTRIBUTE as KEPT
from gridmanager.reporting import output
from gridmanager.reporting.runs import remarks

_EVENT_PARTS = {
    "site": "at {}",
    "batch_id": "as {}",
    "host": "on {}",
    "snapshot": "with snapshot {}",
    "exit_code": "with code {}",
    "signal": "by signal {}",
    "names": "{}",
    "text": "{}",
    "reason": "({})",
}


class JobRow(NamedTuple):
    id: str
    state: State
    site: str
    seconds: float | None
    """The length of its last run. None if it has never started."""
    command: str
    detail: str


def job_of(ad: Mapping[str, Any]) -> Job:
    """From a whole ad, as the API gives it."""
    return Job(JobId(ad["ClusterId"], ad["ProcId"]), Cluster(ad["ClusterId"], {}), State(ad["GridState"]), ad)


def job_row(job: Job, now: float) -> JobRow:
    if source := job.text("DataSource"):
        command = f"{source} -> {job.text('DataDestination')}"
    else:
        command = f"{job.text('Cmd').rpartition('/')[2]} {job.text('Arguments')}".rstrip()
    site = (job.state is not State.IDLE and job.text("AssignedSite")) or job.text("GridSite")
    kept = output.kept_of({KEPT: job.own.get(KEPT)})
    detail = "; ".join(filter(None, (_detail(job), *remarks(job, now), kept)))
    return JobRow(str(job.id), job.state, site, runs.last(job, now), command, detail)


def event_detail(event: Mapping[str, Any]) -> str:
    shown = {**event, "names": ", ".join(event["names"])} if "names" in event else event
    parts = (form.format(shown[name]) for name, form in _EVENT_PARTS.items() if shown.get(name, "") != "")
    return " ".join(parts)


def _detail(job: Job) -> str:
    if job.state is State.IDLE and job.flag("GridWaiting"):
        return f"waits for {job.text('GridDependency')}"
    if job.state is State.REMOVING:
        return job.text("RemoveReason")
    if job.state not in causes.WORDS:
        return job.text("GridJobStatus") or job.text("GridMessage")
    cause = causes.ending(job) if job.state is State.COMPLETED else causes.cause_of(job)
    note = output_note(lambda name: text if (text := job.text(name)) not in cause else "")
    return f"{cause.rstrip('.')}; {note}" if note else cause
