"""The pool's part of a site's folder, reached through the site's helper.

pool/tunnel                  where the relay on the login node listens
pool/nodes/                  a file for each compute node that the relay is to admit, named by its addresses
pool/GLIDEIN/up, down        the folder link: each stream is a series of numbered files
pool/GLIDEIN/results         see `saved`
"""

from __future__ import annotations

import asyncio
import base64
import re
import secrets
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence

from glidein import wire
from glidein.links import FOLDER_WINDOW
from gridmanager.pool.listener import Serve
from gridmanager.pool.saved import saved_results
from gridmanager.sites.driver import Driver
from gridmanager.tasks import Tasks

_PIECE = 4 << 20
_STREAM_FILE = re.compile(r"pool/(\w+)/up/([0-9a-f]{16})\.([0-9]{1,12})", re.A)


class _Stream:
    """The manager's end of a folder link."""

    def __init__(self, poke: Callable[[], None]) -> None:
        self.reader = asyncio.StreamReader()
        self.outgoing = bytearray()
        self.taken = self.written = 0
        self.closed = False
        self._poke = poke
        self.emptied = asyncio.Event()

    def write(self, data: bytes) -> None:
        self.outgoing += data
        self._poke()

    async def drain(self) -> None:
        while len(self.outgoing) > _PIECE and not self.closed:
            self.emptied.clear()
            await self.emptied.wait()

    def close(self) -> None:
        self.closed = True
        self.reader.feed_eof()
        self.emptied.set()
        self._poke()


class FolderLink:
    """Its methods raise Failure if the site does not answer."""

    def __init__(self, driver: Driver, serve: Serve, tasks: Tasks) -> None:
        self.wake = asyncio.Event()
        self.streams: dict[tuple[str, str], _Stream] = {}
        self._driver = driver
        self._serve = serve
        self._tasks = tasks
        self._read: list[str] = []
        self._greeted: set[str] = set()
        self._present: Mapping[str, int] = {}

    async def exchange(self, glideins: Collection[str]) -> bool:
        """Write the streams' outgoing data at the site, and read what has come. Returns whether any moved."""
        new = set(glideins) - self._greeted
        outgoing = {
            f"pool/{name}/down/manager.{secrets.token_hex(4)}": b"" for name in new
        } | self._outgoing()
        folders = [f"pool/{name}/{side}" for name in glideins for side in ("up", "down")]
        try:
            self._present = await self._files(write=outgoing, remove=self._read, folders=folders)
            self._read = []
            self._greeted |= new
            return await self._take_files() or bool(outgoing)
        except BaseException:
            # Whether the files were written is unknown, so these streams end and the startds begin new ones.
            for stream in self.streams.values():
                stream.outgoing.clear()
                stream.close()
            raise

    async def results(self, glidein: str) -> AsyncIterator[tuple[str, wire.Reader]]:
        return saved_results(await self._files(folders=[f"pool/{glidein}/results"]), self._ranges)

    async def remove(self, *paths: str) -> None:
        await self._files(remove=paths)

    def _outgoing(self) -> dict[str, bytes]:
        files = {}
        for (glidein, name), stream in list(self.streams.items()):
            stem = f"pool/{glidein}/down/{name}"
            if stream.outgoing and f"{stem}.{stream.written - FOLDER_WINDOW}" not in self._present:
                files[f"{stem}.{stream.written}"] = bytes(stream.outgoing[:_PIECE])
                del stream.outgoing[:_PIECE]
                stream.written += 1
                stream.emptied.set()
            elif stream.closed:
                files[f"{stem}.end"] = b""
                del self.streams[glidein, name]
        return files

    async def _take_files(self) -> bool:
        files = sorted(
            (m[1], m[2], int(m[3]), m[0]) for path in self._present if (m := _STREAM_FILE.fullmatch(path))
        )
        due, room = [], 8 * _PIECE
        expected = {key: stream.taken for key, stream in self.streams.items()}
        for glidein, name, number, path in files:
            if (key := (glidein, name)) not in self.streams:
                stream = self.streams[key] = _Stream(self.wake.set)
                expected[key] = 0
                if number == 0:
                    self._tasks.start(self._serve(stream.reader, stream))
                else:  # it began with an earlier manager
                    stream.close()
            if self.streams[key].closed or self._present[path] > 2 * wire.MAX_FRAME:
                self.streams[key].close()
                self._read.append(path)
            elif number == expected[key] and room > 0:
                expected[key] += 1
                room -= self._present[path]
                due.append((self.streams[key], path))
        for (stream, path), data in zip(
            due, await self._ranges([(p, 0, self._present[p]) for _, p in due]), strict=True
        ):
            if len(data) != self._present[path]:
                stream.close()
            elif not stream.closed:
                stream.reader.feed_data(data)
                stream.taken += 1
            self._read.append(path)
        return bool(self._read)

    async def _files(
        self,
        write: Mapping[str, bytes] | None = None,
        remove: Sequence[str] = (),
        folders: Sequence[str] = (),
    ) -> dict[str, int]:
        encoded = {path: base64.b64encode(data).decode() for path, data in (write or {}).items()}
        sizes: dict[str, int] = await self._driver.call(
            "FILES", write=encoded, remove=remove, folders=folders
        )
        return sizes

    async def _ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        return list(map(base64.b64decode, await self._driver.call("READ", ranges=ranges))) if ranges else []
