"""Reads an entry for a site's store, and gives it the name by which the wrapper checks it."""

from __future__ import annotations

import zlib

from gahp.inputs import StoreEntry

_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
"""POSIX `cksum` and zlib use one polynomial, and take the bits of a byte in opposite orders."""


class EntryReader:
    def __init__(self, entry: StoreEntry) -> None:
        self.size = 0
        """Of what has been read."""
        self.ended = False
        self._key = entry.key
        self._chunks = entry.chunks()
        self._ahead = b""
        self._crc = 0xFFFFFFFF

    def read(self, length: int) -> bytes:
        """The next bytes, which are fewer only at the end. It blocks. Raises OSError."""
        parts, size = [self._ahead], len(self._ahead)
        while size <= length and not self.ended:
            parts.append(chunk := next(self._chunks, b""))
            size, self.ended = size + len(chunk), not chunk
            self._crc = zlib.crc32(chunk.translate(_MIRRORED), self._crc)
        end = len(parts[-1]) - max(size - length, 0)
        parts[-1], self._ahead = parts[-1][:end], parts[-1][end:]
        self.size += min(size, length)
        return b"".join(parts)

    @property
    def name(self) -> str:
        """KEY-SIZE-CRC, once all of it has been read."""
        length = self.size.to_bytes((self.size.bit_length() + 7) // 8, "little")
        crc = zlib.crc32(length.translate(_MIRRORED), self._crc)
        return f"{self._key}-{self.size}-{int(f'{crc:032b}'[::-1], 2)}"
