"""Files to and from a cluster's spool. Before the commit, the transaction's key says which spool is meant."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import hashlib
import itertools
import os
import re
from collections.abc import AsyncIterator, Iterator

from aiohttp import web

from gridmanager.api.access import caller, for_remote
from gridmanager.api.base import (
    MANAGER,
    TRANSACTIONS,
    parameters,
    send_lines,
    start_lines,
    whole,
    whole_number,
)
from gridmanager.errors import UserError
from gridmanager.intake.transactions import Ended
from gridmanager.jobs.job import JobId
from gridmanager.sandbox.spools import BLOCK, SpoolFolder, SpoolUpload, check_name

MAX_PART = 4 << 20

routes = web.RouteTableDef()


@routes.get("/v1/spools/{cluster}")
@for_remote
async def listing(request: web.Request) -> web.StreamResponse:
    given = parameters(request, "transaction")
    entries = _spool(request, given["transaction"]).entries()
    response = await start_lines(request)
    while some := await asyncio.to_thread(lambda: list(itertools.islice(entries, 1000))):
        await send_lines(response, some)
    await response.write_eof()
    return response


@routes.delete("/v1/spools/{cluster}")
@for_remote
async def remove(request: web.Request) -> web.Response:
    manager, (user, cluster) = request.app[MANAGER], _place(request, None)
    async with manager.spools.locks[user]:
        if cluster in manager.queue.counters.clusters:
            raise web.HTTPConflict(
                text=f"cluster {cluster} has jobs that are not finished; remove them first"
            )
        await manager.spools.discard(user, cluster)
    return web.json_response({})


@routes.get("/v1/spools/{cluster}/entry")
@for_remote
async def entry(request: web.Request) -> web.Response:
    given = parameters(request, "transaction", "name")
    spool, name = _spool(request, given["transaction"]), given["name"] or ""
    with _explaining(name):
        return web.json_response(await asyncio.to_thread(spool.entry, name))


@routes.get("/v1/spools/{cluster}/file")
@for_remote
async def download(request: web.Request) -> web.StreamResponse:
    given = parameters(request, "transaction", "name", "version", "offset")
    spool, name = _spool(request, given["transaction"]), given["name"] or ""
    offset = whole_number(given, "offset") or 0
    with _explaining(name):
        file = await asyncio.to_thread(spool.open, name, given["version"])
    with file:
        response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
        response.content_length = left = max(os.fstat(file.fileno()).st_size - offset, 0)
        await response.prepare(request)
        while left and (data := await asyncio.to_thread(os.pread, file.fileno(), min(left, 1 << 20), offset)):
            await response.write(data)
            offset, left = offset + len(data), left - len(data)
    if left:  # it was cut short under us, which only the end of the connection can now say
        response.force_close()
    return response


@routes.put("/v1/spools/{cluster}/file")
@for_remote
async def upload(request: web.Request) -> web.Response:
    given = parameters(request, "transaction", "name", "size", "sha256", "offset", "executable")
    name, size, offset = given["name"] or "", whole_number(given, "size"), whole_number(given, "offset") or 0
    check_name(name)
    _place(request, given["transaction"])
    data = await whole(request, MAX_PART)
    if size is None and not offset:
        size, given["sha256"] = len(data), given["sha256"] or hashlib.sha256(data).hexdigest()
    if size is None or not re.fullmatch("[0-9a-f]{64}", sha256 := given["sha256"] or ""):
        raise UserError("a file that comes in parts needs its size, and its sha256 in lower-case hexadecimal")
    file = SpoolUpload(name, size, sha256, bool(whole_number(given, "executable")))
    async with _changing(request, given["transaction"], name, len(data), size - offset) as spool:
        received = await asyncio.to_thread(spool.receive, file, offset, data)
    return web.json_response(
        {"received": size if received is None else received, "complete": received is None}
    )


@routes.put("/v1/spools/{cluster}/folder")
@for_remote
async def make_folder(request: web.Request) -> web.Response:
    given = parameters(request, "transaction", "name")
    check_name(name := given["name"] or "")
    async with _changing(request, given["transaction"], name, BLOCK, BLOCK) as spool:
        await asyncio.to_thread(spool.make_folder, name)
    return web.json_response({})


def _place(request: web.Request, key: str | None) -> tuple[str | None, int]:
    """The user and cluster of a spool that the caller may use."""
    who, cluster = caller(request), whole_number(request.match_info, "cluster") or 0
    if key is not None and not request.app[MANAGER].submissions.find(key, who):
        if request.app[TRANSACTIONS].use(who, key).cluster != cluster:
            raise Ended
        return who.remote_user, cluster
    job = request.app[MANAGER].queue.get(JobId(cluster, 0))
    if job is None or not who.owns(job):
        raise web.HTTPNotFound(text=f"there is no cluster {cluster}")
    return job.cluster.remote_user, cluster


def _spool(request: web.Request, key: str | None) -> SpoolFolder:
    return request.app[MANAGER].spools.of(*_place(request, key))


@contextlib.asynccontextmanager
async def _changing(
    request: web.Request, key: str | None, name: str, now: int, in_all: int
) -> AsyncIterator[SpoolFolder]:
    spools, transactions, who = request.app[MANAGER].spools, request.app[TRANSACTIONS], caller(request)
    user, cluster = _place(request, key)
    async with spools.locks[user]:
        _place(request, key)  # it may have been rolled back meanwhile
        with _explaining(name):
            if key and (transaction := transactions.find(who, key)):
                transactions.note(transaction)
            if who.grants:
                await spools.make_room(who.user, who.grants.max_spool, now + BLOCK * name.count("/"), in_all)
            yield spools.of(user, cluster)


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise web.HTTPNotFound(text=f"there is no {name!r} in the spool") from None
    except UnicodeError:
        raise UserError(f"{name!r} cannot be the name of a file") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise web.HTTPInsufficientStorage(text=f"cannot keep {name!r}: {error.strerror}") from None
        raise UserError(f"{name!r}: {error.strerror}") from None
