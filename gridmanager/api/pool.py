"""Glide-ins and slots."""

from __future__ import annotations

import asyncio
import base64
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta

from gridmanager.api.base import CHANGED, MANAGER, JobChoice
from gridmanager.api.routing import Fields, Json, JsonType, Routes, record
from gridmanager.errors import UserError
from gridmanager.jobs.events import Remove
from gridmanager.jobs.job import LOCAL, State
from gridmanager.manager import Manager
from gridmanager.pool.provisioner import ProvisioningPlan
from gridmanager.pool.registry import Glidein, Spec
from gridmanager.pool.sizing import completed
from gridmanager.sites.driver import Driver

MAX_GLIDEINS = 2000
PROBE_SECONDS = 30
_GLIDEIN: JsonType = record("Glidein", name=str, site=str, state=str, startds=int, jobs=int, more=True)
_PLAN: JsonType = record("Plan", sites=list[str], spec=Json, most=int, core_hours=float | None, more=True)
_Size = Annotated[int, Meta(ge=1, lt=10**9)]
_Amount = Annotated[float, Meta(ge=0, lt=10**9)]
_Most = Annotated[int, Meta(ge=1, le=MAX_GLIDEINS, description="The limit on glide-ins")]
_PlanName = Annotated[str, Meta(max_length=128, description="It is only for jobs with this GlideinPlan")]

routes = Routes()


class SpecFields(Fields):
    """What each glide-in asks of its site, and how it behaves."""

    cpus: _Size | None = None
    memory_mb: _Size | None = None
    gpus: Annotated[int, Meta(ge=0, lt=10**9)] = 0
    nodes: _Size = 1
    seconds: _Size | None = None
    queue: str | None = None
    link: Literal["tunnel", "tls", "folder"] = "tunnel"
    idle: _Amount | None = None
    lease: Annotated[float, Meta(ge=1, lt=10**9)] | None = None

    def spec(self, usual_idle: float | None = None) -> Spec:
        given = {name: getattr(self, name) for name in SpecFields.__struct_fields__}
        given["idle"] = usual_idle if self.idle is None else self.idle
        return Spec(**given)


@routes.add("POST /v1/glideins", list[_GLIDEIN])
async def start(request: web.Request, body: SpecFields, *, site: str, count: int = 1) -> list[Json]:
    """Start glide-ins."""
    manager, spec, count = request.app[MANAGER], body.spec(usual_idle=600), count or 1
    if not 0 < count <= MAX_GLIDEINS - len(manager.pool.registry.live()):
        raise UserError(f"the count must be 1 or more, and there can be {MAX_GLIDEINS} glide-ins at most")
    driver = await _ready(manager, site, spec)
    await manager.pool.listener.open(spec.link, manager.config.pool)
    started = [manager.pool.launch(driver, completed(spec, driver)) for _ in range(count)]
    return [_describe(manager, glidein) for glidein in started]


@routes.add("GET /v1/glideins", record(glideins=list[_GLIDEIN], auto=_PLAN | None, notes=list[str]))
async def listing(request: web.Request) -> Json:
    """List glide-ins."""
    manager = request.app[MANAGER]
    glideins = [_describe(manager, glidein) for glidein in manager.pool.registry if glidein.kind != "local"]
    return {"glideins": glideins, "auto": manager.pool.provisioner.describe(), "notes": manager.pool.notes()}


@routes.add("POST /v1/glideins/stop", CHANGED)
async def stop(request: web.Request, *, names: Sequence[str] = (), drain: bool = False) -> Json:
    """Stop the glide-ins with these names or at these sites, or else all."""
    manager, pool = request.app[MANAGER], request.app[MANAGER].pool
    live = [glidein for glidein in pool.registry.live() if glidein.kind != "local"]
    for name in names:
        if not pool.registry.get(name) and not manager.sites.find(name):
            raise UserError(f"there is no glide-in or site {name!r}; `grid glidein list` shows them")
    chosen = [one for one in live if not names or {one.name, one.site} & set(names)]
    for glidein in chosen:
        glidein.draining = True  # also when it is stopped, because its site may be slow to hear of that
        pool.registry.save(glidein)
        for worker in pool.collector.of(glidein):
            worker.drain()
        job = manager.queue.get(glidein.job) if glidein.kind == "batch" else None
        if drain and (job is None or glidein.joined or job.state is State.RUNNING):
            continue
        if job:
            manager.queue.apply(job, Remove("stopped by `grid glidein stop`"))
        else:
            pool.monitor.end(glidein)
    manager.queue.commit()
    notes = (
        ["`grid glidein auto` will start more if jobs wait; --off ends that"]
        if "" in pool.provisioner.plans
        else []
    )
    return {"changed": len(chosen), "notes": notes}


@routes.add("PUT /v1/glideins/auto", _PLAN)
async def auto(
    request: web.Request,
    body: SpecFields,
    *,
    sites: Sequence[str] = (),
    most: _Most = 10,
    core_hours: _Amount | None = None,
    name: _PlanName = "",
) -> Json | None:
    """Start glide-ins on demand."""
    manager, spec = request.app[MANAGER], body.spec(usual_idle=20)
    hosts = [site for site, its in manager.sites.configured.items() if site != LOCAL and not its.gateway]
    if not (names := sites or hosts):
        raise UserError("there is no site to start glide-ins at; add one with `grid site add NAME HOST`")
    drivers = [await _ready(manager, site, spec) for site in names]
    await manager.pool.listener.open(spec.link, manager.config.pool)
    manager.pool.provisioner.adopt(
        name, ProvisioningPlan([driver.name for driver in drivers], spec, most, core_hours, name=name)
    )
    manager.queue.commit()
    manager.broker.wake()
    return manager.pool.provisioner.describe(name)


@routes.add("DELETE /v1/glideins/auto")
async def auto_off(request: web.Request, *, name: _PlanName = "") -> Json:
    """Start no more glide-ins on demand."""
    manager = request.app[MANAGER]
    manager.pool.provisioner.adopt(name, None)
    manager.queue.commit()
    manager.broker.wake()
    return {}


@routes.add("PUT /v1/invitations/{name}", private=True)
async def invite(
    request: web.Request, body: SpecFields, *, policy: Mapping[str, Any] = {}, trusted: bool = False
) -> Json:
    manager, name = request.app[MANAGER], request.match_info["name"]
    if not re.fullmatch(r"(?!g\d+$|local)[A-Za-z]\w{0,30}", name, re.A):
        raise UserError(
            "an invitation's name is a letter, then letters and digits, and is not like g12 or local"
        )
    await manager.pool.listener.open("tls", manager.config.pool)
    if manager.pool.registry.get(name) or manager.sites.find(name):
        raise UserError(
            f"there is already a site or invitation {name}; `grid glidein stop {name}` revokes one"
        )
    program = manager.pool.factory.invite(name, body.spec(), policy, trusted, manager.config.pool)
    manager.pool.monitor.wake.set()
    addresses = manager.pool.listener.addresses(manager.config.pool)
    return {"program": base64.b64encode(program).decode(), "addresses": addresses}


@routes.add("POST /v1/jobs/park", private=True)
async def park(request: web.Request, body: JobChoice, *, site: str, limit: int | None = None) -> Json:
    """Send idle jobs to a site's folder, where its glide-ins take them with no manager."""
    manager = request.app[MANAGER]
    driver, pool, parked = manager.sites.named(site), manager.pool, 0
    if driver.config.gateway:
        raise UserError(f"{driver.name} is a gateway, whose jobs need no parking to run while you are away")
    if driver.name == LOCAL or not (specs := pool.specs_at(driver)):
        raise UserError(
            f"{driver.name} has no glide-ins; start some first with `grid glidein start {driver.name}`"
        )
    async for page in body.selection(request).pages(manager.queue, {State.IDLE}):
        for job in page:
            parked += parked < (limit or math.inf) and pool.parking.park(job, driver, specs)
    manager.queue.commit()
    return {"changed": parked, "notes": []}


@routes.add("GET /v1/pythons", private=True)
async def pythons(request: web.Request) -> Json:
    """The Python version at each trusted site, as far as it can be found out."""
    drivers = [driver for driver in request.app[MANAGER].sites if driver.config.trusted]
    # The setting may be newer than the last probe.
    probes = [asyncio.wait_for(d.probe(thorough=False), PROBE_SECONDS) for d in drivers if d.config.python]
    await asyncio.gather(*probes, return_exceptions=True)
    broken = {d.name: f"no Python at {d.config.python}" for d in drivers if d.config.python and d.facts}
    return {driver.name: driver.facts.get("PythonVersion", broken.get(driver.name)) for driver in drivers}


async def _ready(manager: Manager, name: str, spec: Spec) -> Driver:
    driver = manager.sites.named(name)
    if name == LOCAL:
        raise UserError("this computer's cores need no glide-in; they join the pool when a job wants them")
    if driver.config.gateway:
        raise UserError(f"{name} is a gateway; glide-ins need a site that you can log in to")
    if not driver.python:
        await driver.probe(thorough=True)
    if driver.batch != "fork" and (spec.cpus or 0) > driver.facts.get("Cpus", math.inf):
        raise UserError(
            f"the nodes of {name} have {driver.facts['Cpus']} cores at most; for more, use --nodes"
        )
    return driver


def _describe(manager: Manager, glidein: Glidein) -> dict[str, Any]:
    linked = [worker for worker in manager.pool.collector.of(glidein) if worker.sender]
    job = manager.queue.get(glidein.job) if glidein.kind == "batch" else None
    if glidein.ended is not None or (job and job.state in (State.REMOVING, State.COLLECTING)):
        state = "ending"
    elif linked:
        state = "draining" if all(worker.draining for worker in linked) else "running"
    else:
        state = "invited" if job is None else "unlinked" if job.state is State.RUNNING else "queued"
    return {
        "name": glidein.name,
        "site": glidein.site,
        "state": state,
        "auto": glidein.auto,
        "trusted": glidein.trusted,
        "created": int(glidein.created),
        "batch_id": job and (job.text("GridJobId") or None),
        "detail": job and (job.text("GridJobStatus") or job.text("GridMessage")),
        "startds": len(linked),
        "jobs": sum(manager.queue.counters.sites[worker.name][State.RUNNING] for worker in linked),
        **asdict(glidein.spec),
        **({"link": linked[0].link} if linked else {}),
    }
