"""As much of HTTP/1.1 as a request to a manager needs. To import `http.client` takes longer than `grid q`."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterator, Mapping
from typing import IO

RawBody = IO[bytes] | bytes | None

_PIECE = 1 << 20
_LONGEST_LINE = 1 << 16
_MOST_HEADERS = 100


def send_request(
    channel: socket.socket, method: str, target: str, headers: Mapping[str, str], body: RawBody
) -> None:
    """A file is sent whole, from its start."""
    data, file = (body or b"", None) if isinstance(body, bytes | None) else (b"", body)
    size = file.seek(0, os.SEEK_END) if file else len(data)
    lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items()), f"Content-Length: {size}"]
    if " " in target or not all(map(str.isprintable, lines)):
        raise ValueError(f"the request for {target!r} has a space or a control character out of place")
    channel.sendall("\r\n".join([*lines, "", ""]).encode() + data)
    if file:
        file.seek(0)
        while data := file.read(_PIECE):
            channel.sendall(data)


class Response:
    """Making one, or reading its `body`, raises ConnectionError if the reply is cut short or is not HTTP."""

    def __init__(self, reply: IO[bytes]) -> None:
        self._reply = reply
        version, status, self.reason = self._line(r"HTTP/1\.([01]) (\d{3}) ?(.*)").groups()
        self.status = int(status)
        headers = {}
        for _ in range(_MOST_HEADERS):
            if not (header := self._line(r"(?:([^:]+):[ \t]*(.*?)[ \t]*)?"))[0]:
                break
            headers[header[1].lower()] = header[2].lower()
        self.keeps_open = version == "1" and headers.get("connection") != "close"
        if headers.get("transfer-encoding") == "chunked":
            self.body = self._chunks()
        elif re.fullmatch("[0-9]{1,18}", length := headers.get("content-length", "")):
            self.body = self._bytes(int(length))
        elif self.status >= 400:  # some other server's, of which the status says enough
            self.body = self._bytes(0)
        else:
            raise ConnectionError("the reply has no length")

    def _chunks(self) -> Iterator[bytes]:
        while size := int(self._line("([0-9A-Fa-f]{1,15})(?:;.*)?")[1], 16):
            yield from self._bytes(size)
            self._line("")
        self._line("")

    def _bytes(self, size: int) -> Iterator[bytes]:
        while size:
            if not (data := self._reply.read(min(size, _PIECE))):
                raise ConnectionError("the reply was cut short")
            size -= len(data)
            yield data

    def _line(self, pattern: str) -> re.Match[str]:
        line = self._reply.readline(_LONGEST_LINE).decode("latin-1")
        if not line.endswith("\r\n") or not (found := re.fullmatch(pattern, line[:-2])):
            raise ConnectionError("the reply was cut short, or is not HTTP")
        return found
