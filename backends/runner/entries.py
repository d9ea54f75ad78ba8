"""Reads an entry for a site's store, and gives it the name by which the wrapper checks it."""

from __future__ import annotations

import subprocess
import weakref
import zlib

from gahp.inputs import StoreEntry

_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
"""POSIX `cksum` and zlib use one polynomial, and take the bits of a byte in opposite orders."""
_WORTH_A_PROCESS = 32 << 20


class Checksum:
    """What `cksum` prints. For much data it is that program, which can be many times as fast. It blocks."""

    def __init__(self, expected: int) -> None:
        """`expected` is about how many bytes will come."""
        self._size, self._crc = 0, 0xFFFFFFFF
        self._process = None
        if expected >= _WORTH_A_PROCESS:
            self._process = subprocess.Popen(["cksum"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._finish = weakref.finalize(self, self._process.communicate)

    def add(self, data: bytes) -> None:
        self._size += len(data)
        if self._process and self._process.stdin:
            self._process.stdin.write(data)
        else:
            self._crc = zlib.crc32(data.translate(_MIRRORED), self._crc)

    def name(self, key: str) -> str:
        """KEY-SIZE-CRC. Nothing can be added after this. Raises OSError."""
        if self._process:
            said = (self._finish() or [b""])[0].split()
            if said[1:2] != [b"%d" % self._size]:
                raise OSError(0, "it gave no checksum", "cksum")
            return f"{key}-{self._size}-{int(said[0])}"
        length = self._size.to_bytes((self._size.bit_length() + 7) // 8, "little")
        crc = zlib.crc32(length.translate(_MIRRORED), self._crc)
        return f"{key}-{self._size}-{int(f'{crc:032b}'[::-1], 2)}"


class EntryReader:
    def __init__(self, entry: StoreEntry) -> None:
        self.size = 0
        """Of what has been read."""
        self.name = ""
        """KEY-SIZE-CRC, once all of it has been read."""
        self._key = entry.key
        self._chunks = entry.chunks()
        self._ahead = b""
        self._checksum = Checksum(entry.size)

    @property
    def ended(self) -> bool:
        return bool(self.name)

    def read(self, length: int) -> bytes:
        """The next bytes, which are fewer only at the end. It blocks. Raises OSError."""
        parts, size = [self._ahead], len(self._ahead)
        while size <= length and not self.ended:
            parts.append(chunk := next(self._chunks, b""))
            size += len(chunk)
            self._checksum.add(chunk)
            self.name = "" if chunk else self._checksum.name(self._key)
        end = len(parts[-1]) - max(size - length, 0)
        parts[-1], self._ahead = parts[-1][:end], parts[-1][end:]
        self.size += min(size, length)
        return b"".join(parts)
