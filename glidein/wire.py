"""The link's frames: two lengths, a JSON list of messages, and bytes that belong to the last message."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Sequence
from typing import Protocol

from glidein.messages import Message

Frame = tuple[list[Message], bytes]

VERSION = 2
MAX_FRAME = 32 << 20
PIECE = 256 << 10
"""Files travel in pieces of this size, so that other messages can pass between them."""

_LENGTHS = struct.Struct("!II")
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Reader(Protocol):
    async def readexactly(self, count: int, /) -> bytes: ...


class Writer(Protocol):
    def write(self, data: bytes, /) -> None: ...

    async def drain(self) -> None: ...

    def close(self) -> None: ...


def pack(messages: Sequence[Message], data: bytes = b"") -> bytes:
    text = _encode(messages).encode()
    return b"".join((_LENGTHS.pack(len(text), len(data)), text, data))


async def read(reader: Reader, limit: int = MAX_FRAME) -> Frame:
    """Raises EOFError when the link ends, and ValueError if the peer does not speak this protocol."""
    text, data = _LENGTHS.unpack(await reader.readexactly(_LENGTHS.size))
    if text + data > limit:
        raise ValueError("a frame is too long")
    body = await reader.readexactly(text + data)
    try:
        messages = json.loads(body[:text])
    except RecursionError:
        raise ValueError("a frame is nested too deeply") from None
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError("a frame is not a list of messages")
    return messages, body[text:]


def frames(parts: Iterator[tuple[Message, bytes]]) -> Iterator[bytes]:
    """Pack messages that may carry bytes into as few frames as possible."""
    waiting: list[Message] = []
    for message, data in parts:
        waiting.append(message)
        if data or len(waiting) >= 1000:
            yield pack(waiting, data)
            waiting = []
    if waiting:
        yield pack(waiting)
