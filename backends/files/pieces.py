"""Copies files from a site to this computer, in pieces that keep the link busy."""

from __future__ import annotations

import asyncio
import shlex
from collections import deque
from collections.abc import Callable
from pathlib import Path

from backends.errors import writing_in
from backends.files.folder import Folder, Range
from backends.files.upload import Progress
from backends.shell.connection import MAX_TRANSFERS
from gahp.messages import Code
from gahp.server import Failure
from glidein.backoff import backoff
from glidein.durable import sync
from glidein.status import summary

_LONG = 8 << 20


class Copier:
    def __init__(self, folder: Folder, progress: Progress, grace: float) -> None:
        """`grace` is for how many seconds a file may seem shorter than it is."""
        self._folder = folder
        self._progress = progress
        self._grace = grace
        self._waiting: deque[tuple[Range, asyncio.Future[bytes]]] = deque()
        self._reader: asyncio.Task[None] | None = None

    async def copy(
        self, path: str, size: int, target: Path, name: str, watch: Callable[[bytes], None] | None = None
    ) -> None:
        """Append a file at the site to one at home. `watch` sees each piece in turn, in a thread.

        The next pieces travel while one is written. A file that is to stay goes to the disk meanwhile, so
        that the stage-out has little left to wait for.
        """
        label, done, asked = f"fetching {name}", 0, 0
        pieces: deque[asyncio.Task[bytes]] = deque()
        flushing: asyncio.Task[None] | None = None
        try:
            while done < size:
                while asked < size and len(pieces) <= MAX_TRANSFERS:
                    length = min(size - asked, self._folder.connection.piece)
                    pieces.append(asyncio.create_task(self._piece(path, asked, length, size, name)))
                    asked += length
                data = await pieces.popleft()
                await asyncio.to_thread(append, target, data, watch)
                done += len(data)
                if size > _LONG:
                    self._progress[label] = (done, size)
                    if target.name != "pack.tar" and (flushing is None or flushing.done()):
                        await (flushing or asyncio.sleep(0))
                        flushing = asyncio.create_task(asyncio.to_thread(_flush, target))
            await (flushing or asyncio.sleep(0))  # the system reports a failed write only once
        finally:
            self._progress.pop(label, None)
            for task in filter(None, [*pieces, flushing]):
                if not (task.cancel() or task.cancelled()):
                    task.exception()  # it met the same fault as the one that was reported

    async def _piece(self, path: str, start: int, length: int, size: int, name: str) -> bytes:
        loop = asyncio.get_running_loop()
        data, misses, patience = b"", 0, loop.time() + self._grace
        while len(data) < length:
            done = start + len(data)
            if more := await self.read((path, done, min(length - len(data), self._folder.connection.piece))):
                data, patience = data + more, loop.time() + self._grace
            elif loop.time() < patience:  # NFS can show the exit record before the outputs
                await asyncio.sleep(backoff(misses := misses + 1, 0.1, 5))
            else:
                word = shlex.quote(path)  # a file that is there, and cannot be read, was not purged
                trial = await self._folder.run(f"[ ! -e {word} ] || tail -c +{done + 1} {word} | head -c 1")
                if trial.errors.strip():
                    raise Failure(f"the site cannot read {name}: {summary(trial.errors)}")
                raise Failure(f"the site shows only {done} of the {size} bytes of {name}", Code.PURGED)
        return data

    async def read(self, part: Range) -> bytes:
        """Small reads that are asked for while a request runs share the next request."""
        if 2 * part[2] > self._folder.connection.piece:
            return (await self._folder.read([part], transfer=True))[0]
        result: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting.append((part, result))
        if self._reader is None or self._reader.done():
            self._reader = asyncio.create_task(self._read_waiting())
        return await result

    async def _read_waiting(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft()]
            room = self._folder.connection.piece - taken[0][0][2]
            while self._waiting and len(taken) < 500 and (room := room - self._waiting[0][0][2]) >= 0:
                taken.append(self._waiting.popleft())
            try:
                contents = await self._folder.read([part for part, _ in taken], transfer=True)
                for (_, result), content in zip(taken, contents, strict=True):
                    if not result.done():
                        result.set_result(content)
            except Exception as error:
                for _, result in taken:
                    if not result.done():
                        result.set_exception(error)


def append(path: Path, data: bytes, watch: Callable[[bytes], None] | None = None) -> None:
    with writing_in(path.parent.parent.parent), path.open("ab") as file:
        file.write(data)
        if watch:
            watch(data)


def _flush(path: Path) -> None:
    with writing_in(path.parent.parent.parent):
        sync(path)
