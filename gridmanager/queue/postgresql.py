"""A session with PostgreSQL that holds the queue's advisory lock.

Everything is read and written through that one session, and it is never reopened. The server ends the lock
and the session together, so a manager that has lost the lock has no way left to commit.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gridmanager.config.database import DatabaseConfig
from gridmanager.errors import UserError

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict, make_conninfo
except ImportError:
    raise UserError("a queue in PostgreSQL needs psycopg: pip install 'gridmanager[postgresql]'") from None

_KEY = int.from_bytes(b"grid")
_HOLDER = f"""
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND datname = current_database() AND database = datid
      AND (classid, objid, objsubid) = (0, {_KEY}, 1)
"""
# `idle_session_timeout` would miss a client that stopped in the middle of a pipeline, or of a long result.
_EVICT = f"""
    SELECT pg_terminate_backend(pid) {_HOLDER} AND wait_event_type = 'Client'
      AND clock_timestamp() - greatest(query_start, state_change) > make_interval(secs => %s)
"""


class DatabaseUnreachable(UserError):
    """The server cannot be reached, or refuses us."""


class Holder(NamedTuple):
    pid: str
    host: str

    @classmethod
    def this(cls) -> Holder:
        return cls(str(os.getpid()), socket.gethostname()[:40])  # the server keeps 63 characters of a name


class PostgresSession:
    def __init__(self, config: DatabaseConfig) -> None:
        assert config.url
        self._url, self._takeover = config.url, config.takeover
        self._lost: Callable[[], None] = lambda: None
        self._closed = threading.Event()
        self._heard = time.monotonic()
        try:
            given: dict[str, Any] = conninfo_to_dict(self._url.whole)
        except psycopg.Error as error:
            raise UserError(f"[database] url cannot be read: {self._describe(error)}") from None
        patience = max(round(self._takeover), 10)
        usual: dict[str, Any] = {
            "connect_timeout": patience,
            "tcp_user_timeout": patience * 1000,
            "keepalives_idle": patience,
        }
        ours = {"application_name": "gridmanager {} {}".format(*Holder.this()), "client_encoding": "UTF8"}
        with self._translating():
            self.connection = psycopg.connect(make_conninfo("", **usual | given | ours), autocommit=True)
            self.connection.execute(
                "SELECT set_config('synchronous_commit', 'on', false) "
                "WHERE current_setting('synchronous_commit') = 'off'"
            )

    def __str__(self) -> str:
        return str(self._url)

    def take(self) -> Holder | None:
        """Take the lock, from a holder that has been silent too long if need be. Or return who keeps it."""
        with self._translating():
            while True:
                self._heard = time.monotonic()
                if self.connection.execute(f"SELECT 1 WHERE pg_try_advisory_lock({_KEY})").fetchone():
                    return None
                if self.connection.execute(_EVICT, [self._takeover]).fetchone():
                    time.sleep(0.05)
                elif found := self.connection.execute(f"SELECT application_name {_HOLDER}").fetchone():
                    pid, _, host = found[0].removeprefix("gridmanager ").partition(" ")
                    return Holder(pid, host)

    def keep(self, lost: Callable[[], None]) -> None:
        """Show signs of life from now on. `lost` is called, in any thread, if the session ends."""
        self._lost = lost
        # In a thread, because a manager that is busy for long is not one to be replaced.
        threading.Thread(target=self._beat, daemon=True).start()

    @property
    def lapsed(self) -> bool:
        """Whether we have been silent for so long that another may have taken over."""
        return time.monotonic() > self._heard + self._takeover

    def check(self) -> None:
        """Call it after any error."""
        if self.connection.closed and not self._closed.is_set():
            self._lost()

    def close(self) -> None:
        """The lock is free when this returns."""
        self._closed.set()
        with contextlib.suppress(psycopg.Error):
            self.connection.execute("SELECT pg_advisory_unlock_all()")
        with self.connection.lock:
            self.connection.close()

    def _beat(self) -> None:
        while not self._closed.wait(self._takeover / 5):
            sent = time.monotonic()
            try:
                self.connection.execute("SELECT 1", prepare=False)
                self._heard = sent
            except psycopg.Error:  # it may have fallen into a transaction that has failed
                self.check()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise DatabaseUnreachable(f"cannot use {self._url}: {self._describe(error)}") from None

    def _describe(self, error: Exception) -> str:
        return self._url.hide(str(error)).partition("\n")[0]
