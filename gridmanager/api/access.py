"""Who is calling. A route is for the operator alone unless it is marked with `for_remote`."""

from __future__ import annotations

import socket
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from gridmanager.errors import UserError
from gridmanager.intake.callers import Caller
from gridmanager.remote.access import RemoteAccess
from gridmanager.remote.ratelimit import RateLimit

Handler = TypeVar("Handler", bound=Callable[..., object])

CALLER = web.RequestKey("caller", Caller)
REMOTE_ACCESS = web.AppKey("remote_access", RemoteAccess)
RATE_LIMITS = web.AppKey("rate_limits", defaultdict[str, RateLimit])


def caller(request: web.Request) -> Caller:
    return request[CALLER]


async def identify(request: web.Request) -> Caller:
    """Only the operator can open the Unix socket. Whoever comes another way must show who they are."""
    if (channel := request.get_extra_info("socket")) is None:
        raise ConnectionResetError
    if channel.family == socket.AF_UNIX:
        return Caller.operator()
    tls = request.get_extra_info("ssl_object")
    return await request.app[REMOTE_ACCESS].caller(tls, request.headers.get("Authorization"))


async def still_welcome(request: web.Request) -> bool:
    """For a reply that may outlast its caller's credential, or their line in the map file."""
    try:
        return (await identify(request)).user == caller(request).user
    except UserError:
        return False


def rate_limit(request: web.Request) -> RateLimit:
    return request.app[RATE_LIMITS][caller(request).user]


def is_marked(handler: object, mark: str) -> bool:
    return getattr(handler, mark, False) is True


def for_remote(handler: Handler) -> Handler:
    """Open a route to remote users. Its handler must then keep each of them to what is theirs."""
    handler.__dict__["for_remote"] = True
    return handler


def private(handler: Handler) -> Handler:
    """Leave a route out of the public API, and so out of its description."""
    handler.__dict__["private"] = True
    return handler
