"""Makes one gzip stream in threads, as `pigz` does, while its input is still being read."""

from __future__ import annotations

import struct
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_THREADS = 2
_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\x03"
"""Deflate, with no name and no time."""


def compressed(blocks: Iterable[bytearray], level: int) -> Iterator[bytes]:
    """In pieces that are not empty. A stream of one block is one piece, and needs no thread."""
    crc, size, last, header = 0, 0, bytearray(), _HEADER
    waiting = deque[Future[bytes]]()
    with ThreadPoolExecutor(_THREADS) as threads:
        for block in blocks:
            if last:
                waiting.append(threads.submit(_deflate, header, last, level, zlib.Z_SYNC_FLUSH))
                header = b""
            crc, size, last = zlib.crc32(block, crc), size + len(block), block
            if len(waiting) > _THREADS:
                yield waiting.popleft().result()
        end = _deflate(header, last, level, zlib.Z_FINISH) + struct.pack("<II", crc, size % (1 << 32))
        yield from (each.result() for each in waiting)
    yield end


def _deflate(header: bytes, block: bytearray, level: int, ending: int) -> bytes:
    deflate = zlib.compressobj(level, wbits=-zlib.MAX_WBITS)
    return header + deflate.compress(block) + deflate.flush(ending)
