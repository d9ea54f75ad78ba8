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
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta

from gridmanager.api.access import caller
from gridmanager.api.base import MANAGER, TRANSACTIONS
from gridmanager.api.bodies import BYTES, whole
from gridmanager.api.routing import Fields, Json, Lines, Routes, noted, record
from gridmanager.errors import UserError
from gridmanager.intake.transactions import Ended
from gridmanager.jobs.job import JobId
from gridmanager.sandbox.spools import BLOCK, SpoolFolder, SpoolUpload, check_name

MAX_PART = 4 << 20
_FILE = record(
    "SpoolFile",
    name=str,
    size=int,
    folder=bool,
    executable=bool,
    uploaded=noted(bool, "Rather than made by a job"),
    version=noted(str, "It changes with the contents"),
)
_RECEIVED = record(received=noted(int, "The offset of the next part"), complete=bool)
_Bytes = Annotated[int, Meta(ge=0, lt=10**18)]

routes = Routes()


class SpoolQuery(Fields):
    transaction: Annotated[str | None, Meta(description="Its key, until it is committed")] = None


class EntryQuery(SpoolQuery):
    name: Annotated[str, Meta(description="A path inside the spool, such as data/a.txt")] = ""


@routes.add("GET /v1/spools/{cluster}", _FILE, remote=True)
async def listing(request: web.Request, query: SpoolQuery) -> Lines:
    """List a spool."""
    entries = _spool(request, query.transaction).entries()
    while some := await asyncio.to_thread(lambda: list(itertools.islice(entries, 1000))):
        yield some


@routes.add("DELETE /v1/spools/{cluster}", remote=True)
async def remove(request: web.Request) -> Json:
    """Delete the spool of a finished cluster."""
    manager, (user, cluster) = request.app[MANAGER], _place(request, None)
    async with manager.spools.locks[user]:
        if cluster in manager.queue.counters.clusters:
            raise web.HTTPConflict(
                text=f"cluster {cluster} has jobs that are not finished; remove them first"
            )
        await manager.spools.discard(user, cluster)
    return {}


@routes.add("GET /v1/spools/{cluster}/entry", _FILE, remote=True)
async def entry(request: web.Request, query: EntryQuery) -> Json:
    """Describe one file."""
    spool = _spool(request, query.transaction)
    with _explaining(query.name):
        return await asyncio.to_thread(spool.entry, query.name)


@routes.add("GET /v1/spools/{cluster}/file", bytes, remote=True)
async def download(
    request: web.Request, query: EntryQuery, *, offset: _Bytes = 0, version: str | None = None
) -> web.StreamResponse:
    """Download a file from an offset on, unless it is no longer that `version`."""
    spool = _spool(request, query.transaction)
    with _explaining(query.name):
        file = await asyncio.to_thread(spool.open, query.name, version)
    with file:
        response = web.StreamResponse(headers={"Content-Type": BYTES})
        response.content_length = left = max(os.fstat(file.fileno()).st_size - offset, 0)
        await response.prepare(request)
        while left and (data := await asyncio.to_thread(os.pread, file.fileno(), min(left, 1 << 20), offset)):
            await response.write(data)
            offset, left = offset + len(data), left - len(data)
    if left:  # it was cut short under us, which only the end of the connection can now say
        response.force_close()
    return response


@routes.add("PUT /v1/spools/{cluster}/file", _RECEIVED, upload=(BYTES, bytes), remote=True)
async def upload(
    request: web.Request,
    query: EntryQuery,
    *,
    offset: _Bytes = 0,
    size: _Bytes | None = None,
    sha256: str = "",
    executable: Literal[0, 1] = 0,
) -> Json:
    """Upload a file, or a part of at most 4 MiB.

    A part counts only if it starts where the last one ended. The size and checksum are those of the whole
    file, and one that comes in one request needs neither.
    """
    check_name(name := query.name)
    _place(request, query.transaction)
    data = await whole(request, MAX_PART)
    if size is None and not offset:
        size, sha256 = len(data), sha256 or hashlib.sha256(data).hexdigest()
    if size is None or not re.fullmatch("[0-9a-f]{64}", sha256):
        raise UserError("a file that comes in parts needs its size, and its sha256 in lower-case hexadecimal")
    file = SpoolUpload(name, size, sha256, bool(executable))
    async with _changing(request, query.transaction, name, len(data), size - offset) as spool:
        received = await asyncio.to_thread(spool.receive, file, offset, data)
    return {"received": size if received is None else received, "complete": received is None}


@routes.add("PUT /v1/spools/{cluster}/folder", remote=True)
async def make_folder(request: web.Request, query: EntryQuery) -> Json:
    """Make a folder."""
    check_name(name := query.name)
    async with _changing(request, query.transaction, name, BLOCK, BLOCK) as spool:
        await asyncio.to_thread(spool.make_folder, name)
    return {}


def _place(request: web.Request, key: str | None) -> tuple[str | None, int]:
    """The user and cluster of a spool that the caller may use."""
    if not re.fullmatch("[0-9]{1,18}", request.match_info["cluster"]):
        raise UserError("cluster must be a whole number")
    who, cluster = caller(request), int(request.match_info["cluster"])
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
                await asyncio.to_thread(
                    request.app[MANAGER].quota.take, who.user, now + BLOCK * name.count("/"), in_all
                )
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
