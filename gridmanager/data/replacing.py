"""Whether a copy may replace the file that has its name, and the record of our own writes that helps to tell.

A server gives times to the second, and a plugin gives none. The record is exact, and says whose a file is.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gridmanager.client.othernames import other_paths
from gridmanager.data.endpoints.base import OVERWRITE, UNSEEN, Endpoint, FileEntry, InTheWay
from gridmanager.jobs.locations import Checksum, Location

MOST_RECORDS = 20_000


class Write(NamedTuple):
    time: float
    checksum: Checksum
    job: str
    """Empty unless it is the output of one job alone."""
    failed: bool


class WriteLog:
    """The last write to each place, as a link that is named by a hash of the place."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._locks = [threading.Lock() for _ in range(256)]
        self._added = itertools.count()

    def lock(self, place: Location) -> threading.Lock:
        """To be held from the last look at a place until the write is recorded."""
        return self._locks[int(self._path(place).name[:2], 16)]

    def get(self, place: Location) -> Write | None:
        with contextlib.suppress(OSError, ValueError):
            when, algorithm, digits, job, failed = os.readlink(self._path(place)).split(" ")
            return Write(float(when), Checksum(algorithm, digits), job, failed == "1")
        return None

    def add(self, place: Location, write: Write) -> None:
        with contextlib.suppress(OSError):  # without it, the server's time decides
            self._folder.mkdir(parents=True, exist_ok=True)
            (path := self._path(place)).unlink(missing_ok=True)
            path.symlink_to(f"{write.time} {' '.join(write.checksum)} {write.job} {write.failed:d}")
            if next(self._added) % (MOST_RECORDS // 4) == 0:
                by_age = sorted(self._folder.iterdir(), key=lambda each: each.lstat().st_mtime)
                for old in by_age[:-MOST_RECORDS]:
                    old.unlink()

    def _path(self, place: Location) -> Path:
        name = ascii((place.endpoint, os.path.normpath(place.plain_path), place.query))
        return self._folder / hashlib.sha256(name.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Writer:
    """Who wants a name: a transfer, or a job for its output."""

    asked_at: float
    """A file that has changed since then is not what the user meant to replace."""
    job: str = ""
    """A job may also replace what it left in an earlier run."""
    failed: bool = False
    """The output of a failed run replaces only that of another."""
    label: str = ""
    """For the other name that an output takes if its own is taken. With none, the copy fails."""
    unseen: bool = False
    """It may replace a file at an endpoint that cannot be asked about it."""

    def places(self, wanted: Location) -> Iterator[tuple[Location, Writer]]:
        """The places to try in turn, each with the rule that holds there."""
        yield wanted, self
        if self.label:
            for path in itertools.islice(other_paths(Path(wanted.name), self.label), 1, 1000):
                # No good result has a failed run's label.
                yield wanted.parent.child(path.name), replace(self, failed=False)

    def check_early(self, at: Endpoint, log: WriteLog, place: Location, size: int | None) -> None:
        """Raise InTheWay if that is plain before the file has travelled."""
        there = self._look(at, place, "sha256")
        differs = there and there.size not in (None, size) and _changed(there) < math.inf
        if there and differs and not self._may_replace(at, place, there, log.get(place)):
            raise _in_the_way(place, there)

    @contextlib.contextmanager
    def naming(
        self, at: Endpoint, log: WriteLog, place: Location, size: int, checksum: Checksum
    ) -> Iterator[bool]:
        """The block gives a file its name, and is told whether the endpoint must refuse to replace one.

        Raises InTheWay unless that loses nothing which is wanted.
        """
        with log.lock(place):
            there, last = self._look(at, place, checksum.algorithm), log.get(place)
            if only_if_absent := there is UNSEEN and not self.unseen:
                there = None
            shared = there is not None and not self._may_replace(at, place, there, last)
            if there and shared and not _is_same(at, place, there, last, size, checksum):
                raise _in_the_way(place, there)
            yield only_if_absent
            if shared and last and (last.job, last.checksum) == (self.job, checksum):
                return
            if self.job or place.scheme != "file":  # a file here tells its own time exactly
                job, failed = ("", False) if shared else (self.job, self.failed)
                log.add(place, Write(time.time(), checksum, job, failed))

    def _may_replace(self, at: Endpoint, place: Location, there: FileEntry, last: Write | None) -> bool:
        if last and last.time > self.asked_at and not (self.job and last.job == self.job):
            return False
        if self.failed and not (last and last.failed):
            return False
        if there is UNSEEN or (not self.failed and _changed(there) <= self.asked_at):
            return True
        return last is not None and _holds(at, place, there, last.checksum)

    def _look(self, at: Endpoint, place: Location, algorithm: str) -> FileEntry | None:
        for _ in range(3):  # a slow answer blurs the time of the change
            began, there = time.monotonic(), at.occupant(place)
            if not there or time.monotonic() - began < 1:
                break
        return at.probe(place, algorithm) if there is UNSEEN and not self.unseen else there


def _in_the_way(place: Location, there: FileEntry) -> InTheWay:
    if there.checksum and there.modified_by is None:
        return InTheWay(f"{place} exists and its age is not known, so it is kept; to replace it, {OVERWRITE}")
    return InTheWay(
        f"{place} has changed since the submit, or too shortly before it to tell, so it is kept; "
        "move it away and retry, or submit again to replace it"
    )


def _holds(at: Endpoint, place: Location, there: FileEntry, checksum: Checksum) -> bool:
    if there.checksum and there.checksum.algorithm == checksum.algorithm:
        return there.checksum == checksum
    return not at.holds_other(place, checksum)


def _changed(there: FileEntry) -> float:
    """A file whose server gives no time may have changed just now."""
    return math.inf if there.modified_by is None else there.modified_by


def _is_same(
    at: Endpoint, place: Location, there: FileEntry, last: Write | None, size: int, checksum: Checksum
) -> bool:
    if there is UNSEEN:
        return last is not None and last.checksum == checksum
    return there.size in (None, size) and _holds(at, place, there, checksum)
