"""Adding, listing, probing, logging in to and removing sites."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta

import classads
from gahp.messages import Code
from gahp.server import Failure
from gridmanager.api.access import caller
from gridmanager.api.base import AD, MANAGER
from gridmanager.api.routing import Json, Routes, noted, record
from gridmanager.config import write_site
from gridmanager.config.sites import SiteConfig, check_site_name, site_table
from gridmanager.errors import UserError
from gridmanager.jobs.events import Forget
from gridmanager.jobs.job import LIVE, LOCAL, WAITING_AT_SITE, State
from gridmanager.jobs.placename import PlaceName
from gridmanager.queue.selection import Selection
from gridmanager.reporting import output
from gridmanager.sites.driver import Driver

_Environment = Annotated[
    Mapping[Annotated[str, Meta(pattern=r"^[^=\x00]+$")], Annotated[str, Meta(pattern=r"^[^\x00]*$")]],
    Meta(description="The variables of the user's shell, for ssh"),
]

routes = Routes()


@routes.add("GET /v1/sites", list[AD], remote=True)
async def listing(request: web.Request) -> list[Json]:
    """List sites."""
    sites = request.app[MANAGER].sites
    if grants := caller(request).grants:
        theirs = (driver for driver in sites if driver.name in grants.sites)
        return [_ad(driver) | {"Host": None, "Folder": None} for driver in theirs]
    shown = [driver for driver in sites if sites.find(driver.name) or driver.occupied]
    return [_ad(driver) for driver in sorted(shown, key=lambda driver: driver.name == LOCAL)]


@routes.add("PUT /v1/sites/{name}", AD)
async def add(
    request: web.Request,
    *,
    target: str,
    settings: Mapping[str, Any] = {},
    without_login: bool = False,
    environment: _Environment | None = None,
) -> Json:
    """Probe a site and add it.

    If it needs a login first, it stays unsaved until the request is repeated.
    """
    manager, name = request.app[MANAGER], request.match_info["name"]
    if name == LOCAL or name in manager.sites.configured:
        raise UserError(f"there is already a site {name}; choose another name, or edit {manager.home.config}")
    table = {**site_table(target), **settings}
    try:
        check_site_name(name)
        config = SiteConfig.read(table)
    except ValueError as error:
        raise UserError(str(error)) from None
    driver = manager.sites.try_out(name, config)
    driver.environment = environment or {}
    try:
        await driver.probe(thorough=True)
    except Failure as failure:
        can_log_in = failure.code in (Code.NEEDS_LOGIN, Code.UNTRUSTED) and not config.gateway
        if not can_log_in and not driver.occupied:
            await manager.sites.drop(driver)
        if config.gateway:
            code = Code.DENIED if failure.code == Code.UNTRUSTED else failure.code
            raise Failure(str(failure), code) from None
        if not (failure.code == Code.NEEDS_LOGIN and without_login):
            raise
    found = {"batch": driver.batch} if driver.batch and not config.gateway else {}
    write_site(manager.home.config, name, table | found)
    await manager.reload()
    return _ad(driver)


@routes.add("PUT /v1/sites/{name}/trust", private=True)
async def trust(request: web.Request, *, trusted: bool) -> Json:
    manager, name = request.app[MANAGER], request.match_info["name"]
    if manager.sites.named(name).name not in manager.sites.configured or name == LOCAL:
        raise UserError(f"{name} is not a site that you have added")
    write_site(manager.home.config, name, {"trusted": trusted})
    await manager.reload()
    return {}


@routes.add("DELETE /v1/sites/{name}", record(notes=list[str]))
async def remove(request: web.Request, *, force: bool = False) -> Json:
    """Remove a site."""
    manager, name = request.app[MANAGER], request.match_info["name"]
    driver, queue = manager.sites.named(name), manager.queue
    if name == LOCAL:
        raise UserError(
            "this computer cannot be removed; once you add a site, it runs only the jobs that ask for it"
        )
    keeping = manager.kept.at(name)
    if keeping and not force:
        raise UserError(
            f"{name} has the only copy of some outputs of {output.some_jobs(keeping)}; bring them home with "
            f"`grid fetch {keeping[0]}`, free them with `grid fetch {keeping[0]} --discard`, or use --force"
        )
    glideins = manager.pool.registry.live(name)
    if glideins and not force:
        raise UserError(f"{name} has glide-ins; end them with `grid glidein stop {name}`, or use --force")
    for glidein in glideins:
        if batch_job := queue.get(glidein.job):
            queue.apply(batch_job, Forget(f"its site {name} was removed"))
    ours = classads.parse(f"GridSite =?= {classads.quote(name)} || AssignedSite =?= {classads.quote(name)}")
    async for page in Selection(constraint=ours).pages(queue, LIVE):
        for job in page:
            if name not in (job.text("GridSite"), job.attempt and job.attempt.place.site):
                continue
            if not force:
                raise UserError(f"job {job.id} still needs {name}; wait for it or remove it, or use --force")
            queue.apply(job, Forget(f"its site {name} was removed"))
    queue.commit()
    tidy = await driver.tidy()
    if name in manager.sites.configured:
        write_site(manager.home.config, name, None)
        await manager.reload()
        if name in manager.sites.configured:
            raise UserError(f"the include_command of {manager.home.config} prints {name}; remove it there")
    notes = [] if tidy else [f"jobs or files may be left at {name} in {driver.folder}"]
    if keeping := manager.kept.at(name):
        notes.append(f"outputs of {output.some_jobs(keeping)} stay at {name} in {driver.folder}/kept")
        manager.kept.abandon(name)
    await manager.sites.drop(driver)
    return {"notes": notes}


@routes.add("POST /v1/sites/{name}/probe", AD)
async def probe(request: web.Request) -> Json:
    """Probe a site again."""
    driver = request.app[MANAGER].sites.named(request.match_info["name"])
    await driver.probe(thorough=True)
    driver.throttle.resume()
    return _ad(driver)


@routes.add("POST /v1/sites/{name}/clean", record(freed=noted(int, "Bytes"), site=AD))
async def clean(request: web.Request) -> Json:
    """Free the inputs in a site's store that no job needs. For `local`, also the finished jobs' snapshots."""
    manager = request.app[MANAGER]
    driver = manager.sites.named(request.match_info["name"])
    before = driver.holds[0]
    if driver.name == LOCAL:
        before += await asyncio.to_thread(manager.store.size)
        if not await manager.snapshots.collector.collect(room=-1):
            raise UserError("jobs are being submitted; try again when that is done")
        before -= await asyncio.to_thread(manager.store.size)
    if driver.name != LOCAL or driver.batch:
        await driver.clean()
    return {"freed": max(before - driver.holds[0], 0), "site": _ad(driver)}


@routes.add("POST /v1/sites/{name}/login", noted(Json | None, "The next challenge, or null when logged in"))
async def login(
    request: web.Request,
    *,
    answers: list[str] | None = None,
    agent: str | None = None,
    environment: _Environment | None = None,
) -> Any:
    """Begin a login, or answer its prompts."""
    driver = request.app[MANAGER].sites.named(request.match_info["name"])
    if answers is None and driver.config.host:
        driver.environment = {**(environment or {}), **({"SSH_AUTH_SOCK": agent} if agent else {})}
    challenge = await driver.call("LOGIN", answers=answers, environment=driver.environment)
    if challenge is None:
        driver.throttle.resume()
        driver.recheck()
    return challenge


def _ad(driver: Driver) -> dict[str, Any]:
    state, why = driver.condition
    return driver.ad.to_json() | {
        "BatchSystem": driver.batch,
        "Host": driver.config.host or (driver.config.gateway or "").partition(" ")[2] or None,
        "Transport": driver.ad.evaluate("Transport"),
        "Folder": driver.folder,
        "State": state,
        "Reason": why,
        "StoreBytes": driver.holds[0],
        "StoreFiles": driver.holds[1],
        "IdleJobs": driver.waiting,
        "RunningJobs": driver.count(State.RUNNING),
        **_users_jobs(driver),
    }


def _users_jobs(driver: Driver) -> dict[str, int]:
    """Glide-ins are left out, and the jobs that run in them are counted apart."""
    queue = driver.queue
    glideins = Counter(job.state for job in queue.placed[driver.name].values() if job.id.is_glidein)
    startds = ((PlaceName.parse(name), counts) for name, counts in queue.counters.sites.items())
    pooled = sum(
        counts[State.RUNNING] for place, counts in startds if place.glidein and place.site == driver.name
    )
    return {
        "BatchJobsRunning": driver.count(State.RUNNING) - glideins[State.RUNNING],
        "BatchJobsIdle": driver.waiting - sum(glideins[state] for state in WAITING_AT_SITE),
        "PoolJobsRunning": pooled + queue.counters.parked[driver.name][State.RUNNING],
    }
