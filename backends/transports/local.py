"""This computer as a site: the manager runs on a login node, or there is no cluster at all."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os

from backends.transports.base import Ask, ShellChannel, Transport


class LocalTransport(Transport):
    def __init__(self) -> None:
        self._listeners: dict[str, asyncio.Server] = {}
        self._forwarding = asyncio.Lock()

    async def connect(self, ask: Ask | None) -> None:
        pass

    async def open(self) -> ShellChannel:
        """It finishes its request even if the helper is killed."""
        home, pipe = os.path.expanduser("~"), asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            "sh",
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
            cwd=home if os.access(home, os.X_OK) else "/",
            limit=1 << 20,
        )
        assert process.stdin is not None and process.stdout is not None
        stdin = process.stdin

        def close() -> None:
            stdin.close()
            with contextlib.suppress(ProcessLookupError):
                process.terminate()

        return ShellChannel(process.stdout.read, stdin.write, close)

    async def forward(self, path: str) -> int:
        async with self._forwarding:
            if path not in self._listeners:
                self._listeners[path] = await asyncio.start_server(
                    functools.partial(_join, path), "127.0.0.1", 0
                )
        port: int = self._listeners[path].sockets[0].getsockname()[1]
        return port

    async def close(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].close()


async def _join(path: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # Python 3.11 logs an error for a connection's task that ends by being cancelled.
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
        far_reader, far_writer = await asyncio.open_unix_connection(path)
        with contextlib.closing(far_writer):
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 18):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
