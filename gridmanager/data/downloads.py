"""Inputs that the manager copies for its jobs, once for all those of a batch.

One goes to this computer. Or, if it comes from one site and is for another, it goes straight to the folder
`relayed/` there.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import secrets
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from gridmanager.data.endpoints.base import TransferError
from gridmanager.data.endpoints.local import doing
from gridmanager.data.logical import Resolved
from gridmanager.data.progress import CopyProgress
from gridmanager.data.reach import Access
from gridmanager.data.work import TransferRuntime
from gridmanager.jobs.job import Job
from gridmanager.jobs.locations import Location
from gridmanager.tasks import Tasks

LINGER_SECONDS = 60
"""How long a copy that no attempt uses waits for the next job of its batch."""


@dataclass
class _Download:
    task: asyncio.Task[TransferError | None]
    cluster: int
    place: Location
    users: set[str] = field(default_factory=set)
    """The tags of attempts."""
    expiry: asyncio.TimerHandle | None = None


class Downloads:
    def __init__(
        self,
        runtime: TransferRuntime,
        tasks: Tasks,
        copy: Callable[[Job, Resolved, Location], Awaitable[CopyProgress]],
    ) -> None:
        self._runtime = runtime
        self._tasks = tasks
        self._copy = copy
        self._known: dict[Path, _Download] = {}
        """By their folders on this computer."""
        self._used: dict[str, list[Path]] = {}
        live = runtime.manager.queue.counters.clusters
        for folder in runtime.folder.glob("[0-9]*"):  # attempts may be about to send what is there
            if not folder.name.isdecimal() or int(folder.name) not in live:
                shutil.rmtree(folder, ignore_errors=True)

    def folder(self, job: Job) -> Path:
        if user := job.cluster.remote_user:  # where the quota sees it, and its user does not
            return self._runtime.manager.spools.of(user, job.id.cluster).place / "fetched"
        return self._runtime.folder / str(job.id.cluster)

    async def get(
        self, job: Job, tag: str, sources: list[Resolved], relay: Location | None = None
    ) -> list[Location]:
        """The copies, here or in the site's folder `relay`, which last while the attempt does."""
        downloads = [self._start(job, tag, source, relay) for source in sources]
        for task in [download.task for download in downloads]:
            if error := await asyncio.shield(task):  # other jobs may be waiting for it too
                raise error
        return [download.place for download in downloads]

    def release(self, tag: str) -> None:
        for path in self._used.pop(tag, ()):
            if (known := self._known.get(path)) and tag in known.users:
                known.users.remove(tag)
                if not known.users:
                    known.expiry = self._runtime.loop.call_later(LINGER_SECONDS, self._drop, path)

    def forget_batch(self, job: Job) -> None:
        for path in [path for path, known in self._known.items() if known.cluster == job.id.cluster]:
            self._drop(path)
        self.remove(self.folder(job))

    def remove(self, folder: Path) -> None:
        """Delete in the background. It is renamed first, so that its name is free at once."""
        with contextlib.suppress(OSError):
            renamed = folder.rename(f"{folder}.{secrets.token_hex(4)}")
            self._tasks.start(asyncio.to_thread(shutil.rmtree, renamed, ignore_errors=True))

    def _start(self, job: Job, tag: str, source: Resolved, relay: Location | None) -> _Download:
        key = (source, Access.of(job), *filter(None, [relay]))
        path = self.folder(job) / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
        if (known := self._known.get(path)) is None:
            # At a site each has a new name, as an earlier one may be about to be deleted.
            own = (
                relay.child(f"{secrets.token_hex(12)}/data")
                if relay
                else Location("file", "", f"{path}/data")
            )
            known = self._known[path] = _Download(self._launch(job, source, path, own), job.id.cluster, own)
        elif known.task.done() and known.task.result():
            known.task = self._launch(job, source, path, known.place)
        if known.expiry:
            known.expiry.cancel()
        known.users.add(tag)
        self._used.setdefault(tag, []).append(path)
        return known

    def _launch(
        self, job: Job, source: Resolved, folder: Path, place: Location
    ) -> asyncio.Task[TransferError | None]:
        """A failure is returned rather than raised, because nobody may be waiting any more."""

        async def download() -> TransferError | None:
            try:
                if not (whole := folder / "whole").exists():
                    await self._copy(job, source, place)
                    with doing("write", whole):
                        if place.scheme:
                            whole.touch()
            except TransferError as error:
                return error
            return None

        return self._tasks.start(download())

    def _drop(self, path: Path) -> None:
        known = self._known.pop(path)
        known.task.cancel()
        if known.expiry:
            known.expiry.cancel()
        self.remove(path)
        if not known.place.scheme:
            self._tasks.start(self._delete(known.place.parent))

    async def _delete(self, folder: Location) -> None:
        with contextlib.suppress(TransferError):  # a sweep of the site's folder finds it later
            await self._runtime.ask(folder, lambda site: site.delete_tree(folder))
