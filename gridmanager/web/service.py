"""Starts and stops the page's listener for `grid web`. Until then none of it is even imported."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from aiohttp import web

from gridmanager.api.access import private
from gridmanager.api.base import body
from gridmanager.errors import UserError

if TYPE_CHECKING:
    from gridmanager.web.listener import WebListener


class WebService:
    def __init__(self) -> None:
        self._listener: WebListener | None = None
        self._changing = asyncio.Lock()

    @private
    async def invite(self, request: web.Request) -> web.Response:
        """Listen, if we do not yet or not on this port, and give out a code."""
        from gridmanager.web.listener import WebListener

        if not 0 <= (port := (await body(request, {"port": int}))["port"] or 0) < 1 << 16:
            raise UserError("the port must be from 1 to 65535")
        async with self._changing:
            if self._listener is None or port not in (0, self._listener.port):
                fresh = await WebListener.open(request.app, port)
                await self.close(request.app)
                self._listener = fresh
            return web.json_response({"port": self._listener.port, "code": self._listener.keys.new_code()})

    @private
    async def stop(self, request: web.Request) -> web.Response:
        async with self._changing:
            stopped = self._listener is not None
            await self.close(request.app)
        return web.json_response({"stopped": stopped})

    async def close(self, app: web.Application) -> None:
        listener, self._listener = self._listener, None
        if listener:
            await listener.close()


def install(app: web.Application) -> None:
    service = WebService()
    app.add_routes([web.post("/v1/web", service.invite), web.delete("/v1/web", service.stop)])
    app.on_shutdown.append(service.close)
