"""What there is to say of jobs that wait for their software."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from aiohttp import web

from gahp.server import Failure
from glidein.status import printable
from gridmanager.api.access import caller
from gridmanager.api.routing import Json
from gridmanager.attributes import SOFTWARE
from gridmanager.errors import amount
from gridmanager.jobs.job import WAITING_AT_SITE, Job, State
from gridmanager.jobs.placename import PlaceName
from gridmanager.manager import Manager
from gridmanager.reporting.why import Finding, Kind, explain
from gridmanager.software.builds import Build, lane_of
from gridmanager.software.kits import Kits
from gridmanager.software.provider import Provider

LOG_LINES = 40
LOG_SECONDS = 10


class Reporter:
    def __init__(self, manager: Manager, provider: Provider, kits: Kits) -> None:
        self._manager = manager
        self._provider = provider
        self._kits = kits

    def notes(self) -> list[str]:
        """For below the queue."""
        return list(self._notes())

    def builds(self) -> list[Json]:
        """Each environment that jobs have needed at a place since the manager started, the latest first."""
        return [self._row(build) for build in reversed(self._provider.builds.values())]

    async def explain(
        self, request: web.Request, job: Job, node: str | None
    ) -> tuple[Job, list[Finding]] | None:
        if node is not None or not job.text(SOFTWARE):
            return None
        if job.state is State.HELD:
            return await self._explain_hold(request, job)
        if not (awaited := self._awaited(job)):
            return None
        build, builder = awaited
        found = [
            Finding(
                f"It waits for its software, which {self._state(build, builder)}.", Kind.WAIT.words(job.id)
            )
        ]
        if build.progress == "downloading":
            found.append(Finding(f"So far, {amount(self._kits.downloaded(build.kit))} have come."))
        elif builder and not build.progress and (log := await self._log(builder)):
            found += log
        else:  # they say what holds up the site, or the builder in its queue
            prefix = f"Of {builder.id}: " if builder and builder.id != job.id else ""
            others = explain(self._manager, builder or job, caller(request))
            found += (other._replace(text=prefix + other.text) for other in others)
        if job.state is State.IDLE:  # it may wait for more than that
            found += explain(self._manager, job, caller(request))
        return job, found

    def _awaited(self, job: Job) -> tuple[Build, Job | None] | None:
        """With its builder. An idle job is in line behind those of its batch that wait for one."""
        if job.attempt and job.state in WAITING_AT_SITE:
            build = self._provider.build_of(job.attempt.tag)
            return (build, self._placed(build.builders.get(lane_of(job), ""))) if build else None
        for build in self._provider.builds.values() if job.state is State.IDLE else ():
            for builder in filter(None, map(self._placed, build.builders.values())):
                if (builder.id.cluster, builder.text(SOFTWARE)) == (job.id.cluster, job.text(SOFTWARE)):
                    return build, builder
        return None

    async def _explain_hold(self, request: web.Request, job: Job) -> tuple[Job, list[Finding]] | None:
        """An attempt whose build failed stays while its job is held. Jobs that waited quote its error."""
        reason, there = job.text("HoldReason"), self._manager.queue.placed[job.text("AssignedSite")].values()
        for other in (job, *there):
            error = other.text("SoftwareError").rstrip(".")
            if error and error in reason and other.attempt and other.state is State.HELD:
                return job, [*explain(self._manager, job, caller(request)), *await self._log(other)]
        return None

    def _notes(self) -> Iterator[str]:
        for build in self._provider.builds.values():
            if build.failure and any(
                0 < id <= build.failed_up_to for id in self._manager.queue.counters.clusters
            ):
                yield f"software could not be made for {build.site}: {build.failure}"
            builders = [job for tag in build.builders.values() if (job := self._placed(tag))]
            if builders and not builders[0].id.is_glidein:
                yield (
                    f"the software of batch {builders[0].id.cluster} {self._state(build, builders[0])}; "
                    f"`grid why {builders[0].id}` shows the build's log"
                )

    def _row(self, build: Build) -> Json:
        builder = next(filter(None, map(self._placed, build.builders.values())), None)
        if builder or build.progress or build.waiting:
            state, detail = "building", f"It {self._state(build, builder)}."
        else:
            state = "failed" if build.failure else "ready" if build.seen else "unused"
            detail = build.failure
        job = str(builder.id) if builder and not builder.id.is_glidein else None
        where = {
            "id": f"{build.site} {build.key}",
            "site": PlaceName.parse(build.site).site,
            "file": build.file,
        }
        return where | {"state": state, "detail": detail, "job": job}

    def _state(self, build: Build, builder: Job | None) -> str:
        site = PlaceName.parse(build.site).site
        if build.progress == "downloading":
            return "is being downloaded to this computer"
        if build.progress:
            return f"is on its way to {site}"
        return f"is built at {site} as {builder.id} starts" if builder else f"is being looked for at {site}"

    def _placed(self, tag: str) -> Job | None:
        return next((jobs[tag] for jobs in self._manager.queue.placed.values() if tag in jobs), None)

    async def _log(self, builder: Job) -> list[Finding]:
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(LOG_SECONDS):
                text = (await self._manager.places.peek(builder, "log", 0) or b"").decode(errors="replace")
                if lines := [f"  {printable(line[:300])}" for line in text.splitlines() if line.strip()]:
                    return list(map(Finding, ["The end of the build's log:", *lines[-LOG_LINES:]]))
        return []
