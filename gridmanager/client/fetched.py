"""Gives the files from a remote manager their names here, and destroys nothing that is in the way."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path

from gridmanager.client.othernames import other_paths

REPLACED = ".grid-replaced"
KEEP_SECONDS = 7 * 86400


class FetchFolder:
    def __init__(self, folder: Path, cluster: int, submitted: float) -> None:
        self._folder = folder
        self._cluster = cluster
        self._submitted = submitted
        for old in (folder / REPLACED).glob("*"):
            if old.lstat().st_mtime < time.time() - KEEP_SECONDS:
                shutil.rmtree(old, ignore_errors=True)

    def place(self, draft: Path, name: str) -> str:
        """Give a downloaded file its name, or another if that has changed since the submit. Returns which."""
        path = self._folder / name
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and path.lstat().st_ctime <= self._submitted and not _begins(draft, path):
                (kept := self._folder / REPLACED / str(self._cluster) / name).parent.mkdir(
                    parents=True, exist_ok=True
                )
                path.rename(next(one for one in other_paths(kept, "again") if not os.path.lexists(one)))
        free = (
            one
            for one in other_paths(path, f"batch-{self._cluster}")
            if not os.path.lexists(one) or _begins(draft, one)
        )
        return str(draft.replace(next(free)).relative_to(self._folder))


def _begins(draft: Path, path: Path) -> bool:
    """Whether the draft begins with all of that file, as with an earlier copy of itself or of a log."""
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with draft.open("rb") as new, path.open("rb") as old:
        return all(new.read(len(part)) == part for part in iter(lambda: old.read(1 << 20), b""))
