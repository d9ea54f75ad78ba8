"""Writes an output in its folder at home, under a temporary name."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from glidein.durable import sync_all
from gridmanager.client import umask
from gridmanager.sandbox.delivery import Output

OWN_UMASK = umask.current()


def write_draft(item: Output, draft: Path, mode: int) -> None:
    """The draft is never more open than `mode`."""
    source = item.source
    assert source is not None
    draft.unlink(missing_ok=True)
    if item.link is not None:
        return draft.symlink_to(os.path.relpath(item.link, draft.parent))
    if isinstance(source, Path) and source.stat().st_nlink == 1:  # else its twin would change along with it
        with contextlib.suppress(OSError):  # another file system, or one with no hard links
            source.chmod(mode)
            os.link(source, draft)
            return set_time(draft, item.mtime)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        if isinstance(source, bytes):
            file.write(source)
        else:
            with source.open("rb") as content:
                shutil.copyfileobj(content, file, 1 << 20)
        if mode & OWN_UMASK:
            with contextlib.suppress(PermissionError):  # a file system with no modes
                os.fchmod(file.fileno(), mode)
    return set_time(draft, item.mtime)


def set_time(path: Path, mtime: float | None) -> None:
    if mtime is not None:
        with contextlib.suppress(PermissionError):  # on some mounts, all files are another user's
            os.utime(path, (path.stat().st_atime, mtime))


def sync_drafts(drafts: Iterable[Path]) -> None:
    by_device = defaultdict(list)
    for draft in drafts:
        if not draft.is_symlink() and (status := draft.stat()).st_size:
            by_device[status.st_dev].append(draft)
    for paths in by_device.values():
        sync_all(paths)
