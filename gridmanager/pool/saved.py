"""Reads `pool/GLIDEIN/results`, where startds save the frames that they may not have delivered."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence

from glidein import wire

_PIECE = 4 << 20
_NAME = re.compile(r"pool/\w+/results/([0-9a-f]{12})\.([0-9a-f]+\+?|~)", re.A)

ReadRanges = Callable[[Sequence[tuple[str, int, int]]], Awaitable[list[bytes]]]
"""Reads files at a site or on this computer. Each range is a path, an offset and a length."""


async def saved_results(sizes: Mapping[str, int], read: ReadRanges) -> AsyncIterator[tuple[str, wire.Reader]]:
    """Each of these files with its startd's id: checkpoints first, and goodbyes last."""
    found = sorted(filter(None, map(_NAME.fullmatch, sizes)), key=lambda name: (name[2][-1] != "+", name[2]))
    for start in range(0, len(found), 200):
        some = found[start : start + 200]
        heads = await read([(name[0], 0, min(sizes[name[0]], _PIECE // 64)) for name in some])
        for name, head in zip(some, heads, strict=True):
            yield name[1], _SavedFile(read, name[0], head, sizes[name[0]])


class _SavedFile:
    def __init__(self, read: ReadRanges, path: str, head: bytes, size: int) -> None:
        self._read = read
        self._path = path
        self._size = size
        self._buffer = bytearray(head)
        self._fetched = len(head)

    async def readexactly(self, count: int) -> bytes:
        while len(self._buffer) < count:
            if self._fetched >= self._size:
                raise EOFError
            (data,) = await self._read([(self._path, self._fetched, min(_PIECE, self._size - self._fetched))])
            if not data:
                raise OSError(f"{self._path} is shorter than it was")
            self._buffer += data
            self._fetched += len(data)
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data
