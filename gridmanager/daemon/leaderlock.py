"""One manager for a queue in PostgreSQL, and standing by to be the next.

A manager lasts as long as its session. When that ends, a commit may or may not have gone through, and
another manager may have come and gone. So the process starts afresh, as after a crash.
"""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import signal
import sys
import time
from collections.abc import Callable

from gridmanager.config.database import DatabaseConfig
from gridmanager.daemon.lock import AlreadyRunning
from gridmanager.errors import UserError
from gridmanager.home import Home
from gridmanager.queue.postgresql import DatabaseUnreachable, Holder, PostgresSession

log = logging.getLogger(__name__)

ASK_SECONDS = 0.5


class LeaderLock:
    """The role `start` waits for nothing. `standby` waits for the server and for the lock. `resume` waits
    for the server, and gives way to a manager that has taken over."""

    def __init__(self, home: Home, config: DatabaseConfig, role: str, tell: Callable[[str], None]) -> None:
        self._home = home
        if home.database.exists():
            raise UserError(
                f"the queue is still in {home.database}; `grid database move` takes it to {config.url}. "
                "To start with an empty one instead, rename the folder that it is in"
            )
        self._mark()
        self.place = _await_lock(config, role, tell)
        self.place.keep(self._restart)
        signal.signal(signal.SIGCONT, lambda *_: self._restart() if self.place.lapsed else None)

    def beat(self) -> bool:
        return True

    def sign_off(self) -> None:
        """There is nothing to do, because the locks end with the process."""

    def _mark(self) -> None:
        """Lock a byte of our own in the file that a manager on SQLite locks whole. That keeps the two kinds
        apart, and a client that stops us waits for it."""
        descriptor = os.open(self._home.lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, os.getpid())
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise AlreadyRunning from None

    def _restart(self) -> None:
        """Start afresh with no tidying up, because what we would tidy may be another manager's by now."""
        log.warning("process %d has lost its session with %s, and starts afresh", os.getpid(), self.place)
        os.execv(sys.executable, [*self._home.daemon(), "resume"])


def _await_lock(config: DatabaseConfig, role: str, tell: Callable[[str], None]) -> PostgresSession:
    session, this, told = None, Holder.this(), ""
    while True:
        try:
            session = session or PostgresSession(config)
            if (holder := session.take()) is None:
                return session
            message = f"standing by for process {holder.pid} on {holder.host}"
            # The server may not know yet that our own last session is dead.
            if role == "resume" and holder != this:
                raise UserError(f"process {this.pid} gives way to process {holder.pid} on {holder.host}")
            if role == "start" and holder.host == this.host:
                raise AlreadyRunning
            if role == "start":
                raise UserError(
                    f"the manager of this queue runs on {holder.host}; run `grid` there. "
                    f"If that computer is down, try again in {config.takeover:.0f} seconds"
                )
        except DatabaseUnreachable as error:
            if role == "start":
                raise
            session, message = None, f"{error}; trying again"
        if message != told:
            tell(told := message)
        time.sleep(ASK_SECONDS if session else 4 * ASK_SECONDS)
