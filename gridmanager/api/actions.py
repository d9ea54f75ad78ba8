"""Acting on jobs. Each reply comes after the change is durable."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import Any

from aiohttp import web

from gridmanager.api.access import caller, for_remote
from gridmanager.api.base import MANAGER, MAX_REMOTE_AD, MAX_REMOTE_SUBMIT, SELECTION, body, selection
from gridmanager.errors import Forbidden, StorageError, UserError
from gridmanager.intake.authorisation import LONGEST_TEXT
from gridmanager.jobs import keywords
from gridmanager.jobs.events import Edit, Forget, Hold, Recall, Release, Remove, Retry
from gridmanager.jobs.job import FINISHED, WAITING_AT_SITE, Job, State
from gridmanager.jobs.launch import launch_for
from gridmanager.jobs.placename import PlaceKind
from gridmanager.queue.database import encode
from gridmanager.queue.queue import Queue
from gridmanager.queue.selection import LIVE

_HELD = frozenset({State.HELD, State.HOLDING})
_EDITS = {"attributes": dict, "site": str}
DISMISSED = "dismissed"
"""The setting that names the latest clusters from which the user has removed jobs."""

routes = web.RouteTableDef()


@routes.post("/v1/jobs/hold")
@for_remote
async def hold(request: web.Request) -> web.Response:
    given = await body(request, SELECTION | {"reason": str})
    event = Hold(given["reason"] or "held by `grid hold`")
    return await _act(request, given, LIVE, lambda queue, job: queue.apply(job, event))


@routes.post("/v1/jobs/release")
@for_remote
async def release(request: web.Request) -> web.Response:
    given = await body(request, SELECTION | {"reason": str})
    event = Release(given["reason"] or "released by `grid release`")
    return await _act(request, given, _HELD, lambda queue, job: queue.apply(job, event))


@routes.post("/v1/jobs/remove")
@for_remote
async def remove(request: web.Request) -> web.Response:
    given = await body(request, SELECTION | {"reason": str, "force": bool})
    if given["force"] and caller(request).remote:
        raise Forbidden("only the operator can use --force, because it may leave jobs running at a site")
    reason, sites = given["reason"] or "removed by `grid rm`", request.app[MANAGER].sites
    dismissed = set(request.app[MANAGER].queue.recall(DISMISSED, ()))
    notes: dict[str, None] = {}

    def act(queue: Queue, job: Job) -> Job:
        if (attempt := job.attempt) and attempt.place.kind is PlaceKind.SITE:
            driver = sites.named(attempt.site)
            if given["force"] and len(notes) < 100:
                batch_job = f"batch job {attempt.batch_id}" if attempt.batch_id else "a batch job"
                folder = f"{driver.folder}/attempts/{attempt.tag}"
                notes[f"{job.id} may leave behind at {driver.name}: {batch_job}, and the folder {folder}"] = (
                    None
                )
            elif not given["force"] and driver.condition[0] in ("unreachable", "needs login", "faulty"):
                notes[
                    f"{driver.name} does not answer; its jobs are removed when it does, or with --force"
                ] = None
        if job.id.cluster not in dismissed:
            dismissed.add(job.id.cluster)
            queue.remember(DISMISSED, sorted(dismissed)[-1000:])
        return queue.apply(job, Forget(reason) if given["force"] else Remove(reason))

    return await _act(request, given, LIVE, act, notes)


@routes.post("/v1/jobs/edit")
@for_remote
async def edit(request: web.Request) -> web.Response:
    given = await body(request, SELECTION | _EDITS)
    if not (
        edits := request.app[MANAGER]
        .submissions.admission(caller(request), given["site"])
        .edits(given["attributes"])
    ):
        raise UserError("say what to change, as in `grid edit 12 request_memory=4GB`")
    notes: dict[str, None] = {}

    def act(queue: Queue, job: Job) -> Job:
        edited = queue.apply(job, Edit(edits))
        if job.state in (*WAITING_AT_SITE, State.RUNNING) and _submission(edited) != _submission(job):
            if job.state is State.RUNNING:
                notes["a job that is running goes on as it was started"] = None
            return queue.apply(edited, Recall("it was edited"))
        return edited

    return await _act(request, given, LIVE, act, notes)


@routes.post("/v1/jobs/retry")
@for_remote
async def retry(request: web.Request) -> web.Response:
    """Run finished jobs again; with `failed`, only those that failed, and those held by a fault."""
    manager = request.app[MANAGER]
    given = await body(request, SELECTION | _EDITS | {"failed": bool})
    edits = manager.submissions.admission(caller(request), given["site"]).edits(given["attributes"])
    reason, ended = "run again by `grid retry`", {State.FAILED} if given["failed"] else FINISHED
    if (who := caller(request)).grants:
        pages = selection(request, given).pages(manager.queue, ended)
        if count := sum([len(page) async for page in pages]):
            manager.submissions.require_room(who, count)

    def act(queue: Queue, job: Job) -> Job:
        if job.state in _HELD and job.number("HoldReasonCode") in (1, 15):  # the user's own holds
            return job
        if job.state in ended:  # another request may have taken the room meanwhile
            manager.submissions.require_room(who, 1)
        manager.black_holes.rearm(job.id.cluster)
        job = queue.apply(job, Release(reason) if job.state in _HELD else Retry(reason))
        return queue.apply(job, Edit(edits)) if edits else job

    return await _act(request, given, _HELD | ended, act)


@routes.post("/v1/jobs/reschedule")
@for_remote
async def reschedule(request: web.Request) -> web.Response:
    """Take back jobs that wait at a site, and look for places for idle jobs at once."""
    given, event = await body(request, SELECTION), Recall("it was rescheduled")
    request.app[MANAGER].broker.wake()
    return await _act(request, given, WAITING_AT_SITE, lambda queue, job: queue.apply(job, event))


async def _act(
    request: web.Request,
    given: Mapping[str, Any],
    states: Collection[State],
    act: Callable[[Queue, Job], Job],
    notes: Collection[str] = (),
) -> web.Response:
    queue, changed = request.app[MANAGER].queue, 0
    chosen = selection(request, given)
    if caller(request).remote and len(given.get("reason") or "") > LONGEST_TEXT:
        raise UserError(f"the reason is longer than {LONGEST_TEXT:,} characters")
    if caller(request).remote and given.get("attributes"):
        await _bound_edit(len(encode(given["attributes"])), chosen.pages(queue, states))
    try:
        async for page in chosen.pages(queue, states):
            changed += sum(act(queue, job) is not job for job in page)
        queue.commit()
    except StorageError as error:
        raise StorageError(f"{error}; {changed} changes wait in memory until that is mended") from None
    return web.json_response({"changed": changed, "notes": list(notes)})


async def _bound_edit(size: int, pages: AsyncIterator[list[Job]]) -> None:
    """Each job gets a copy, so an edit has the limits of a submit."""
    if size > MAX_REMOTE_AD:
        raise UserError(f"the edit is longer than {MAX_REMOTE_AD >> 10:,} KiB")
    jobs = 0
    async for page in pages:
        if (jobs := jobs + len(page)) * size > MAX_REMOTE_SUBMIT:
            raise UserError(f"so long an edit needs fewer jobs: {MAX_REMOTE_SUBMIT // size:,} at most")


def _submission(job: Job) -> object:
    """All that a site was told of the job."""
    try:
        return job.text("GridSite"), keywords.of(job.ad), launch_for(job, "")
    except ValueError:
        return None
