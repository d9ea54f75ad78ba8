"""`stream_output` and `stream_error`: copies a running job's streams to their files as they grow.

Each file is marked as the job's own provisional output, so that the stage-out puts the whole in its place.
"""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from gahp.messages import STAGING_PREFIX
from gahp.server import Failure
from gahp.store import Store
from gridmanager.client import umask
from gridmanager.errors import OverQuota
from gridmanager.jobs import launch
from gridmanager.jobs.job import SNAPSHOT_TIME, Job, JobId, State
from gridmanager.queue.queue import Change, Queue
from gridmanager.sandbox.destinations import Destination, Destinations, RunOutcome
from gridmanager.sandbox.drafts import OWN_UMASK
from gridmanager.sandbox.folders import OutputFolders
from gridmanager.sandbox.installer import DraftFile, Installer
from gridmanager.sandbox.provisional import ProvisionalMark, ProvisionalOutputs
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.tasks import pause

log = logging.getLogger(__name__)

SHORTEST_PAUSE = 2.0
SHARE = 0.2
"""Of the time, at most, is spent asking. With very many such jobs, each is asked less often."""
_MOST_PARTS = 16
_STREAMS = {"Out": "stdout", "Err": "stderr"}

Peek = Callable[[Job, str, int], Awaitable[bytes | None]]


@dataclass
class _Copy:
    run: tuple[str, int]
    """The attempt's tag, and which of its starts."""
    path: Path | None = None
    size: int = 0
    is_given_up: bool = False


class Streamer:
    def __init__(self, queue: Queue, store: Store, quota: SpoolQuota, peek: Peek) -> None:
        self._queue = queue
        self._store = store
        self._quota = quota
        self._peek = peek
        self._marks = ProvisionalOutputs(store.folder.parent)
        self._copies: dict[tuple[JobId, str], _Copy] = {}
        self._wake = asyncio.Event()
        for job in queue.attempts().values():
            self._follow(job)
        queue.listeners.append(self._notice)

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            for (id, stream), copy in list(self._copies.items()):
                try:
                    await self._catch_up(id, stream, copy)
                except Failure:  # the site or the startd is away for now
                    continue
                except (OSError, OverQuota) as error:
                    copy.is_given_up = True
                    log.warning("%s: its %s comes home only at its end: %s", id, _STREAMS[stream], error)
            if self._copies:
                await asyncio.sleep(max(SHORTEST_PAUSE, (time.monotonic() - began) / SHARE))
            else:
                await pause(self._wake, None)

    def _notice(self, changes: list[Change]) -> None:
        for before, after, _ in changes:
            if State.RUNNING in (before.state, after.state):
                self._follow(after)

    def _follow(self, job: Job) -> None:
        for stream in _STREAMS:
            key = (job.id, stream)
            if job.state is not State.RUNNING or not job.attempt or not _is_streamed(job, stream):
                self._copies.pop(key, None)
            elif key not in self._copies or self._copies[key].run != (job.attempt.tag, job.attempt.runs):
                self._copies[key] = _Copy((job.attempt.tag, job.attempt.runs))
                self._wake.set()

    def _running(self, id: JobId, copy: _Copy) -> Job | None:
        job = None if copy.is_given_up else self._queue.get(id)
        is_current = job and job.attempt and (job.attempt.tag, job.attempt.runs) == copy.run
        return job if job and is_current and job.state is State.RUNNING else None

    async def _catch_up(self, id: JobId, stream: str, copy: _Copy) -> None:
        for _ in range(_MOST_PARTS):
            job = self._running(id, copy)
            data = await self._peek(job, _STREAMS[stream], copy.size) if job else None
            if job and data and (user := job.cluster.remote_user):
                await asyncio.to_thread(self._quota.take, user, len(data), len(data))
            # No await may come between this check and the write, or the stage-out could begin meanwhile.
            if not data or not (job := self._running(id, copy)):
                return
            if copy.path:
                self._append(job, copy.path, data)
            else:
                self._begin(job, stream, copy, data)
            copy.size += len(data)

    def _begin(self, job: Job, stream: str, copy: _Copy, data: bytes) -> None:
        """The file takes its name as any output does, so nothing that is there is lost."""
        places = Destinations(job, RunOutcome.STOPPED, self._store)
        path, label = places.chosen(launch.stream_destination(job, stream) or os.devnull), f"job-{job.id}"
        if str(path) == os.devnull:
            raise OSError(f"it goes to {path}")
        permitted = 0o775 & ~int(job.number(umask.ATTRIBUTE, OWN_UMASK))
        folder = OutputFolders(places, label, permitted).reach(Destination(path.parent))
        file = DraftFile(folder / f"{STAGING_PREFIX}{copy.run[0]}.{stream}", path.name, label, is_stream=True)
        try:
            file.draft.touch(0o666 & permitted | 0o600)
            file.draft.write_bytes(data)
            self._marks.add(file.draft, _mark(job))
            Installer(self._store, str(job.id), job.number(SNAPSHOT_TIME) or job.number("QDate")).install(
                [file]
            )
        finally:
            file.draft.unlink(missing_ok=True)
        if file.error:
            raise file.error
        copy.path = file.path

    def _append(self, job: Job, path: Path, data: bytes) -> None:
        if self._marks.get(path) != _mark(job):
            raise OSError(f"{path} has been changed")
        self._marks.remove(path)
        try:
            with open(path, "ab") as file:
                file.write(data)
        finally:
            self._marks.add(path, _mark(job))


def _mark(job: Job) -> ProvisionalMark:
    return ProvisionalMark(str(job.id), failed=True)


def _is_streamed(job: Job, stream: str) -> bool:
    if not (job.flag("StreamOut") or job.flag("StreamErr")) or launch.appends(job):  # which is one piece
        return False
    wanted = stream == "Out" if launch.joins_streams(job) else job.flag(f"Stream{stream}")
    return wanted and launch.stream_destination(job, stream) is not None
