"""A real PostgreSQL server, from Debian's package, on a loopback port."""

import contextlib
import itertools
import signal
import subprocess
from pathlib import Path

import pytest

from .machine import Missing, System, account, as_user, find_program, make_folder, wait_until, write_file

PASSWORD = "s3cr3t-w0rd"


class Postgres(System):
    """Queues belong to `grid`, an ordinary role with a password."""

    def start(self):
        newest = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default="initdb")
        self._programs, self._user = Path(find_program(str(newest), "PostgreSQL")).parent, account()
        self._data = make_folder(self.folder / "data", self._user)
        self._numbers = itertools.count()
        self.port = self.reserve_ports()[0]
        password = write_file(self.folder / "password", PASSWORD)
        options = ["--username=admin", f"--pwfile={password}", "--auth=scram-sha-256", "--no-sync"]
        command = [self._programs / "initdb", *options, "--encoding=UTF8", "--locale=C", self._data]
        if code := self.spawn("initdb", command, **as_user(self._user)).wait():
            raise subprocess.CalledProcessError(code, command)
        self.boot()
        self.sql(f"CREATE ROLE grid LOGIN PASSWORD '{PASSWORD}'")

    def boot(self):
        # No test cuts the power, so the server need not wait for the disk.
        settings = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "fsync=off",
            "shared_buffers=16MB",
        ]
        settings += ["dynamic_shared_memory_type=mmap", f"port={self.port}"]
        command = [self._programs / "postgres", "-D", self._data, *(f"-c{setting}" for setting in settings)]
        self._server = self.spawn("postgres", command, **as_user(self._user))
        wait_until(self._answers, "PostgreSQL to answer", 120)

    def crash(self):
        """With no checkpoint, so that `boot` must recover from the log."""
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()

    def stop(self):
        if hasattr(self, "_server"):
            self.crash()  # unlike a kill, it frees the shared memory
        super().stop()

    def database(self):
        """The URL of a new, empty one."""
        name = f"queue{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} OWNER grid")
        return self._url("grid", name)

    def sql(self, statement):
        import psycopg  # every run of pytest loads this file

        with psycopg.connect(self._url("admin", "postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def _url(self, role, database):
        return f"postgresql://{role}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def _answers(self):
        import psycopg

        assert self._server.poll() is None, "PostgreSQL has exited"
        with contextlib.suppress(psycopg.OperationalError):
            return self.sql("SELECT 1")


@pytest.fixture(scope="session")
def postgres():
    try:
        with Postgres() as server:
            yield server
    except Missing as missing:
        pytest.skip(str(missing))
