"""This computer's end of `grid shell` and `--port`: the user's terminal, and the ports that lead to a job."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import socket
import termios
import tty
from collections.abc import Iterator, Sequence

from glidein import terminal
from glidein.terminal import TERMINAL, Stream
from gridmanager.cli.ports import Forward, is_own
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.joblink import JobLink
from gridmanager.reporting import output

_ESCAPE = b"~."
"""At the start of a line, it leaves a session that no longer answers."""


class Session(JobLink):
    def __init__(self, client: Client, job: str, forwards: Sequence[Forward], has_terminal: bool) -> None:
        """Raises UserError if it cannot be opened."""
        self.code: int | None = None
        """The shell's, once that has exited."""
        self._forwards, self._has_terminal = forwards, has_terminal
        self._numbers = itertools.count(1)
        self._typed = b"\r"
        self._refused: set[bytes] = set()
        self._size = _size()
        super().__init__(client, job, _term() * has_terminal, self._size)

    def run(self) -> None:
        """Until the shell exits or the link ends."""
        while self.is_linked and not self.is_ready:
            self.turn(1)
        with _raw(self._has_terminal and self.is_ready):
            while self.is_linked and self.code is None:
                self.keep_alive()
                if self._has_terminal and self._size != (size := _size()):
                    self._size = size
                    self.send("resize", data=b"%d %d" % size)
                listeners = {each.listener.fileno(): each for each in self._forwards if each.listener}
                for descriptor in self.turn(0.2, tuple(listeners)):
                    self._accept(listeners[descriptor])
            with contextlib.suppress(OSError):
                self.flush(5)

    def close(self, for_good: bool) -> bool:
        """Returns whether that ends the job, as it does an interactive one's last terminal, `for_good`."""
        ends_job = False
        with contextlib.suppress(UserError):
            ends_job = for_good and self._connection.call("POST", self._path, {"last": True})["ends_job"]
        self.hang_up()
        if ends_job:  # the manager keeps the session until the node has heard
            self._receiver.join(30)
        return ends_job

    def read(self, number: int, stream: Stream) -> None:
        if number != TERMINAL or not os.isatty(0):
            return super().read(number, stream)
        if self._size != (size := _size()):  # before what was typed after it
            self._size = size
            self.send("resize", data=b"%d %d" % size)
        data = os.read(stream.source, 4096)
        self._typed = self._typed[-2:] + data
        if self._typed.endswith(b"\r" + _ESCAPE):
            self.trouble, self.is_linked = "you left it", False
        return self.pass_on(number, stream, data)

    def broken(self, number: int) -> None:
        super().broken(number)
        if number == TERMINAL:
            self.trouble, self.is_linked = "the terminal here was closed", False

    def on_ready(self, _: int, host: bytes) -> None:
        if self.is_ready:
            return
        self.is_ready = True
        for forward in self._forwards:
            forward.listen(job_is_here=host.decode(errors="replace") == socket.gethostname())
        if self._has_terminal:
            self.add_terminal(0, 1)

    def on_close(self, number: int, data: bytes) -> None:
        if number != TERMINAL:  # which has yet to show the shell's last words
            super().on_close(number, data)

    def on_exit(self, _: int, code: bytes) -> None:
        self.code = int(code) & 255

    def on_refused(self, number: int, port: bytes) -> None:
        self.on_close(number, b"")
        if port not in self._refused and not self._has_terminal:
            self._refused.add(port)
            output.warn([f"nothing listens on port {int(port)} of the job's node yet"], "note")

    def _accept(self, forward: Forward) -> None:
        assert forward.listener
        with contextlib.suppress(OSError):
            connection, _ = forward.listener.accept()
            if len(self.streams) >= terminal.MOST_STREAMS or not is_own(connection):
                return connection.close()
            self.add_connection(number := next(self._numbers), connection)
            self.send("connect", number, b"%d" % forward.there)
        return None


def _term() -> str:
    term = os.environ.get("TERM", "")
    return term if os.isatty(0) and term.replace("-", "").replace(".", "").isalnum() else "dumb"


def _size() -> tuple[int, int]:
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(0)
        return rows, columns
    return 24, 80


@contextlib.contextmanager
def _raw(wanted: bool) -> Iterator[None]:
    """Every key then goes to the job's terminal, Ctrl-C included."""
    if not (wanted and os.isatty(0)):
        yield
        return
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # its window may have been closed
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def end_on_hangup() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
