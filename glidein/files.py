"""Files on a node: sending and storing them as the link's messages, and copying and removing folders."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import sys

from glidein.peek import PEEK_BYTES

_FICLONE = 0x40049409


def version(*paths: str | os.PathLike[str]) -> object:
    """A value that changes whenever one of these files does. None if one cannot be looked at."""
    with contextlib.suppress(OSError, ValueError):
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(os.stat, paths)]
    return None


def read_range(path: str, offset: int, length: int = PEEK_BYTES) -> bytes:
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


def make_executable(path: str) -> None:
    """One that is so already keeps its status-change time, and so does not count as an output."""
    if not (mode := os.stat(path).st_mode) & 0o100:
        os.chmod(path, mode | 0o100)
