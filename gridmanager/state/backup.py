"""Keeps a recent copy of an SQLite queue, from which `grid database recover` starts."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import shutil
import time

from glidein.durable import replacing, sync, sync_folders
from gridmanager.errors import Damaged, StorageError
from gridmanager.home import Home
from gridmanager.queue.queue import Queue
from gridmanager.queue.sqlitefile import copy_from, verify_file

log = logging.getLogger(__name__)

SHORTEST_PAUSE = 10
SHARE = 0.005
"""Of the time, at most. A large queue is copied less often."""
AT_STOP_BYTES = 256 << 20
"""A larger queue is not copied once more when its manager stops."""


class Backups:
    def __init__(self, home: Home, queue: Queue) -> None:
        self._home = home
        self._queue = queue
        self._serial: int | None = None
        self._taking: asyncio.Task[None] | None = None
        for draft in home.backup.parent.glob(".grid-*"):
            draft.unlink(missing_ok=True)

    async def run(self) -> None:
        """Raises Damaged, having left the last good copy as it is."""
        pause = SHORTEST_PAUSE if self._home.backup.exists() else 1.0
        while True:
            await asyncio.sleep(pause)
            start = time.monotonic()
            await self.take()
            pause = max(SHORTEST_PAUSE, (time.monotonic() - start) / SHARE)

    async def finish(self) -> None:
        if self._taking:
            await asyncio.wait([self._taking])
        with contextlib.suppress(StorageError):
            self._queue.timeline.check()
            if self._queue.store.database.size < AT_STOP_BYTES:
                await self.take()

    async def take(self) -> None:
        self._queue.timeline.check()
        if self._serial != self._queue.timeline.head.serial and not self._queue.timeline.halted:
            self._taking = asyncio.create_task(self._take())
            await asyncio.shield(self._taking)  # its thread cannot be cancelled

    async def _take(self) -> None:
        database, path, serial = (
            self._queue.store.database,
            self._home.backup,
            self._queue.timeline.head.serial,
        )
        try:
            if shutil.disk_usage(self._home.state).free < 2 * database.size + (16 << 20):
                raise OSError(0, "it would leave too little room")
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with replacing(path) as draft:
                with database.frozen() as descriptor:
                    await asyncio.to_thread(copy_from, descriptor, draft)
                if fault := await asyncio.to_thread(verify_file, draft, serial):
                    raise Damaged(f"{database.name} is damaged: {fault}")
                await asyncio.to_thread(sync, draft)
            await asyncio.to_thread(sync_folders, [path.parent])
        except OSError as error:
            log.warning("cannot write %s: %s", path, error.strerror)
        self._serial = serial
