"""Finds the last lines of a stream that can be read only from an offset, and whose length is not known."""

from __future__ import annotations

from collections.abc import Callable

from glidein.peek import PEEK_BYTES


def start_of_tail(read: Callable[[int], bytes], lines: int) -> int:
    """The offset of the last `lines` lines. `read` gives up to PEEK_BYTES, and fewer only at the end."""
    if not lines:
        return _length(read)
    end = _length(read) - 1  # a line end there starts no line
    while end > 0:
        start = max(end - PEEK_BYTES, 0)
        data = read(start)[: end - start]
        if (count := data.count(b"\n")) >= lines:
            return start + len(data.rsplit(b"\n", lines)[0]) + 1
        end, lines = start, lines - count
    return 0


def _length(read: Callable[[int], bytes]) -> int:
    """By doubling and then halving, so the reads grow with the logarithm of the length."""
    least, most, offset = 0, None, 0
    while most is None or least < most:
        if not (size := len(read(offset))):
            most = offset
        elif size < PEEK_BYTES:
            return offset + size
        else:
            least = offset + size
        offset = 2 * least if most is None else max((least + most - PEEK_BYTES) // 2, least)
    return least
