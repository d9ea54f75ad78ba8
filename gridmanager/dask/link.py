"""Carries one worker's connections, in both directions, over the link to its job."""

from __future__ import annotations

import contextlib
import hmac
import itertools
import re
import select
import socket
import threading
from collections import defaultdict
from collections.abc import Container

from glidein import terminal
from gridmanager.client import Client
from gridmanager.joblink import JobLink

LOOPBACK = "127.0.0.1"
_GREETING = re.compile(rb"(\w+) (\d{1,5}) (\d{1,5})")
_LONGEST_GREETING = 100


class WorkerLink(JobLink):
    """`listener` stands for the worker here. With the `token`, its node can reach only the `ports`."""

    def __init__(
        self, client: Client, job: str, listener: socket.socket, token: bytes, ports: Container[int]
    ) -> None:
        super().__init__(client, job)
        self.port = 0
        """The worker's, on its node. It is known once the worker has called."""
        self._listener, self._token, self._ports = listener, token, ports
        self._numbers = itertools.count(1)
        self._greetings: dict[int, bytes] = {}

    def run(self, stop: threading.Event) -> None:
        """Until that is set, or the link ends."""
        try:
            while self.is_linked and not stop.is_set():
                if self.is_ready:
                    self.keep_alive()
                if self.turn(0.2, (self._listener.fileno(),) if self.port else ()):
                    self._accept()
        finally:
            self.hang_up()

    def wait(self, sources: list[int], sinks: list[int], seconds: float) -> tuple[list[int], list[int]]:
        """All the workers' connections are in this process, which is too many for `select`."""
        poller, wanted = select.poll(), defaultdict[int, int](int)
        for descriptors, event in ((sources, select.POLLIN), (sinks, select.POLLOUT)):
            for descriptor in descriptors:
                wanted[descriptor] |= event
                poller.register(descriptor, wanted[descriptor])
        found = dict(poller.poll(seconds * 1000))
        readable = [each for each in sources if found.get(each, 0) & ~select.POLLOUT]
        return readable, [each for each in sinks if found.get(each, 0) & ~select.POLLIN]

    def on_ready(self, *_: object) -> None:
        if not self.is_ready:
            self.is_ready = True
            self.send("listen")

    def on_accepted(self, number: int, _: bytes) -> None:
        self._greetings[number] = b""

    def on_data(self, number: int, data: bytes) -> None:
        if number not in self._greetings:
            return super().on_data(number, data)
        greeting, end, rest = (self._greetings.pop(number) + data).partition(b"\n")
        if not end and len(greeting) < _LONGEST_GREETING:
            self._greetings[number] = greeting
        elif connection := self._connect(greeting):
            self.add_connection(number, connection)
            self.send("ack", number, b"%d" % (len(greeting) + 1))
            super().on_data(number, rest)
        else:
            self.broken(number)
        return None

    def on_eof(self, number: int, data: bytes) -> None:
        if number in self._greetings:
            self.broken(number)
        super().on_eof(number, data)

    def on_close(self, number: int, data: bytes) -> None:
        self._greetings.pop(number, None)
        super().on_close(number, data)

    on_refused = on_close

    def _connect(self, greeting: bytes) -> socket.socket | None:
        said = _GREETING.fullmatch(greeting)
        if said and hmac.compare_digest(said[1], self._token) and int(said[3]) in self._ports:
            self.port = int(said[2])
            with contextlib.suppress(OSError):
                return socket.create_connection((LOOPBACK, int(said[3])), 5)
        return None

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            if len(self.streams) >= terminal.MOST_STREAMS:
                return connection.close()
            self.add_connection(number := next(self._numbers), connection)
            self.send("connect", number, b"%d" % self.port)
        return None
