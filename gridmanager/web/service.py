"""Starts and stops the page's listener for `grid web`. The listener is imported only then."""

from __future__ import annotations

import asyncio
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from gridmanager.api.loopback import Port
from gridmanager.api.routing import Json, Routes
from gridmanager.web.authentication import Keys


class WebService:
    def __init__(self) -> None:
        self._listener: Port | None = None
        self._keys = Keys()
        self._changing = asyncio.Lock()

    async def invite(self, request: web.Request, *, port: Annotated[int, Meta(ge=0, le=65535)] = 0) -> Json:
        """Listen, if we do not yet or not on this port, and give out a code."""
        from gridmanager.web.listener import listen

        async with self._changing:
            if self._listener is None or port not in (0, self._listener.number):
                fresh = await listen(request.app, keys := Keys(), port)
                await self.close(request.app)
                self._listener, self._keys = fresh, keys
            return {"port": self._listener.number, "code": self._keys.new_code()}

    async def stop(self, request: web.Request) -> Json:
        async with self._changing:
            stopped = self._listener is not None
            await self.close(request.app)
        return {"stopped": stopped}

    async def close(self, app: web.Application) -> None:
        listener, self._listener = self._listener, None
        if listener:
            await listener.close()


def install(app: web.Application) -> None:
    service, routes = WebService(), Routes()
    routes.add("POST /v1/web", private=True)(service.invite)
    routes.add("DELETE /v1/web", private=True)(service.stop)
    app.add_routes(routes)
    app.on_shutdown.append(service.close)
