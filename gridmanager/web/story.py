"""One job as the page's panel shows it: what `grid why` tells, and what can be done about it."""

from __future__ import annotations

import os

from aiohttp import web

from gridmanager import parameters
from gridmanager.api.base import MANAGER, selection
from gridmanager.api.routing import Fields, Json, Routes
from gridmanager.api.why import Story, advice_json, story
from gridmanager.attributes import ENVIRONMENT_FILE
from gridmanager.jobs import launch
from gridmanager.jobs.job import Job, State
from gridmanager.jobs.study import parameters_of
from gridmanager.reporting import output
from gridmanager.reporting.rows import event_detail, job_row
from gridmanager.reporting.why import Advice
from gridmanager.sandbox import streams
from gridmanager.web.verbs import useful

MOST_EVENTS = 200
_TONES = {"started": "running", "held": "held", "evicted": "held", "removed": "removed"}

routes = Routes()


class Subject(Fields):
    job: str
    """A job, or a batch for its job in most trouble."""
    node: str | None = None

    async def story(self, request: web.Request) -> Story:
        return await story(request, selection(request, [self.job]), self.node, typical=True)


@routes.add("POST /page/job", private=True)
async def report(request: web.Request, body: Subject) -> Json:
    """With no `job` in the reply, it is a node that has had none."""
    job, events, reasons, advice = await body.story(request)
    steps = [
        advice_json(step) | {"label": step.kind.label, "about": step.words, "runs": can_run(step, job)}
        for step in advice
    ]
    now = request.app[MANAGER].queue.clock()
    told = {"reasons": reasons, "advice": steps, "now": now}
    if body.node is not None and job.text("DAGNodeName") != body.node:
        return told | {"job": None}
    events = [{"time": job.number("QDate"), "kind": "submitted"}, *events]
    own = {
        "ad": job.attributes(),
        "verbs": useful([job.state]),
        "kept": output.kept_of(job.own),
        "events": [_event(job, event) for event in events[-MOST_EVENTS:]],
        "earlier": max(len(events) - MOST_EVENTS, 0),
        "streams": {"stdout": _stream(job, "Out"), "stderr": _stream(job, "Err")},
    }
    return told | {"job": row(job, now) | own}


def row(job: Job, now: float) -> Json:
    """A running job's time goes on growing from `since`."""
    shown = job_row(job, now)
    since = now - (shown.seconds or 0) if job.state is State.RUNNING else None
    return shown._asdict() | {
        "group": output.GROUP_OF[job.state],
        "since": since,
        "parameters": parameters.shown(parameters_of(job)),
    }


def can_run(advice: Advice, job: Job) -> bool:
    """A retry takes the variables of the user's shell anew once the job's own have been deleted."""
    is_retry = any(arguments[0] == "retry" for arguments in advice.commands())
    needs_shell = is_retry and (file := job.text(ENVIRONMENT_FILE)) and not os.path.exists(file)
    return advice.kind.changes_jobs and not needs_shell


def _event(job: Job, event: Json) -> Json:
    tone = _TONES.get(event["kind"], "idle")
    if event["kind"] == "exited":
        tone = "done" if event.get("exit_code") == job.number("JobSuccessExitCode") else "failed"
    detail, reason = event_detail(event | {"reason": ""}), event.get("reason")
    return {"time": event["time"], "kind": event["kind"], "tone": tone, "detail": detail, "reason": reason}


def _stream(job: Job, name: str) -> Json:
    """Which stream to `read` for this one, a `note` to go with its text, and what to say if it has none."""
    read, note = "stdout" if name == "Out" else "stderr", ""
    if launch.joins_streams(job):
        read, note = "stdout", "Its output and errors share one file."
    return {"read": read, "note": note, "silence": _silence(job, "Out" if note else name)}


def _silence(job: Job, name: str) -> str:
    path, command = job.text(name), "output" if name == "Out" else "error"
    if path in ("", os.devnull):
        return f"The job keeps no file for this stream. `{command} = FILE` in its submit file would."
    if not job.number("NumJobStarts"):
        return "It has not run."
    if job.text("DAGScript"):
        return "A script's streams are not kept. Its node's story has the end of its errors."
    if not (launch.stream_destination(job, name) or streams.in_place(job, name)):
        return f"It is not brought home. The job writes it to `{path}` at {job.text('AssignedSite')}."
    if job.state in (State.RUNNING, State.COLLECTING):
        return "Nothing yet."
    has_come = job.number("NumJobCompletions") or job.text(streams.RECORDS[name])
    is_readable = has_come or streams.in_place(job, name) or (job.attempt and job.attempt.runs)
    return (
        "Nothing was written." if is_readable else "Its run was cut short, and this stream did not come home."
    )
