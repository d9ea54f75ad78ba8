"""A GridFTP client. Every connection starts on this computer, and is authenticated and encrypted.

The server is given a limited proxy, with which it proves itself on data connections. Everything here blocks,
and raises CredentialError.
"""

from __future__ import annotations

import contextlib
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from . import certificates, channel, ftp, places
from .errors import CredentialError, Garbled, Unreachable, quoted
from .keys import Credential

PORT = 2811
IDLE_SECONDS = 20
"""A login costs the server a process and a key, so a session is kept this long after its use."""
_LONGEST_LISTING = 256 << 20


class FtpRefusal(CredentialError):
    def __init__(self, peer: str, command: str, reply: str) -> None:
        self.code = int(reply[:3])
        text = re.sub("(?m)^[0-9]{3}[ -]", "", reply)
        self.absent = bool(re.search("no such file|not found|does not exist", text, re.I))
        """Whether the file is missing. Globus has one code for every failure, so the text decides."""
        super().__init__(f"{peer} cannot do {quoted(command)}: {quoted(text)}")


class GridFtpSession:
    def __init__(self, host: str, port: int, own: Credential, timeout: float) -> None:
        self._peer = f"the GridFTP server {host}:{port}"
        self._own = own
        self._timeout = timeout
        self._control = ftp.Control(timeout)
        self.close = self._control.close
        self.renew_at = min(time.time() + 300, certificates.expires(own.chain) - 60)
        """When to stop reusing the session, which keeps the proxy that it logged in with."""
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            with self._talking():
                self._address = self._control.log_in(host, port, own, self._peer)
            self._control.longest_reply = _LONGEST_LISTING
            for command in ("TYPE I", "DCAU A", f"PBSZ {1 << 20}", "PROT P"):
                self.ask(command)
            on_failure.pop_all()

    def ask(self, command: str, patience: float = 0) -> str:
        """The final reply, without its code. The server may be silent for `patience` more seconds."""
        self._send(command)
        return self._conclude(command, patience)

    def ask_if_there(self, command: str) -> str | None:
        """None if the file that the command names does not exist."""
        try:
            return self.ask(command)
        except FtpRefusal as refusal:
            if not refusal.absent:
                raise
        return None

    def size(self, path: str) -> int | None:
        if (text := self.ask_if_there(f"SIZE {path}")) is not None and not re.fullmatch("[0-9]{1,18}", text):
            raise Garbled(f"{self._peer} gave no size for {path}")
        return None if text is None else int(text)

    def retrieve(self, path: str, start: int, length: int) -> Iterator[bytes]:
        if length <= 0:
            return
        with self._transfer(f"ERET P {start} {length} {path}") as link:
            link.streaming = True
            while length:
                if not (piece := link.receive()[:length]):
                    raise Unreachable(f"{self._peer} sent only a part of {path}")
                length -= len(piece)
                yield piece

    def store(self, path: str, chunks: Iterable[bytes], start: int = 0) -> None:
        size = start
        with self._transfer(f"STOR {path}", start) as link:
            for chunk in chunks:
                link.pour(chunk)
                size += len(chunk)
            link.finish()
        if self.size(path) != size:
            raise Unreachable(f"{self._peer} stored only a part of {path}")

    @contextlib.contextmanager
    def _transfer(self, command: str, restart: int = 0) -> Iterator[channel.Channel]:
        # Only the port is taken, so that the server cannot send us to another host.
        if ":" in self._address:
            found = re.search(r"\|([0-9]{1,5})\|\)", self.ask("EPSV"))
            port = found and int(found[1])
        else:
            found = re.search(r"(?:[0-9]+,){4}([0-9]{1,3}),([0-9]{1,3})", self.ask("PASV"))
            port = found and int(found[1]) * 256 + int(found[2])
        if not port or port > 65535:
            raise Garbled(f"{self._peer} named no port for the data")
        if restart:
            self.ask(f"REST {restart}")
        self._send(command)
        own, control = self._own, self._control.sock
        assert control

        def await_answer(data: socket.socket) -> None:
            """A server that refuses the command says so at once, and leaves the data connection silent."""
            with selectors.DefaultSelector() as selector:
                selector.register(data, selectors.EVENT_READ)
                selector.register(control, selectors.EVENT_READ)
                if [key.fileobj for key, _ in selector.select(self._timeout)] == [control]:
                    self._reply(command)

        server = (self._address, port, own, places.ca_folder(), certificates.identity(own.chain))
        try:
            with channel.connect("GridFTP", *server, self._timeout, await_answer) as link:
                yield link
        except Unreachable:
            self._conclude(command)  # it may know why
            raise
        self._conclude(command)

    def _send(self, command: str) -> None:
        if "\r" in command or "\n" in command:
            raise CredentialError("GridFTP cannot name a file that has a line end in its name")
        with self._talking():
            self._control.putcmd(command.encode(errors="surrogateescape").decode("latin-1"))

    def _conclude(self, command: str, patience: float = 0) -> str:
        while (reply := self._reply(command, patience)).startswith("1"):  # a marker of progress
            pass
        return reply[4:].strip(" ")

    def _reply(self, command: str, patience: float = 0) -> str:
        with self._talking():
            assert self._control.sock
            self._control.sock.settimeout(self._timeout + patience)
            reply = self._control.getmultiline().encode("latin-1").decode(errors="surrogateescape")
        if not re.match("[1-5][0-9]{2}", reply):
            raise Garbled(f"{self._peer} sent a damaged reply")
        if reply[0] in "45":
            raise FtpRefusal(self._peer, command, reply)
        return reply

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except ftp.ERRORS as error:
            said = getattr(error, "strerror", None) or str(error) or "it closed the connection"
            raise Unreachable(f"cannot use {self._peer}: {quoted(said)}") from None


class GridFtpClient:
    """The sessions with one server. Any thread may use it."""

    def __init__(
        self, host: str, port: int | None, proxy: Callable[[], Credential], timeout: float = channel.TIMEOUT
    ) -> None:
        self._log_in: Callable[[], GridFtpSession] = lambda: GridFtpSession(
            host, port or PORT, proxy(), timeout
        )
        self._idle: dict[GridFtpSession, float] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def session(self) -> Iterator[GridFtpSession]:
        session = self._reuse() or self._log_in()
        try:
            yield session
        except BaseException:
            session.close()
            raise
        with self._lock:
            self._idle[session] = time.time()

    def close(self, unused_for: float = 0) -> None:
        """End the sessions that have been idle for so many seconds."""
        with self._lock:
            for session in [one for one, used in self._idle.items() if time.time() >= used + unused_for]:
                del self._idle[session]
                session.close()

    def _reuse(self) -> GridFtpSession | None:
        self.close(IDLE_SECONDS)
        with self._lock:
            if not self._idle:
                return None
            session, used = self._idle.popitem()
        with contextlib.suppress(CredentialError):
            if time.time() < session.renew_at:
                if time.time() > used + 1:  # the server may have gone meanwhile
                    session.ask("NOOP")
                return session
        session.close()
        return None
