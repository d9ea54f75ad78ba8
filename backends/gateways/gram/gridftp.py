"""Staging through the site's GridFTP server. Every connection starts on this computer, and is encrypted."""

from __future__ import annotations

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO, TypeVar

from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import SSL

from backends.gateways import gsi, sandbox
from credentials import certificates, channel, ftp, places
from credentials.errors import CredentialError, Unreachable, quoted
from credentials.keys import Credential
from gahp.messages import Code
from gahp.server import Failure

SESSIONS = 4
IDLE_SECONDS = 20
_T = TypeVar("_T")


class GridFtpStaging:
    def __init__(self, host: str, port: int, credential: Path | None) -> None:
        self._host, self._port, self._credential = host, port, credential
        self._idle: dict[_FtpSession, object] = {}
        self._room = asyncio.Semaphore(SESSIONS)

    async def check(self) -> None:
        await self._do(lambda session: None)

    async def put(self, folder: str, files: sandbox.Files, *, create: bool = False) -> None:
        def put(session: _FtpSession) -> None:
            if create:
                session.make_folder(_rooted(folder))
            for name, content in files.items():
                with sandbox.opened(content) as (file, size):
                    session.store(_rooted(f"{folder}/{name}"), file, size)

        await self._do(put)

    async def get(self, path: str, target: BinaryIO, start: int = 0, length: int | None = None) -> bool:
        return await self._do(lambda session: session.retrieve(_rooted(path), target, start, length))

    async def remove(self, folders: Sequence[str]) -> None:
        def remove(session: _FtpSession) -> None:
            for folder in folders:
                session.remove(_rooted(folder))

        await self._do(remove)

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[0].close()

    async def _do(self, work: Callable[[_FtpSession], _T]) -> _T:
        """A login costs the server a process and a key, so a session is kept for a moment after its use."""
        async with self._room:
            idle = self._idle.popitem()[0] if self._idle else None
            session, result = await gsi.in_thread(self._converse, idle, work)
            self._idle[session] = mark = object()
            asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, session, mark)
            return result

    def _converse(
        self, session: _FtpSession | None, work: Callable[[_FtpSession], _T]
    ) -> tuple[_FtpSession, _T]:
        with contextlib.ExitStack() as on_failure:
            if session:
                on_failure.callback(session.close)
            if not (session and session.is_usable()):
                on_failure.close()
                control = _Control(self._host, self._port)
                on_failure.callback(control.close)
                session = _FtpSession(control, gsi.proxy(self._credential))
            result = work(session)
            on_failure.pop_all()
        return session, result

    def _retire(self, session: _FtpSession, mark: object) -> None:
        if self._idle.get(session) is mark:
            del self._idle[session]
            session.close()


def _rooted(path: str) -> str:
    return path if path.startswith("/") else f"~/{path}"


class _Control:
    """Its replies are values, and its errors are ours."""

    def __init__(self, host: str, port: int) -> None:
        self.peer = f"the GridFTP server {host}:{port}"
        self.address = ""
        self._host, self._port = host, port
        self._ftp = ftp.Control(channel.TIMEOUT)

    def log_in(self, own: Credential) -> None:
        """The server needs a proxy of ours to prove itself on data connections."""

        def sign(request: bytes) -> bytes:
            return gsi.delegate(own, request, self.peer)[0].public_bytes(Encoding.DER)

        with self._translating():
            self._ftp.connect(self._host, self._port)
            assert self._ftp.sock
            self._ftp.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.address = self._ftp.sock.getpeername()[0]
            try:
                self._ftp.log_in(own, self.peer, sign)
            except SSL.Error:
                raise CredentialError(f"TLS with {self.peer} failed; it may not trust you") from None

    def close(self) -> None:
        self._ftp.close()

    def ask(self, command: str) -> tuple[int, str]:
        self.send(command)
        return self.reply()

    def send(self, command: str) -> None:
        with self._translating():
            self._ftp.putcmd(command.encode().decode("latin-1"))

    def reply(self) -> tuple[int, str]:
        with self._translating():
            text = self._ftp.getmultiline().encode("latin-1").decode(errors="replace")
        if not re.match("[0-9]{3}", text):
            raise Failure(f"{self.peer} sent a damaged reply", Code.UNREACHABLE)
        return int(text[:3]), re.sub("(?m)^[0-9]{3}[ -]", "", text).strip()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except ftp.ERRORS as error:
            said = getattr(error, "strerror", None) or str(error) or "it closed the connection"
            raise Unreachable(f"cannot use {self.peer}: {quoted(said)}") from None


class _FtpSession:
    def __init__(self, control: _Control, own: Credential) -> None:
        self._control = control
        self._own = own
        self._since = time.time()
        control.log_in(own)
        for command in ("TYPE I", "DCAU A", f"PBSZ {1 << 20}", "PROT P"):
            self._must(command)

    def close(self) -> None:
        self._control.close()

    def is_usable(self) -> bool:
        """It keeps the proxy that it logged in with, and so must not grow old."""
        try:
            young = time.time() < min(self._since + 300, certificates.expires(self._own.chain) - 60)
            return young and self._control.ask("NOOP")[0] == 200
        except (CredentialError, Failure):
            return False

    def make_folder(self, path: str) -> None:
        if self._control.ask(f"MKD {path}")[0] != 257:
            for parent in reversed(PurePosixPath(path).parents[:-1]):
                self._control.ask(f"MKD {parent}")
            self._must(f"MKD {path}")
        self._must(f"SITE CHMOD 0700 {path}")

    def store(self, path: str, source: BinaryIO, size: int) -> None:
        with self._transfer(f"STOR {path}") as link:
            link.pour(source)
            link.channel.finish()
        if self._size(path) != size:
            raise Failure(f"{self._control.peer} stored only a part of {path}", Code.UNREACHABLE)

    def retrieve(self, path: str, target: BinaryIO, start: int, length: int | None) -> bool:
        if (size := self._size(path)) is None:
            return False
        left = max(size - start, 0) if length is None else min(max(size - start, 0), length)
        if left:
            with self._transfer(f"ERET P {start} {left} {path}") as link:
                while left and (piece := link.reader.read(min(gsi.PIECE, left))):
                    left -= target.write(piece)
                if left:
                    raise link.channel.closed()
        return True

    def remove(self, path: str) -> None:
        code, text = self._control.ask(f"SITE RDEL {path}")
        if code >= 400 and not _is_absent(text):
            raise self._refusal(f"remove {path}", code, text)

    def _size(self, path: str) -> int | None:
        code, text = self._control.ask(f"SIZE {path}")
        if code == 213 and re.fullmatch("[0-9]{1,18}", text):
            return int(text)
        if _is_absent(text):
            return None
        raise self._refusal(f"read {path}", code, text)

    @contextlib.contextmanager
    def _transfer(self, command: str) -> Iterator[gsi.GsiConnection]:
        # Only the port is taken, so that the server cannot send us to another host.
        if ":" in self._control.address:
            port = re.search(r"\|([0-9]{1,5})\|\)", self._must("EPSV"))
            number = port and int(port[1])
        else:
            port = re.search(r"(?:[0-9]+,){4}([0-9]{1,3}),([0-9]{1,3})", self._must("PASV"))
            number = port and int(port[1]) * 256 + int(port[2])
        if not number or number > 65535:
            raise Failure(f"{self._control.peer} named no port for the data")
        self._control.send(command)
        own = self._own
        subject, ca_folder = certificates.identity(own.chain), places.ca_folder()
        try:
            with channel.connect(
                "GridFTP", self._control.address, number, own, ca_folder, subject
            ) as secured:
                yield gsi.GsiConnection(secured)
        except Unreachable:
            self._conclude(command)  # it may know why
            raise
        self._conclude(command)

    def _conclude(self, command: str) -> None:
        while (reply := self._control.reply())[0] < 200:
            pass
        if reply[0] != 226:
            raise self._refusal(f"do {command}", *reply)

    def _must(self, command: str) -> str:
        code, text = self._control.ask(command)
        if code >= 400:
            raise self._refusal(f"do {command}", code, text)
        return text

    def _refusal(self, what: str, code: int, text: str) -> Failure:
        passing = Code.UNREACHABLE if code // 100 == 4 else Code.FAULT
        return Failure(f"{self._control.peer} cannot {what}: {quoted(text)}", passing)


def _is_absent(text: str) -> bool:
    """The server has one code for every failure."""
    return "No such file or directory" in text
