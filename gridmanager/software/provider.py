"""Carries out the order Provide: keeps each attempt back until its place has the job's software."""

from __future__ import annotations

import asyncio
import glob
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from gahp.messages import Code
from gahp.projects import project_source
from gahp.server import Failure
from glidein.plan import Input
from glidein.software import FOLDER, Software
from glidein.status import Cause, summary
from gridmanager.attributes import MODULES, SOFTWARE
from gridmanager.errors import UserError
from gridmanager.jobs import events
from gridmanager.jobs.events import Provide, Record
from gridmanager.jobs.job import LOCAL, SNAPSHOT, SNAPSHOTS, WAITING_AT_SITE, Job
from gridmanager.jobs.project import ProjectLayout
from gridmanager.jobs.software import LOCK, PYTHON
from gridmanager.manager import Manager
from gridmanager.queue.queue import Change
from gridmanager.queue.steps import AttemptSteps
from gridmanager.sites.driver import Driver
from gridmanager.software.builds import Build, lane_of
from gridmanager.software.kits import Kits, has_sources, key_of
from gridmanager.software.locks import Locks
from gridmanager.software.model import Lock, Platform, digest
from gridmanager.tasks import Tasks

TRUSTED_SECONDS = 5
"""For so long after the site was seen to have a pack, it is not asked again."""
RETRY_SECONDS = 5


class _Need(NamedTuple):
    file: str
    lock: Lock
    platform: Platform
    kit: str
    key: str
    """That of its kit, unless what is built from source could differ with the job's modules."""


class Provider:
    def __init__(self, manager: Manager, locks: Locks, kits: Kits, folder: str, tasks: Tasks) -> None:
        """`folder` is where this computer's own jobs have their environments."""
        self.builds: dict[tuple[str, str], Build] = {}
        """By site and key. An invited computer is a site of its own."""
        self._manager, self._queue = manager, manager.queue
        self._locks, self._kits, self._folder, self._tasks = locks, kits, folder, tasks
        self._building: dict[str, Build] = {}
        """By the tags of their builders."""
        self._shared: dict[object, asyncio.Task[Any]] = {}
        self._steps = AttemptSteps(self._queue, tasks, (Provide, self._provide))
        self._queue.listeners.append(self._notice)
        for tag, job in self._queue.attempts().items():
            if (
                job.attempt
                and (given := job.attempt.software)
                and given["builds"]
                and job.state in WAITING_AT_SITE
            ):
                self._appoint(self._build(job, given["plan"]["key"]), job, tag)

    def build_of(self, tag: str) -> Build | None:
        """The one that this attempt waits for, or carries out."""
        return self._building.get(tag) or next((b for b in self.builds.values() if tag in b.waiting), None)

    def _notice(self, changes: list[Change]) -> None:
        for before, after, effects in changes:
            if not (before.text(SOFTWARE) or after.text(SOFTWARE)):
                continue
            for effect in effects:
                self._steps.obey(effect)
                if isinstance(effect, Record) and effect.kind in ("released", "retried"):
                    for build in self.builds.values():
                        build.failure = ""
            if before.attempt and before.state in WAITING_AT_SITE and after.state not in WAITING_AT_SITE:
                self._learn_from(before, after)

    def _learn_from(self, before: Job, after: Job) -> None:
        """Its attempt has started, or never will."""
        assert before.attempt
        tag, given, error = before.attempt.tag, before.attempt.software, after.text("SoftwareError")
        if given and after.number("NumSiteFaults") > before.number("NumSiteFaults"):
            lost = self._build(before, given["plan"]["key"])
            lost.seen, lost.was_missed = None, True
        if build := self._building.pop(tag, None):
            if after.number("NumJobStarts") > before.number("NumJobStarts"):
                build.seen, build.was_missed = self._queue.clock(), False
            elif error:
                self._fail(build, error)
            build.dismiss(tag)

    def _fail(self, build: Build, why: str) -> None:
        build.failure, build.failed_up_to = why, max(self._queue.counters.clusters, default=0)

    async def _provide(self, job: Job) -> events.Event:
        assert job.attempt
        tag = job.attempt.tag
        try:
            need = await self._need(job)
            build = self._build(job, need.key)
            build.waiting.add(tag)
            try:
                return events.Provided(tag, await self._await_turn(job, tag, need, build))
            finally:
                build.waiting.discard(tag)
        except UserError as error:
            elsewhere = not job.attempt.in_pool and bool(
                self._manager.broker.elsewhere(job, job.attempt.site)
            )
            return events.Gone(tag, cause=Cause.BUILD_FAILED, detail=summary(str(error)), elsewhere=elsewhere)

    async def _need(self, job: Job) -> _Need:
        assert job.attempt
        file, worker = job.text(SOFTWARE), self._manager.pool.collector.workers.get(job.attempt.site)
        platform = Platform.of(worker.ad if worker else self._manager.sites.named(job.attempt.place.site).ad)

        modules = job.text(MODULES).split()

        def read() -> _Need:
            if file == PYTHON:
                tree = self._locks.lock(file, [platform])
            elif id := self._manager.snapshots.trees(job.text(SNAPSHOT)).get(LOCK + file):
                tree = self._manager.store.tree(id)
            else:
                raise UserError(f"{file} could not be read when the job was submitted")
            kit = key_of(lock := self._locks.read(tree), platform)
            key = digest([kit, modules]) if modules and has_sources(lock, platform) else kit
            return _Need(file, lock, platform, kit, key)

        need: _Need = await self._once(
            (file, job.text(SNAPSHOT), platform, *modules), lambda: asyncio.to_thread(read)
        )
        return need

    async def _await_turn(self, job: Job, tag: str, need: _Need, build: Build) -> dict[str, Any]:
        """Returns the attempt's `software`, once that is there or the attempt is to build it."""
        while True:
            if build.failure and 0 < job.id.cluster <= build.failed_up_to:
                raise UserError(build.failure)
            changed = build.changed
            async with build.turn:
                if changed.is_set():
                    continue
                if lane_of(job) not in build.builders:
                    if await self._is_there(build):
                        return self._software(job, need, build)
                    if not changed.is_set():
                        self._appoint(build, job, tag)
                        break
            await changed.wait()
        try:
            kit = await self._once(build, lambda: self._send_kit(need, build))
        except UserError as error:
            self._fail(build, str(error))
            raise
        given: dict[str, Any] = self._software(job, need, build) | {"builds": True}
        if build.store:
            given["plan"]["kit"] = kit
        else:
            given["inputs"].append(kit | {"name": f"{FOLDER}/kit"})
        return given

    def _appoint(self, build: Build, job: Job, tag: str) -> None:
        build.builders[lane_of(job)] = tag
        self._building[tag] = build

    async def _is_there(self, build: Build) -> bool:
        if not (driver := self._driver(build)):
            here = build.site == LOCAL and glob.glob(f"{glob.escape(self._folder)}/*/{build.key}/files")
            return not build.was_missed and bool(here if build.site == LOCAL else build.seen)
        if not build.store or build.seen is None or self._queue.clock() > build.seen + TRUSTED_SECONDS:
            is_held, build.store = await self._call(driver, "HOLDS", key=build.key)
            build.seen = self._queue.clock() if is_held else None
        return build.seen is not None

    async def _send_kit(self, need: _Need, build: Build) -> Any:
        """Returns its recipe in the site's store, or where there is none, the kit as an input."""
        try:
            build.progress, build.kit = "downloading", need.kit
            kit, urls = await self._once(need.kit, lambda: asyncio.to_thread(self._kits.get, *need[:3]))
            if not (driver := self._driver(build)):
                return kit
            build.progress, driver.unswept = "sending", True
            return await self._call(driver, "STOCK", item=kit, urls=urls if driver.config.fetch_urls else {})
        finally:
            build.progress = ""

    def _software(self, job: Job, need: _Need, build: Build) -> dict[str, Any]:
        assert job.attempt
        project, snapshot = ProjectLayout.of(job), job.text(SNAPSHOT)
        names, inputs = [], list[Input]()
        for number, folder in enumerate(need.lock.packages):
            names.append(name := (project and project.name_of(folder)) or f"{FOLDER}/{number}")
            if name.startswith(FOLDER):
                inputs.append(Input(source=project_source(folder), name=name, root=f"{SNAPSHOTS}/{snapshot}"))
        trees = self._manager.snapshots.trees(snapshot) if names else {}
        versions = [trees.get(project_source(folder), job.attempt.tag) for folder in need.lock.packages]
        driver = self._driver(build)
        plan = Software(
            key=need.key,
            machine=need.platform.machine,
            store=build.store,
            scratch=self._folder if build.site == LOCAL else (driver and driver.config.scratch) or "",
            shared=job.number("MinHosts") > 1,
            packages=names,
            layer=digest([versions, job.text(MODULES)]) if names else "",
            private=need.file == PYTHON,
        )
        return {"file": need.file, "plan": plan, "inputs": inputs, "builds": False}

    def _build(self, job: Job, key: str) -> Build:
        assert job.attempt
        glidein = self._manager.pool.registry.get(job.attempt.place.glidein) if job.attempt.in_pool else None
        site = job.attempt.site if glidein and glidein.kind == "invited" else job.attempt.place.site
        return self.builds.get((site, key)) or self.builds.setdefault(
            (site, key), Build(key, site, job.text(SOFTWARE))
        )

    def _driver(self, build: Build) -> Driver | None:
        """None where there is no site's store: on this computer, and on an invited one."""
        return None if build.site == LOCAL else self._manager.sites.find(build.site)

    async def _call(self, driver: Driver, command: str, **arguments: Any) -> Any:
        """It waits for a site that cannot be reached."""
        while True:
            try:
                return await driver.call(command, **arguments)
            except Failure as failure:
                if failure.code in (Code.FAULT, Code.LOCAL_FAULT) and driver.condition[0] == "ready":
                    raise UserError(str(failure)) from None
                driver.recheck()
                await asyncio.sleep(RETRY_SECONDS)

    async def _once(self, name: object, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Work that several attempts may be waiting for, and that goes on if one of them ends."""

        async def attempt() -> Any:
            try:
                return await work()
            except UserError as error:  # it is returned, because nobody may be waiting any more
                return error
            except OSError as error:
                return UserError(f"{error.filename}: {error.strerror}")
            finally:
                del self._shared[name]

        if name not in self._shared:
            self._shared[name] = self._tasks.start(attempt())
        if isinstance(outcome := await asyncio.shield(self._shared[name]), UserError):
            raise UserError(str(outcome))
        return outcome
