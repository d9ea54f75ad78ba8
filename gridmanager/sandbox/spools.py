"""A folder for each cluster whose files are sent to the manager, or fetched from it.

`SpoolFolder`'s methods block. A spool holds only folders and plain files, and no link is ever followed in it.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import secrets
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from gahp.messages import STAGING_PREFIX
from glidein.durable import sync, sync_folders
from gridmanager.errors import UserError

LONGEST_NAME = 1024
MOST_PARTS = 64
BLOCK = 4096
"""What a file or folder counts for at least, so that a quota also bounds their number."""
_OPERATOR = "+"
"""No user has this name."""


class SpoolUpload(NamedTuple):
    name: str
    size: int
    sha256: str
    executable: bool


def check_name(name: str) -> None:
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or "\0" in name or STAGING_PREFIX in name:
        raise UserError(f"{name[:200]!r} is not a name inside a spool; write one such as data/a.txt")
    if len(name) > LONGEST_NAME or len(parts) > MOST_PARTS:
        raise UserError(f"a name in a spool has at most {LONGEST_NAME:,} characters and {MOST_PARTS} parts")


class SpoolFolder:
    def __init__(self, place: Path) -> None:
        self.place = place
        self.files = place / "files"
        self._partial = place / "partial"
        self._ledger = place / "uploaded"

    def receive(self, upload: SpoolUpload, offset: int, data: bytes) -> int | None:
        """Returns how much has arrived, or None when the file is whole and in its place.

        A part is taken only where the last one ended, so one that is repeated or late does no harm.
        """
        target, partial = self._path(upload.name), self._partial / upload.sha256
        received = partial.stat().st_size if partial.exists() else 0
        if offset != received:
            return None if not received and self._holds(target, upload) else received
        if received + len(data) > upload.size:
            partial.unlink(missing_ok=True)
            raise UserError(f"more than the {upload.size:,} bytes of {upload.name!r} have come")
        self._partial.mkdir(parents=True, exist_ok=True)
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
            file.write(data)
        if received + len(data) < upload.size:
            return received + len(data)
        if not self._holds(partial, upload):
            partial.unlink()
            raise UserError(f"{upload.name!r} does not have its checksum; was it changed while it was sent?")
        partial.chmod(0o700 if upload.executable else 0o600)
        sync(partial)
        with self._ledger.open("a") as ledger:
            ledger.write(f"{_version(partial.stat())}\n")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(target)
        self._sync_above(target)
        return None

    def make_folder(self, name: str) -> None:
        (path := self._path(name)).mkdir(parents=True, exist_ok=True)
        self._sync_above(path)

    def open(self, name: str, version: str | None) -> IO[bytes]:
        file = open(os.open(self._path(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")  # noqa: SIM115
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or version not in (None, _version(status)):
            file.close()
            raise UserError(f"{name!r} has changed since it was listed; fetch it again")
        return file

    def entry(self, name: str) -> dict[str, Any]:
        return _entry(name, self._path(name).lstat(), self._uploaded())

    def entries(self) -> Iterator[dict[str, Any]]:
        uploaded = self._uploaded()
        return (_entry(name, status, uploaded) for name, status in _walk(self.files))

    def _path(self, name: str) -> Path:
        check_name(name)
        path = self.files / name
        if os.path.realpath(path) != os.path.join(os.path.realpath(self.files), name):
            raise UserError(f"{name!r} leads through a link")
        return path

    def _uploaded(self) -> set[str]:
        return set(self._ledger.read_text().split()) if self._ledger.exists() else set()

    def _holds(self, path: Path, upload: SpoolUpload) -> bool:
        if not path.is_file() or path.stat().st_size != upload.size:
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == upload.sha256

    def _sync_above(self, path: Path) -> None:
        sync_folders(folder for folder in path.parents if folder.is_relative_to(self.place.parent.parent))


class Spools:
    def __init__(self, folder: Path) -> None:
        self.locks: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        """To be held while a user's spools are changed."""
        self._folder = folder / "clusters"
        self._trash = folder / "trash"
        self.last_discard = 0.0
        """When room was last freed, by the monotonic clock."""
        shutil.rmtree(self._trash, ignore_errors=True)

    def of(self, user: str | None, cluster: int) -> SpoolFolder:
        """None is the operator. Nothing is made until a file arrives."""
        return SpoolFolder(self._folder / f"{user or _OPERATOR}/{cluster}")

    def folder(self, user: str | None, cluster: int) -> str:
        return f"{self._folder}/{user or _OPERATOR}/{cluster}/files"

    def of_remote_users(self) -> list[tuple[str, int]]:
        found = (path for path in self._folder.glob("*/*") if path.name.isdecimal())
        return [(path.parent.name, int(path.name)) for path in found if path.parent.name != _OPERATOR]

    def size(self, user: str) -> int:
        """Of all the user's spools. It blocks."""
        return sum(max(status.st_size, BLOCK) for _, status in _walk(self._folder / user))

    async def discard(self, user: str | None, cluster: int) -> None:
        """It is out of reach before anything is awaited."""
        if not (place := self.of(user, cluster).place).exists():
            return
        self._trash.mkdir(exist_ok=True)
        doomed = place.rename(self._trash / secrets.token_hex(8))
        self.last_discard = time.monotonic()
        await asyncio.to_thread(shutil.rmtree, doomed, ignore_errors=True)


def _walk(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    pending = [""]
    while pending:
        above = pending.pop()
        with contextlib.suppress(FileNotFoundError):
            for name in sorted(os.listdir(folder / above)):
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(folder / above / name)
                    if stat.S_ISDIR(status.st_mode):
                        pending.append(f"{above}{name}/")
                    if not name.startswith(STAGING_PREFIX) and not stat.S_ISLNK(status.st_mode):
                        yield above + name, status


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"


def _entry(name: str, status: os.stat_result, uploaded: set[str]) -> dict[str, Any]:
    folder = stat.S_ISDIR(status.st_mode)
    return {
        "name": name,
        "size": 0 if folder else status.st_size,
        "folder": folder,
        "executable": not folder and bool(status.st_mode & stat.S_IXUSR),
        "uploaded": _version(status) in uploaded,
        "version": _version(status),
    }
