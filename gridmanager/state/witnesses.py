"""The records on this computer that show whether the queue's database is the latest and only copy."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

from gahp.marks import Mark
from glidein.durable import write_whole
from gridmanager.home import Home

IDENTITY = "identity"
"""The setting that has what `identify` returned."""
_WIDTH = 64


class MarkFile:
    """It is written in place after each commit, and never flushed: to be behind or missing proves nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._written = b""

    @classmethod
    def inside(cls, home: Home) -> MarkFile:
        return cls(home.state / "mark")

    @classmethod
    def outside(cls, queue: str) -> MarkFile:
        """A copy or a restore of the state folder does not include it."""
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return cls(Path(cache, "gridmanager", "marks", queue))

    def read(self) -> Mark | None:
        """None also if it is what this object wrote last."""
        try:
            if self._descriptor is None:
                found = self.path.read_bytes()
            else:
                found = os.pread(self._descriptor, _WIDTH, 0)
        except OSError:
            return None
        return None if found == self._written else Mark.parse(found.decode(errors="replace"))

    def write(self, mark: Mark) -> None:
        with contextlib.suppress(OSError):
            if self._descriptor is None:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            self._written = f"{mark!s:{_WIDTH - 1}}\n".encode()
            os.pwrite(self._descriptor, self._written, 0)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def has_held_a_queue(home: Home) -> bool:
    """Both are made only after the queue's first commit. The first release made only the second."""
    return MarkFile.inside(home).path.exists() or (home.state / "pool").is_dir()


def identify(home: Home) -> dict[str, Any]:
    """Make a file that no copy can imitate. Returns its inode and change time, and where it is."""
    write_whole(path := home.state / "identity", b"A copy of this folder is told by this file's inode.\n")
    status = path.stat()
    return {"inode": status.st_ino, "changed": status.st_ctime_ns, **whereabouts(home)}


def whereabouts(home: Home) -> dict[str, str]:
    return {"host": socket.gethostname(), "state": str(home.state), "home": os.path.expanduser("~")}


def is_copy(home: Home, identity: dict[str, Any]) -> bool:
    """A copy changes both. `chmod -R` changes only the time, and some file systems renumber at each mount."""
    try:
        status = (home.state / "identity").stat()
    except FileNotFoundError:
        return True
    return bool(status.st_ino != identity["inode"] and status.st_ctime_ns != identity["changed"])
