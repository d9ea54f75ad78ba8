"""Sends a finished job's outputs from its outbox or its site to URLs, sites and the catalog."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace

from classads import to_json
from glidein.status import printable
from gridmanager.data.endpoints.base import TransferError
from gridmanager.data.endpoints.local import Local
from gridmanager.data.logical import Resolved, StoredFile
from gridmanager.data.progress import CopyProgress
from gridmanager.data.reach import Access
from gridmanager.data.replacing import Writer
from gridmanager.data.work import TransferRuntime
from gridmanager.errors import listed
from gridmanager.jobs import events, urls
from gridmanager.jobs.job import SNAPSHOT_TIME, Job
from gridmanager.jobs.locations import LOGICAL, Location
from gridmanager.sandbox import aside
from gridmanager.sandbox.destinations import UNFINISHED


class OutputUpload:
    def __init__(
        self,
        runtime: TransferRuntime,
        job: Job,
        copy: Callable[[Job, Resolved, Location, Writer], Awaitable[CopyProgress]],
    ) -> None:
        assert job.attempt
        self._runtime = runtime
        self._job = job
        self._attempt = job.attempt
        self._copy = copy
        failed = (job.attempt.result or {}).get("exit_code") != job.number("JobSuccessExitCode")
        asked_at = job.number(SNAPSHOT_TIME, job.number("QDate") + 1)
        label = f"{UNFINISHED if failed else 'job'}-{job.id}"
        self._writer = Writer(asked_at, str(job.id), failed, label, job.flag("DataOverwrite"))

    async def run(self) -> events.Collected:
        job, logical, renamed = self._job, dict[Location, Location](), dict[Location, Location]()
        if not os.path.isdir(urls.outbox(job)):
            raise TransferError(f"{urls.outbox(job)}, where they waited, was deleted")
        for url, path in urls.outputs(job).items():
            if not os.path.lexists(path):  # a job that failed may not have made it
                continue
            source, destination = Location("file", "", path), Location.parse(url)
            if destination.scheme != LOGICAL:
                renamed |= (await self._copy(job, Resolved((source,)), destination, self._writer)).renamed
            elif not self._writer.failed:
                names = await asyncio.to_thread(_files_in, source)
                logical |= {destination.child(name): source.child(name) for name in names}
        for waiting, destination in await asyncio.to_thread(aside.bound_outputs, job):
            if waiting:
                renamed |= (await self._copy(job, Resolved((waiting,)), destination, self._writer)).renamed
            else:
                await self._make_folder(destination)
        if logical:
            await self._store(logical)
        if renamed:
            pairs = (f"{old} as {new.name}" for old, new in renamed.items())
            self._tell(printable(f"kept under another name: {listed(pairs)}"))
        return events.Collected(self._attempt.tag)

    async def _make_folder(self, folder: Location) -> None:
        access = Access.of(self._job)
        await self._runtime.ask(folder, lambda at: at.make_folder(folder, access.umask), access)

    async def _store(self, sources: dict[Location, Location]) -> None:
        """A logical file has one name, so it takes no other. None is stored unless all are as expected."""
        job, catalog, stored = self._job, self._runtime.catalog(), []
        for url, source in sources.items():
            if not (wanted := catalog.expected(job, url)):
                continue
            if await asyncio.to_thread(Local().holds_other, source, wanted):
                raise TransferError(
                    f"{url.host}{url.plain_path} came out with other content than it had; to accept that, "
                    "remove this DAG and use `grid data remake --replace`"
                )
        for url, source in sources.items():
            place = catalog.place(job, url)
            done = await self._copy(job, Resolved((source,)), place, replace(self._writer, label=""))
            stored.append(StoredFile(url, place, done.bytes, done.checksum))
        catalog.stored(self._attempt.tag, stored)

    def _tell(self, note: str) -> None:
        queue = self._runtime.manager.queue
        job = queue.placed[self._attempt.site].get(self._attempt.tag)
        if job and note not in (before := job.text("OutputMoved")):
            told = f"{before}; {note}" if before else note
            queue.apply(job, events.Edit({"OutputMoved": to_json(told)}, quietly=True))


def _files_in(source: Location) -> list[str]:
    """The empty name stands for a source that is a file itself."""
    if not os.path.isdir(source.path):
        return [""]
    return [entry.name for entry in Local().tree(source) if not entry.folder]
