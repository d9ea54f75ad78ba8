"""Finds a job's own stdout or stderr at home, although other jobs may have used the same file since."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

from gahp.store import Store
from gridmanager.jobs import launch
from gridmanager.jobs.job import Job
from gridmanager.sandbox import replaced
from gridmanager.sandbox.names import in_real_folder
from gridmanager.sandbox.provisional import fingerprint

RECORDS = {"Out": "GridStdout", "Err": "GridStderr"}
"""The attribute that has each stream's fingerprint, and then its path unless that is the usual one."""
_EMPTY = "0"


def record(source: Path | bytes, path: Path | None) -> str:
    """The value of that attribute."""
    if (mark := fingerprint(source)).startswith(f"{_EMPTY}-"):
        return _EMPTY
    return f"{mark} {path}" if path else mark


def find(job: Job, stream: str, store: Store) -> Path | None:
    """The file with the `Out` or `Err` of its last run. None if it was changed or deleted. It blocks."""
    stream = "Out" if launch.joins_streams(job) else stream
    mark, _, other = job.text(RECORDS[stream]).partition(" ")
    usual = launch.stream_destination(job, stream)
    if mark == _EMPTY or usual is None:
        return Path(os.devnull)
    path = Path(other or os.path.realpath(usual))
    with contextlib.suppress(OSError):
        if path.is_file() and (not mark or fingerprint(path) == mark):
            return path
    for version in replaced.versions(store, str(in_real_folder(path))) if mark else ():
        with contextlib.suppress(OSError):
            kept = Path(store.path(version.member.content))
            if not stat.S_ISLNK(version.member.mode) and fingerprint(kept) == mark:
                return kept
    return None
