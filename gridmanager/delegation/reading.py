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
    lapses: bool = False
    """It can be renewed only until it expires."""
    advice: str = ""
    """How to get a new one. It ends with a command in backquotes."""

    def mend(self, failure: str) -> str:
        """The advice, to follow the failure of any renewal."""
        return f"Once that is mended, {self.advice[:1].lower()}{self.advice[1:]}" if failure else self.advice


def version(use: JobCredential, lifetime: float) -> object:
    """It changes whenever a new reading could differ from the last."""
    return (found := files.version(use.path)) and (found, lifetime)


def look(use: JobCredential, lifetime: float = 0) -> Reading:
    """A reading with no copy."""
    import credentials
    from credentials.upkeep import Renewal, advice, renewal_of

    if not use.path.isprintable():
        problem = f"{use.path!r} cannot be the name of a {use.kind}"
        return Reading(None, False, problem=problem, advice="Name another file")
    found, how = version(use, lifetime), renewal_of(use.path)
    lapses = how is Renewal.WHILE_VALID
    reading = Reading(found, how is Renewal.ANY_TIME, lapses=lapses, advice=advice(use.kind, use.path))
    if reading.version is None:
        return replace(reading, problem=f"there is no {use.kind} at {use.path}")
    try:
        status = credentials.inspect(use.path)
    except credentials.CredentialError as error:
        return replace(reading, problem=str(error))
    if status.kind != use.kind:
        return replace(reading, problem=f"{use.path} is not a {use.kind}")
    expires = math.inf if status.expires is None else status.expires
    renewable = reading.renewable or (lapses and time.time() < expires)
    return replace(
        reading, renewable=renewable, issued=status.issued, expires=expires, attributes=status.attributes
    )


def read(use: JobCredential, lifetime: float) -> Reading:
    import credentials

    reading, now = look(use, lifetime), time.time()
    if reading.expires is None:
        return reading
    try:
        content = credentials.delegate(use.path, lifetime).decode()
    except credentials.CredentialError as error:
        return replace(reading, problem=f"{use.path}: {error}")
    ends = min(reading.expires, now + lifetime) if use.kind == "proxy" else reading.expires
    return replace(reading, copy=DelegatedCopy(content, now, ends))


def kind_of(path: str) -> str:
    """Of a file that may hold either. What cannot be read is taken for a proxy."""
    import credentials

    try:
        return credentials.inspect(path).kind
    except credentials.CredentialError:
        return "proxy"


def renew(use: JobCredential) -> str:
    """Renew the file if that is set up. Returns what went wrong."""
    import credentials

    try:
        if use.path.isprintable() and credentials.can_renew(use.path):
            credentials.renew(use.path)
    except credentials.CredentialError as error:
        return str(error)
    return ""
