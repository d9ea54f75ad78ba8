"""Gives finished files their names, and destroys nothing that is there.

A file takes a name that is free. It replaces a file only if that is as it was at submit, or is the same job's
from an earlier run, and then that goes to the store first. Otherwise it takes its other name. Each step is
one rename, and a file that meets its own content is done, so all can be repeated after a crash.
"""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gahp.store import Store
from gahp.trees import identity
from gridmanager.client.othernames import BAD_NAME, other_name, portable
from gridmanager.sandbox import replaced
from gridmanager.sandbox.fileclock import FileClock
from gridmanager.sandbox.provisional import ProvisionalOutputs

Judge = Callable[[Path, os.stat_result], bool]

_renaming = threading.Lock()


@dataclass(eq=False)
class DraftFile:
    """A durable file or link that waits, under a temporary name, in the folder where it belongs."""

    draft: Path
    name: str
    label: str
    """What its other name has in it."""
    reserved: bool = False
    """It may not have `name`, even if that is free."""
    failed: bool = False
    """It replaces only what another failed run has left."""
    is_input: bool = False
    """A file with its content is left untouched, as other jobs may depend on that."""
    is_stream: bool = False
    """Of two such files, an empty one gives way."""
    path: Path | None = None
    """Where its content is in the end. None if it gave way, or there was an error."""
    error: OSError | None = None
    number: int = 0
    """Of the other name that is being tried."""

    @property
    def candidate(self) -> Path:
        name = other_name(self.name, self.label, self.number) if self.number else self.name
        return self.draft.with_name(name)


class Installer:
    def __init__(
        self,
        store: Store,
        job: str,
        since: float,
        is_inherited: Judge = lambda *_: False,
        is_spared: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        """`since` is the time of the job's submit, by this computer's clock. An output of one of the job's
        ancestors `is_inherited`, and counts as if it had been there then. That of another job of its study
        `is_spared`, however long it has been there."""
        self._is_spared = is_spared
        self._is_inherited = is_inherited
        self._store = store
        self._job = job
        self._since = since
        self._provisional = ProvisionalOutputs(store.folder.parent)
        self._placed: set[tuple[int, int]] = set()
        """Devices and inodes. Two of its own files may have one name, as on a disk that ignores case."""
        self._clocks: dict[int, FileClock] = {}

    def install(self, files: Sequence[DraftFile]) -> None:
        """Set the `path` or the `error` of each. Raises OSError if the store cannot take what is replaced."""
        while files:
            doomed = {}
            for file in files:
                try:
                    if status := self._place(file):
                        doomed[file] = status
                except OSError as error:
                    file.error = error
            worthwhile = {file.candidate: status for file, status in doomed.items() if status.st_size}
            kept = replaced.keep(self._store, worthwhile, self._job) if worthwhile else set()
            files = [
                file
                for file, status in doomed.items()
                if (status.st_size and file.candidate not in kept) or not self._replace(file, status)
            ]

    def _place(self, file: DraftFile) -> os.stat_result | None:
        """Try its names in turn. If the next is that of a file to be replaced, return that file's status."""
        own, refused = file.draft.lstat(), False
        while True:
            path, allowed = file.candidate, bool(file.number or not file.reserved)
            try:
                if allowed:
                    with contextlib.suppress(FileExistsError):
                        replaced.rename_if_free(file.draft, path)
                        self._done(file, own)
                        return None
                there = path.lstat()
            except FileNotFoundError:  # it has just been deleted, or the name is reserved
                file.draft.lstat()
                file.number += not allowed
                continue
            except OSError as error:
                if error.errno not in BAD_NAME or refused:
                    raise
                file.name, file.number, refused = portable(file.name), 1, True
                continue
            if _has_content_of(file.draft, own, path, there):
                if not allowed or file.failed or file.is_input or _inode(there) in self._placed:
                    self._done(file, there)
                    return None
                # The new copy has the job's time, and shows to other jobs that this is no old result.
                if self._replace(file, there):
                    return None
            elif allowed and self._may_replace(file, there):
                return there
            elif file.is_stream and not own.st_size:
                return None
            else:
                if not file.number:
                    _narrow(file.draft, own, there)
                file.number += 1

    def _may_replace(self, file: DraftFile, there: os.stat_result) -> bool:
        is_file = stat.S_ISREG(there.st_mode)
        if not (is_file or stat.S_ISLNK(there.st_mode)) or _inode(there) in self._placed:
            return False
        if is_file and not replaced.can_keep(self._store, file.candidate, there):
            return False
        if file.is_stream and not there.st_size:
            return True
        mark = self._provisional.get(file.candidate)
        if file.failed and not (mark and mark.failed):
            return False
        if (mark and mark.job == self._job) or self._is_inherited(file.candidate, there):
            return True
        if there.st_dev not in self._clocks:
            self._clocks[there.st_dev] = FileClock.of(file.draft.parent)
        clock = self._clocks[there.st_dev]
        # No edit follows a submit within a usual tick, though a script may write a file that soon before one.
        is_old = there.st_ctime < self._since + clock.ahead - (clock.tick if clock.tick > 1 else 0)
        return is_old and not self._is_spared(file.candidate)

    def _replace(self, file: DraftFile, seen: os.stat_result) -> bool:
        """False if what has its name has changed since it was seen, so that it must be judged again."""
        try:
            _narrow(file.draft, own := file.draft.lstat(), seen)
            with _renaming:
                if not _is_unchanged(file.candidate, seen):
                    return False
                file.draft.replace(file.candidate)
            self._done(file, own)
        except OSError as error:
            file.error = error
        return True

    def _done(self, file: DraftFile, status: os.stat_result) -> None:
        file.path = file.candidate
        self._placed.add(_inode(status))


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _is_unchanged(path: Path, seen: os.stat_result) -> bool:
    try:
        now = path.lstat()
    except FileNotFoundError:
        return False
    if now.st_nlink > seen.st_nlink:  # the store has linked it, and so has any change in place too
        return now.st_ino == seen.st_ino
    return identity(now) == identity(seen)


def _has_content_of(draft: Path, own: os.stat_result, path: Path, there: os.stat_result) -> bool:
    if stat.S_IFMT(own.st_mode) != stat.S_IFMT(there.st_mode) or own.st_size != there.st_size:
        return False
    with contextlib.suppress(PermissionError, FileNotFoundError):
        if stat.S_ISLNK(own.st_mode):
            return os.readlink(draft) == os.readlink(path)
        with open(draft, "rb") as one, open(path, "rb") as other:
            return all(piece == other.read(len(piece)) for piece in iter(lambda: one.read(1 << 20), b""))
    return False


def _narrow(draft: Path, own: os.stat_result, there: os.stat_result) -> None:
    """Make it no more open than the file that has its name."""
    mode = own.st_mode & (there.st_mode | 0o500) & 0o777
    if stat.S_ISREG(own.st_mode) and stat.S_ISREG(there.st_mode) and mode != own.st_mode & 0o777:
        draft.chmod(mode)
