"""The files of this computer."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator

from glidein.durable import sync
from gridmanager.data.endpoints import base
from gridmanager.data.endpoints.base import CHUNK, Endpoint, FileEntry, PartialFile, TransferError
from gridmanager.jobs.locations import Checksum, Location

_PRIVATE = 0o600
_TICK_SECONDS = 2
"""Of the coarsest file system's clock."""
_PASSING = (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ETIMEDOUT)


@contextlib.contextmanager
def doing(verb: str, what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferError(f"cannot {verb} {what}: {error.strerror}", error.errno in _PASSING) from None


class Local(Endpoint):
    faithful = True

    def __init__(self, keep: Callable[[str], None] | None = None) -> None:
        """`keep` is given the path of each file that is about to be replaced by other content."""
        self._keep = keep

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

    def make_folder(self, location: Location, umask: int = 0) -> None:
        with doing("make the folder", location):
            if not os.path.isdir(location.parent.path):  # makedirs would give no mode to the parents
                self.make_folder(location.parent, umask)
            os.makedirs(location.path, 0o777 & ~umask | 0o700, exist_ok=True)

    def begin(self, draft: PartialFile, resume: bool) -> None:
        super().begin(draft, resume)
        with doing("write", draft.target), contextlib.suppress(FileNotFoundError):
            left = os.lstat(draft.location.path)
            if stat.S_ISREG(left.st_mode) and stat.S_IMODE(left.st_mode) != _PRIVATE:
                _set_mode(draft.location.path, _PRIVATE)
        with doing("look at", draft.target.parent):
            usage = shutil.disk_usage(draft.target.parent.path)
        draft.free = usage.free if usage.total else None  # some FUSE file systems report nothing

    def write(self, draft: PartialFile, chunks: Iterable[bytes]) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
        with doing("write", draft.target), open(os.open(draft.location.path, flags, _PRIVATE), "wb") as file:
            file.truncate(file.seek(draft.offset))
            for chunk in chunks:
                file.write(chunk)
                file.flush()
            os.fsync(file.fileno())

    def kept(self, draft: PartialFile) -> Iterator[bytes]:
        return self.read(draft.location, FileEntry())

    def publish(self, draft: PartialFile) -> None:
        with doing("write", draft.target):
            if (mtime := draft.source.mtime_ns) is not None:
                with contextlib.suppress(PermissionError):  # on some mounts, all files are another user's
                    os.utime(draft.location.path, ns=(time.time_ns(), mtime))
            replaced = self.stat(draft.target)
            if replaced and self._keep and self._would_lose(draft, replaced):
                with doing("keep a copy of", draft.target):
                    self._keep(draft.target.path)
            _set_mode(draft.location.path, draft.final_mode(replaced))
            os.replace(draft.location.path, draft.target.path)
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            sync(draft.target.parent.path)

    def _would_lose(self, draft: PartialFile, replaced: FileEntry) -> bool:
        path = draft.target.path
        if replaced.folder or os.path.islink(path) or not os.access(path, os.R_OK):
            return False
        same_size = replaced.size == os.path.getsize(draft.location.path)
        return not same_size or self.checksum(draft.target) != self.checksum(draft.location)

    def delete(self, location: Location, folder: bool = False) -> None:
        with doing("delete", location), contextlib.suppress(FileNotFoundError):
            (os.rmdir if folder else os.unlink)(location.path)

    def delete_tree(self, folder: Location) -> None:
        with doing("delete", folder):
            path = folder.path.rstrip("/")
            (os.unlink if os.path.islink(path) else shutil.rmtree)(path)


def _set_mode(path: str, mode: int) -> None:
    try:
        os.chmod(path, mode)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):  # a file system with no modes
            raise


def _entry(path: str, name: str) -> FileEntry:
    """Links are followed, because what they lead to would not be at the destination."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        return FileEntry(name, folder=True, mode=status.st_mode & 0o777)
    if not stat.S_ISREG(status.st_mode):
        if name:  # it is listed, and cannot be copied
            return FileEntry(name)
        raise TransferError(f"{path} is neither a file nor a folder")
    settled = time.time() - status.st_ctime > _TICK_SECONDS
    return FileEntry(
        name,
        size=status.st_size,
        version=_version(status),
        mode=status.st_mode & 0o777,
        mtime_ns=status.st_mtime_ns,
        identity=f"{status.st_ino} {status.st_size} {status.st_mtime_ns // 10**9}",
        modified_by=status.st_ctime,
        stamp=f"{_version(status)} {status.st_ctime_ns}" if settled else "",
    )


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
