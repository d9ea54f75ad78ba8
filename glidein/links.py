"""Ways to reach the manager. Each gives a byte stream.

Over a network the stream is TLS with the manager's own certificate as the only one trusted, so the
secret is told to nobody else, and nobody else can send work. A folder and a Unix socket are private
to the user by their permissions.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

from glidein import relay, wire

Streams = tuple[wire.Reader, wire.Writer]

FOLDER_WINDOW = 16
"""Files that one side may have written and the other not yet taken."""


async def connect(join: Mapping[str, Any], folder: str | None, link: str, seconds: float) -> Streams:
    """Raises OSError or asyncio.TimeoutError."""
    if link == "local":
        return await asyncio.open_unix_connection(join["socket"], limit=1 << 20)
    if link == "folder":
        stream = FolderStream(f"{folder}/pool/{join['glidein']}")
        return stream.reader, stream
    import ssl

    if link == "tunnel":
        relay.announce(f"{folder}/pool")
    context = ssl.create_default_context(cadata=join["certificate"])
    context.check_hostname = False
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    failure: Exception = OSError("the manager has not opened a tunnel")
    # All at once, because a firewall makes each wrong address cost the whole time.
    openings = [
        asyncio.ensure_future(asyncio.open_connection(*where, ssl=context, server_hostname="", limit=1 << 20))
        for where in (join["addresses"] if link == "tls" else relay.endpoints(f"{folder}/pool"))
    ]
    chosen = None
    try:
        for opening in asyncio.as_completed(openings, timeout=seconds):
            try:
                chosen = await opening
                return chosen
            except (OSError, asyncio.TimeoutError) as error:
                failure = error
        raise failure
    finally:
        for task in openings:
            if not (task.cancel() or task.cancelled() or task.exception() or task.result() is chosen):
                task.result()[1].close()


class FolderStream:
    """A stream as numbered files: ours in `up/`, the manager's in `down/`. The reader deletes each.

    A manager that has started afresh knows no stream, and says so with a new `down/manager.*`.
    """

    def __init__(self, folder: str) -> None:
        self.reader = asyncio.StreamReader()
        self._folder = folder
        self._name = os.urandom(8).hex()
        self._buffer = bytearray()
        self._written = self._taken = 0
        self._active = time.time()
        self._more = asyncio.Event()
        self._task = asyncio.ensure_future(self._exchange())

    def write(self, data: bytes) -> None:
        self._buffer += data
        self._more.set()

    async def drain(self) -> None:
        while len(self._buffer) > wire.PIECE and not self._task.done():
            await asyncio.sleep(0.05)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._taken:
                self._put()
            else:  # or a night with no manager would leave hundreds of greetings
                os.unlink(f"{self._folder}/up/{self._name}.0")
        self._task.cancel()
        self.reader.feed_eof()

    def _put(self) -> None:
        path = f"{self._folder}/up/{self._name}"
        if self._buffer and not os.path.exists(f"{path}.{self._written - FOLDER_WINDOW}"):
            with open(f"{path}.new", "wb") as file:
                file.write(self._buffer)
            os.replace(f"{path}.new", f"{path}.{self._written}")
            self._buffer.clear()
            self._written += 1
            self._active = time.time()

    async def _exchange(self) -> None:
        known: set[str] = set()
        with contextlib.suppress(OSError):
            while True:
                self._more.clear()
                self._put()
                # Over NFS, a listing shows a new file sooner than a look for a name that was missing.
                present = set(os.listdir(f"{self._folder}/down"))
                managers = {name for name in present if name.startswith("manager.")}
                if self._taken and managers - known:
                    break
                known |= managers
                while (name := f"{self._name}.{self._taken}") in present:
                    with open(f"{self._folder}/down/{name}", "rb") as file:
                        self.reader.feed_data(file.read())
                    os.unlink(f"{self._folder}/down/{name}")
                    self._taken, self._active = self._taken + 1, time.time()
                if f"{self._name}.end" in present:
                    os.unlink(f"{self._folder}/down/{self._name}.end")
                    break
                await asyncio.sleep(0.05)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._more.wait(), min((time.time() - self._active) / 10, 2))
        self.reader.feed_eof()
