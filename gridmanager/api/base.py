"""What every handler needs: the manager, a checked request, and streamed replies."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import web

from gridmanager.api.access import caller, rate_limit
from gridmanager.errors import StorageError, UserError
from gridmanager.intake.cost import BoundedConstraint
from gridmanager.intake.transactions import Transactions
from gridmanager.jobs.job import JobId
from gridmanager.manager import Manager
from gridmanager.queue.database import encode
from gridmanager.queue.selection import Selection

MANAGER = web.AppKey("manager", Manager)
STOPPING = web.AppKey("stopping", asyncio.Event)
LINES = web.RequestKey("lines", web.StreamResponse)
"""A reply that has begun. An error after that can only be its last line."""
TRANSACTIONS = web.AppKey("transactions", Transactions)

MAX_REQUEST = 16 << 20
"""Of any request but a submit or a file."""
MAX_REMOTE = 1 << 20
MAX_REMOTE_AD = 256 << 10
MAX_REMOTE_SUBMIT = 64 << 20
REPLY_PART = 1 << 20
"""About as much of a reply as is held at a time. Each of a thousand jobs may repeat a long shared ad."""
SILENT_SECONDS = 120
MOST_REMOTE_IDS = 10_000
MOST_ON_A_PAGE = 1000
MOST_ATTRIBUTES = 200

SELECTION = {"ids": list, "constraint": str}
_NO_JOB = Selection(jobs=frozenset({JobId(0, 0)}))
PAGING = {"after": str, "limit": int, "attributes": list}


async def body(request: web.Request, fields: Mapping[str, type | tuple[type, ...]]) -> dict[str, Any]:
    """The request's JSON object. Any field may be null or absent, and is then None."""
    data = await whole(request, MAX_REMOTE if caller(request).remote else MAX_REQUEST)
    try:
        given = json.loads(data or b"{}")
    except (ValueError, RecursionError):
        raise UserError("the request is not JSON") from None
    if not isinstance(given, dict):
        raise UserError("the request must be a JSON object")
    for name, value in given.items():
        if name not in fields:
            raise UserError(f"unknown field {name!r}; this request takes {', '.join(fields)}")
        if value is not None and not isinstance(value, fields[name]):
            raise UserError(f"the field {name!r} has the wrong type")
        if isinstance(value, int) and value.bit_length() > 63:
            raise UserError(f"the field {name!r} is too large a number")
    return dict.fromkeys(fields) | given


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


def parameters(request: web.Request, *names: str) -> dict[str, str | None]:
    """Those of the URL. A file's name need not be UTF-8."""
    if not request.rel_url.raw_query_string:
        return dict.fromkeys(names)
    given = dict(
        parse_qsl(request.rel_url.raw_query_string, keep_blank_values=True, errors="surrogateescape")
    )
    if unknown := given.keys() - names:
        raise UserError(f"unknown parameter {min(unknown)!r}; this request takes {', '.join(names)}")
    return {name: given.get(name) for name in names}


def whole_number(given: Mapping[str, str | None], name: str) -> int | None:
    if (text := given[name]) is not None and not re.fullmatch(r"[0-9]{1,18}", text):
        raise UserError(f"{name} must be a whole number")
    return None if text is None else int(text)


def selection(request: web.Request, given: Mapping[str, Any]) -> Selection:
    """To a remote user, another's job is one that does not exist."""
    queue, who, text = request.app[MANAGER].queue, caller(request), given.get("constraint")
    ids = [str(id) for id in given["ids"] or ()]
    if who.remote and len(ids) > MOST_REMOTE_IDS:
        raise UserError(f"a request can name {MOST_REMOTE_IDS:,} jobs at most")
    with rate_limit(request).charging():
        if given.get("missing_ok") and ids and not (ids := [id for id in ids if _exists(request, id)]):
            return _NO_JOB
        if not who.remote:
            return Selection.parse(queue, ids, text)
        chosen = Selection.parse(queue, ids, owner=who.user)
        return (
            replace(chosen, constraint=BoundedConstraint(text, rate_limit(request).charge))
            if text
            else chosen
        )


def page_size(given: Mapping[str, Any]) -> int:
    if not 0 < (size := MOST_ON_A_PAGE if given["limit"] is None else given["limit"]) <= MOST_ON_A_PAGE:
        raise UserError(f"the limit of a page must be from 1 to {MOST_ON_A_PAGE:,}")
    return int(size)


def projected(ad: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """With only the `attributes` that were asked for, if any were."""
    if given["attributes"] is None:
        return ad
    if len(given["attributes"]) > MOST_ATTRIBUTES:
        raise UserError(f"ask for at most {MOST_ATTRIBUTES} attributes, or for all")
    wanted = {str(name).lower() for name in given["attributes"]}
    return {name: value for name, value in ad.items() if name.lower() in wanted}


def _exists(request: web.Request, id: str) -> bool:
    try:
        Selection.parse(request.app[MANAGER].queue, [id], owner=caller(request).remote_user)
    except StorageError:
        raise
    except UserError:
        return False
    return True


async def start_lines(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(request)
    request[LINES] = response
    return response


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
