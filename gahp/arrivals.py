"""Outputs that a site has sent lately, by their content, so that it need not send the same again.

Each site has a folder for each user. A file is named by the hash that we took of it, so a site that names a
hash gets only what it sent itself, for that user. Any entry may vanish.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import time
from pathlib import Path

from glidein.durable import replacing

KEEP_SECONDS = 86400
MAX_BYTES = 2 << 30
"""For all sites together."""
_LEAST_COST = 32 << 10
"""Of an entry, which bounds their number."""


class ArrivalCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._added = 0

    @classmethod
    def of(cls, spool: Path, site: str, user: str | None) -> ArrivalCache:
        return cls(spool / "arrivals" / hashlib.sha256(ascii((site, user)).encode()).hexdigest()[:20])

    def add(self, path: Path, hash: str, copy: bool = False) -> None:
        """`hash` is the SHA-256 that the caller took of the file, which must not change unless `copy`."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(self.folder / hash) as draft:
                draft.unlink()
                (shutil.copyfile if copy else _share)(path, draft)
            self._count(path.stat().st_size)

    def add_content(self, content: bytes) -> None:
        path = f"{self.folder}/{hashlib.sha256(content).hexdigest()}"
        draft = f"{self.folder}/.{os.urandom(8).hex()}"
        with contextlib.suppress(OSError):
            if not self._added:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with open(draft, "xb") as file:
                file.write(content)
            os.replace(draft, path)
            self._count(len(content))

    def note_seen(self, sample: str) -> None:
        """`sample` is a name of our own for a quick look at a file that has been added."""
        with contextlib.suppress(OSError):
            (self.folder / f"seen-{sample}").touch(0o600)

    def has_seen(self, sample: str) -> bool:
        return os.path.exists(self.folder / f"seen-{sample}")

    def get(self, hash: str, target: Path) -> bool:
        """Make `target` a file with this content. False if it has none."""
        try:
            if is_hash := bool(re.fullmatch("[0-9a-f]{64}", hash)):
                os.utime(self.folder / hash)
                _share(self.folder / hash, target)
        except OSError:
            target.unlink(missing_ok=True)
            return False
        return is_hash

    def _count(self, size: int) -> None:
        self._added += max(size, _LEAST_COST)
        if self._added > MAX_BYTES // 8:
            self._added = 0
            trim(self.folder.parent.parent)


def trim(spool: Path) -> None:
    """Remove the entries that are old, and those least recently used that do not fit."""
    entries, room = [], MAX_BYTES
    for path in spool.glob("arrivals/*/*"):
        with contextlib.suppress(OSError):
            entries.append(((status := path.stat()).st_mtime, max(status.st_size, _LEAST_COST), path))
    for used, cost, path in sorted(entries, reverse=True):
        if (room := room - cost) < 0 or used < time.time() - KEEP_SECONDS:
            path.unlink(missing_ok=True)


def _share(source: Path, target: Path) -> None:
    """The stage-out copies a file that has a second name, so a user's edit never reaches an entry."""
    try:
        os.link(source, target)
    except OSError:  # another file system, or one with no hard links
        shutil.copyfile(source, target)
