"""Reading a job's stdout and stderr, wherever they are."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from gahp.server import Failure
from glidein.peek import PEEK_BYTES
from gridmanager.api.base import MANAGER, one_job, selection
from gridmanager.api.bodies import BYTES
from gridmanager.api.routing import Json, Routes, record
from gridmanager.errors import UserError
from gridmanager.jobs import launch
from gridmanager.jobs.job import FINISHED, Job, State
from gridmanager.manager import Manager
from gridmanager.sandbox import streams

_ROUTE = "GET /v1/jobs/{id}/{stream:stdout|stderr}/{offset:[0-9]{1,18}}"
_Reader = Callable[[int], Awaitable[bytes | None]]
"""Gives the part at an offset. None if the attempt has ended meanwhile."""
_Peek = Callable[[Job, str, int], Awaitable[bytes | None]]

routes = Routes()


@routes.add(_ROUTE, record(data=bytes, kept=bool, settled=bool, starts=int), remote=True)
async def output(request: web.Request) -> Json:
    """The next part of stdout or stderr, also while the job runs."""
    job, manager = one_job(request, selection(request, [request.match_info["id"]])), request.app[MANAGER]
    is_kept, read = await _find(manager, job, request.match_info["stream"], manager.places.peek)
    if (part := await read(int(request.match_info["offset"])) if read else b"") is None:
        return await output(request)
    return {
        "data": base64.b64encode(part).decode(),
        "kept": is_kept,
        "settled": job.state in FINISHED or job.state is State.HELD,
        "starts": job.number("NumJobStarts"),
    }


@routes.add(f"{_ROUTE}/rest", remote=True, private=True)
async def rest(request: web.Request, *, starts: int) -> web.StreamResponse:
    """All from here on, as plain bytes, unless the job has started again. At any trouble it ends."""
    job, manager = one_job(request, selection(request, [request.match_info["id"]])), request.app[MANAGER]
    _, read = await _find(manager, job, request.match_info["stream"], manager.places.excerpt)
    await (response := web.StreamResponse(headers={"Content-Type": BYTES})).prepare(request)
    if read and job.number("NumJobStarts") == starts:
        coming = asyncio.ensure_future(read(offset := int(request.match_info["offset"])))
        try:
            with contextlib.suppress(UserError, Failure, OSError):
                while (part := await coming) and _is_same_start(manager, job):
                    if is_long := len(part) >= PEEK_BYTES:
                        coming = asyncio.ensure_future(read(offset := offset + len(part)))
                    for start in range(0, len(part), PEEK_BYTES):
                        await response.write(memoryview(part)[start : start + PEEK_BYTES])
                    if not is_long:
                        break
        finally:
            if not (coming.cancel() or coming.cancelled()):
                coming.exception()  # nobody is left to hear of it
    return response


def _is_same_start(manager: Manager, job: Job) -> bool:
    return (manager.queue.get(job.id) or job).number("NumJobStarts") == job.number("NumJobStarts")


async def _find(manager: Manager, job: Job, stream: str, peek: _Peek) -> tuple[bool, _Reader | None]:
    """Whether the stream is kept at all, and how to read what there is of it."""
    name = "Out" if stream == "stdout" else "Err"
    path = launch.stream_destination(job, name)
    if name == "Err" and launch.joins_streams(job):
        return path is not None, None
    if path is None:
        itself = streams.in_place(job, name) if job.number("NumJobStarts") else None
        if itself and os.path.isfile(itself):
            return True, partial(_read, streams.StoredStream(itself))
        return False, None
    if job.attempt and job.attempt.runs:
        return True, partial(peek, job, stream)
    if not (job.number("NumJobCompletions") or job.text(streams.RECORDS[name])):
        return True, None
    if own := await asyncio.to_thread(streams.find, job, name, manager.store):
        return True, partial(_read, own)
    if path.startswith(f"{manager.home.spool}/") and not os.path.exists(path):
        raise UserError(f"the output of {job.id} was shown when it ran, and is not kept")
    raise UserError(f"cannot read the {stream} of {job.id}: {path} has been changed, moved or deleted")


async def _read(stream: streams.StoredStream, offset: int) -> bytes:
    try:
        return await asyncio.to_thread(stream.read, offset)
    except OSError as error:
        raise UserError(f"cannot read {stream.path}: {error.strerror}") from None
