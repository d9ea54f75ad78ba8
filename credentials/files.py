"""Files that hold secrets: private from their first byte, and replaced in one step."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from glidein.durable import write_whole

from .errors import CredentialError

LARGEST = 1 << 20

StrPath = str | os.PathLike[str]


@contextlib.contextmanager
def doing(verb: str, path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CredentialError(f"cannot {verb} {path}: {error.strerror}") from None


def _check_owner(path: Path, status: os.stat_result) -> None:
    # The usual names in /tmp are predictable, so anyone could have put something there first.
    if status.st_uid not in (os.geteuid(), 0):
        raise CredentialError(f"{path} belongs to another user; use a file of your own")


def real(path: StrPath) -> Path:
    """The file behind any links. Another user's link is not followed."""
    path = Path(path)
    with contextlib.suppress(OSError):
        _check_owner(path, path.lstat())
    return Path(os.path.realpath(path))


def read(path: Path, *, own: bool = True) -> bytes:
    # Opening a named pipe would otherwise wait for a writer.
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NONBLOCK)

    with doing("read", path), open(path, "rb", opener=opener) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise CredentialError(f"{path} is not an ordinary file")
        if own:
            _check_owner(path, status)
        data = file.read(LARGEST + 1)
    if len(data) > LARGEST:
        raise CredentialError(f"{path} is larger than 1 MiB, which no credential is")
    return data


def text(data: bytes, source: object) -> str:
    if b"\0" in data:
        raise CredentialError(f"{source} is binary or UTF-16; it must be UTF-8 text")
    return data.decode("utf-8-sig", "replace")


def write(path: Path, data: bytes) -> None:
    with doing("write", path):
        write_whole(path, data)


def is_exposed(path: Path) -> bool:
    """Whether other users may read or change it."""
    with doing("read", path):
        return bool(path.stat().st_mode & 0o077)
