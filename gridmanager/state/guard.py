"""What a running manager does for the safety of its state: marks, backups, and the end of a recovery."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from functools import partial

from gahp.client import HelperDied
from gahp.marks import Mark
from gahp.messages import SiteRecords
from gahp.server import Failure
from glidein.backoff import backoff
from gridmanager.errors import Damaged, listed
from gridmanager.jobs.tags import job_of
from gridmanager.manager import Manager
from gridmanager.queue.sqlitefile import OverwriteWatch
from gridmanager.queue.timeline import UNSURVEYED, superseded
from gridmanager.scheduling.pickup import pick_up
from gridmanager.sites.driver import Driver
from gridmanager.state.backup import Backups
from gridmanager.state.witnesses import IDENTITY, MarkFile, identify, is_copy

log = logging.getLogger(__name__)

MARK_SECONDS = 2


class Guard:
    """Make it before the manager's tasks first run."""

    def __init__(self, manager: Manager, stop: Callable[[], None]) -> None:
        self._manager = manager
        self._queue = queue = manager.queue
        self._stop = stop
        self._files = MarkFile.inside(manager.home), MarkFile.outside(queue.id)
        file = queue.store.database.path
        self._backups = Backups(manager.home, queue) if file else None
        self._watch = OverwriteWatch(file) if file else None
        queue.timeline.check, queue.timeline.advanced = self._check, self._advance
        queue.timeline.on_halt = self._halted
        if self._backups:
            identity = queue.recall(IDENTITY)
            if identity is None or is_copy(manager.home, identity):
                with contextlib.suppress(OSError):
                    queue.remember(IDENTITY, identify(manager.home))
            manager.tasks.keep(self._back_up)
            manager.finishing.append(self._backups.finish)
        manager.tasks.keep(self._tell_sites)
        for name in queue.store.settings(UNSURVEYED):
            if driver := manager.sites.get(name) or manager.sites.find(name):
                manager.tasks.keep(partial(self._survey, driver))
            else:
                queue.remember(UNSURVEYED + name, None)
        manager.notes.append(self._notes)

    def _check(self) -> None:
        """While we run, the file may be overwritten, or another copy on this computer be recovered."""
        if self._watch and self._watch.overwritten():
            log.error("%s was overwritten while it was open", self._manager.home.database)
            os._exit(
                1
            )  # to close it would mix the write-ahead log into it, and hide that from the next start
        outside, timeline = self._files[1], self._queue.timeline
        if (mark := outside.read()) and not timeline.includes(mark):
            timeline.halt(superseded(str(outside.path)))

    def _advance(self, mark: Mark) -> None:
        for file in self._files:
            file.write(mark)

    def _halted(self) -> None:
        log.error("%s", self._queue.timeline.halted)
        self._stop()

    async def _back_up(self) -> None:
        assert self._backups
        try:
            await self._backups.run()
        except Damaged as error:  # which the next start tells the user
            log.error("%s", error)
            self._stop()

    async def _tell_sites(self) -> None:
        """A submission carries its own mark. This covers the rest, such as the work of glide-ins."""
        told = None
        while True:
            await asyncio.sleep(MARK_SECONDS)
            self._check()
            if told != (told := self._queue.timeline.head):
                for driver in self._manager.sites:
                    if driver.session and not driver.config.gateway:
                        with contextlib.suppress(Failure, HelperDied):
                            await driver.session.helper.call("MARK", mark=str(told))

    async def _survey(self, driver: Driver) -> None:
        """Follow the attempts that the site has and the recovered queue had lost."""
        queue, failures = self._queue, 0
        while True:
            try:
                records: SiteRecords = await driver.call("RECORDS")
                break
            except Failure:
                await asyncio.sleep(backoff(failures := failures + 1, 1, 30))
        known, strays, found = {*queue.attempts(), *queue.store.discards()}, [], False
        for tag, batch_id in ((one["tag"], one["batch_id"]) for one in records["attempts"]):
            if tag in known:
                continue
            if pick_up(queue, driver, driver.name, driver.ad, tag, batch_id):
                found = True
            elif (id := job_of(tag)) and not id.is_glidein:
                strays.append(id)
        queue.skip_to(max([records["cluster"], *(id.cluster for id in strays)]))
        queue.remember(UNSURVEYED + driver.name, None)
        if strays:
            log.warning(
                "%s has attempts of jobs that the recovered queue lacks (%s); they stay in %s",
                driver.name,
                listed(map(str, sorted(strays))),
                driver.folder,
            )
        if driver.session and found:  # the next helper starts from what the queue has
            await driver.session.helper.close()

    def _notes(self) -> list[str]:
        return [
            f"{name}: not asked since the recovery, so jobs that are held here may be running there"
            for name in self._queue.store.settings(UNSURVEYED)
        ]
