"""Writes an output in its folder at home, under a temporary name."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
from pathlib import Path

from gridmanager.client import umask
from gridmanager.sandbox.delivery import Output, PackedFile

OWN_UMASK = umask.current()
FULL = (errno.ENOSPC, errno.EDQUOT)


def file_mode(mode: int | None, permitted: int) -> int:
    return (0o666 if mode is None else mode) & permitted | 0o400


def write_draft(item: Output, draft: Path, mode: int) -> None:
    """The draft is never more open than `mode`."""
    source = item.source
    assert source is not None
    draft.unlink(missing_ok=True)
    if item.link is not None:
        draft.symlink_to(os.path.relpath(item.link, draft.parent))
    elif not isinstance(source, Path):
        write_content(
            draft, source.read_bytes() if isinstance(source, PackedFile) else source, mode, item.mtime
        )
    else:
        if not _link(source, draft, mode):
            with open(_create(draft, mode), "wb") as file, source.open("rb") as content:
                shutil.copyfileobj(content, file, 1 << 20)
        set_time(draft, item.mtime)


def write_content(draft: Path | str, content: bytes, mode: int, mtime: float | None) -> os.stat_result:
    """Raises FileExistsError if anything has that name."""
    descriptor = _create(draft, mode)
    try:
        while content:
            content = content[os.write(descriptor, content) :]
        if mtime is not None:
            with contextlib.suppress(PermissionError):
                os.utime(descriptor, (time.time(), mtime))
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _link(source: Path, draft: Path, mode: int) -> bool:
    if source.stat().st_nlink == 1:  # else its twin would change along with it
        with contextlib.suppress(OSError):  # another file system, or one with no hard links
            source.chmod(mode)
            os.link(source, draft)
            return True
    return False


def _create(draft: Path | str, mode: int) -> int:
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    if mode & OWN_UMASK:
        with contextlib.suppress(PermissionError):  # a file system with no modes
            os.fchmod(descriptor, mode)
    return descriptor


def set_time(path: Path, mtime: float | None) -> None:
    if mtime is not None:
        with contextlib.suppress(PermissionError):  # on some mounts, all files are another user's
            os.utime(path, (path.stat().st_atime, mtime))
