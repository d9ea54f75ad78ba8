"""What ARC and Globus share: a login by proxy, and HTTP over a checked channel."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import http.client
import io
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, TypeVar

from credentials import files, status
from credentials.channel import Channel
from credentials.errors import CredentialError, Unreachable, Untrusted
from credentials.keys import Credential
from credentials.tokens import Token
from gahp.messages import Code
from gahp.server import Failure

PIECE = 1 << 16

_P = ParamSpec("_P")
_T = TypeVar("_T")


async def in_thread(step: Callable[_P, _T], *arguments: _P.args, **keywords: _P.kwargs) -> _T:
    """Run a blocking exchange with a server in a thread, and turn its errors into Failures."""
    try:
        return await asyncio.to_thread(step, *arguments, **keywords)
    except Unreachable as error:
        raise Failure(str(error), Code.UNREACHABLE) from None
    except Untrusted as error:
        raise Failure(str(error), Code.UNTRUSTED) from None
    except CredentialError as error:
        raise Failure(str(error), Code.DENIED) from None


def login(path: Path | None) -> Credential | Token:
    assert path is not None
    return _parsed(files.read(path), path)


def proxy(path: Path | None) -> Credential:
    if isinstance(held := login(path), Token):
        raise CredentialError(f"{path} is a token, and Globus takes only a proxy; run `grid proxy init`")
    return held


@functools.lru_cache(maxsize=1)
def _parsed(data: bytes, path: Path) -> Credential | Token:
    """It is cached, because checking a private key takes longer than a whole request."""
    return status.parse(data, path)


class GsiConnection:
    """HTTP on a channel. `http.client` reads the replies, for which it needs only `makefile`."""

    def __init__(self, channel: Channel) -> None:
        self.peer = channel.peer
        self.channel = channel
        self.reader = channel.reader
        channel.streaming = True

    def makefile(self, mode: str) -> GsiConnection:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.reader, name)

    def close(self) -> None:
        """`http.client` calls this after a reply, but the channel must stay open."""

    def send(self, first_line: str, headers: Mapping[str, object], body: bytes | BinaryIO = b"") -> None:
        lines = [first_line, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        head = "\r\n".join(lines).encode()
        if isinstance(body, bytes):
            self.channel.send(head + body)
        else:
            self.channel.send(head)
            while piece := body.read(PIECE):
                self.channel.pour(piece)

    @contextlib.contextmanager
    def reply(self) -> Iterator[http.client.HTTPResponse]:
        response = http.client.HTTPResponse(self)  # type: ignore[arg-type]
        try:
            response.begin()
            yield response
        except (http.client.RemoteDisconnected, http.client.IncompleteRead):
            raise self.channel.hung_up() from None
        except (http.client.HTTPException, ValueError):
            raise Failure(f"{self.peer} does not answer in HTTP", Code.UNREACHABLE) from None


def copy(response: http.client.HTTPResponse, target: BinaryIO, most: int | None = None) -> None:
    """Copy a body, or only its beginning. `read` alone would let one that was cut short pass."""
    while most != 0 and (piece := response.read(PIECE if most is None else min(PIECE, most))):
        target.write(piece)
        most = None if most is None else most - len(piece)
    if most != 0 and response.length:
        raise http.client.IncompleteRead(b"")


def body(response: http.client.HTTPResponse, most: int) -> bytes:
    copy(response, data := io.BytesIO(), most)
    return data.getvalue()
