"""Files on a node: sending and storing them as the link's messages, and copying and removing folders."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import sys
from collections.abc import Iterator

from glidein.messages import FilePart, Message
from glidein.wire import PIECE

_FICLONE = 0x40049409


def messages(set_name: str, path: str, name: str, follow: bool = True) -> Iterator[tuple[Message, bytes]]:
    """A file, or a folder with all in it. Only the top one is followed if it is a link."""
    status = os.stat(path) if follow else os.lstat(path)
    head: FilePart = {"op": "file", "set": set_name, "name": name, "mode": status.st_mode & 0o777}
    if stat.S_ISLNK(status.st_mode):
        yield {**head, "link": os.readlink(path)}, b""
    elif stat.S_ISDIR(status.st_mode):
        yield {**head, "folder": True}, b""
        for child in sorted(os.listdir(path)):
            yield from messages(set_name, os.path.join(path, child), f"{name}/{child}", follow=False)
    elif stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            for start in range(0, max(status.st_size, 1), PIECE):
                yield {**head, "start": start}, file.read(min(PIECE, status.st_size - start))


def version(*paths: str | os.PathLike[str]) -> object:
    """A value that changes whenever one of these files does. None if one cannot be looked at."""
    with contextlib.suppress(OSError, ValueError):
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(os.stat, paths)]
    return None


def read_range(path: str, offset: int, length: int = 1 << 20) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(length)


def clone(source: str, target: str) -> bool:
    """Make a copy that shares the source's blocks (a reflink). False if the file system cannot."""
    if sys.platform == "darwin":
        import ctypes

        return not ctypes.CDLL(None).clonefile(os.fsencode(source), os.fsencode(target), 0)
    with open(source, "rb") as old, open(target, "wb") as new, contextlib.suppress(OSError):
        fcntl.ioctl(new, _FICLONE, old.fileno())
        return True
    os.unlink(target)
    return False


def remove(path: str) -> None:
    """A job may leave folders that it cannot write itself."""
    shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        for parent, folders, _ in os.walk(path):
            for folder in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
        shutil.rmtree(path, ignore_errors=True)


def size_of(path: str) -> int:
    """Bytes on disk. Files may vanish while they are counted."""
    total = 0
    for parent, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total


def last_change(path: str) -> float:
    """The latest time at which anything in a folder was written."""
    members = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in (".", *names))
    return max(os.lstat(member).st_mtime for member in members)
