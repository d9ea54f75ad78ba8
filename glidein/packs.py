"""Packs: the small files of an input, as one entry of a site's or a startd's store.

A pack is a gzipped tar archive of folders and plain files, with their modes and their times to the
nanosecond. `tarfile` takes longer over one header than it takes to copy a small file, and so is not used.
"""

from __future__ import annotations

import gzip
import os
import struct
from collections.abc import Mapping
from typing import TypedDict

BLOCK = 512
END = bytes(20 * BLOCK)
"""What ends an archive, for every tar."""
_HEADER = struct.Struct("100s48s8sc100x8s247x")
"""GNU tar's: the name; mode, owner, group, size and time; the checksum; the type; and the magic."""
_MAGIC = b"ustar  \0"
_FILE, _FOLDER, _LONG_NAME, _EXTENDED = b"0", b"5", b"L", b"x"
_BILLION = 1_000_000_000


class Recipe(TypedDict):
    """How to make one input in a sandbox from the entries of a store, in this order."""

    packs: list[str]
    """The first is whole, and each further one has what changed since the one before."""
    removed: list[str]
    """What the earlier packs have and the input no longer does."""
    large: list[tuple[str, str, int]]
    """The entry, name and mode of each large file. A pack has an empty file with its time in its place."""


def entries_of(recipe: Recipe) -> list[str]:
    return [*recipe["packs"], *(entry for entry, _, _ in recipe["large"])]


def renamed(recipe: Recipe, names: Mapping[str, str]) -> Recipe:
    large = [(names[entry], name, mode) for entry, name, mode in recipe["large"]]
    return {"packs": [names[pack] for pack in recipe["packs"]], "removed": recipe["removed"], "large": large}


def member(name: str, content: bytes | None, mode: int, mtime_ns: int) -> bytes:
    """A file as it stands in a tar archive, or with no content a folder."""
    seconds, fraction = divmod(min(max(mtime_ns, 0), ((1 << 33) - 1) * _BILLION), _BILLION)
    path, before = os.fsencode(name), b""
    if fraction:
        before += _record(b"time", _EXTENDED, b"30 mtime=%010d.%09d\n" % (seconds, fraction), 0o600, 0)
    if len(path) >= 100:
        before += _record(b"././@LongLink", _LONG_NAME, path + b"\0", 0, 0)
    return before + _record(path[:100], _FOLDER if content is None else _FILE, content or b"", mode, seconds)


def unpack(pack: str, folder: str) -> None:
    """Unpack one of our own over whatever is there. Raises OSError."""
    folders, path, fraction = [], b"", 0
    with gzip.open(pack) as archive:
        while (header := archive.read(BLOCK)).strip(b"\0"):
            name, numbers, _, kind, _ = _HEADER.unpack(header)
            mode, _, _, size, seconds = (int(number, 8) for number in numbers.split(b"\0")[:5])
            content = archive.read(size + -size % BLOCK)[:size]
            if kind == _EXTENDED:
                fraction = int(content[-10:])
            elif kind == _LONG_NAME:
                path = content
            else:
                target = f"{folder}/{os.fsdecode((path or name).rstrip(bytes(1)))}"
                times, path, fraction = (seconds * _BILLION + fraction,) * 2, b"", 0
                if kind == _FOLDER:
                    os.makedirs(target, 0o700, exist_ok=True)
                    folders.append((target, mode, times))
                else:
                    _write(target, content, mode, times)
    for target, mode, times in folders:
        os.chmod(target, mode)
        os.utime(target, ns=times)


def _record(name: bytes, kind: bytes, content: bytes, mode: int, seconds: int) -> bytes:
    numbers = b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (mode, 0, 0, len(content), seconds)
    checksum = sum(name + numbers + b" " * 8 + kind + _MAGIC)
    header = _HEADER.pack(name, numbers, b"%06o\0 " % checksum, kind, _MAGIC)
    return b"".join((header, content, bytes(-len(content) % BLOCK)))


def _write(path: str, content: bytes, mode: int, times: tuple[int, int]) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:  # it may be read-only
        os.unlink(path)
        return _write(path, content, mode, times)
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fchmod(descriptor, mode)
        return os.utime(descriptor, ns=times)
