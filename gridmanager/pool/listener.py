"""Where links arrive: a private socket for this computer, one for tunnels, and a TLS port if needed."""

from __future__ import annotations

import asyncio
import asyncio.sslproto
import errno
import socket
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import psutil

from glidein import wire
from gridmanager.config.pool import PoolConfig
from gridmanager.errors import UserError
from gridmanager.pool.identity import PoolKey
from gridmanager.queue.queue import Queue
from gridmanager.tasks import Tasks

Serve = Callable[[wire.Reader, wire.Writer], Coroutine[Any, Any, None]]

# asyncio gives each TLS connection a buffer of 256 KiB, which would be most of a large pool's memory.
asyncio.sslproto.SSLProtocol.max_size = 64 << 10


class LinkListener:
    def __init__(self, queue: Queue, sockets: Path, identity: PoolKey, serve: Serve, tasks: Tasks) -> None:
        self.paths = {"local": sockets / "pool.sock", "tunnel": sockets / "tunnel.sock"}
        self._queue = queue
        self._identity = identity
        self._servers: dict[str, asyncio.Server] = {}
        self._opening = asyncio.Lock()
        self._serve = serve
        self._tasks = tasks

    async def open(self, link: str, config: PoolConfig) -> None:
        async with self._opening:
            if link in self._servers or link == "folder":
                return
            tls = None if link == "local" else self._identity.tls
            if path := self.paths.get(link):
                path.unlink(missing_ok=True)
                self._servers[link] = await asyncio.start_unix_server(
                    self._accept, path, ssl=tls, backlog=1024
                )
                return
            # Glide-ins that are out there know the port, so it stays the same.
            port = config.port or self._queue.recall("pool_port", 0)
            try:
                server = await asyncio.start_server(self._accept, config.listen, port, ssl=tls, backlog=1024)
            except OSError as error:
                cause = "the port is taken" if error.errno == errno.EADDRINUSE else error.strerror
                raise UserError(
                    f"cannot listen on {config.listen}:{port}: {cause}; see [pool] in the manual"
                ) from None
            self._servers[link] = server
            self._queue.remember("pool_port", server.sockets[0].getsockname()[1])

    def addresses(self, config: PoolConfig) -> list[tuple[str, int]]:
        """Where a startd may find the TLS port."""
        if config.address or config.listen != "0.0.0.0":
            hosts = [config.address or config.listen]
        else:
            own = (address for interface in psutil.net_if_addrs().values() for address in interface)
            hosts = [socket.gethostname(), *(a.address for a in own if a.family == socket.AF_INET)]
        return [(host, self._queue.recall("pool_port")) for host in hosts]

    def close(self, *links: str) -> None:
        for link in links or list(self._servers):
            if server := self._servers.pop(link, None):
                server.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.start(self._serve(reader, writer))
