"""Starts and stops the page's listener for `grid web`. Until then none of it is even imported."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Annotated

from aiohttp import web
from msgspec import Meta

from gridmanager.api.routing import Json, Routes

if TYPE_CHECKING:
    from gridmanager.web.listener import WebListener


class WebService:
    def __init__(self) -> None:
        self._listener: WebListener | None = None
        self._changing = asyncio.Lock()

    async def invite(self, request: web.Request, *, port: Annotated[int, Meta(ge=0, le=65535)] = 0) -> Json:
        """Listen, if we do not yet or not on this port, and give out a code."""
        from gridmanager.web.listener import WebListener

        async with self._changing:
            if self._listener is None or port not in (0, self._listener.port):
                fresh = await WebListener.open(request.app, port)
                await self.close(request.app)
                self._listener = fresh
            return {"port": self._listener.port, "code": self._listener.keys.new_code()}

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
