"""One queue's folder, and the attempts in it that this helper follows.

A helper that submits in a folder fences out all others, so each takes a slot of its own, and inherits
what an earlier owner left there. It follows and cancels attempts in other slots as a guest.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import itertools
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from backends.batch.shellsite import ShellSite
from backends.batch.submitter import Submitter
from backends.batch.tracker import Tracker
from backends.blah import ads
from backends.blah.delivery import deliver
from backends.blah.records import KEY_LENGTH, BlahJob, Records
from backends.dialects.base import Dialect
from backends.files.folder import Folder
from backends.files.store import SiteStore
from backends.following import is_final, start_vital
from backends.shell.connection import SiteConnection
from gahp.messages import NO_BUDGET
from gahp.server import Failure
from glidein.status import Cause, StatusUpdate

log = logging.getLogger(__name__)

PATIENCE = 240
"""HTCondor gives up on a command after 300 seconds."""


class Slot:
    def __init__(
        self, name: str, records: Records, connection: SiteConnection, dialect: Dialect, own: bool
    ) -> None:
        self.name = name
        self.connection = connection
        self.dialect = dialect
        self._records = records
        self._path = records.root / "slots" / name
        generation = time.time_ns() // 10**6 if own else 0
        folder = Folder(connection, str(self._path), generation)
        self._site = ShellSite(folder, dialect, SiteStore(folder, {}, None, lambda: self._tracker))
        self._tracker: Tracker = Tracker(self._site, dialect.grace)
        self._submitter = Submitter(self._site, self._tracker)
        self._updates: dict[str, StatusUpdate] = {}
        self._settling: set[str] = set()
        self._discards: set[str] = set()
        self._untidy = asyncio.Event()
        self._changed = asyncio.Condition()
        start_vital(self._tracker.run())
        start_vital(self._listen())
        if own:
            self._inherit()
            start_vital(self._tidy())

    @classmethod
    def take(cls, records: Records, connection: SiteConnection, dialect: Dialect) -> Slot:
        """The first free slot. Its name has the host, because some file systems lock within one node."""
        for number in itertools.count(1):
            name = f"{dialect.name}-{socket.gethostname()}-{number}"
            lock = os.open(records.root / "slots" / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(lock)
        return cls(name, records, connection, dialect, own=True)

    async def submit(self, job: BlahJob) -> str:
        """Make a new attempt, and return its batch id."""
        job.launch["tag"], job.slot, job.batch_id = job.key + secrets.token_hex(4), self.name, None
        self._records.save(job)
        start_vital(self._submitter.submit([job.launch]))
        try:
            update = await self._until(job, lambda update: "batch_id" in update or update["state"] == "gone")
        except Failure:
            self._tracker.cancel([job.tag], gently=False)
            raise
        if "batch_id" not in update:
            raise Failure(ads.reason(update))
        return update["batch_id"]

    async def look(self, job: BlahJob) -> StatusUpdate:
        """The latest status. Asking costs no query of the scheduler."""
        self._follow(job)
        self._tracker.stale.add(job.tag)  # another helper may have emptied the inbox
        self._tracker.look.set()
        if job.tag in self._settling:
            return StatusUpdate(tag=job.tag, state="running")
        try:
            return await self._until(job, lambda _: True, seconds=20)
        except Failure:
            if self._tracker.trouble:
                raise
            return StatusUpdate(tag=job.tag, state="running" if job.batch_id else "queued")

    async def stop(self, job: BlahJob, gently: bool) -> StatusUpdate:
        """Returns once the attempt is over or, if `gently`, is found to have started."""
        self._follow(job)
        self._tracker.cancel([job.tag], gently)
        attempt = self._tracker.attempts.get(job.tag)
        return await self._until(
            job, lambda update: is_final(update) or (gently and attempt is not None and not attempt.cancel)
        )

    def _follow(self, job: BlahJob) -> None:
        if job.batch_id and job.tag not in self._tracker.attempts and job.tag not in self._updates:
            self._tracker.inherit(job.tag, job.batch_id)
            self._tracker.wake()

    def _inherit(self) -> None:
        for job in self._records.jobs():
            if job.slot == self.name:
                self._tracker.inherit(job.tag, job.batch_id)
                if job.batch_id is None and not job.holding:  # HTCondor got no id, and will submit it again
                    self._tracker.cancel([job.tag], gently=False)
        with contextlib.suppress(FileNotFoundError):
            self._discards = set(os.listdir(self._path / "attempts")) - self._tracker.open

    async def _until(
        self, job: BlahJob, enough: Callable[[StatusUpdate], bool], seconds: float = PATIENCE
    ) -> StatusUpdate:
        def ready() -> bool:
            return (
                job.tag in self._updates and job.tag not in self._settling and enough(self._updates[job.tag])
            )

        try:
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(ready)
        except TimeoutError:
            raise Failure(str(self._tracker.trouble or f"{self.dialect.name} does not answer")) from None
        return self._updates[job.tag]

    async def _listen(self) -> None:
        while True:
            await self._tracker.changed.wait()
            for update in self._tracker.take_updates():
                self._updates[update["tag"]] = update
                if "batch_id" in update and (job := self._job(update)) and job.batch_id is None:
                    job.batch_id, job.holding = update["batch_id"], False
                    self._records.save(job)
                if is_final(update):
                    self._settling.add(update["tag"])
                    start_vital(self._settle(update))
            await self._notify()

    async def _settle(self, update: StatusUpdate) -> None:
        if job := self._job(update):
            if job.holding and (update.get("cause") == Cause.REVOKED or job.batch_id is None):
                job.slot = None
                self._records.save(job)
            else:
                self._records.end(job.key, await self._collect(job, update))
        self._settling.remove(update["tag"])
        self._discards.add(update["tag"])
        self._untidy.set()
        await self._notify()
        await asyncio.sleep(PATIENCE)  # for the commands that still wait for this update
        del self._updates[update["tag"]]

    async def _collect(self, job: BlahJob, update: StatusUpdate) -> dict[str, Any]:
        if "result" not in update or job.launch["directory"]:
            return ads.status_of(update)
        run = self._path / "attempts" / job.tag / f"run.{update.get('runs', 1)}"
        # On NFS, the outputs can show later than the exit record.
        deadline = time.monotonic() + self.dialect.grace
        while True:
            try:
                await asyncio.to_thread(deliver, job, run, update["result"].get("exit_code") == 0)
                return ads.status_of(update)
            except OSError as error:
                if time.monotonic() > deadline or self._job(update) is None:
                    kept = self._records.root / "kept" / job.key
                    with contextlib.suppress(OSError):
                        (run / "work").rename(kept)
                    return ads.held(f"Cannot deliver the job's outputs: {error}. Its sandbox is in {kept}")
            await asyncio.sleep(2)

    async def _tidy(self) -> None:
        await asyncio.to_thread(self._records.expire)
        while True:
            self._untidy.clear()
            tags = sorted(self._discards)
            try:
                if tags:
                    await self._tracker.discard(tags)
                    await self._site.store.sweep(NO_BUDGET)
                self._discards.difference_update(tags)
            except Failure as failure:
                log.warning("cannot tidy %s yet: %s", self._path, failure)
            await asyncio.sleep(1)
            await self._untidy.wait()

    def _job(self, update: StatusUpdate) -> BlahJob | None:
        """The update's job, or None if another helper has already dealt with this attempt."""
        job = self._records.job(update["tag"][:KEY_LENGTH])
        return job if job and job.slot and job.tag == update["tag"] else None

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
