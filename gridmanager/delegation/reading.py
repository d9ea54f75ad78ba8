"""One look at a credential file, and the copy for jobs that was made from it. These calls block."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from glidein import files
from gridmanager.jobs.credentials import JobCredential


@dataclass(frozen=True)
class DelegatedCopy:
    """What travels: a delegated proxy, or an access token."""

    content: str = field(repr=False)
    made: float
    expires: float


@dataclass(frozen=True)
class Reading:
    version: object
    renewable: bool
    issued: float = 0
    expires: float | None = None
    """Infinite for a token that does not tell, and None if the file holds no credential."""
    attributes: Mapping[str, str | int] = field(default_factory=dict)
    copy: DelegatedCopy | None = None
    problem: str = ""
    """Why there is no copy."""


def version(use: JobCredential, lifetime: float) -> object:
    """It changes whenever a new reading could differ from the last."""
    return (found := files.version(use.path)) and (found, lifetime)


def read(use: JobCredential, lifetime: float) -> Reading:
    import credentials

    if not use.path.isprintable():
        return Reading(None, False, problem=f"{use.path!r} cannot be the name of a {use.kind}")
    reading = Reading(version(use, lifetime), credentials.can_renew(use.path))
    if reading.version is None:
        return replace(reading, problem=f"there is no {use.kind} at {use.path}")
    try:
        status = credentials.inspect(use.path)
    except credentials.CredentialError as error:
        return replace(reading, problem=str(error))
    if status.kind != use.kind:
        return replace(reading, problem=f"{use.path} is not a {use.kind}")
    now, expires = time.time(), math.inf if status.expires is None else status.expires
    reading = replace(reading, issued=status.issued, expires=expires, attributes=status.attributes)
    try:
        content = credentials.delegate(use.path, lifetime).decode()
    except credentials.CredentialError as error:
        return replace(reading, problem=f"{use.path}: {error}")
    ends = min(expires, now + lifetime) if use.kind == "proxy" else expires
    return replace(reading, copy=DelegatedCopy(content, now, ends))


def renew(use: JobCredential) -> str:
    """Renew the file if that is set up. Returns what went wrong."""
    import credentials

    try:
        if use.path.isprintable() and credentials.can_renew(use.path):
            credentials.renew(use.path)
    except credentials.CredentialError as error:
        return str(error)
    return ""
