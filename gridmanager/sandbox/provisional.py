"""Marks the outputs that a later run is expected to replace: those of a job that failed or runs again.

A mark is a link whose name stands for one version of one file. If it is lost, both files are kept.
"""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from pathlib import Path
from typing import NamedTuple

KEEP_SECONDS = 60 * 86400
_END_BYTES = 4096


class ProvisionalMark(NamedTuple):
    job: str
    failed: bool


class ProvisionalOutputs:
    def __init__(self, state: Path) -> None:
        self._folder = f"{state}/spool/provisional"

    def add(self, path: Path, mark: ProvisionalMark) -> None:
        """The mark follows the file through a rename, and not through an edit."""
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, exist_ok=True)
            os.symlink(f"{mark.job} {mark.failed:d}", self._place(path))

    def get(self, path: Path) -> ProvisionalMark | None:
        with contextlib.suppress(OSError):
            job, _, failed = os.readlink(self._place(path)).partition(" ")
            return ProvisionalMark(job, failed == "1")
        return None

    def remove(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._place(path))

    def drop_old(self) -> None:
        drop_old_links(self._folder)

    def _place(self, path: Path) -> str:
        status = path.lstat()
        content = "link" if path.is_symlink() else fingerprint(path)
        return f"{self._folder}/{status.st_ino:x}-{status.st_mtime_ns:x}-{content}"


def drop_old_links(folder: Path | str) -> None:
    with contextlib.suppress(OSError), os.scandir(folder) as links:
        for link in links:
            if link.stat(follow_symlinks=False).st_mtime < time.time() - KEEP_SECONDS:
                os.unlink(link)


def fingerprint(source: Path | bytes, start: int = 0, size: int | None = None) -> str:
    """Tells versions of a file apart by its size and its two ends, which is quick however large it is.

    A file's part from `start` on, of at most `size` bytes, can stand for a whole file.
    """
    if isinstance(source, bytes):
        size, ends = len(source), source[:_END_BYTES] + source[-_END_BYTES:]
    else:
        with open(source, "rb", buffering=0) as file:
            left = max(os.fstat(file.fileno()).st_size - start, 0)
            size = left if size is None else min(size, left)
            end = min(size, _END_BYTES)
            ends = b"".join(os.pread(file.fileno(), end, start + at) for at in (0, size - end))
    return f"{size}-{zlib.crc32(ends):x}"
