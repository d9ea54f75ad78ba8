"""What a test system takes from this machine: programs, an account, a folder, ports and processes."""

import atexit
import contextlib
import fcntl
import os
import pwd
import random
import shutil
import socket
import subprocess
import tempfile
import time
import unittest
import weakref
from pathlib import Path

import psutil

from tests import processes
from tests.patience import slack
from tests.processes import is_alive

PREFIX = Path("/opt/gridmanager-tests")
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
ROOT = os.geteuid() == 0
RUNNING = weakref.WeakSet()
"""The systems inside their `with` blocks, for the report of a failed test."""
LEFT_OUT = "it is long or needs a real system, and this run is --quick"
real_systems = True
"""Whether this run may use them."""


class Missing(Exception):
    """This machine cannot run the system. The message says how to mend that."""


def find_program(name, system):
    """The path of a real system's program."""
    if not real_systems:
        raise unittest.SkipTest(LEFT_OUT)
    path = shutil.which(name, path=SYSTEM_PATH)
    if path is None:
        raise Missing(f"{system} is not installed (no {name}): run scripts/install-test-systems")
    return path


def python39():
    return find_program(str(PREFIX / "python39/bin/python3.9"), "Python 3.9")


def account(shell=None):
    """The account that logs in and runs jobs: an unprivileged one under root, else the caller's."""
    if not ROOT:
        if shell:
            raise Missing(f"an account with {shell} as its shell can be made only by root")
        return pwd.getpwuid(os.geteuid())
    name = f"gridtest-{shell}" if shell else "gridtest"
    with open("/run/gridmanager-tests.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.suppress(KeyError):
            return pwd.getpwnam(name)
        # Without PAM, sshd refuses a locked account ("!"). No password matches "*".
        options = ["--create-home", "--password", "*", "--shell", find_program(shell or "bash", shell)]
        subprocess.run([find_program("useradd", "useradd"), *options, name], check=True)
    return pwd.getpwnam(name)


def as_user(user):
    """Arguments that make `subprocess` run a program under this account."""
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if ROOT else {}


def make_folder(path, owner=None):
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o755)
    if owner and ROOT:
        os.chown(path, owner.pw_uid, owner.pw_gid)
    return path


def write_file(path, text, mode=0o644):
    """Replace a file in one step, so that a daemon or shell never reads half of it."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text)
    draft.chmod(mode)
    return draft.replace(path)


def wait_until(condition, what, timeout=60):
    """Return the first true value of `condition()`."""
    start, pause = time.monotonic(), 0.02
    while not (value := condition()):
        if time.monotonic() > start + slack(timeout):
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(pause := min(pause * 1.3, 0.5))
    return value


def kill_all(doomed):
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(is_alive, doomed)), "killed processes to end")


def _is_free(port):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


class System:
    """A private folder and the processes that run from it. Starts and stops as a context manager.

    Every process inherits `marker` in its environment, by which `stop` finds those that left their parents.
    """

    def __init__(self):
        # Not under pytest's folders, which other accounts cannot enter and which are too deep for sockets.
        name = tempfile.mkdtemp(prefix=f"grid-{type(self).__name__.lower()}-", dir="/tmp")
        self.folder = make_folder(Path(name).resolve())
        self.marker = {f"GRID_TEST_{type(self).__name__.upper()}": str(self.folder)}
        self._made = processes.now()
        self._children = []
        self._reservations = []
        atexit.register(self.stop)

    def __enter__(self):
        try:
            self.start()
        except BaseException as error:
            for log in sorted(self.folder.glob("*.log")):
                error.add_note(f"{log.name}: {log.read_text(errors='replace')[-1500:]}")
            self.stop()
            raise
        RUNNING.add(self)
        return self

    def __exit__(self, *_):
        RUNNING.discard(self)
        self.stop()

    def start(self):
        raise NotImplementedError

    def stop(self):
        """End every process, and remove the folder."""
        atexit.unregister(self.stop)
        while left := self.processes():
            kill_all(left)
        for child in self._children:
            child.wait()
        for reservation in self._reservations:
            reservation.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def describe(self):
        """Lines on its present state, for the report of a failed test."""
        return ()

    def owns(self, pid):
        return all(processes.has_variable(pid, *variable) for variable in self.marker.items())

    def processes(self):
        spawned = {child.pid for child in self._children if child.poll() is None}
        return processes.find(self._made, lambda pid: pid in spawned or self.owns(pid))

    def processes_named(self, start):
        named = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name().startswith(start):
                    named.append(process)
        return named

    def spawn(self, name, command, environment=None, **options):
        """Start a daemon that stays in the foreground, with its output in NAME.log."""
        with open(self.folder / f"{name}.log", "ab") as log:
            child = subprocess.Popen(
                command,
                env={"PATH": SYSTEM_PATH, **self.marker, **(environment or {})},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                umask=0o022,
                **options,
            )
        self._children.append(child)
        return child

    def reserve_ports(self):
        """99 loopback ports that stay ours until `stop`, even while nothing listens on them.

        Listening on the first port of a hundred is the lock on the rest. All lie below the ephemeral range.
        """
        for first in random.SystemRandom().sample(range(10000, 22000, 100), 120):
            try:
                lock = socket.create_server(("127.0.0.1", first))
            except OSError:
                continue
            ports = range(first + 1, first + 100)
            if all(map(_is_free, ports)):
                self._reservations.append(lock)
                return ports
            lock.close()
        raise RuntimeError("no block of ports is free")
