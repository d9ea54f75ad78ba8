"""Finds the intermediate files that a job is to get, and has their jobs make again those that are lost."""

from __future__ import annotations

import asyncio
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable

from classads import to_json
from gahp.messages import Code
from gahp.server import Failure
from gridmanager.data.endpoints.base import TransferError
from gridmanager.jobs import intermediates, launch
from gridmanager.jobs.events import Edit, Retry
from gridmanager.jobs.intermediates import AWAITS, REMAKES, REMAKING, Intermediate
from gridmanager.jobs.job import FINISHED, SNAPSHOT, SNAPSHOT_TIME, SNAPSHOTS, Job, JobId, State
from gridmanager.jobs.locations import Location
from gridmanager.manager import Manager
from gridmanager.queue.queue import Change
from gridmanager.queue.selection import Selection
from gridmanager.sandbox.ancestry import BatchLogs
from gridmanager.sandbox.destinations import POST_SCRIPT
from gridmanager.tasks import Tasks, pause

MOST_REMAKES = 3
RETRY_SECONDS = 15


class Lost(Exception):
    """Some files are neither at their sites nor at home."""

    def __init__(self, files: list[Intermediate]) -> None:
        self.files = files


class Intermediates:
    def __init__(self, manager: Manager, tasks: Tasks) -> None:
        self._manager = manager
        self._queue = manager.queue
        self._logs = BatchLogs(manager.store)
        self._waiting: defaultdict[JobId, set[JobId]] = defaultdict(set)
        """The jobs that wait for each remake."""
        self._wake = asyncio.Event()
        self._queue.listeners.append(self._notice)
        tasks.keep(self._run)

    async def inputs(self, job: Job) -> list[tuple[Location, str]]:
        """Where each of those in its snapshot is now, and its name in the sandbox. Raises Lost."""
        if not job.flag(intermediates.READS):
            return []
        wanted = await asyncio.to_thread(self._in_snapshot, job)
        found = await self._find(dict(wanted.values()))
        return [(found[file], name) for name, (file, _) in wanted.items()]

    async def bring_named(self, job: Job) -> None:
        """Bring home those that a job with no sandbox names. Raises Lost."""
        named = job.value(intermediates.NAMED)
        files = [Intermediate.parse(str(one)) for one in named] if isinstance(named, list) else []
        while files:
            found = await self._find(dict.fromkeys(files))
            away = [file for file in files if found[file].scheme != "file"]
            try:
                for id in {file.job for file in away}:
                    names = [file.name for file in away if file.job == id]
                    await self._manager.kept.settle(id, names, discard=False, wanted=True)
                return
            except Failure as failure:
                await self._bear(failure)

    async def folder_at(self, site: str) -> str:
        """The absolute path of the queue's folder there."""
        return (await self._ask(site, []))[0]

    def remake(self, job: Job, lost: Lost) -> str:
        """Run the files' jobs again, and have this one wait. Returns why. Raises TransferError."""
        queue, first = self._queue, lost.files[0]
        for file in {file.job: file for file in lost.files}.values():
            gone = f"{file.site} no longer has the intermediate file {file.name}"
            if (maker := queue.get(file.job)) is None:
                raise TransferError(f"{gone}, and its job {file.job} is no longer in the history")
            if maker.state not in FINISHED:
                continue
            remakes = maker.number(REMAKES)
            if remakes >= MOST_REMAKES or (maker.flag(REMAKING) and not _has_served(maker)):
                raise TransferError(f"{gone}, and its job did not make it again: `grid retry {file.job}`")
            again = {REMAKING: True, REMAKES: remakes + 1, SNAPSHOT_TIME: queue.clock()}
            self._manager.store.renew(f"{SNAPSHOTS}/{maker.text(SNAPSHOT)}")
            queue.apply(maker, Retry(f"{gone}, which job {job.id} needs", again))
        if now := queue.get(job.id):
            queue.apply(now, Edit({AWAITS: to_json(str(first.job)), "UrlsFailedAt": None}, quietly=True))
        return f"job {first.job} is making {first.name} again, which {first.site} no longer has"

    def _in_snapshot(self, job: Job) -> dict[str, tuple[Intermediate, int | None]]:
        """Each with its size, by its name in the sandbox. It blocks."""
        trees, found = self._manager.snapshots.trees(job.text(SNAPSHOT)), {}
        for item in (item for item in launch.inputs_of(job) if item["source"] in trees):
            for member in self._manager.store.tree(trees[item["source"]]):
                if member.is_kept:
                    name = posixpath.normpath(item["name"] + member.name)
                    found[name] = Intermediate.parse(member.content), member.size
        return found

    async def _find(self, sizes: dict[Intermediate, int | None]) -> dict[Intermediate, Location]:
        """The file itself; or else its copy that came home; or else that of its job's latest run."""
        records = {id: self._manager.kept.intermediates(id) for id in {file.job for file in sizes}}
        tags = {record.tag for theirs in records.values() for record in theirs}
        found = await self._at_sites({file: file for file in sizes if file.tag in tags}, sizes)
        found |= await asyncio.to_thread(self._at_home, sizes.keys() - found.keys())
        later = {}
        for file in sizes.keys() - found.keys():
            maker = self._queue.get(file.job)
            if maker and _has_served(maker) and (theirs := records[file.job]) and theirs[-1].tag != file.tag:
                later[file] = file._replace(site=theirs[-1].site, tag=theirs[-1].tag)
        found |= await self._at_sites(later, {})
        if lost := [file for file in sizes if file not in found]:
            raise Lost(lost)
        return found

    async def _at_sites(
        self, places: dict[Intermediate, Intermediate], sizes: dict[Intermediate, int | None]
    ) -> dict[Intermediate, Location]:
        found = {}
        for site in {place.site for place in places.values()}:
            paths = {file: f"{at.tag}/{at.name}" for file, at in places.items() if at.site == site}
            folder, there = await self._ask(site, list(paths.values()))
            for file, path in paths.items():
                if there.get(path) is not None and sizes.get(file) in (None, there[path]):
                    found[file] = Location("", site, f"{folder}/kept/{path}")
        return found

    async def _ask(self, site: str, paths: list[str]) -> tuple[str, dict[str, int | None]]:
        while True:
            try:
                folder, sizes = await self._manager.sites.named(site).call("LOCATE", paths=paths)
                return folder, sizes
            except Failure as failure:
                await self._bear(failure)

    async def _bear(self, failure: Failure) -> None:
        """A site that cannot be reached has lost nothing, and is waited for."""
        if failure.code in (Code.FAULT, Code.LOCAL_FAULT):
            raise TransferError(f"an intermediate file cannot be had: {failure}")
        await asyncio.sleep(RETRY_SECONDS)

    def _at_home(self, files: Iterable[Intermediate]) -> dict[Intermediate, Location]:
        paths = ((file, self._logs.fetched(file.job).get(file.name, "")) for file in files)
        return {file: Location("file", "", path) for file, path in paths if os.path.isfile(path)}

    def _notice(self, changes: list[Change]) -> None:
        for before, job, _ in changes:
            if AWAITS in job.own:
                self._note(job)
            if job.state in FINISHED and before.state not in FINISHED and job.id in self._waiting:
                self._wake.set()

    def _note(self, job: Job) -> None:
        if job.state is State.IDLE and (awaited := job.text(AWAITS)):
            self._waiting[JobId(*map(int, awaited.split(".")))].add(job.id)
            self._wake.set()

    async def _run(self) -> None:
        """Let the waiting jobs go as the remakes end. Each then looks for its files afresh."""
        queue = self._queue
        if clusters := frozenset(queue.counters.waiting):
            async for page in Selection(clusters).pages(queue, [State.IDLE], mentioning=AWAITS):
                for job in page:
                    self._note(job)
        while True:
            await pause(self._wake, None)
            for id in list(self._waiting):
                if (maker := queue.get(id)) and maker.state not in FINISHED:
                    continue
                if maker and _has_served(maker):
                    self._manager.kept.spend(id, but_the_last=True)
                for job in filter(None, map(queue.get, self._waiting.pop(id))):
                    queue.apply(job, Edit({AWAITS: None}, quietly=True))


def _has_served(maker: Job) -> bool:
    """Whether its last run's files are of use. A POST script may have accepted any exit code."""
    return maker.state is State.COMPLETED or (maker.state is State.FAILED and maker.flag(POST_SCRIPT))
