"""Submitting, in a transaction or in one request. Either is safe to repeat, because the client names it."""

from __future__ import annotations

import asyncio
import contextlib
import io
import json
import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Annotated, Any

from aiohttp import web
from msgspec import Meta

from gahp.projects import is_project
from gahp.store import Store
from gahp.trees import id_of
from gridmanager.api.access import caller
from gridmanager.api.base import AD, MANAGER, TRANSACTIONS
from gridmanager.api.bodies import MAX_REMOTE_AD, MAX_REMOTE_SUBMIT, NDJSON, pieces, whole
from gridmanager.api.routing import Json, Routes, noted, record
from gridmanager.errors import StorageError, UserError
from gridmanager.intake.submission import Ads, Receipt
from gridmanager.intake.transactions import Ended
from gridmanager.jobs.job import SNAPSHOT, Cluster, Job, JobId, State
from gridmanager.reporting.why import UNMATCHED, obstacle
from gridmanager.sandbox import commits
from gridmanager.sandbox.snapshots import sources_of

MAX_AD = 16 << 20
IN_MEMORY = 64 << 10

_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")
_TRANSACTION = record(
    "Transaction",
    transaction=noted(str, "Its key"),
    cluster=int,
    committed=bool,
    count=noted(int, "Of its jobs, once it is committed"),
    folder=noted(str, "Where its spool is on the manager's host"),
)
_QUEUED = record(cluster=int, count=int, warnings=list[str])
RECEIPT = record("Receipt", cluster=int, count=int, warnings=list[str], unmatched=bool)
_Snapshot = Annotated[
    str, Meta(pattern="^[0-9a-f]{1,40}$", description="Inputs that it has are taken from it")
]

routes = Routes()


@routes.add("POST /v1/transactions", _TRANSACTION, remote=True)
async def begin(
    request: web.Request, *, key: str | None = None, site: str | None = None, timeout: float | None = None
) -> Json:
    """Open a transaction, or take up the one with this key.

    It is rolled back if it is unused for `timeout` seconds.
    """
    key = _checked(secrets.token_hex(16) if key is None else key)
    if not request.app[MANAGER].submissions.find(key, caller(request)):
        request.app[TRANSACTIONS].begin(caller(request), key, site, timeout)
    return _describe(request, key)


@routes.add("GET /v1/transactions/{key}", _TRANSACTION, remote=True)
async def find(request: web.Request) -> Json:
    """Find a submit by its key."""
    return _describe(request, key_of(request))


@routes.add("DELETE /v1/transactions/{key}", remote=True)
async def roll_back(request: web.Request) -> Json:
    """Roll back, and delete the files."""
    transactions, key = request.app[TRANSACTIONS], key_of(request)
    if transaction := transactions.find(caller(request), key):
        await transactions.roll_back(transaction)
    if done := request.app[MANAGER].submissions.find(key, caller(request)):
        raise web.HTTPConflict(text=f"the transaction was committed, as cluster {done.cluster}")
    return {}


@routes.add("PUT /v1/transactions/{key}", RECEIPT, upload=(NDJSON, AD), remote=True)
async def commit(request: web.Request) -> Json:
    """Commit: queue the jobs, all or none.

    Each line has an ad: the first job's, then each other job's differences from it.
    """
    with contextlib.ExitStack() as files:
        ads = await _ads(request, files)
        receipt = await request.app[TRANSACTIONS].commit(caller(request), key_of(request), ads)
    return reply_with(request, receipt)


@routes.add("PUT /v1/submissions/{key}", _QUEUED, upload=(NDJSON, AD), remote=True)
async def submit(request: web.Request, *, site: str | None = None, snapshot: _Snapshot | None = None) -> Json:
    """Queue jobs in one request, once for each key.

    Each line has an ad, as in the commit of a transaction.
    """
    key = key_of(request)
    if snapshot and caller(request).remote:
        raise web.HTTPForbidden(text="only the operator can name a snapshot")
    with contextlib.ExitStack() as files:
        ads = await _ads(request, files)
        if request.app[TRANSACTIONS].find(caller(request), key):
            raise web.HTTPConflict(text="a transaction with that key is open; commit it, or roll it back")
        receipt = await request.app[MANAGER].submissions.submit(
            ads, key, caller(request), site=site, snapshot=snapshot or ""
        )
    # It is for programs that submit at a high rate, so no time is spent on where the job might run.
    return {"cluster": receipt.cluster, "count": receipt.count, "warnings": receipt.warnings}


@routes.add("POST /v1/snapshots", private=True)
async def take_snapshot(request: web.Request, *, ad: Json, project: bool = False) -> Json:
    """Take the snapshot that this job would get, for later submits.

    The reply has its `id`, more `attributes` for their jobs, and the `contents` of each source as a digest.
    With `project`, that has a digest for each of the project's files.
    """
    manager = request.app[MANAGER]
    admission = manager.submissions.admission(caller(request))
    job = Job(JobId(0, 0), Cluster(0, admission.shared(ad, 0, 0)), State.IDLE, {})
    with manager.snapshots.collector.paused():
        id = (await manager.snapshots.take(sources_of(job), variables=admission.variables)).get(SNAPSHOT, "")
        trees = manager.snapshots.trees(id)
        contents = {
            source: await asyncio.to_thread(_digest, manager.store, tree) for source, tree in trees.items()
        }
        files = await asyncio.to_thread(_project_files, manager.store, trees) if project else {}
    return {"id": id, "attributes": await commits.attributes_of(job), "contents": contents, "project": files}


def _project_files(store: Store, trees: Mapping[str, str]) -> dict[str, str]:
    return {
        os.path.normpath(source + member.name): member.content
        for source in filter(is_project, trees)
        for member in store.tree(trees[source])
        if member.size is not None
    }


def _digest(store: Store, tree: str) -> str:
    return id_of(ascii([(member.name, member.content) for member in store.tree(tree)]).encode())


@routes.add("GET /v1/store/recording", list[list[str | int]], private=True)
async def recording(request: web.Request) -> list[tuple[str, int, int]]:
    """The source, bytes so far and bytes in all of each input that is going into a snapshot."""
    return request.app[MANAGER].store.progress


def key_of(request: web.Request) -> str:
    return _checked(request.match_info["key"])


def _checked(key: str) -> str:
    if not _KEY.fullmatch(key):
        raise UserError("a key has up to 128 letters, digits and the marks . _ : -, and starts with no mark")
    return key


def _describe(request: web.Request, key: str) -> Json:
    manager, who = request.app[MANAGER], caller(request)
    done = manager.submissions.find(key, who)
    if (found := done or request.app[TRANSACTIONS].find(who, key)) is None:
        raise Ended
    return {
        "transaction": key,
        "cluster": found.cluster,
        "committed": done is not None,
        "count": done.count if done else 0,
        "folder": manager.spools.folder(who.remote_user, found.cluster),
    }


def reply_with(request: web.Request, receipt: Receipt) -> Json:
    manager = request.app[MANAGER]
    first = manager.queue.get(JobId(receipt.cluster, 0))
    warning = first and obstacle(manager, first)
    return {
        "cluster": receipt.cluster,
        "count": receipt.count,
        "warnings": [*receipt.warnings, warning] if warning else receipt.warnings,
        "unmatched": bool(warning and UNMATCHED in warning),
    }


async def _ads(request: web.Request, files: contextlib.ExitStack) -> Ads:
    """The body has one ad on each line: the first job's, then each other job's differences from it."""
    remote, spool = caller(request).remote, request.app[MANAGER].home.spool
    longest = MAX_REMOTE_AD if remote else MAX_AD
    if request.content_length is not None and request.content_length <= IN_MEMORY:
        few = list(_parsed(io.BytesIO(await whole(request, IN_MEMORY)), longest))
        return lambda cluster: few
    try:
        lines = files.enter_context(tempfile.TemporaryFile(dir=spool))  # noqa: SIM115
        async for data in pieces(request, MAX_REMOTE_SUBMIT if remote else None):
            lines.write(data)
        lines.flush()
    except ConnectionError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write in {spool}: {error.strerror}") from None
    return lambda cluster: _parsed(lines, longest)


def _parsed(lines: IO[bytes], longest: int) -> Iterator[Any]:
    lines.seek(0)
    while line := lines.readline(longest + 1):
        if len(line) > longest:
            raise UserError(f"a job's ad is longer than {longest >> 10:,} KiB")
        try:
            if line.strip():
                yield json.loads(line)
        except (ValueError, RecursionError):
            raise UserError("a job's ad is not JSON on one line") from None
