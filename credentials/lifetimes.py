"""When an opaque token expires. Its file holds the token alone, so what its issuer said is kept apart."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import time
from pathlib import Path

from . import files, places
from .errors import CredentialError
from .tokens import Token


def note(path: Path, token: Token) -> None:
    """The token has just been issued, and is about to be written to `path`."""
    if token.expires is not None or token.lifetime is None:
        return forget(path)
    now = int(time.time())
    times = {"iat": now, "exp": now + token.lifetime}
    return files.write(_record(path), json.dumps({_digest(token.value.encode()): times}).encode())


def forget(path: Path) -> None:
    with files.doing("remove", record := _record(path)):
        record.unlink(missing_ok=True)


def recall(token: Token) -> Token:
    """The token with the times that were noted, unless another has since been put in its file."""
    if token.path and token.expires is None:
        with contextlib.suppress(CredentialError, ValueError, KeyError, TypeError):
            times = json.loads(files.read(_record(token.path)))[_digest(token.value.encode())]
            return dataclasses.replace(token, noted=(float(times["iat"]), float(times["exp"])))
    return token


def _record(path: Path) -> Path:
    return places.renewal_folder() / f"{_digest(bytes(files.real(path)))}.times"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
