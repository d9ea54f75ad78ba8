"""How long the credentials last: those of queued jobs, those of gateways, and the user's usual ones."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from typing import Any

from aiohttp import web

from gridmanager.api.base import MANAGER
from gridmanager.delegation.monitor import WARN_SECONDS
from gridmanager.imports import library

MOST_FILES = 200


async def report(request: web.Request) -> web.Response:
    manager = request.app[MANAGER]
    now = manager.queue.clock()
    files = defaultdict[str, dict[str, Any]](lambda: {"batches": [], "sites": [], "warning": ""})
    for driver in manager.sites:
        if driver.config.credential:
            files[driver.config.credential]["sites"].append(driver.name)
    for credential, clusters in manager.credential_monitor.watched():
        files[credential.use.path].update(batches=clusters, warning=credential.warning(now, WARN_SECONDS))
    with library():
        import credentials

    def read() -> list[dict[str, Any]]:
        usual = [str(credentials.default_proxy_path()), str(credentials.default_token_path())]
        paths = list(dict.fromkeys([*filter(os.path.exists, usual), *files]))[:MOST_FILES]
        return [{"path": path, "usual": path in usual, **files[path], **_life(path)} for path in paths]

    return web.json_response(await asyncio.to_thread(read))


def _life(path: str) -> dict[str, Any]:
    """The facts of a credential that are not secret."""
    import credentials

    if not path.isprintable():
        return {"problem": "that cannot be the name of a credential"}
    try:
        status = credentials.inspect(path)
    except credentials.CredentialError as error:
        return {"problem": str(error)}
    return {
        "kind": status.kind,
        "subject": status.attributes.get("x509userproxysubject"),
        "organisation": status.attributes.get("x509UserProxyVOName"),
        "issued": status.issued,
        "expires": status.expires,
        "renewable": credentials.can_renew(path),
    }
