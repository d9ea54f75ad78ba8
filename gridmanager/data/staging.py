"""A job's files at URLs and at sites: inputs before it is sent, and outputs before it is recorded.

An input is left to the job's node if that can fetch it. Otherwise it comes to this computer, once for all
the jobs of a batch, and travels on as any other input does.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from glidein.plan import FETCH_FOLDER, Input
from glidein.status import Cause
from gridmanager.data import nodefetch
from gridmanager.data.copying import Copy
from gridmanager.data.downloads import Downloads
from gridmanager.data.endpoints.base import TransferError
from gridmanager.data.endpoints.local import doing
from gridmanager.data.intermediates import Intermediates, Lost
from gridmanager.data.logical import Resolved
from gridmanager.data.progress import CopyProgress
from gridmanager.data.reach import Access
from gridmanager.data.replacing import Writer
from gridmanager.data.uploading import OutputUpload
from gridmanager.data.work import TransferRuntime, Work
from gridmanager.errors import UserError
from gridmanager.jobs import events, intermediates, launch, urls
from gridmanager.jobs.events import Discard, Stage, Upload
from gridmanager.jobs.job import LOCAL, Job, State
from gridmanager.jobs.launch import checkpointing
from gridmanager.jobs.locations import LOGICAL, Location
from gridmanager.queue.queue import Change
from gridmanager.queue.steps import AttemptSteps
from gridmanager.sites.driver import Driver
from gridmanager.tasks import Tasks

UNREACHABLE_SECONDS = 3600
"""How long a site is taken to be unable to reach an endpoint."""

_Wanted = tuple[Location, str]
"""An input, and its name in the sandbox."""
_Steps = dict[_Wanted, nodefetch.FetchStep]


class Stager:
    def __init__(self, runtime: TransferRuntime, tasks: Tasks) -> None:
        self._runtime = runtime
        self._queue = runtime.manager.queue
        self._downloads = Downloads(runtime, tasks, self._copy)
        self._intermediates = Intermediates(runtime.manager, tasks)
        self._unreachable: dict[tuple[str, str], float] = {}
        self._turns = asyncio.Semaphore(runtime.manager.config.data.max_transfers)
        self._queue.listeners.append(self._notice)
        stage, upload = partial(self._try, self._stage), partial(self._try, self._upload)
        self._steps = AttemptSteps(self._queue, tasks, (Stage, stage), (Upload, upload))
        for job in self._queue.attempts().values():
            uploading = job.attempt and job.attempt.landed and not job.attempt.finalizing
            if uploading and job.state is State.COLLECTING:
                self._steps.start(job, upload)

    def _notice(self, changes: list[Change]) -> None:
        batches = {}
        for before, after, effects in changes:
            if not after.own.get("UsesUrls") and not intermediates.are_read(after):
                continue
            batches[after.id.cluster] = after
            for effect in effects:
                self._steps.obey(effect)
                if isinstance(effect, Discard):
                    self._tidy(before, effect.attempt.tag)
            if after.state is State.HELD and before.attempt and before.attempt.landed:
                self._steps.stop(before.attempt.tag)
        for cluster, job in batches.items():
            if cluster not in self._queue.counters.clusters:
                self._downloads.forget_batch(job)

    def _tidy(self, job: Job, tag: str) -> None:
        self._downloads.release(tag)
        self._downloads.remove(self._downloads.folder(job) / tag)
        if job.attempt and urls.outputs(job):
            self._downloads.remove(Path(urls.outbox(job)))

    async def _try(self, step: Callable[[Job, str], Awaitable[events.Event]], job: Job) -> events.Event:
        assert job.attempt
        try:
            return await step(job, job.attempt.tag)
        except (UserError, OSError, ValueError) as error:
            return _failure(job, job.attempt.tag, str(error))

    async def _stage(self, job: Job, tag: str) -> events.AttemptEvent:
        assert job.attempt
        try:
            await self._intermediates.bring_named(job)
            kept = await self._intermediates.inputs(job)
        except Lost as lost:
            return events.Gone(tag, cause=Cause.REVOKED, detail=self._intermediates.remake(job, lost))
        inputs = [Input(source=place.path, name=name) for place, name in kept if place.scheme]
        named = [
            (Location.parse(url), launch.url_name(job, url))
            for url in urls.inputs(job)
            if launch.transfers(job)
        ]
        wanted = [*(pair for pair in kept if not pair[0].scheme), *named]
        logical = [location for location, _ in wanted if location.scheme == LOGICAL]
        found = {location: Resolved((location,)) for location, _ in wanted}
        if logical:
            replicas = self._runtime.catalog().resolve(job, logical, job.attempt.place.site)
            found.update(zip(logical, replicas, strict=True))
        steps = await self._from_sites(job, [pair for pair in wanted if not pair[0].scheme], named)
        steps |= await self._from_urls(job, [pair for pair in wanted if pair[0].scheme], found)
        here = [pair for pair in wanted if pair not in steps]
        copies = await self._downloads.get(job, tag, [found[location] for location, _ in here])
        inputs += (Input(source=copy.path, name=name) for copy, (_, name) in zip(copies, here, strict=True))
        if steps:
            with doing("write in", folder := self._downloads.folder(job) / tag):
                await asyncio.to_thread(
                    nodefetch.write, folder, [steps[one] for one in wanted if one in steps]
                )
            inputs.append(Input(source=str(folder), name=FETCH_FOLDER))
        if failed_at := job.text("UrlsFailedAt"):  # they worked from here, so that site cannot reach them
            until = self._queue.clock() + UNREACHABLE_SECONDS
            self._unreachable |= {(failed_at, location.endpoint): until for location, _ in here}
        return events.Staged(tag, inputs)

    async def _from_sites(self, job: Job, wanted: list[_Wanted], unchecked: list[_Wanted]) -> _Steps:
        """The node copies what its own site has, and what is sent there from other sites."""
        if not wanted or not (site := self._fetching_site(job)):
            return {}
        assert job.attempt
        near = {pair: pair[0] for pair in wanted if pair[0].host == site.name}
        for location in (pair[0] for pair in unchecked if pair in near):
            await self._require(location)
        if far := [pair for pair in wanted if pair not in near]:
            relay = Location("", site.name, f"{await self._intermediates.folder_at(site.name)}/relayed")
            copies = await self._downloads.get(
                job, job.attempt.tag, [Resolved((at,)) for at, _ in far], relay
            )
            near.update(zip(far, copies, strict=True))
        return {pair: nodefetch.nearby(location, pair[1]) for pair, location in near.items()}

    async def _require(self, location: Location) -> None:
        """A wrong path holds its job now, and not after a wait in the site's queue."""
        try:
            await self._runtime.ask(location, lambda site: site.existing(location))
        except TransferError as error:
            if not error.passing:
                raise

    async def _from_urls(self, job: Job, wanted: list[_Wanted], found: dict[Location, Resolved]) -> _Steps:
        if not wanted or not (site := self._fetching_site(job)) or not site.config.fetch_urls:
            return {}
        access, now = Access.of(job), self._queue.clock()
        open_ = [pair for pair in wanted if self._unreachable.get((site.name, pair[0].endpoint), 0) < now]

        def at_the_node(location: Location, name: str) -> nodefetch.FetchStep | None:
            best, checksum = found[location].sources[0], found[location].checksum
            if checksum:
                return nodefetch.from_site(site.name, best, name, checksum)
            return nodefetch.step(self._runtime.reach, location, name, access)

        async with self._turns:
            return await Work(self._runtime, access).run(
                lambda: {pair: step for pair in open_ if (step := at_the_node(*pair))}
            )

    def _fetching_site(self, job: Job) -> Driver | None:
        """The attempt's site, if its node may fetch inputs."""
        assert job.attempt
        driver = self._runtime.manager.sites.find(job.attempt.place.site)
        # A URL that is wrong fails at every site, and only a try from here can hold its job.
        if driver is None or driver.name == LOCAL or job.text("UrlsFailedAt"):
            return None
        # Its folder is filled from the sandbox beforehand; and a fetch would overwrite a checkpoint's files.
        if job.text("RemoteIwd") or (job.attempt.in_pool and checkpointing(job)):
            return None
        return None if driver.config.gateway else driver

    async def _upload(self, job: Job, tag: str) -> events.AttemptEvent:
        return await OutputUpload(self._runtime, job, self._copy).run()

    async def _copy(
        self, job: Job, source: Resolved, destination: Location, writer: Writer | None = None
    ) -> CopyProgress:
        retries = int(job.number("DataRetries", self._runtime.manager.config.data.retries))
        async with self._turns:
            work = Work(self._runtime, Access.of(job))
            work.keep_drafts = False  # no ad records them
            copy = Copy(source.sources, destination, work, retries, source.checksum, writer=writer)
            if writer is None:  # outputs were counted as they came home
                copy.charge = self._runtime.charger(job, destination)
            return await work.run(copy.run)


def _failure(job: Job, tag: str, why: str) -> events.AttemptEvent:
    if job.state is State.SUBMITTING:
        return events.Gone(tag, cause=Cause.BAD_INPUT, detail=why)
    reason = (
        f"Cannot upload the job's outputs: {why}. They are kept; mend that, then `grid release {job.id}`."
    )
    return events.NotCollected(tag, reason)
