"""Submitting, in a transaction or in one request. Either is safe to repeat, because the client names it."""

from __future__ import annotations

import contextlib
import io
import json
import re
import secrets
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from aiohttp import web

from gridmanager.api.access import caller, for_remote
from gridmanager.api.base import (
    MANAGER,
    MAX_REMOTE_AD,
    MAX_REMOTE_SUBMIT,
    TRANSACTIONS,
    body,
    parameters,
    pieces,
    whole,
)
from gridmanager.errors import StorageError, UserError
from gridmanager.intake.submission import Ads, Receipt
from gridmanager.intake.transactions import Ended
from gridmanager.jobs.job import JobId
from gridmanager.reporting.why import UNMATCHED, obstacle

MAX_AD = 16 << 20
IN_MEMORY = 64 << 10

_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")

routes = web.RouteTableDef()


@routes.post("/v1/transactions")
@for_remote
async def begin(request: web.Request) -> web.Response:
    given = await body(request, {"site": str, "key": str, "timeout": (int, float)})
    key = _checked(secrets.token_hex(16) if given["key"] is None else given["key"])
    if not request.app[MANAGER].submissions.find(key, caller(request)):
        request.app[TRANSACTIONS].begin(caller(request), key, given["site"], given["timeout"])
    return _describe(request, key)


@routes.get("/v1/transactions/{key}")
@for_remote
async def find(request: web.Request) -> web.Response:
    return _describe(request, key_of(request))


@routes.delete("/v1/transactions/{key}")
@for_remote
async def roll_back(request: web.Request) -> web.Response:
    transactions, key = request.app[TRANSACTIONS], key_of(request)
    if transaction := transactions.find(caller(request), key):
        await transactions.roll_back(transaction)
    if done := request.app[MANAGER].submissions.find(key, caller(request)):
        raise web.HTTPConflict(text=f"the transaction was committed, as cluster {done.cluster}")
    return web.json_response({})


@routes.put("/v1/transactions/{key}")
@for_remote
async def commit(request: web.Request) -> web.Response:
    with contextlib.ExitStack() as files:
        ads = await _ads(request, files)
        return reply_with(
            request, await request.app[TRANSACTIONS].commit(caller(request), key_of(request), ads)
        )


@routes.put("/v1/submissions/{key}")
@for_remote
async def submit(request: web.Request) -> web.Response:
    key, site = key_of(request), parameters(request, "site")["site"]
    with contextlib.ExitStack() as files:
        ads = await _ads(request, files)
        if request.app[TRANSACTIONS].find(caller(request), key):
            raise web.HTTPConflict(text="a transaction with that key is open; commit it, or roll it back")
        receipt = await request.app[MANAGER].submissions.submit(ads, key, caller(request), site=site)
    # It is for programs that submit at a high rate, so no time is spent on where the job might run.
    return web.json_response(
        {"cluster": receipt.cluster, "count": receipt.count, "warnings": receipt.warnings}
    )


def key_of(request: web.Request) -> str:
    return _checked(request.match_info["key"])


def _checked(key: str) -> str:
    if not _KEY.fullmatch(key):
        raise UserError("a key has up to 128 letters, digits and the marks . _ : -, and starts with no mark")
    return key


def _describe(request: web.Request, key: str) -> web.Response:
    manager, who = request.app[MANAGER], caller(request)
    done = manager.submissions.find(key, who)
    if (found := done or request.app[TRANSACTIONS].find(who, key)) is None:
        raise Ended
    return web.json_response(
        {
            "transaction": key,
            "cluster": found.cluster,
            "committed": done is not None,
            "count": done.count if done else 0,
            "folder": manager.spools.folder(who.remote_user, found.cluster),
        }
    )


def reply_with(request: web.Request, receipt: Receipt) -> web.Response:
    manager = request.app[MANAGER]
    first = manager.queue.get(JobId(receipt.cluster, 0))
    warning = first and obstacle(manager, first)
    return web.json_response(
        {
            "cluster": receipt.cluster,
            "count": receipt.count,
            "warnings": [*receipt.warnings, warning] if warning else receipt.warnings,
            "unmatched": bool(warning and UNMATCHED in warning),
        }
    )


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
