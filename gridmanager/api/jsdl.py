"""Submitting a JSDL document. It commits a transaction, so its job passes the same admission as any other."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from typing import Any

from aiohttp import web

from gridmanager.api.access import caller
from gridmanager.api.base import MANAGER, TRANSACTIONS
from gridmanager.api.bodies import MAX_REMOTE_AD, whole
from gridmanager.api.routing import Json, Routes
from gridmanager.api.transactions import RECEIPT, key_of, reply_with
from gridmanager.errors import Forbidden, UserError
from gridmanager.submit import Description, limits
from gridmanager.submit.sources import Sources

routes = Routes()


@routes.add("PUT /v1/jsdl/{key}", RECEIPT, upload=("application/xml", str), remote=True)
async def submit(request: web.Request, *, site: str | None = None, directory: str = "") -> Json:
    """Queue the job of a JSDL document, once for each key.

    It commits the transaction with that key, if one is open. Relative URIs start from the job's spool, or
    from `directory`, which only the operator can give.
    """
    manager, transactions, who = request.app[MANAGER], request.app[TRANSACTIONS], caller(request)
    key = key_of(request)
    if directory and who.remote:
        raise Forbidden("a remote user cannot name a directory; send the job's files to its spool")
    if directory and not (os.path.isabs(directory) and "\0" not in directory):
        raise UserError("the directory must be an absolute path")
    data = await whole(request, MAX_REMOTE_AD if who.remote else limits.XML_BYTES)
    done, opened = manager.submissions.find(key, who), transactions.find(who, key)
    if opened and site not in (None, opened.site):
        raise UserError("the transaction is open already; name the site when you begin it")
    cluster = (done or transactions.begin(who, key, site, None)).cluster
    folder = directory or manager.spools.folder(who.remote_user, cluster)
    try:
        sources = Sources(folder, {}, is_here=bool(directory) and not done)
        ads, warnings = await asyncio.to_thread(_translate, data, sources, cluster)
        receipt = await transactions.commit(who, key, lambda _: ads)
    except UserError:
        if not opened and (transaction := transactions.find(who, key)):
            await transactions.roll_back(transaction)
        raise
    return reply_with(request, dataclasses.replace(receipt, warnings=[*warnings, *receipt.warnings]))


def _translate(data: bytes, sources: Sources, cluster: int) -> tuple[list[dict[str, Any]], list[str]]:
    from gridmanager.submit.jsdl import translate  # few managers ever need an XML parser

    document = Description(translate(data, "the document"), "the document", (), sources, is_file=False)
    return list(document.jobs(cluster)), document.warnings
