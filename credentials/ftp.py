"""GridFTP's control connection: FTP whose commands and replies are TLS records in base64 (RFC 2228)."""

from __future__ import annotations

import base64
import contextlib
import ftplib
import socket
from collections import deque
from collections.abc import Callable

from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import SSL

from . import channel, places, proxies
from .errors import CredentialError, quoted
from .keys import Credential

ERRORS = (ftplib.Error, OSError, EOFError, SSL.Error, ValueError)
"""Besides CredentialError, what a conversation can raise."""

_PROTECTED = ("631", "632", "633")
_PIECE = 1 << 16


class Control(ftplib.FTP):
    """Its text is Latin-1, so that names pass through as bytes."""

    maxline = 1 << 24
    longest_reply = 1 << 20

    def __init__(self, timeout: float) -> None:
        super().__init__(timeout=timeout, encoding="latin-1")
        self._tls: SSL.Connection | None = None
        self._lines: deque[str] = deque()
        self._unfinished = ""
        self._room = 0

    def log_in(self, host: str, port: int, own: Credential, peer: str) -> str:
        """Connect, check the server, and give it a limited proxy of `own`. Returns the server's address."""
        self.connect(host, port)
        assert self.sock
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tls = SSL.Connection(channel.context(own, peer))
        tls.set_connect_state()
        self.sendcmd("AUTH GSSAPI")
        try:
            self._shake_hands(tls)
            channel.check(tls, peer, places.ca_folder(), "ftp", self.host, None)
            if tls.get_protocol_version_name() == "TLSv1.3":
                self._exchange(tls)
                _drained(tls.recv)  # a NUL
            tls.sendall(channel.DELEGATION)
            self._exchange(tls)
            tls.sendall(proxies.answer_request(own, _drained(tls.recv), peer)[0].public_bytes(Encoding.DER))
            self._exchange(tls)
            self._tls = tls
            self.login(":globus-mapping:", "none")
        except ftplib.error_perm as error:
            raise CredentialError(f"{peer} does not accept your proxy: {quoted(str(error))}") from None
        except SSL.Error:
            raise CredentialError(f"TLS with {peer} failed; it may not trust you") from None
        return str(self.sock.getpeername()[0])

    def putline(self, line: str) -> None:
        if self._tls:
            self._tls.sendall(f"{line}\r\n".encode(self.encoding))
            line = f"ENC {_sent(self._tls)}"
        super().putline(line)

    def getmultiline(self) -> str:
        """ftplib's own has no limit, and copies all that it has for each line."""
        self._room = self.longest_reply
        lines = [self.getline()]
        if lines[0][3:4] == "-":
            while not (lines[-1][:3] == lines[0][:3] and lines[-1][3:4] != "-"):
                lines.append(self.getline())
        return "\n".join(lines)

    def getline(self) -> str:
        while self._tls and not self._lines:
            if (line := self._plain_line())[:3] not in _PROTECTED:
                raise ftplib.error_proto(f"an unprotected reply: {quoted(line)}")
            self._tls.bio_write(base64.b64decode(line[4:]))
            text = self._unfinished + _drained(self._tls.recv).decode(self.encoding)
            *lines, self._unfinished = text.split("\n")
            self._lines.extend(line.removesuffix("\r") for line in lines)
        return self._lines.popleft() if self._tls else self._plain_line()

    def _plain_line(self) -> str:
        line = super().getline()
        self._room -= len(line) + 1
        if self._room < 0:
            raise ftplib.error_proto(f"a reply is longer than {self.longest_reply >> 20} MiB")
        return line

    def _shake_hands(self, tls: SSL.Connection) -> None:
        while True:
            with contextlib.suppress(SSL.WantReadError):
                return tls.do_handshake()
            self._exchange(tls)

    def _exchange(self, tls: SSL.Connection) -> None:
        if token := self.sendcmd(f"ADAT {_sent(tls)}").partition("ADAT=")[2].split():
            tls.bio_write(base64.b64decode(token[0]))


def _sent(tls: SSL.Connection) -> str:
    return base64.b64encode(_drained(tls.bio_read)).decode()


def _drained(read: Callable[[int], bytes]) -> bytes:
    pieces = []
    with contextlib.suppress(SSL.WantReadError):
        while piece := read(_PIECE):
            pieces.append(piece)
    return b"".join(pieces)
