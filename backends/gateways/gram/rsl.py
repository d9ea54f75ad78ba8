"""Job descriptions in Globus's Resource Specification Language."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from backends.errors import NotSubmitted
from backends.gateways.sandbox import LAUNCHER
from backends.gateways.sanitising import name, options
from glidein.status import Cause

COMMIT_SECONDS = 600
"""How long a job manager waits for each commit."""

_OURS = (
    *("executable", "arguments", "directory", "stdin", "stdout", "stderr", "jobtype", "rslsubstitution"),
    *("twophase", "savestate", "expiration", "restart", "dryrun"),
)


def quote(text: str) -> str:
    """Between double quotes, only a double quote means anything."""
    return '"' + text.replace('"', '""') + '"'


def job(folder: str, request: Mapping[str, Any], keep: float) -> str:
    """`folder` is absolute or starts at the user's home. The job's end is kept for `keep` seconds."""
    cpus, nodes = request.get("cpus", 1), request.get("nodes", 1)
    relations: dict[str, object] = {
        "executable": "/bin/sh",
        "arguments": LAUNCHER,
        "directory": quote(folder) if folder.startswith("/") else f"$(HOME)#{quote(f'/{folder}')}",
        "jobtype": "single",
        "count": cpus * nodes,
        "twophase": COMMIT_SECONDS,
        "savestate": "yes",
        "expiration": int(keep),
    }
    if cpus * nodes > 1:
        relations["hostcount"] = nodes
    if memory := request.get("memory_mb"):
        relations["maxmemory"] = memory
    if seconds := request.get("seconds"):
        relations["maxwalltime"] = -(-seconds // 60)
    for key in ("queue", "project"):
        if request.get(key):
            relations[key] = quote(name(f"batch_{key}", request[key]))
    for option, value in options(request):
        if option in _OURS:
            raise NotSubmitted(Cause.REFUSED, f"the option {option} is gridmanager's own to set")
        relations[option] = quote(name(option, value))
    return _conjunction(relations)


def staging_job(script: str) -> str:
    return _conjunction({"executable": "/bin/sh", "arguments": f"-c {quote(script)}", "jobtype": "single"})


def restart(contact: str) -> str:
    return _conjunction({"restart": quote(contact)})


def _conjunction(relations: Mapping[str, object]) -> str:
    return "&" + "".join(f"({attribute}={value})" for attribute, value in relations.items())
