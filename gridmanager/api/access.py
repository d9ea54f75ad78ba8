"""Who is calling: the operator, or a remote user."""

from __future__ import annotations

import socket
from collections import defaultdict

from aiohttp import web

from gridmanager.errors import UserError
from gridmanager.intake.callers import Caller
from gridmanager.remote.access import RemoteAccess
from gridmanager.remote.ratelimit import RateLimit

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


async def still_authorised(request: web.Request) -> bool:
    """Whether the caller's credential and line in the map file still hold, during a long reply."""
    try:
        return (await identify(request)).user == caller(request).user
    except UserError:
        return False


def rate_limit(request: web.Request) -> RateLimit:
    return request.app[RATE_LIMITS][caller(request).user]
