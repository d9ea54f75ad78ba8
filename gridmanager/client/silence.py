"""Tells a manager that is at work on a long request from one that is stopped or stuck.

While a request has no answer, the manager is asked for its status over a second connection.
"""

from __future__ import annotations

import contextlib
import math
import socket
import time
from typing import Any, ClassVar

from gridmanager.errors import UserError
from gridmanager.home import Home

LOOK_SECONDS = 1.0
STOPPED_SECONDS = 10
"""A request gives up on a manager that a signal has kept stopped for this long."""
WARN_SECONDS = 20
STUCK_SECONDS = 120
"""And on one that has neither answered anything nor used the processor for this long."""
OVERTIME_SECONDS = 10
"""How long after its timeout a wait may end, if the manager answers other requests."""


class Unresponsive(UserError):
    """The manager exists, and does not answer. It may yet carry out the request."""

    def __init__(self, message: str, timed_out: bool) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Silence:
    """One stretch of waiting for the manager."""

    command_deadline: ClassVar[float] = math.inf
    """When all of this process stops waiting for a manager that answers nothing."""

    def __init__(self, home: Home, deadline: float | None = None) -> None:
        """With a `deadline` on the monotonic clock, which may be infinite, nothing else ends the wait."""
        self._home = home
        self._deadline = deadline
        self._probe: socket.socket | None = None
        self._cpu = 0.0
        self._warned = False
        # Looks are counted in place of time, so that this process may itself be suspended.
        self._unanswered = self._idle = 0.0

    def look(self) -> None:
        """Call it after each LOOK_SECONDS of waiting. It warns once, and raises Unresponsive."""
        late = time.monotonic() - (self._deadline or math.inf)
        if self._answers():
            self._unanswered = self._idle = 0
            if late > OVERTIME_SECONDS:
                raise Unresponsive(self._describe(self._home.manager_pid(), "overran the timeout"), True)
            return
        late = max(late, time.monotonic() - self.command_deadline)
        pid, stopped, cpu = _examine(self._home.manager_pid())
        self._unanswered += LOOK_SECONDS
        self._idle, self._cpu = 0 if cpu > self._cpu + 0.1 else self._idle + LOOK_SECONDS, cpu
        message = self._describe(pid, f"has not answered for {self._unanswered:.0f} s")
        if stopped:
            message = f"the manager, process {pid}, is stopped by a signal; `kill -CONT {pid}` lets it go on"
        if late > 0 and (stopped or min(late, self._unanswered) > 2 * LOOK_SECONDS):
            raise Unresponsive(f"timed out: {message}", timed_out=True)
        if self._deadline is None and self._idle >= (STOPPED_SECONDS if stopped else STUCK_SECONDS):
            raise Unresponsive(f"{message}. It may then carry out this request", timed_out=False)
        if not self._warned and (stopped or self._unanswered >= WARN_SECONDS):
            self._warned = True
            import logging  # which takes a while, and few commands need

            logging.getLogger("gridmanager.client").warning("still waiting: %s", message)

    def close(self) -> None:
        if self._probe:
            self._probe.close()
            self._probe = None

    def _describe(self, pid: int | None, what: str) -> str:
        if pid is None:
            return f"the manager {what}; see {self._home.log}"
        return (
            f"the manager, process {pid}, {what}; see {self._home.log}. If it is stuck, "
            f"`kill -KILL {pid}` loses no job, and the next command starts another"
        )

    def _answers(self) -> bool:
        """One question stays open until it is answered, so that none pile up."""
        try:
            if self._probe is None:
                self._probe = socket.socket(socket.AF_UNIX)
                self._probe.settimeout(LOOK_SECONDS / 4)
                self._probe.connect(str(self._home.socket))
                self._probe.sendall(b"GET /v1/manager HTTP/1.0\r\n\r\n")
            answered = bool(self._probe.recv(1 << 16))
        except TimeoutError:
            return False
        except OSError:
            answered = False
        self.close()
        return answered


class WatchedSocket(socket.socket):
    """A connection to the manager, whose reads and writes never block without a word."""

    def __init__(self, home: Home, deadline: float | None) -> None:
        super().__init__(socket.AF_UNIX)
        self.settimeout(LOOK_SECONDS)
        self._home = home
        self._deadline = deadline
        self._pid: int | None = None

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        return self._patiently(super().recv_into, *arguments, **options)

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._patiently(self.send, rest, flags) :]

    def _patiently(self, step: Any, *arguments: Any, **options: Any) -> int:
        with contextlib.closing(Silence(self._home, self._deadline)) as silence:
            while True:
                try:
                    return int(step(*arguments, **options))
                except TimeoutError:
                    self._pid = self._pid or self._home.manager_pid()
                    if self._home.manager_pid() not in (self._pid, None):  # a standby has taken over
                        raise ConnectionResetError from None
                    silence.look()


def _examine(pid: int | None) -> tuple[int | None, bool, float]:
    """The pid if it is still a manager's, whether that is stopped, and the processor time it has used."""
    import psutil  # which is wherever a manager is

    with contextlib.suppress(psutil.Error):
        if pid and "gridmanager.daemon" in (process := psutil.Process(pid)).cmdline():
            return pid, process.status() == psutil.STATUS_STOPPED, sum(process.cpu_times()[:2])
    return None, False, 0
