"""HTTPS to a manager on another computer. A handshake costs many requests, so connections are kept."""

from __future__ import annotations

import os
import select
import socket
import ssl
import time
import weakref
from urllib.parse import urlsplit

from gridmanager.client.connection import Connection, ManagerUnreachable
from gridmanager.client.login import Login
from gridmanager.client.silence import OVERTIME_SECONDS, Unresponsive
from gridmanager.errors import UserError
from gridmanager.home import Home

DEFAULT_PORT = 9443
CONNECT_SECONDS = 30
SILENT_SECONDS = 660
"""The read timeout. It is longer than the manager ever holds back an answer."""
KEEP_SECONDS = 30
"""How long an idle connection is reused. The manager keeps it longer, so the two never race."""


class RemoteConnection(Connection):
    """Sends requests over HTTPS. Any number of threads may use it at once."""

    def __init__(self, home: Home, url: str, login: Login) -> None:
        super().__init__(home, start=False)
        try:
            parts = urlsplit(url.strip())
            self._host, self._port = parts.hostname or "", parts.port or DEFAULT_PORT
            if parts.scheme != "https" or not self._host.encode("idna") or parts.path.strip("/"):
                raise ValueError
        except ValueError:
            raise UserError(f"{url!r} is not a manager's address; write https://HOST[:PORT]") from None
        self.url = f"https://{parts.netloc}"
        host = f"[{self._host}]" if ":" in self._host else self._host.encode("idna").decode()
        self._authority = f"{host}:{self._port}"
        self._login = login
        self._idle: list[tuple[socket.socket, int, float]] = []
        weakref.finalize(self, _close_all, self._idle)

    def close(self) -> None:
        _close_all(self._idle)

    def _headers(self) -> dict[str, str]:
        return {"Host": self._authority, **self._login.headers()}

    def _open(self, deadline: float | None) -> socket.socket:
        left = max(deadline - time.monotonic(), 0) + OVERTIME_SECONDS if deadline else SILENT_SECONDS
        connection = self._reuse() or self._dial(left)
        connection.settimeout(min(left, SILENT_SECONDS))
        return connection

    def _reuse(self) -> socket.socket | None:
        while True:
            try:
                connection, process, since = self._idle.pop()
            except IndexError:
                return None
            if process == os.getpid() and time.time() < since + KEEP_SECONDS and _is_quiet(connection):
                return connection
            connection.close()

    def _keep(self, connection: socket.socket) -> None:
        self._idle.append((connection, os.getpid(), time.time()))

    def _dial(self, left: float) -> socket.socket:
        context = self._login.context()
        try:
            with socket.create_connection((self._host, self._port), min(left, CONNECT_SECONDS)) as plain:
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                return context.wrap_socket(plain, server_hostname=self._host)
        except OSError as error:
            if isinstance(error, ssl.SSLCertVerificationError):
                mend = "X509_CERT_DIR names the folder of trusted CAs"
                raise UserError(f"{self.url} is not trusted: {error.verify_message}. {mend}") from None
            if isinstance(error, TimeoutError) and left < CONNECT_SECONDS:
                raise Unresponsive(f"timed out: {self.url} does not answer", timed_out=True) from None
            raise ManagerUnreachable(f"cannot reach {self.url}: {error.strerror or error}") from None

    def _lost(self) -> str:
        # In TLS 1.3 a server that rejects a certificate can only hang up after our side of the handshake.
        doubt = f"; if it always does, {self._login.certificate} has expired or is from a CA unknown there"
        return f"{self.url} hung up before it had answered{doubt if self._login.certificate else ''}"


def _is_quiet(channel: socket.socket) -> bool:
    """Between requests, anything to read means that the other side has closed."""
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    return not poller.poll(0)


def _close_all(idle: list[tuple[socket.socket, int, float]]) -> None:
    while idle:
        idle.pop()[0].close()
