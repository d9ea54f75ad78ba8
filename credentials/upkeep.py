"""How far a credential file looks after itself, and what its owner can do when it does not."""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from enum import Enum, auto

from . import files, places, renewal, status
from .errors import CredentialError
from .sources import LongTermKey, MyProxy

_RETRY_SECONDS = 60
_next_tries: dict[str, float] = {}
"""For each file whose renewal gained nothing, so that many uses do not each wait for another."""


class Renewal(Enum):
    NONE = auto()
    PROMPTED = auto()
    """It needs a passphrase."""
    WHILE_VALID = auto()
    """The credential is its own proof, so one that has expired cannot be renewed."""
    ANY_TIME = auto()


def renewal_of(path: files.StrPath) -> Renewal:
    """Nothing is contacted."""
    try:
        source = renewal.CredentialFile(path).source()
    except CredentialError:
        return Renewal.NONE
    if isinstance(source, LongTermKey) and source.encrypted:
        return Renewal.PROMPTED
    return Renewal.WHILE_VALID if isinstance(source, MyProxy) and not source.passphrase else Renewal.ANY_TIME


def freshen(path: files.StrPath) -> None:
    """Before a use: renew it, if that is set up and it is missing or half spent. The use shows a failure."""
    if time.monotonic() < _next_tries.get(key := os.fspath(path), 0):
        return
    if renewal.can_renew(path) and _is_half_spent(path):
        with contextlib.suppress(CredentialError):
            renewal.renew(path)
        if _is_half_spent(path):
            _next_tries[key] = time.monotonic() + _RETRY_SECONDS


def advice(kind: str, path: files.StrPath) -> str:
    """A sentence on how to get a new one. Any command ends it, is in backquotes, and works as it stands."""
    how, quoted, now = renewal_of(path), shlex.quote(os.fspath(path)), _status(path)
    has_lapsed = how is Renewal.WHILE_VALID and (now is None or (now.expires or 0) <= time.time())
    if how is not Renewal.NONE and not has_lapsed:
        return f"Replace the file, or run `grid {kind} renew --file {quoted}`"
    if kind == "proxy" and all(map(os.path.exists, places.certificate_and_key())):
        vo, role = (now and now.attributes.get(f"x509UserProxy{name}") for name in ("VOName", "FirstFQAN"))
        voms = f" --voms {shlex.quote(f'{vo}:{role}')}" if vo else ""
        return f"Replace the file, or run `grid proxy init{voms} --out {quoted}`"
    return f"Replace the file. To see how to get a {kind}, run `grid {kind} init --help`"


def _is_half_spent(path: files.StrPath) -> bool:
    now = _status(path)
    return now is None or (now.expires is not None and time.time() >= (now.issued + now.expires) / 2)


def _status(path: files.StrPath) -> status.Status | None:
    try:
        return status.inspect(path)
    except CredentialError:
        return None
