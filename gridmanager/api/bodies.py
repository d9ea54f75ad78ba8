"""Reading a request's body within limits, and writing a reply of lines."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from aiohttp import web

from gridmanager.api.access import caller
from gridmanager.errors import UserError
from gridmanager.queue.database import encode

JSON, NDJSON, BYTES = "application/json", "application/x-ndjson", "application/octet-stream"
LINES = web.RequestKey("lines", web.StreamResponse)
"""A reply that has begun. An error after that can only be its last line."""

MAX_REQUEST = 16 << 20
"""The size limit of any request but a submit or a file."""
MAX_REMOTE = 1 << 20
MAX_REMOTE_AD = 256 << 10
MAX_REMOTE_SUBMIT = 64 << 20
REPLY_PART = 1 << 20
"""About as much of a reply as is held at a time. Each of a thousand jobs may repeat a long shared ad."""
SILENT_SECONDS = 120


async def whole(request: web.Request, most: int) -> bytes:
    if request.content.is_eof() and request.content.total_bytes <= most:  # as is usual
        return request.content.read_nowait()
    return b"".join([piece async for piece in pieces(request, most)])


async def pieces(request: web.Request, most: int | None) -> AsyncIterator[bytes]:
    """The body. One that says it is too long is refused unread."""
    size, declared = 0, request.content_length or 0
    while most is None or max(size, declared) <= most:
        try:
            async with asyncio.timeout(SILENT_SECONDS if caller(request).remote else None):
                piece = await request.content.readany()
        except TimeoutError:
            raise web.HTTPRequestTimeout(text="the rest of the request did not come") from None
        except web.RequestPayloadError:
            raise UserError("the request's body is damaged") from None
        if not piece:
            return
        size += len(piece)
        yield piece
    raise web.HTTPRequestEntityTooLarge(most, text=f"the request is longer than the limit of {most:,} bytes")


async def start_lines(request: web.Request) -> web.StreamResponse:
    """The request's reply of lines, which is begun if it has not been."""
    if LINES not in request:
        await (response := web.StreamResponse(headers={"Content-Type": NDJSON})).prepare(request)
        request[LINES] = response
    return request[LINES]


async def send_lines(response: web.StreamResponse, values: Iterable[Any]) -> None:
    texts = map(encode, values)
    while part := first_part(texts):
        await response.write("\n".join([*part, ""]).encode())


def first_part(texts: Iterator[str], most: int = REPLY_PART) -> list[str]:
    """Take texts until they are that long together."""
    part, size = [], 0
    while size < most and (text := next(texts, None)) is not None:
        part.append(text)
        size += len(text)
    return part
