"""`grid shell` and `--port`. The manager only carries lines between `grid` and `glidein.terminal`."""

from __future__ import annotations

import asyncio
import secrets
from typing import Annotated, NamedTuple

from aiohttp import web
from msgspec import Meta

from glidein import terminal
from glidein.attach import Attach
from gridmanager.api.access import caller, still_authorised
from gridmanager.api.base import AD, MANAGER, STOPPING, one_job, selection
from gridmanager.api.routing import Json, Lines, Routes
from gridmanager.attributes import INTERACTIVE, SCRIPT
from gridmanager.errors import Forbidden, UserError
from gridmanager.jobs import interactive
from gridmanager.jobs.events import HoldCode
from gridmanager.jobs.job import SNAPSHOT, Job, State
from gridmanager.jobs.placename import PlaceKind, is_inner
from gridmanager.manager import Manager
from gridmanager.places import Channel
from gridmanager.sandbox.ancestry import BatchLogs
from gridmanager.sandbox.destinations import Destinations, RunOutcome
from gridmanager.sandbox.overlay import Overlay
from gridmanager.sandbox.written import Writes

MOST_SESSIONS = 16
"""Of one remote user."""


class Session(NamedTuple):
    job: Job
    channel: Channel
    has_terminal: bool


SESSIONS = web.AppKey("sessions", dict[str, Session])

_Size = Annotated[int, Meta(ge=0, lt=1 << 16)]
_Term = Annotated[str, Meta(pattern=r"\A[\w.+-]{0,64}\Z")]

routes = Routes()


@routes.add("POST /v1/jobs/{id}/shell/target", remote=True, private=True)
async def target(request: web.Request, *, attributes: AD | None = None) -> Json:
    """The job to wait for and attach to, and what to tell the user.

    A job whose sandbox is gone gets a stand-in, with these further attributes.
    """
    manager, job = request.app[MANAGER], _own_job(request)
    if job.state not in (State.HELD, State.FAILED, State.REMOVED, State.COMPLETED):
        return {"job": str(job.id), "is_new": False, "note": ""}
    if _has_kept_sandbox(job):
        return {"job": str(job.id), "is_new": False, "note": "this is its kept sandbox, on the login node"}
    if job.state is State.COMPLETED:
        raise UserError(
            f"{job.id} has succeeded, and its sandbox is gone; `grid shell --site NAME` makes one"
        )
    if not job.number("NumJobStarts") and job.number("HoldReasonCode") != HoldCode.CANNOT_START:
        raise UserError(f"{job.id} is {job.state} and has not run, so it has no sandbox")
    if job.cluster.remote_user:
        raise UserError(f"the sandbox of {job.id} is gone; `grid fetch {job.id.cluster}` brings what it left")
    places = Destinations(job, RunOutcome.FAILED, manager.store)
    leftovers = places.home.joinpath(*places.unfinished)
    ad = interactive.stand_in(job, str(leftovers) if leftovers.is_dir() else "") | (attributes or {})
    # The files of a batch script that fails go to their own paths, and not to `unfinished/`.
    own = await asyncio.to_thread(BatchLogs(manager.store).own, job) if job.text(SCRIPT) else Writes()
    files = Overlay(manager.store, manager.snapshots, job.text(SNAPSHOT), own)
    receipt = await manager.submissions.submit(lambda _: [ad], secrets.token_hex(12), recorder=files.record)
    note = f"the sandbox of {job.id} is made again, with what it left; nothing in it will come home"
    return {"job": f"{receipt.cluster}.0", "is_new": True, "note": note}


@routes.add("POST /v1/jobs/{id}/shell", remote=True, private=True)
async def attach(request: web.Request, *, term: _Term = "", rows: _Size = 24, columns: _Size = 80) -> Lines:
    """Open a session. The first line has its id, the last why it ended, and the others its data."""
    manager, sessions, job = request.app[MANAGER], request.app[SESSIONS], _own_job(request)
    if job.state is not State.RUNNING and not _has_kept_sandbox(job):
        raise UserError(f"{job.id} is not running")
    owner = job.cluster.remote_user
    if owner and sum(each.job.cluster.remote_user == owner for each in sessions.values()) >= MOST_SESSIONS:
        raise UserError(f"{owner} can have {MOST_SESSIONS} shells at most")
    wanted = Attach(job=str(job.id), term=term, size=(rows, columns), interactive=job.flag(INTERACTIVE))
    channel = await manager.places.attach(job, wanted)
    sessions[id := secrets.token_hex(12)] = Session(job, channel, bool(term))
    receiving = asyncio.ensure_future(channel.receive())
    try:
        yield [{"session": id}]
        while (
            not (why := _has_moved_on(manager, job))
            and request.transport
            and not request.app[STOPPING].is_set()
        ):
            if not await still_authorised(request):
                break
            if (await asyncio.wait([receiving], timeout=1))[0]:
                if not (data := receiving.result()):
                    break
                receiving = asyncio.ensure_future(channel.receive())
                yield [{"data": data.decode("latin-1")}]
        yield [{"ended": why}]
    finally:
        sessions.pop(id, None)
        receiving.cancel()
        manager.tasks.start(channel.close())


@routes.add("POST /v1/shells/{session}", remote=True, private=True)
async def send(request: web.Request, *, data: str = "", last: bool = False) -> Json:
    """Pass data to a session. The `last` of an interactive job's terminals to end also ends the job."""
    sessions = request.app[SESSIONS]
    session = sessions.get(request.match_info["session"])
    if session is None or session.job.cluster.remote_user != caller(request).remote_user:
        raise UserError("the session has ended")
    await session.channel.send(data.encode("latin-1", "replace"))
    if not (last and session.has_terminal and session.job.flag(INTERACTIVE)):
        return {"ends_job": False}
    del sessions[request.match_info["session"]]
    if ends_job := not any(each.has_terminal and each.job.id == session.job.id for each in sessions.values()):
        await session.channel.send(terminal.line("finish"))
    return {"ends_job": ends_job}


def _own_job(request: web.Request) -> Job:
    """Not even the operator gets into another's."""
    manager, chosen = request.app[MANAGER], selection(request, [request.match_info["id"]])
    job = one_job(request, chosen)
    if job.cluster.remote_user != caller(request).remote_user:
        raise Forbidden(f"{job.id} is a job of {job.cluster.remote_user}, and only its owner can get into it")
    if not chosen.jobs and manager.queue.store.tallies([job.id.cluster])[0].size > 1:
        raise UserError(f"batch {job.id.cluster} has several jobs; name one, as in {job.id}")
    if is_inner(site := job.text("AssignedSite") or job.text("GridSite")) or is_inner(job.text("GridSite")):
        raise UserError(
            f"{job.id} is run by the manager itself, and has no sandbox; name one of a DAG's jobs"
        )
    if (driver := manager.sites.find(site)) and driver.config.gateway:
        raise UserError(
            f"{site} is a gateway, which has no way into a job; `grid logs {job.id}` shows its output"
        )
    return job


def _has_kept_sandbox(job: Job) -> bool:
    attempt = job.attempt if job.state is State.HELD else None
    return bool(attempt and attempt.place.kind is PlaceKind.SITE and (attempt.runs or attempt.result))


def _has_moved_on(manager: Manager, job: Job) -> str:
    assert job.attempt
    now = manager.queue.placed[job.attempt.site].get(job.attempt.tag)
    if now and now.state is job.state:
        return ""
    return f"{job.id} is no longer {job.state}"
