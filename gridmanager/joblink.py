"""This computer's end of a link to `glidein.terminal` beside a job, which the manager carries."""

from __future__ import annotations

import contextlib
import json
import math
import socket
import threading
import time
from collections.abc import Iterator

from glidein import terminal
from gridmanager.client import Client
from gridmanager.errors import UserError


class JobLink(terminal.Multiplexer):
    """Two threads carry the link's lines to and from the manager."""

    def __init__(self, client: Client, job: str, term: str = "", size: tuple[int, int] = (24, 80)) -> None:
        """With no `term` there is no terminal. Raises UserError if it cannot be opened."""
        self.is_ready = False
        self.trouble = ""
        self._connection, self._pinged = client.connection, -math.inf
        wanted = {"term": term, "rows": size[0], "columns": size[1]}
        lines = self._connection.lines(f"jobs/{job}/shell", wanted, deadline=math.inf)
        self._path = f"shells/{json.loads(next(lines))['session']}"
        self._near, self._far = socket.socketpair()
        super().__init__(self._near.fileno(), self._near.fileno())
        self._receiver = threading.Thread(target=self._receive, args=(lines,), daemon=True)
        self._receiver.start()
        threading.Thread(target=self._transmit, daemon=True).start()

    @property
    def why_ended(self) -> str:
        said = "; ".join(self.noise.decode(errors="replace").splitlines()[-3:])
        return self.trouble or (said if not self.is_ready else "") or "the link was lost"

    def keep_alive(self) -> None:
        if time.monotonic() > self._pinged + terminal.PING_SECONDS:
            self._pinged = time.monotonic()
            self.send("ping")

    def hang_up(self) -> None:
        self._near.close()
        for number in list(self.streams):
            self.on_close(number, b"")

    def on_fail(self, _: int, why: bytes) -> None:
        self.trouble = why.decode(errors="replace")[:500]

    def _receive(self, lines: Iterator[bytes]) -> None:
        try:
            for said in map(json.loads, lines):
                self.trouble = self.trouble or said.get("ended", "")
                with contextlib.suppress(OSError):
                    self._far.sendall(said.get("data", "").encode("latin-1"))
        except UserError as error:
            self.trouble = self.trouble or str(error)
        finally:
            with contextlib.suppress(OSError):
                self._far.shutdown(socket.SHUT_WR)

    def _transmit(self) -> None:
        """Only whole lines go, as the manager adds one of its own."""
        rest = b""
        with contextlib.suppress(OSError, UserError):
            while data := self._far.recv(1 << 18):
                whole, end, rest = (rest + data).rpartition(b"\n")
                if end:
                    self._connection.call("POST", self._path, {"data": (whole + end).decode()})
