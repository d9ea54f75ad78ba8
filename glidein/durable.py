"""Writing files in one step, and so that they survive a crash of the computer."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

Placing = Callable[[Path, Path], object]
_FEW = 200


def sync(path: Path | str) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(paths: Sequence[Path | str], folders: Iterable[Path | str] = ()) -> None:
    """Flush files and folders of one file system. For many, Linux can flush all of that far sooner."""
    if len(paths) > _FEW and can_sync_at_once():
        sync_file_system(paths[0])
        return
    for path in paths:
        sync(path)
    sync_folders(folders)


def can_sync_at_once() -> bool:
    return sys.platform == "linux"


def sync_file_system(path: Path | str) -> None:
    """Flush all of the one that this file or folder is on."""
    import ctypes  # a startd seldom needs it

    descriptor = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    finally:
        os.close(descriptor)


def sync_folders(folders: Iterable[Path | str]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            sync(folder)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o600, place: Placing = Path.replace) -> Iterator[Path]:
    """An empty file to fill, which has its mode from the first byte. `place` then gives it this name."""
    draft = path.with_name(f".grid-{os.urandom(8).hex()}")
    draft.touch(mode, exist_ok=False)
    try:
        yield draft
        place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(
    path: Path, content: bytes | Iterable[bytes], mode: int = 0o600, place: Placing = Path.replace
) -> None:
    """A reader finds all of the old content or all of the new, even after a crash."""
    with replacing(path, mode, place) as draft, draft.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())
