"""The files of this computer."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator

from glidein.durable import sync
from gridmanager.data.endpoints import base
from gridmanager.data.endpoints.base import CHUNK, Endpoint, FileEntry, PartialFile, TransferError
from gridmanager.jobs.locations import Checksum, Location

_PASSING = (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ETIMEDOUT)


@contextlib.contextmanager
def doing(verb: str, what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferError(f"cannot {verb} {what}: {error.strerror}", error.errno in _PASSING) from None


class Local(Endpoint):
    faithful = True

    def stat(self, location: Location) -> FileEntry | None:
        with doing("read", location), contextlib.suppress(FileNotFoundError):
            return _entry(location.path, "")
        return None

    def children(self, folder: Location) -> Iterator[FileEntry]:
        with doing("list", folder):
            names = os.listdir(folder.path)
        for name in names:
            with doing("read", folder.child(name)):
                yield _entry(folder.child(name).path, name)

    def read(self, location: Location, entry: FileEntry, offset: int = 0) -> Iterator[bytes]:
        with doing("read", location), open(location.path, "rb", buffering=0) as file:
            file.seek(offset)
            while chunk := file.read(CHUNK):
                yield chunk
            if entry.version not in ("", _version(os.fstat(file.fileno()))):
                raise base.changed(location)

    def own_checksum(self, location: Location, algorithm: str) -> Checksum:
        return base.checksum_of(self.read(location, FileEntry()), algorithm)

    def make_folder(self, location: Location) -> None:
        with doing("make the folder", location):
            os.makedirs(location.path, exist_ok=True)

    def begin(self, draft: PartialFile, resume: bool) -> None:
        super().begin(draft, resume)
        with doing("look at", draft.target.parent):
            usage = shutil.disk_usage(draft.target.parent.path)
        draft.free = usage.free if usage.total else None  # some FUSE file systems report nothing

    def write(self, draft: PartialFile, chunks: Iterable[bytes]) -> None:
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o777 if draft.source.executable else 0o666
        with doing("write", draft.target), open(os.open(draft.location.path, flags, mode), "wb") as file:
            file.truncate(file.seek(draft.offset))
            for chunk in chunks:
                file.write(chunk)
                file.flush()
            os.fsync(file.fileno())

    def kept(self, draft: PartialFile) -> Iterator[bytes]:
        return self.read(draft.location, FileEntry())

    def publish(self, draft: PartialFile) -> None:
        with doing("write", draft.target):
            os.replace(draft.location.path, draft.target.path)
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            sync(draft.target.parent.path)

    def delete(self, location: Location, folder: bool = False) -> None:
        with doing("delete", location), contextlib.suppress(FileNotFoundError):
            (os.rmdir if folder else os.unlink)(location.path)

    def delete_tree(self, folder: Location) -> None:
        with doing("delete", folder):
            path = folder.path.rstrip("/")
            (os.unlink if os.path.islink(path) else shutil.rmtree)(path)


def _entry(path: str, name: str) -> FileEntry:
    """Links are followed, because what they lead to would not be at the destination."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        return FileEntry(name, folder=True)
    if not stat.S_ISREG(status.st_mode):
        if name:  # it is listed, and cannot be copied
            return FileEntry(name)
        raise TransferError(f"{path} is neither a file nor a folder")
    identity = f"{status.st_ino} {status.st_size} {status.st_mtime_ns // 10**9}"
    executable = bool(status.st_mode & 0o100)
    return FileEntry(name, False, status.st_size, _version(status), executable=executable, identity=identity)


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
