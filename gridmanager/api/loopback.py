"""Serving HTTP on loopback, which every user of a login node can reach."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import dataclass
from typing import Self, cast

from aiohttp import web

ADDRESS = "127.0.0.1"
MOST_CONNECTIONS = 200
"""A limit, so that other users of the computer cannot use up the manager's file descriptors."""


@dataclass
class Port:
    number: int
    _runner: web.AppRunner
    _server: asyncio.Server

    @classmethod
    async def open(cls, app: web.Application, number: int) -> Self:
        """Raises OSError."""
        # aiohttp would log malformed requests, which anyone can send, and which may hold a secret.
        muted = logging.Logger(__name__, logging.CRITICAL + 1)
        runner = web.AppRunner(app, access_log=None, logger=muted, shutdown_timeout=0.1, keepalive_timeout=60)
        await runner.setup()

        def connection() -> asyncio.Protocol:
            assert runner.server
            return runner.server() if len(runner.server.connections) < MOST_CONNECTIONS else _Refusal()

        try:
            server = await asyncio.get_running_loop().create_server(connection, ADDRESS, number)
        except OSError:
            await runner.cleanup()
            raise
        return cls(server.sockets[0].getsockname()[1], runner, server)

    async def close(self) -> None:
        self._server.close()
        await self._runner.cleanup()


class _Refusal(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).abort()
