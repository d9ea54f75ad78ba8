"""The BLAH_ commands. A job's id is `BATCH/KEY/FIRST BATCH ID`, and its records are found by the key."""

from __future__ import annotations

import asyncio
import functools
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from backends.blah import ads
from backends.blah.records import KEY_LENGTH, BlahJob, Records
from backends.blah.slot import Slot
from backends.dialects import DIALECTS, load
from backends.shell import probe
from backends.shell.connection import SiteConnection
from backends.transports.local import LocalTransport
from classads import ClassAd, ParseError
from gahp.server import Failure, GahpCommand

_ID = re.compile(rf"\w+/([0-9a-f]{{{KEY_LENGTH}}})/.+")


class Blah:
    def __init__(self) -> None:
        self._own: dict[str, Slot] = {}
        """By batch system."""
        self._guests: dict[str, Slot] = {}
        self._probing = asyncio.Lock()

    def commands(self) -> dict[str, GahpCommand]:
        return {
            "BLAH_PING": _command(self.ping, 1),
            "BLAH_JOB_SUBMIT": _command(self.submit, 1, "N/A"),
            "BLAH_JOB_STATUS": _command(self.status, 1, "0", "[]"),
            "BLAH_JOB_CANCEL": _command(self.cancel, 1),
            "BLAH_JOB_HOLD": _command(self.hold, 1),
            "BLAH_JOB_RESUME": _command(self.resume, 1),
            "BLAH_JOB_REFRESH_PROXY": _command(self.refresh_proxy, 2),
        }

    @functools.cached_property
    def records(self) -> Records:
        return Records()

    async def close(self) -> None:
        for slot in self._own.values():
            await slot.connection.close()

    async def ping(self, batch: str) -> None:
        slot = self._own_slot(batch.lower())
        if (await slot.connection.run(slot.dialect.detect)).status != 0:
            raise Failure(f"the commands of {batch} are not on PATH, even in a login shell")
        await probe.describe_scheduler(slot.connection, slot.dialect)

    async def submit(self, text: str) -> list[str]:
        try:
            ad = ClassAd.parse(text)
            job, proxy = ads.read_job(ad, secrets.token_hex(KEY_LENGTH // 2)), ads.proxy_of(ad)
        except (ValueError, ParseError) as error:
            raise Failure(f"cannot use the job's ad: {error}") from None
        slot = await self._probed_slot(job.batch)
        if proxy:
            job.launch["env"]["X509_USER_PROXY"] = self.records.copy_proxy(job.key, proxy)
        return [f"{job.batch}/{job.key}/{await slot.submit(job)}"]

    async def status(self, id: str) -> list[str]:
        job = self._find(id)
        ad = await self._status(job) if isinstance(job, BlahJob) else job
        return [str(ad["JobStatus"]), str(ClassAd(ad))]

    async def cancel(self, id: str) -> None:
        if not isinstance(job := self._find(id), BlahJob):
            return
        if job.slot:
            job.holding = False
            self.records.save(job)
            await self._slot_of(job).stop(job, gently=False)
        self.records.end(job.key, {"JobStatus": ads.BlahStatus.REMOVED.value})

    async def hold(self, id: str) -> None:
        """Take a waiting job out of the scheduler. `resume` submits it again."""
        if (job := self._unfinished(id)).slot is None:
            return
        job.holding = True
        self.records.save(job)
        await self._slot_of(job).stop(job, gently=True)
        if (job := self._unfinished(id)).slot:
            job.holding = False
            self.records.save(job)
            raise Failure("the job has started, and cannot be held")

    async def resume(self, id: str) -> None:
        slot = await self._probed_slot(self._unfinished(id).batch)
        if (job := self._unfinished(id)).slot is None:
            await slot.submit(job)

    async def refresh_proxy(self, id: str, path: str) -> None:
        if isinstance(job := self._find(id), BlahJob):
            self.records.copy_proxy(job.key, path)

    async def _status(self, job: BlahJob) -> dict[str, Any]:
        if job.slot is None:
            return ads.held("Held by BLAH_JOB_HOLD")
        update = await self._slot_of(job).look(job)
        if update["state"] in ("queued", "running"):
            return self.records.outcome(job.key) or ads.status_of(update)
        return self.records.outcome(job.key) or ads.held("Held by BLAH_JOB_HOLD")

    def _find(self, id: str) -> BlahJob | dict[str, Any]:
        """The job, or its last status if it is over."""
        if parts := _ID.fullmatch(id):
            job = self.records.job(parts[1])  # first, because it is removed after the outcome is written
            if found := self.records.outcome(parts[1]) or job:
                return found
        raise Failure(f"no job {id} is on record in {self.records.root}")

    def _unfinished(self, id: str) -> BlahJob:
        if not isinstance(job := self._find(id), BlahJob):
            raise Failure("the job is over")
        return job

    def _own_slot(self, batch: str) -> Slot:
        load(batch)
        if batch not in self._own:
            connection = SiteConnection(LocalTransport(), probe.profile_for(DIALECTS[batch], None))
            self._own[batch] = Slot.take(self.records, connection, DIALECTS[batch]())
        return self._own[batch]

    async def _probed_slot(self, batch: str) -> Slot:
        async with self._probing:
            if not self._own_slot(batch).dialect.facts:
                await self.ping(batch)
        return self._own[batch]

    def _slot_of(self, job: BlahJob) -> Slot:
        assert job.slot is not None
        if job.slot == (own := self._own_slot(job.batch)).name:
            return own
        if job.slot not in self._guests:
            self._guests[job.slot] = Slot(job.slot, self.records, own.connection, own.dialect, own=False)
        return self._guests[job.slot]


def _command(
    method: Callable[..., Awaitable[Sequence[str] | None]], arguments: int, *on_failure: str
) -> GahpCommand:
    async def run(*fields: str) -> Sequence[str]:
        try:
            return await method(*fields) or ()
        except OSError as error:
            raise Failure(str(error)) from None

    return GahpCommand(run, arguments, on_failure)
