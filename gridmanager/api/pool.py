"""Glide-ins and slots."""

from __future__ import annotations

import asyncio
import base64
import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from aiohttp import web

from gridmanager.api.access import private
from gridmanager.api.base import MANAGER, SELECTION, body, selection
from gridmanager.errors import UserError
from gridmanager.jobs.events import Remove
from gridmanager.jobs.job import LOCAL, State
from gridmanager.manager import Manager
from gridmanager.pool.factory import completed, python_at
from gridmanager.pool.provisioner import ProvisioningPlan
from gridmanager.pool.registry import LINKS, Glidein, Spec
from gridmanager.sites.driver import Driver

MAX_GLIDEINS = 2000
PROBE_SECONDS = 30
_NUMBER = (int, float)
_SPEC = {"cpus": int, "memory_mb": int, "gpus": int, "nodes": int, "seconds": int, "queue": str, "link": str}
_SPEC_FIELDS: Mapping[str, Any] = _SPEC | {"idle": _NUMBER, "lease": _NUMBER}

routes = web.RouteTableDef()


@routes.post("/v1/glideins")
async def start(request: web.Request) -> web.Response:
    manager = request.app[MANAGER]
    given = await body(request, {**_SPEC_FIELDS, "site": str, "count": int})
    spec, count = _spec(given, idle=600), given["count"] or 1
    if not 0 < count <= MAX_GLIDEINS - len(manager.pool.registry.live()):
        raise UserError(f"there can be {MAX_GLIDEINS} glide-ins at most; use larger ones")
    driver = await _ready(manager, given["site"] or "", spec)
    await manager.pool.listener.open(spec.link, manager.config.pool)
    started = [manager.pool.launch(driver, completed(spec, driver)) for _ in range(count)]
    return web.json_response([_describe(manager, glidein) for glidein in started])


@routes.get("/v1/glideins")
async def listing(request: web.Request) -> web.Response:
    manager = request.app[MANAGER]
    glideins = [_describe(manager, glidein) for glidein in manager.pool.registry if glidein.kind != "local"]
    return web.json_response(
        {"glideins": glideins, "auto": manager.pool.provisioner.describe(), "notes": manager.pool.notes()}
    )


@routes.post("/v1/glideins/stop")
async def stop(request: web.Request) -> web.Response:
    """`names` are of glide-ins or of sites. With none, all are stopped."""
    manager = request.app[MANAGER]
    given, pool = await body(request, {"names": list, "drain": bool}), manager.pool
    live = [glidein for glidein in pool.registry.live() if glidein.kind != "local"]
    for name in given["names"] or ():
        if not pool.registry.get(name) and not manager.sites.find(name):
            raise UserError(f"there is no glide-in or site {name!r}; `grid glidein list` shows them")
    chosen = [one for one in live if not given["names"] or {one.name, one.site} & set(given["names"])]
    for glidein in chosen:
        glidein.draining = True  # also when it is stopped, because its site may be slow to hear of that
        pool.registry.save(glidein)
        for worker in pool.collector.of(glidein):
            worker.drain()
        job = manager.queue.get(glidein.job) if glidein.kind == "batch" else None
        if given["drain"] and (job is None or glidein.joined or job.state is State.RUNNING):
            continue
        if job:
            manager.queue.apply(job, Remove("stopped by `grid glidein stop`"))
        else:
            pool.monitor.end(glidein)
    manager.queue.commit()
    notes = (
        ["`grid glidein auto` will start more if jobs wait; --off ends that"] if pool.provisioner.plan else []
    )
    return web.json_response({"changed": len(chosen), "notes": notes})


@routes.put("/v1/glideins/auto")
async def auto(request: web.Request) -> web.Response:
    manager = request.app[MANAGER]
    given = await body(request, {**_SPEC_FIELDS, "sites": list, "most": int, "core_hours": _NUMBER})
    spec, most = _spec(given, idle=20), 10 if given["most"] is None else given["most"]
    if not 0 <= (given["core_hours"] or 0) < 1e9:
        raise UserError(f"the core-hours cannot be {given['core_hours']}")
    if not 0 < most <= MAX_GLIDEINS:
        raise UserError(f"the limit on glide-ins must be from 1 to {MAX_GLIDEINS}")
    hosts = [name for name, site in manager.sites.configured.items() if name != LOCAL and not site.gateway]
    if not (names := given["sites"] or hosts):
        raise UserError("there is no site to start glide-ins at; add one with `grid site add NAME HOST`")
    drivers = [await _ready(manager, str(name), spec) for name in names]
    await manager.pool.listener.open(spec.link, manager.config.pool)
    manager.pool.provisioner.adopt(
        ProvisioningPlan([driver.name for driver in drivers], spec, most, given["core_hours"])
    )
    manager.queue.commit()
    manager.broker.wake()
    return web.json_response(manager.pool.provisioner.describe())


@routes.delete("/v1/glideins/auto")
async def auto_off(request: web.Request) -> web.Response:
    manager = request.app[MANAGER]
    manager.pool.provisioner.adopt(None)
    manager.queue.commit()
    manager.broker.wake()
    return web.json_response({})


@routes.put("/v1/invitations/{name}")
@private
async def invite(request: web.Request) -> web.Response:
    manager, name = request.app[MANAGER], request.match_info["name"]
    given = await body(request, {**_SPEC_FIELDS, "policy": dict, "trusted": bool})
    if not re.fullmatch(r"(?!g\d+$|local)[A-Za-z]\w{0,30}", name, re.A):
        raise UserError(
            "an invitation's name is a letter, then letters and digits, and is not like g12 or local"
        )
    await manager.pool.listener.open("tls", manager.config.pool)
    if manager.pool.registry.get(name) or manager.sites.find(name):
        raise UserError(
            f"there is already a site or invitation {name}; `grid glidein stop {name}` revokes one"
        )
    policy, trusted = given["policy"] or {}, bool(given["trusted"])
    program = manager.pool.factory.invite(name, _spec(given, idle=None), policy, trusted, manager.config.pool)
    manager.pool.monitor.wake.set()
    addresses = manager.pool.listener.addresses(manager.config.pool)
    return web.json_response({"program": base64.b64encode(program).decode(), "addresses": addresses})


@routes.post("/v1/jobs/park")
@private
async def park(request: web.Request) -> web.Response:
    """Send idle jobs to a site's folder, where its glide-ins take them with no manager."""
    manager = request.app[MANAGER]
    given = await body(request, SELECTION | {"site": str, "limit": int})
    driver, pool, parked = manager.sites.named(given["site"] or ""), manager.pool, 0
    if driver.config.gateway:
        raise UserError(f"{driver.name} is a gateway, whose jobs need no parking to run while you are away")
    if driver.name == LOCAL or not (specs := pool.specs_at(driver)):
        raise UserError(
            f"{driver.name} has no glide-ins; start some first with `grid glidein start {driver.name}`"
        )
    async for page in selection(request, given).pages(manager.queue, {State.IDLE}):
        for job in page:
            if parked < (given["limit"] or math.inf) and pool.suitability.may_park(job, driver, specs):
                tag = secrets.token_hex(10)
                parked += manager.broker.assign(job, driver.name, tag, driver.ad, parked=True)
    manager.queue.commit()
    return web.json_response({"changed": parked, "notes": []})


@routes.get("/v1/pythons")
@private
async def pythons(request: web.Request) -> web.Response:
    """The Python version at each trusted site, as far as it can be found out."""
    drivers = [driver for driver in request.app[MANAGER].sites if driver.config.trusted]
    # The setting may be newer than the last probe.
    probes = [asyncio.wait_for(d.probe(thorough=False), PROBE_SECONDS) for d in drivers if d.config.python]
    await asyncio.gather(*probes, return_exceptions=True)
    return web.json_response({driver.name: driver.facts.get("PythonVersion") for driver in drivers})


def _spec(given: Mapping[str, Any], idle: float | None) -> Spec:
    chosen = {name: given[name] for name in _SPEC_FIELDS if given[name] is not None}
    for name, value in chosen.items():
        if isinstance(value, _NUMBER) and not (0 if name in ("gpus", "idle") else 1) <= value < 1e9:
            raise UserError(f"a glide-in's {name} cannot be {value}")
    chosen.setdefault("idle", idle)
    spec = Spec(**chosen)
    if spec.link not in LINKS:
        raise UserError(f"the link must be one of {', '.join(LINKS)}")
    return spec


async def _ready(manager: Manager, name: str, spec: Spec) -> Driver:
    driver = manager.sites.named(name)
    if name == LOCAL:
        raise UserError("this computer's cores need no glide-in; they join the pool when a job wants them")
    if driver.config.gateway:
        raise UserError(f"{name} is a gateway; glide-ins need a site that you can log in to")
    if not (driver.config.python or driver.facts.get("Python")):
        await driver.probe(thorough=True)
    python_at(driver)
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
