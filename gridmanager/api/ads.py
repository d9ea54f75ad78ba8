"""Help for a program that writes ads itself. Nothing here reads the manager's files or environment."""

from __future__ import annotations

import posixpath

from aiohttp import web

import classads
from classads.arguments import join_arguments
from gridmanager.api.access import for_remote
from gridmanager.api.base import body
from gridmanager.client import paths
from gridmanager.client.quoting import unmatched
from gridmanager.errors import UserError
from gridmanager.submit.commands import DEFAULTS

routes = web.RouteTableDef()


@routes.post("/v1/ads/template")
@for_remote
async def template(request: web.Request) -> web.Response:
    given = await body(request, {"program": str, "arguments": list, "send_program": bool})
    if not given["program"] or not all(isinstance(word, str) for word in given["arguments"] or ()):
        raise UserError("give the program, and its arguments as a list of strings")
    ad = DEFAULTS | {
        "Cmd": unmatched(given["program"]),
        "Arguments": unmatched(join_arguments(given["arguments"] or [])),
        "TransferExecutable": given["send_program"] is not False,
        "Out": "stdout",
        "Err": "stderr",
    }
    return web.json_response({name: classads.to_json(value) for name, value in ad.items()})


@routes.post("/v1/ads/files")
@for_remote
async def needed_files(request: web.Request) -> web.Response:
    ad = (await body(request, {"ad": dict}))["ad"] or {}
    spellings = {name.lower(): name for name in (*paths.READ, "TransferExecutable", "TransferIn", "Iwd")}
    ad = {spellings.get(name.lower(), name): value for name, value in ad.items()}
    home = ad["Iwd"] if isinstance(ad.get("Iwd"), str) else ""
    files = (posixpath.normpath(posixpath.join(home, path)) for path in paths.inputs(ad))
    return web.json_response({"files": list(dict.fromkeys(files))})
