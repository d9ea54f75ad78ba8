"""Finds a job's own stdout or stderr at home, although other jobs may have used the same file since."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from classads.arguments import split_environment
from gahp.store import Store
from glidein.files import read_range
from gridmanager.attributes import ENVIRONMENT_FILE, TASK_CALL
from gridmanager.jobs import causes, launch
from gridmanager.jobs.job import LOCAL, Job
from gridmanager.sandbox import replaced
from gridmanager.sandbox.names import in_real_folder
from gridmanager.sandbox.provisional import fingerprint

RECORDS = {"Out": "GridStdout", "Err": "GridStderr"}
"""The attribute that has each stream's fingerprint, with @OFFSET if it was added to a file, and then its path
unless that is the usual one."""
_EMPTY = "0"
_MOST_READ = 1 << 20
_TAIL = 8192
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW", re.IGNORECASE)
_SHORTEST_SECRET = 6


class StoredStream(NamedTuple):
    """A file, or a piece of one."""

    path: Path
    start: int = 0
    size: int | None = None

    def read(self, offset: int) -> bytes:
        """Its next part. A negative offset counts from its end. Raises OSError."""
        size = self.path.stat().st_size if self.size is None else self.size
        offset = max(size + offset, 0) if offset < 0 else min(offset, size)
        return read_range(str(self.path), self.start + offset, min(size - offset, _MOST_READ))


def record(source: Path | bytes, path: Path | None) -> str:
    """The value of that attribute."""
    if (mark := fingerprint(source)).startswith(f"{_EMPTY}-"):
        return _EMPTY
    return f"{mark} {path}" if path else mark


def record_piece(piece: StoredStream, is_usual: bool) -> str:
    """The same, for one that was added to a file."""
    return f"{fingerprint(*piece)}@{piece.start}{f' {piece.path}' * (not is_usual)}" if piece.size else _EMPTY


def find(job: Job, stream: str, store: Store) -> StoredStream | None:
    """The `Out` or `Err` of its last run. None if it was changed or deleted. It blocks."""
    stream = "Out" if launch.joins_streams(job) else stream
    mark, _, other = job.text(RECORDS[stream]).partition(" ")
    usual = launch.stream_destination(job, stream)
    if mark == _EMPTY or usual is None or (not mark and job.text(TASK_CALL)):
        return StoredStream(Path(os.devnull))
    path = Path(other or os.path.realpath(usual))
    mark, _, start = mark.partition("@")
    part = (int(start), int(mark.partition("-")[0])) if start else (0, None)
    with contextlib.suppress(OSError):
        if path.is_file() and (not mark or fingerprint(path, *part) == mark):
            return StoredStream(path, *part)
    for version in replaced.versions(store, str(in_real_folder(path))) if mark else ():
        with contextlib.suppress(OSError):
            kept = Path(store.path(version.member.content))
            if not stat.S_ISLNK(version.member.mode) and fingerprint(kept, *part) == mark:
                return StoredStream(kept, *part)
    return None


def in_place(job: Job, stream: str) -> Path | None:
    """The file of its `Out` or `Err`, if it ran on this computer in its own folder and wrote that itself."""
    is_here = job.text("AssignedSite") == LOCAL and not (job.cluster.remote_user or job.text("RemoteIwd"))
    if is_here and not launch.transfers(job) and job.text(stream) not in ("", os.devnull):
        return Path(job.text("Iwd"), job.text(stream))
    return None


def tail(stream: Path | bytes) -> str:
    """The end of a stream that a site delivered. Raises OSError."""
    if isinstance(stream, Path):
        stream = StoredStream(stream).read(-_TAIL)
    return stream[-_TAIL:].replace(b"\0", b" ").decode(errors="replace")


def error_line(job: Job, stdout: Path | bytes, stderr: Path | bytes) -> str:
    """The last line of a run's errors, given the streams that were delivered. It blocks."""
    errors = tail(stdout if launch.joins_streams(job) else stderr)
    with contextlib.suppress(OSError):
        if (own := in_place(job, "Err")) and own.is_file():
            errors = tail(own)
    return causes.last_line(_without_secrets(job, errors)) if errors else ""


def _without_secrets(job: Job, text: str) -> str:
    """The line is stored and mailed, and no record may keep a key that the job inherited."""
    with contextlib.suppress(OSError, ValueError):
        file = job.text(ENVIRONMENT_FILE)
        for name, value in split_environment(Path(file).read_text("utf-8") if file else "").items():
            if _SECRET.search(name) and len(value) >= _SHORTEST_SECRET:
                text = text.replace(value, f"${name}")
    return text
