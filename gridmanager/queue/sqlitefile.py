"""Looks at an SQLite queue as a file: whether it is whole, and how far it can have come."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import struct
from pathlib import Path

_LOG_HEADER = struct.Struct(">8xI4x8s8x")
"""The page size and the salts of a write-ahead log. See sqlite.org/fileformat2.html."""
_FRAME_HEADER = struct.Struct(">4xI8s8x")
"""A size, which is not 0 if the frame ends a commit, and the salts."""


def is_corruption(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def verify(connection: sqlite3.Connection) -> str | None:
    """The first fault in the structure of its pages."""
    (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    return None if verdict == "ok" else str(verdict).splitlines()[-1]


def verify_file(path: Path, serial: int) -> str | None:
    """As `verify`, for a file that should end with that commit."""
    try:
        with _without_log(path) as connection:
            return verify(connection) or (None if _serial_in(path) == serial else "it lacks the last commits")
    except sqlite3.Error as error:
        if is_corruption(error):
            return str(error)
        raise OSError(0, str(error)) from None


def copy_from(descriptor: int, target: Path) -> None:
    with target.open("wb") as file:
        while data := os.pread(descriptor, 1 << 20, file.tell()):
            file.write(data)


def highest_serial(path: Path) -> int | None:
    """The serial number in the file itself, plus the commits in its write-ahead log, if there is one."""
    with contextlib.suppress(OSError, struct.error), open(f"{path}-wal", "rb") as log:
        size, salts = _LOG_HEADER.unpack(log.read(_LOG_HEADER.size))
        commits = 0
        while len(header := log.read(_FRAME_HEADER.size)) == _FRAME_HEADER.size:
            ends_commit, own_salts = _FRAME_HEADER.unpack(header)
            commits += bool(ends_commit) and own_salts == salts
            log.seek(size, os.SEEK_CUR)
        if (serial := _serial_in(path)) is not None:
            return serial + commits
    return None


class OverwriteWatch:
    """Notices that the file of an open database was cut, or that an older one was copied over it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen = path.stat()
        self._serial = _serial_in(path) or 0

    def overwritten(self) -> bool:
        """A file that is only deleted or renamed still serves whoever has it open."""
        try:
            now = self._path.stat()
        except OSError:
            return False
        if now.st_ino != self._seen.st_ino or now.st_ctime_ns == self._seen.st_ctime_ns:
            return False
        self._seen = now
        if (serial := _serial_in(self._path)) is None:  # as after a checkpoint that found the disk full
            return not now.st_size
        before, self._serial = self._serial, serial
        return serial < before


def _serial_in(path: Path) -> int | None:
    """That of the last commit which has left the write-ahead log, if the file can be read without that."""
    with contextlib.suppress(sqlite3.Error), _without_log(path) as connection:
        rows = connection.execute("SELECT value FROM settings WHERE name = 'serial'").fetchall()
        return int(rows[0][0]) if rows else 0
    return None


def _without_log(path: Path) -> contextlib.closing[sqlite3.Connection]:
    """Unlike a plain `open` and `close`, this does not end a lock that the process has on the file."""
    return contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True))
