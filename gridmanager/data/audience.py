"""Which servers may be shown a job's bearer token. Any of them could use it elsewhere."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from gridmanager.imports import library
from gridmanager.jobs.locations import Location

ADVICE = "; your token was not sent, as its audience does not name this server: add `token_servers = {}`"
_ANY_SERVER = "https://wlcg.cern.ch/jwt/v1/any"
"""This audience is no server's address."""


def includes(location: Location, token_file: str, named: Iterable[str]) -> bool:
    """Whether the user or the token names that server. With no host in its URL, a plugin chooses one."""
    return not location.host or names(location, (*named, *_claimed(token_file)))


def names(location: Location, servers: Iterable[str]) -> bool:
    return any(_names(name, location) for name in servers)


def _claimed(token_file: str) -> list[str]:
    with library():
        from credentials import CredentialError, files, tokens
    try:
        audience = tokens.parse(files.read(Path(token_file)), token_file).claims.get("aud")
    except CredentialError:
        return []
    every = audience if isinstance(audience, list) else [audience]
    return [name for name in every if isinstance(name, str) and name != _ANY_SERVER]


def _names(name: str, location: Location) -> bool:
    """`name` is a host or a URL. With no port, it stands for all; and `*.DOMAIN` for that domain's hosts."""
    try:
        wanted, server = urlsplit(name if "://" in name else f"//{name}"), urlsplit(f"//{location.host}")
        pattern, host = wanted.hostname or "", server.hostname or ""
        matches = host.endswith(pattern[1:]) if pattern.startswith("*.") else pattern == server.hostname
        return matches and wanted.port in (None, server.port or 443)
    except ValueError:
        return False
