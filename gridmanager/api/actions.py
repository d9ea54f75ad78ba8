"""Acting on jobs. Each reply comes after the change is durable."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from gridmanager.api.access import caller
from gridmanager.api.base import AD, CHANGED, MANAGER, JobChoice
from gridmanager.api.bodies import MAX_REMOTE_AD, MAX_REMOTE_SUBMIT
from gridmanager.api.routing import Json, Routes
from gridmanager.attributes import MODULES, SCRIPT
from gridmanager.errors import Forbidden, StorageError, UserError
from gridmanager.intake.authorisation import LONGEST_TEXT
from gridmanager.jobs import dependency, keywords, limits
from gridmanager.jobs.events import Edit, Forget, Hold, Recall, Release, Remove, Retry
from gridmanager.jobs.job import FINISHED, LIVE, WAITING_AT_SITE, Attributes, Job, State
from gridmanager.jobs.launch import launch_for
from gridmanager.jobs.placename import PlaceKind
from gridmanager.jobs.terms import exit_rules
from gridmanager.queue.database import encode
from gridmanager.queue.queue import Queue
from gridmanager.reporting.why.places import TROUBLED
from gridmanager.sandbox.snapshots import names_sources

_HELD = frozenset({State.HELD, State.HOLDING})
DISMISSED = "dismissed"
"""The setting that names the latest clusters from which the user has removed jobs."""

routes = Routes()


class ActionRequest(JobChoice):
    reason: str = ""


class EditRequest(JobChoice):
    attributes: AD | None = None
    each: Annotated[Mapping[str, AD], Meta(description="Further attributes for single jobs, by id")] = {}
    site: str | None = None


@routes.add("POST /v1/jobs/hold", CHANGED, remote=True)
async def hold(request: web.Request, body: ActionRequest) -> Json:
    """Hold jobs."""
    event = Hold(body.reason or "held by `grid hold`")
    return await _act(request, body, LIVE, lambda queue, job: queue.apply(job, event))


@routes.add("POST /v1/jobs/release", CHANGED, remote=True)
async def release(request: web.Request, body: ActionRequest) -> Json:
    """Release held jobs."""
    manager, reason = request.app[MANAGER], body.reason or "released by `grid release`"
    pages = body.selection(request).pages(manager.queue, _HELD)
    async with manager.snapshots.releasing(pages) as snapshot:
        return await _act(
            request, body, _HELD, lambda queue, job: queue.apply(job, Release(reason, snapshot(job)))
        )


@routes.add("POST /v1/jobs/remove", CHANGED, remote=True)
async def remove(request: web.Request, body: ActionRequest, *, force: bool = False) -> Json:
    """Remove jobs."""
    if force and caller(request).remote:
        raise Forbidden("only the operator can use --force, because it may leave jobs running at a site")
    reason, sites = body.reason or "removed by `grid rm`", request.app[MANAGER].sites
    dismissed = set(request.app[MANAGER].queue.recall(DISMISSED, ()))
    notes: dict[str, None] = {}

    def act(queue: Queue, job: Job) -> Job:
        if (attempt := job.attempt) and attempt.place.kind is PlaceKind.SITE:
            driver = sites.named(attempt.site)
            if force and len(notes) < 100:
                batch_job = f"batch job {attempt.batch_id}" if attempt.batch_id else "a batch job"
                folder = f"{driver.folder}/attempts/{attempt.tag}"
                left = f"{job.id} may leave behind at {driver.name}: {batch_job}, and the folder {folder}"
                notes[left] = None
            elif not force and driver.condition[0] in TROUBLED:
                later = f"{driver.name} does not answer; its jobs are removed when it does, or with --force"
                notes[later] = None
        if job.id.cluster not in dismissed:
            dismissed.add(job.id.cluster)
            queue.remember(DISMISSED, sorted(dismissed)[-1000:])
        return queue.apply(job, Forget(reason) if force else Remove(reason))

    return await _act(request, body, LIVE, act, notes)


@routes.add("POST /v1/jobs/edit", CHANGED, remote=True)
async def edit(request: web.Request, body: EditRequest) -> Json:
    """Change attributes."""
    edits = _edits(request, body)
    if not (body.attributes or body.each or body.site):
        raise UserError("say what to change, as in `grid edit 12 request_memory=4GB`")
    notes: dict[str, None] = {}

    def act(queue: Queue, job: Job) -> Job:
        edited = queue.apply(job, Edit({**edits(job), **snapshot(job)}))
        if job.state in (*WAITING_AT_SITE, State.RUNNING) and _submission(edited) != _submission(job):
            if job.state is State.RUNNING:
                notes["a job that is running goes on as it was started"] = None
            return queue.apply(edited, Recall("it was edited"))
        return edited

    manager = request.app[MANAGER]
    pages = body.selection(request).pages(
        manager.queue, LIVE if any(map(names_sources, [body.attributes or {}, *body.each.values()])) else ()
    )
    async with manager.snapshots.renewing(pages, edits, only_new=True) as snapshot:
        return await _act(request, body, LIVE, act, notes)


@routes.add("POST /v1/jobs/retry", CHANGED, remote=True)
async def retry(
    request: web.Request, body: EditRequest, *, failed: bool = False, same_files: bool = False
) -> Json:
    """Run finished jobs again; with `failed`, only those that failed, and those held by a fault.

    They get a new snapshot of their program and inputs, unless `same_files`. A name means the latest batch
    that has it.
    """
    manager = request.app[MANAGER]
    edits, who = _edits(request, body), caller(request)
    latest = (manager.queue.store.clusters_named(str(id), who.remote_user) for id in body.ids)
    body.ids = [
        id if _is_id(id) else max(named, default=id) for id, named in zip(body.ids, latest, strict=True)
    ]
    reason, ended = "run again by `grid retry`", {State.FAILED} if failed else FINISHED
    if who.grants:
        pages = body.selection(request).pages(manager.queue, ended)
        if count := sum([len(page) async for page in pages]):
            manager.submissions.require_room(who, count)

    def act(queue: Queue, job: Job) -> Job:
        if job.state in _HELD and job.number("HoldReasonCode") in (1, 15):  # the user's own holds
            return job
        if job.state in ended:  # another request may have taken the room meanwhile
            manager.submissions.require_room(who, 1)
        manager.black_holes.rearm(job.id.cluster)
        job = queue.apply(job, (Release if job.state in _HELD else Retry)(reason, snapshot(job)))
        return queue.apply(job, Edit(own)) if (own := edits(job)) else job

    pages = body.selection(request).pages(manager.queue, _HELD | ended)
    async with manager.snapshots.renewing(pages, edits, only_new=same_files, running_again=True) as snapshot:
        return await _act(request, body, _HELD | ended, act)


@routes.add("POST /v1/jobs/reschedule", CHANGED, remote=True)
async def reschedule(request: web.Request, body: JobChoice) -> Json:
    """Take back jobs that wait at a site, and place them afresh."""
    event = Recall("it was rescheduled")
    request.app[MANAGER].broker.wake()
    return await _act(request, body, WAITING_AT_SITE, lambda queue, job: queue.apply(job, event))


def _edits(request: web.Request, body: EditRequest) -> Callable[[Job], Attributes]:
    """Check a request's changes, and give the function that says what they are for one job."""
    manager = request.app[MANAGER]
    admission = manager.submissions.admission(caller(request), body.site)
    shared, each = admission.edits(body.attributes), {id: admission.edits(ad) for id, ad in body.each.items()}
    return lambda job: manager.environments.filed(job.id.cluster, shared | each.get(str(job.id), {}))


def _is_id(id: str | int) -> bool:
    return str(id).replace(".", "", 1).isdecimal()


async def _act(
    request: web.Request,
    body: JobChoice,
    states: Collection[State],
    act: Callable[[Queue, Job], Job],
    notes: Collection[str] = (),
) -> Json:
    queue, changed, batches = request.app[MANAGER].queue, 0, dict[int, str]()
    if body.constraint is not None and not body.constraint.strip():
        raise UserError("the constraint is empty; give an expression, or leave it out")
    chosen = body.selection(request)
    if caller(request).remote and isinstance(body, ActionRequest) and len(body.reason) > LONGEST_TEXT:
        raise UserError(f"the reason is longer than {LONGEST_TEXT:,} characters")
    if caller(request).remote and isinstance(body, EditRequest) and body.attributes:
        await _bound_edit(len(encode(body.attributes)), chosen.pages(queue, states))
    try:
        async for page in chosen.pages(queue, states):
            for job in (job for job in page if act(queue, job) is not job):
                changed, batches[job.id.cluster] = changed + 1, job.cluster.name
        queue.commit()
    except StorageError as error:
        raise StorageError(f"{error}; {changed} changes wait in memory until that is mended") from None
    named = [{"cluster": id, "name": name} for id, name in itertools.islice(batches.items(), 1000)]
    return {"changed": changed, "notes": list(notes), "batches": named}


async def _bound_edit(size: int, pages: AsyncIterator[list[Job]]) -> None:
    """Refuse an edit that is over the limits of a submit, counting a copy for each job."""
    if size > MAX_REMOTE_AD:
        raise UserError(f"the edit is longer than {MAX_REMOTE_AD >> 10:,} KiB")
    jobs = 0
    async for page in pages:
        if (jobs := jobs + len(page)) * size > MAX_REMOTE_SUBMIT:
            raise UserError(f"so long an edit needs fewer jobs: {MAX_REMOTE_SUBMIT // size:,} at most")


def _submission(job: Job) -> object:
    """All that a site was told of the job."""
    try:
        told = [job.text(name) for name in ("GridSite", MODULES, SCRIPT, dependency.ATTRIBUTE)]
        rules = (limits.throttles(job), exit_rules(job), job.is_in_backlog and job.number("JobPrio"))
        has_terms = job.attempt and job.attempt.terms is not None
        return told, has_terms and rules, keywords.of(job.ad), launch_for(job, "")
    except ValueError:
        return None
