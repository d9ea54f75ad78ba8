"""The sending side of a link, for both ends. Messages share frames, and overtake files."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator

from glidein import wire
from glidein.messages import Message

_BURST = 1 << 20


class Sender:
    def __init__(self, writer: wire.Writer) -> None:
        self._writer = writer
        self._messages: list[Message] = []
        self._streams: deque[Iterator[bytes]] = deque()
        self._last: list[bytes] = []
        self._more = asyncio.Event()
        self._sent = asyncio.Event()
        self._closed = False
        self._task = asyncio.ensure_future(self._pump())

    def send(self, message: Message, data: bytes = b"") -> None:
        if not self._messages:
            asyncio.get_running_loop().call_soon(self._flush)
        self._messages.append(message)
        if data or len(self._messages) >= 200:
            self._flush(data)

    def stream(self, frames: Iterator[bytes]) -> None:
        """Send these frames in order, as fast as the link takes them. Long streams take turns."""
        self._streams.append(frames)
        self._sent.clear()
        self._more.set()

    def conclude(self, frame: bytes) -> None:
        """Send this frame when all streams have ended."""
        self._last.append(frame)
        self.stream(iter(()))

    async def flushed(self) -> None:
        self._flush()
        if self._streams and not self._closed:
            await self._sent.wait()

    def close(self) -> None:
        if not self._closed:  # a TLS transport does not bear being closed twice, or written to afterwards
            self._closed = True
            self._task.cancel()
            self._sent.set()
            self._writer.close()

    def _flush(self, data: bytes = b"") -> None:
        if self._messages and not self._closed:
            self._writer.write(wire.pack(self._messages, data))
        self._messages = []

    async def _pump(self) -> None:
        with contextlib.closing(self), contextlib.suppress(OSError):
            while True:
                await self._more.wait()
                burst: list[bytes] = []
                size = 0
                while self._streams and size < _BURST:
                    frame = next(self._streams[0], None)
                    if frame is None:
                        self._streams.popleft()
                    else:
                        burst.append(frame)
                        size += len(frame)
                if not self._streams and self._last:
                    burst, self._last = burst + self._last, []
                self._streams.rotate(-1)
                self._flush()
                self._writer.write(b"".join(burst))
                if not self._streams:
                    self._more.clear()
                    self._sent.set()
                await self._writer.drain()
                await asyncio.sleep(0)
