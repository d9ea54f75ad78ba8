"""A user at a terminal: a private queue, a folder to work in, and the `grid` command."""

import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
import weakref
from pathlib import Path

import psutil

from gridmanager.client import Client, NotRunning
from gridmanager.client.connection import Connection
from gridmanager.errors import UserError
from tests import processes
from tests.patience import slack

GRID = Path(sys.executable).with_name("grid")
AT_WORK = weakref.WeakSet()
"""The researchers inside their `with` blocks, for the report of a failed test."""


def until(condition, seconds=90, what=None):
    """Return the condition's first true value. The limit only keeps a broken test from hanging.

    It asks less often as time passes, and the more seldom the more CPU the question takes. So wait only for
    what stays true.
    """
    start, pause = time.monotonic(), 0.02
    while True:
        before, late = _cpu_seconds(), time.monotonic() > start + slack(seconds)
        if value := condition():
            return value
        assert not late, f"still waiting for {what or condition}"
        time.sleep(max(pause, min(10 * (_cpu_seconds() - before), 10 * pause, 3)))
        pause = min(pause * 1.4, 0.3)


def _cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime


def environment():
    """This process's, without what would lead to the files and keys of whoever runs the tests."""
    hidden = ("SSH_", "XDG_", "X509_", "BEARER_", "GRID_HOME")
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    # No test needs the public authorities, and loading them is a tenth of a manager's start.
    return env | {"SSL_CERT_FILE": os.devnull}


class _Connection(Connection):
    """It leaves starting a manager to `grid`, so that the manager has the researcher's environment."""

    def __init__(self, home, grid):
        super().__init__(home, start=True)
        self._grid = grid

    def _start_manager(self, deadline):
        self._grid("daemon", "start")
        return True


class Researcher:
    """Calling it runs `grid`, and fails unless the exit code is `code` (None accepts any).

    `client` reaches the same queue from this process, at a hundredth of the cost. Use it to look and to wait.
    """

    fork_servers = None
    """If set, calls go through these `ForkServers`. `start` always runs the installed command."""

    def __init__(self):
        self.made = processes.now()
        self.root = Path(tempfile.mkdtemp(prefix="grid-")).resolve()
        self.home = self.root / "state"
        self.folder = self.root / "work"
        self.folder.mkdir()
        (self.root / "home").mkdir()
        self.env = environment() | {"GRID_HOME": str(self.home), "HOME": str(self.root / "home")}
        self.client = Client(self.home)
        self.client.connection = _Connection(self.client.home, self)
        self._onlooker = Client(self.home, start=False)

    def __enter__(self):
        AT_WORK.add(self)
        return self

    def __exit__(self, *_):
        AT_WORK.discard(self)
        try:
            self.stop()
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            shutil.rmtree(self.root, ignore_errors=True)

    @contextlib.contextmanager
    def turn(self):
        """One test's use of a shared researcher. It starts in an empty folder, and leaves no job behind."""
        self.folder = Path(tempfile.mkdtemp(prefix="work-", dir=self.root))
        AT_WORK.add(self)
        yield self
        self.client.act("remove")
        until(lambda: not list(self.client.jobs()), what="the queue to empty")
        AT_WORK.discard(self)

    def __call__(self, *arguments, code=0, input=None, timeout=240):
        stdin = {"stdin": subprocess.DEVNULL} if input is None else {"input": input}
        command = (self.fork_servers and self.fork_servers.grid(self.env)) or [GRID]
        done = subprocess.run(
            [*command, *map(str, arguments)],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=slack(timeout),
            **stdin,
        )
        told = f"grid {arguments} exited {done.returncode}\n{done.stdout}{done.stderr}{self.log()[-3000:]}"
        assert "Traceback" not in done.stderr, told
        assert code is None or done.returncode == code, told
        return done

    def start(self, *arguments):
        """Run `grid` in the background."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [GRID, *map(str, arguments)], cwd=self.folder, env=self.env, text=True, **pipes
        )

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def write(self, name, text, mode=0o644):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(mode)
        return path

    def read(self, name):
        return (self.folder / name).read_text()

    def submit(self, script, commands="", *options, count=1):
        """Queue `count` jobs that run this `sh` text with their number as $1. Returns the cluster id.

        Their streams come back as out.CLUSTER.PROC and err.CLUSTER.PROC.
        """
        name = f"job{len(list(self.folder.glob('job*.sub')))}"
        self.write(f"{name}.sh", "#!/bin/sh\n" + textwrap.dedent(script).lstrip("\n") + "\n", 0o755)
        lines = [f"executable = {name}.sh", "arguments = $(Process)"]
        lines += ["output = out.$(Cluster).$(Process)", "error = err.$(Cluster).$(Process)"]
        self.write(f"{name}.sub", "\n".join([*lines, textwrap.dedent(commands), f"queue {count}\n"]))
        return self.json("submit", f"{name}.sub", *options)["cluster"]

    def add_site(self, name, cluster, *options, via=None):
        """Add a `Cluster`, perhaps through a `Relay`, with a folder of its own. Returns that folder."""
        sshd = cluster.sshd
        workdir = sshd.workdir / f"{self.root.name}-{name}"
        config = (via or sshd).ssh_config
        self("site", "add", name, sshd.alias, "--ssh-config", config, "--workdir", workdir, *options)
        return workdir

    def configure(self, site, text):
        """Add settings to a site's table in config.toml."""
        path, head = self.home / "config.toml", f"[sites.{site}]\n"
        self.home.mkdir(exist_ok=True)
        old = path.read_text() if path.exists() else ""
        before, _, after = (old if head in old else old + head).partition(head)
        own, bracket, rest = after.partition("\n[")
        draft = path.with_suffix(".new")  # a running manager must never see half of it
        draft.write_text(f"{before}{head}{own}\n{textwrap.dedent(text)}\n{bracket}{rest}")
        draft.replace(path)

    def jobs(self, *ids):
        return list(self.client.jobs(list(map(str, ids)), scope="all"))

    def job(self, id):
        (ad,) = self.jobs(id)
        return ad

    def site(self, name):
        return next((ad for ad in self.client.sites() if ad["Name"] == name), None)

    def await_state(self, id, *states, seconds=90):
        """Return the job's ad once its GridState is one of these."""
        return until(
            lambda: (ad := self.job(id))["GridState"] in states and ad, seconds, f"{id} to be {states}"
        )

    def manager(self):
        try:
            return self._onlooker.status()
        except NotRunning:
            return {"running": False, "pid": None}

    def kill_manager(self):
        if pid := self.manager()["pid"]:
            process = psutil.Process(pid)
            process.kill()
            until(lambda: not processes.is_alive(process), what="the manager to die")

    def log(self):
        log = self.home / "manager.log"
        return log.read_text(errors="replace") if log.exists() else ""

    def stop(self):
        if self.env.get("GRID_HOME") != str(self.home):
            self("daemon", "stop", code=None)
        else:
            with contextlib.suppress(UserError, OSError):
                self._onlooker.stop()

    def processes(self):
        """Those that inherited this queue's GRID_HOME or its manager's log, and their descendants."""

        def is_ours(pid):
            inherited = processes.has_variable(pid, "GRID_HOME", self.home)
            return inherited or os.readlink(f"/proc/{pid}/fd/2") == str(self.home / "manager.log")

        return processes.find(self.made, is_ours)
