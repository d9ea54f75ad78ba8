"""Who may use the page. Any user of this computer can reach its port, and so can any page in the browser.

There are no cookies, because a browser sends those of a host to all of its ports, and so to other users.
"""

from __future__ import annotations

import hashlib
import re
import secrets
import time
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from gridmanager.api.access import CALLER
from gridmanager.errors import Forbidden, Unproven
from gridmanager.intake.callers import Caller

CODE_SECONDS = 600
SIGN_IN_PATH = "/enter"
"""The page at this address takes a code from its fragment, and nothing else."""

_ALPHABET = "23456789ABCDEFGHJKLMNPQRSTUVWXYZ"
# With any port, because `ssh -L` may change it. Any other name may be DNS rebinding.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types graph",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Keys:
    """The one-time codes that `grid web` prints, and the secrets that browsers get in exchange.

    They last only as long as the listener, as open pages send their secrets to whoever has the port next.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._codes: dict[bytes, float] = {}
        self._secrets: set[bytes] = set()

    def new_code(self) -> str:
        groups = ["".join(secrets.choice(_ALPHABET) for _ in range(4)) for _ in range(4)]
        self._codes[_digest("".join(groups))] = self._clock() + CODE_SECONDS
        return "-".join(groups)

    def redeem(self, code: str) -> str:
        if self._codes.pop(_digest(re.sub(r"[\s-]", "", code).upper()), 0) <= self._clock():
            raise Unproven("that code is wrong, used or too old; `grid web` gives a new one")
        self._secrets.add(_digest(secret := secrets.token_urlsafe(32)))
        return secret

    def check(self, secret: str) -> None:
        if _digest(secret) not in self._secrets:
            raise Unproven("run `grid web` to open this page")


KEYS = web.AppKey("keys", Keys)


@web.middleware
async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The page's files and the exchange of a code need no secret. All else does."""
    host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
    if not _LOOPBACK.fullmatch(host):
        raise Forbidden("the page answers only as 127.0.0.1 or localhost")
    foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
    if foreign and request.path == "/":  # another page's link must not choose a view or a constraint
        return web.Response(status=303, headers={"Location": SIGN_IN_PATH})
    if origin not in (None, f"http://{host}") or (foreign and request.path != SIGN_IN_PATH):
        raise Forbidden("other pages cannot use this one")
    if request.match_info.route.name not in ("file", "enter"):
        request.app[KEYS].check(_bearer(request))
        request[CALLER] = Caller.operator()
    return await handler(request)


async def enter(request: web.Request) -> web.Response:
    return web.json_response({"secret": request.app[KEYS].redeem(_bearer(request))})


async def confine(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _bearer(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _digest(text: str) -> bytes:
    """Looking up a digest takes no longer for a guess that is nearly right."""
    return hashlib.sha256(text.encode(errors="replace")).digest()
