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


def verify_file(path: Path) -> str | None:
    try:
        with _without_log(path) as connection:
            return verify(connection)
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
    with contextlib.suppress(OSError, sqlite3.Error, struct.error), open(f"{path}-wal", "rb") as log:
        size, salts = _LOG_HEADER.unpack(log.read(_LOG_HEADER.size))
        commits = 0
        while len(header := log.read(_FRAME_HEADER.size)) == _FRAME_HEADER.size:
            ends_commit, own_salts = _FRAME_HEADER.unpack(header)
            commits += bool(ends_commit) and own_salts == salts
            log.seek(size, os.SEEK_CUR)
        with _without_log(path) as connection:
            for (serial,) in connection.execute("SELECT value FROM settings WHERE name = 'serial'"):
                return int(serial) + commits
    return None


def _without_log(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True))
