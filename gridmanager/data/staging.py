"""The URLs among a job's files: inputs before it is sent, and outputs before it is recorded.

An input is left to the job's node if that can fetch it. Otherwise it comes to this computer, once for all
the jobs of a batch, and travels on as any other input does.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import secrets
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from glidein.plan import FETCH_FOLDER, Input
from glidein.status import Cause
from gridmanager.data import nodefetch
from gridmanager.data.copying import Copy
from gridmanager.data.endpoints.base import TransferError
from gridmanager.data.endpoints.local import doing
from gridmanager.data.logical import Resolved
from gridmanager.data.progress import CopyProgress
from gridmanager.data.reach import Access
from gridmanager.data.replacing import Writer
from gridmanager.data.uploading import OutputUpload
from gridmanager.data.work import TransferRuntime, Work
from gridmanager.errors import Invalid
from gridmanager.jobs import events, launch, urls
from gridmanager.jobs.events import Discard, Stage, Upload
from gridmanager.jobs.job import LOCAL, Job, State
from gridmanager.jobs.launch import checkpointing
from gridmanager.jobs.locations import LOGICAL, Location
from gridmanager.queue.queue import Change
from gridmanager.queue.steps import AttemptSteps
from gridmanager.tasks import Tasks

LINGER_SECONDS = 60
"""How long a fetched input that no attempt uses waits for the next job of its batch."""
UNREACHABLE_SECONDS = 3600
"""How long a site is taken to be unable to reach an endpoint."""


@dataclass
class _Fetched:
    task: asyncio.Task[TransferError | None]
    cluster: int
    users: set[str] = field(default_factory=set)
    """The tags of attempts."""
    expiry: asyncio.TimerHandle | None = None


class Stager:
    def __init__(self, runtime: TransferRuntime, tasks: Tasks) -> None:
        self._runtime = runtime
        self._tasks = tasks
        self._queue = runtime.manager.queue
        self._fetched: dict[Path, _Fetched] = {}
        self._used: dict[str, list[Path]] = {}
        self._unreachable: dict[tuple[str, str], float] = {}
        self._turns = asyncio.Semaphore(runtime.manager.config.data.max_transfers)
        self._queue.listeners.append(self._notice)
        stage, upload = partial(self._try, self._stage), partial(self._try, self._upload)
        self._steps = AttemptSteps(self._queue, tasks, (Stage, stage), (Upload, upload))
        for job in self._queue.attempts().values():
            uploading = job.attempt and job.attempt.landed and not job.attempt.finalizing
            if uploading and job.state is State.COLLECTING:
                self._steps.start(job, upload)
        for folder in runtime.folder.glob("[0-9]*"):  # attempts may be about to send what is there
            if not folder.name.isdecimal() or int(folder.name) not in self._queue.counters.clusters:
                shutil.rmtree(folder, ignore_errors=True)

    def _notice(self, changes: list[Change]) -> None:
        batches = {}
        for before, after, effects in changes:
            if not after.own.get("UsesUrls"):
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
                self._forget_batch(job)

    def _tidy(self, job: Job, tag: str) -> None:
        self._release(tag)
        self._remove(self._folder(job) / tag)
        if job.attempt and urls.outputs(job):
            self._remove(Path(urls.outbox(job)))

    async def _try(self, step: Callable[[Job, str], Awaitable[events.Event]], job: Job) -> events.Event:
        assert job.attempt
        try:
            return await step(job, job.attempt.tag)
        except (TransferError, Invalid, ValueError) as error:
            return _failure(job, job.attempt.tag, str(error))

    async def _stage(self, job: Job, tag: str) -> events.AttemptEvent:
        assert job.attempt
        access, site, folder = Access.of(job), job.attempt.place.site, self._folder(job) / tag
        wanted = [
            (Location.parse(url), launch.url_name(job, url))
            for url in urls.inputs(job)
            if launch.transfers(job)
        ]
        logical = [location for location, _ in wanted if location.scheme == LOGICAL]
        found = {location: Resolved((location,)) for location, _ in wanted}
        if logical:
            found.update(zip(logical, self._runtime.catalog().resolve(job, logical, site), strict=True))

        def at_the_node(location: Location, name: str) -> nodefetch.FetchStep | None:
            best, checksum = found[location].sources[0], found[location].checksum
            if checksum:
                return nodefetch.from_site(site, best, name, checksum)
            return nodefetch.step(self._runtime.reach, location, name, access)

        steps: list[nodefetch.FetchStep | None] = [None] * len(wanted)
        if self._node_may_fetch(job):
            now = self._queue.clock()
            open_ = [self._unreachable.get((site, location.endpoint), 0) < now for location, _ in wanted]
            async with self._turns:
                steps = await Work(self._runtime, access).run(
                    lambda: [
                        at_the_node(location, name) if reachable else None
                        for (location, name), reachable in zip(wanted, open_, strict=True)
                    ]
                )
        here = [pair for pair, step in zip(wanted, steps, strict=True) if step is None]
        paths = [self._fetch(job, tag, found[location], access) for location, _ in here]
        for task in [self._fetched[path].task for path in paths]:
            if error := await asyncio.shield(task):  # other jobs may be waiting for it too
                raise error
        inputs = [
            Input(source=str(path / "data"), name=name) for path, (_, name) in zip(paths, here, strict=True)
        ]
        if at_node := [step for step in steps if step]:
            with doing("write in", folder):
                await asyncio.to_thread(nodefetch.write, folder, at_node)
            inputs.append(Input(source=str(folder), name=FETCH_FOLDER))
        if failed_at := job.text("UrlsFailedAt"):  # they worked from here, so that site cannot reach them
            until = self._queue.clock() + UNREACHABLE_SECONDS
            self._unreachable |= {(failed_at, location.endpoint): until for location, _ in here}
        return events.Staged(tag, inputs)

    def _node_may_fetch(self, job: Job) -> bool:
        assert job.attempt
        driver = self._runtime.manager.sites.find(job.attempt.place.site)
        # A URL that is wrong fails at every site, and only a try from here can hold its job.
        if driver is None or driver.name == LOCAL or job.text("UrlsFailedAt"):
            return False
        # Its folder is filled from the sandbox beforehand; and a fetch would overwrite a checkpoint's files.
        if job.text("RemoteIwd") or (job.attempt.in_pool and checkpointing(job)):
            return False
        return driver.config.fetch_urls and not driver.config.gateway

    def _folder(self, job: Job) -> Path:
        if user := job.cluster.remote_user:  # where the quota sees it, and its user does not
            return self._runtime.manager.spools.of(user, job.id.cluster).place / "fetched"
        return self._runtime.folder / str(job.id.cluster)

    def _fetch(self, job: Job, tag: str, source: Resolved, access: Access) -> Path:
        """Start the download unless it is under way. Returns the folder whose `data` it becomes."""
        path = self._folder(job) / hashlib.sha256(ascii((source, access)).encode()).hexdigest()[:32]
        known = self._fetched.get(path)
        if known is None or (known.task.done() and known.task.result()):
            task = self._tasks.start(self._download(job, source, path))
            known = self._fetched.setdefault(path, _Fetched(task, job.id.cluster))
            known.task = task
        if known.expiry:
            known.expiry.cancel()
        known.users.add(tag)
        self._used.setdefault(tag, []).append(path)
        return path

    async def _download(self, job: Job, source: Resolved, folder: Path) -> TransferError | None:
        """A failure is returned rather than raised, because nobody may be waiting any more."""
        try:
            if not (whole := folder / "whole").exists():
                await self._copy(job, source, Location("file", "", str(folder / "data")))
                with doing("write", whole):
                    whole.touch()
        except TransferError as error:
            return error
        return None

    def _release(self, tag: str) -> None:
        for path in self._used.pop(tag, ()):
            if (known := self._fetched.get(path)) and tag in known.users:
                known.users.remove(tag)
                if not known.users:
                    known.expiry = self._runtime.loop.call_later(LINGER_SECONDS, self._drop, path)

    def _drop(self, path: Path) -> None:
        known = self._fetched.pop(path)
        known.task.cancel()
        if known.expiry:
            known.expiry.cancel()
        self._remove(path)

    def _forget_batch(self, job: Job) -> None:
        for path in [path for path, known in self._fetched.items() if known.cluster == job.id.cluster]:
            self._drop(path)
        self._remove(self._folder(job))

    def _remove(self, folder: Path) -> None:
        """Delete in the background. It is renamed first, so that its name is free at once."""
        with contextlib.suppress(OSError):
            renamed = folder.rename(f"{folder}.{secrets.token_hex(4)}")
            self._tasks.start(asyncio.to_thread(shutil.rmtree, renamed, ignore_errors=True))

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
