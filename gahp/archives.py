"""Reads the headers of a tar archive that a site made, and so cannot be trusted.

`tarfile` takes five times as long over a header as the system takes to make a small file. This knows the
formats ustar, pax and GNU, and that archives may follow one another in a file.
"""

from __future__ import annotations

import os
import re
import struct
import sys
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

FILE, HARD_LINK, LINK, FOLDER, OTHER = b"0", b"1", b"2", b"5", b"?"

_BLOCK = 512
_HEADER = struct.Struct("100s8s16x12s12s8sc100s6s82x155s12x")
"""The name, mode, size, time, checksum, type, link's target, magic, and what comes before the name."""
_KINDS = {b"\0": FILE, b"7": FILE} | {kind: kind for kind in (FILE, HARD_LINK, LINK, FOLDER)}
_NO_CONTENT = b"123456"
_ABOUT_THE_NEXT = b"xXgLK"
_MOST_ABOUT = 1 << 20
_ONLY_TIMES = re.compile(rb"\d+ mtime=([-.\d]+)\n(?:\d+ [ac]time=[-.\d]+\n)*")
"""All that GNU tar has to add for most files."""
_ADLER_MODULUS = 65521
_ENCODING = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


class ArchiveMember(NamedTuple):
    name: str
    kind: bytes
    mode: int
    mtime: float
    link: str
    start: int
    """Where its content is in the archive."""
    size: int


def members(archive: IO[bytes]) -> Iterator[ArchiveMember]:
    """Raises ValueError if it is damaged or cut short."""
    start, end, more = 0, archive.seek(0, os.SEEK_END), dict[bytes, bytes]()
    while archive.seek(start) < end:
        if len(header := archive.read(_BLOCK)) < _BLOCK:
            raise ValueError("their archive is cut short")
        start += _BLOCK
        if (total := zlib.adler32(header, 0) & 0xFFFF) == 0 and not header.strip(b"\0"):
            continue
        name, mode, length, mtime, checksum, kind, link, magic, prefix = _HEADER.unpack(header)
        is_about = kind in _ABOUT_THE_NEXT
        size = int(more[b"size"]) if b"size" in more and not is_about else _number(length)
        # Adler-32 begins with the sum of the bytes, in which the checksum's own count as spaces.
        if (total - sum(checksum) + 8 * 32 - _number(checksum)) % _ADLER_MODULUS or size < 0:
            raise ValueError("their archive is damaged")
        size *= kind not in _NO_CONTENT
        if start + size > end or (is_about and size > _MOST_ABOUT):
            raise ValueError("their archive is cut short")
        if is_about:
            more |= _fields(kind, archive.read(size))
        else:
            name = name.partition(b"\0")[0]
            if prefix[0] and magic == b"ustar\0":
                name = prefix.partition(b"\0")[0] + b"/" + name
            yield ArchiveMember(
                more.get(b"path", name).decode(*_ENCODING),
                OTHER if b"sparse" in more else _KINDS.get(kind, OTHER),
                _number(mode) & 0o7777,
                float(more.get(b"mtime") or _number(mtime)),
                more.get(b"linkpath", link.partition(b"\0")[0]).decode(*_ENCODING),
                start,
                size,
            )
            more = {}
        start += size + -size % _BLOCK


def _fields(kind: bytes, text: bytes) -> dict[bytes, bytes]:
    """What a header of this kind says of the next member."""
    if times := kind == b"x" and _ONLY_TIMES.fullmatch(text):
        return {b"mtime": times[1]}
    if kind in b"LK":
        return {b"path" if kind == b"L" else b"linkpath": text.partition(b"\0")[0]}
    fields, start = {}, 0
    while start < len(text) and kind != b"g":  # each is "LENGTH KEY=VALUE\n"
        digits, space, _ = text[start : start + 10].partition(b" ")
        if not (space and digits.isdigit() and int(digits) > len(digits)):
            raise ValueError("their archive is damaged")
        key, _, value = text[start + len(digits) + 1 : (start := start + int(digits)) - 1].partition(b"=")
        fields[b"sparse" if key.startswith(b"GNU.sparse.") else key] = value
    return fields


def _number(field: bytes) -> int:
    """In octal or, if too large for that, in base 256."""
    if field[0] >= 0x80:
        return int.from_bytes(field[1:]) - ((field[0] == 0xFF) << 8 * (len(field) - 1))
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        raise ValueError("their archive is damaged") from None
