"""What each site would be asked for a job that is not in the queue."""

from __future__ import annotations

import asyncio
from typing import Any

from aiohttp import web

from gahp.server import Failure
from gridmanager.api.access import caller
from gridmanager.api.base import MANAGER
from gridmanager.api.routing import Json, Routes
from gridmanager.intake.submission import ANSWER_SECONDS
from gridmanager.jobs.job import LOCAL, Cluster, Job, JobId, State
from gridmanager.sites.driver import Driver

routes = Routes()


@routes.add("POST /v1/preview", private=True)
async def preview(
    request: web.Request, *, ad: dict[str, Any], count: int, site: str | None = None
) -> list[Json]:
    """For each of its sites: the `command` that would submit so many like it, or else the `obstacle`."""
    manager = request.app[MANAGER]
    admitted = manager.submissions.admission(caller(request), site).shared(ad, 1, int(manager.queue.clock()))
    job = Job(JobId(1, 0), Cluster(1, admitted), State.IDLE, {})
    lacking = await manager.sites.eligibility.settle(job, ANSWER_SECONDS)

    async def asked(driver: Driver) -> Json:
        verdict = {"site": driver.name, "command": "", "obstacle": ""}
        if driver in lacking:
            return verdict | {"obstacle": lacking[driver].text}
        wanted = driver.launch(job, "")["request"] if driver.name == LOCAL or driver.config.gateway else None
        if wanted:
            sizes = (
                f"{name}={wanted[name]}" for name in ("cpus", "memory_mb", "gpus", "seconds") if wanted[name]
            )
            return verdict | {"command": " ".join(sizes)}
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await driver.probe(thorough=False)
                wanted = driver.launch(job, "")["request"]
                return verdict | {"command": await driver.call("WORD", request=wanted, count=count)}
        except (Failure, TimeoutError, ValueError) as error:
            return verdict | {"obstacle": str(error) or "it does not answer"}

    return await asyncio.gather(*map(asked, manager.sites.candidates(job)))
