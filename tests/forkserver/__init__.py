"""Starts `grid`, the manager and its helpers by forking a process that has imported them already.

The tests start them thousands of times, and imports are most of the cost. A forked process runs the same
entry point, with the caller's arguments, environment, folder, umask and streams. In its place the caller has
a small client, which passes on its exit code and whose death kills it. Startds and jobs are never forked.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_SERVER, _CLIENT = (str(Path(__file__).with_name(name)) for name in ("server.py", "client.py"))
_READ_AT_START = ("PYTHON", "SSL_", "LANG", "LC_", "TZ")
"""How the names of variables begin that Python or a library reads once, before the fork."""


class ForkServers:
    """A server for each program, so that none has the modules of another."""

    def __init__(self, env):
        self._env = env
        self._fixed = _fixed_at_start(env)
        self._stack = contextlib.ExitStack()
        self._grid = None

    def close(self):
        self._stack.close()

    def grid(self, env):
        """The command that stands for `grid`, or None if a forked process would differ from a fresh one."""
        if _fixed_at_start(env) != self._fixed:
            return None
        if not self._grid:
            helper = self._start("backends.main")
            manager = self._start("gridmanager.daemon", helper)
            self._grid = self._start("gridmanager.cli", manager)
        return self._grid

    def _start(self, module, next_client=()):
        path = os.path.join(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="grid-")), "socket")
        with socket.create_server(path, family=socket.AF_UNIX) as listener:
            command = [sys.executable, "-P", _SERVER, module, *next_client]
            server = subprocess.Popen(command, stdin=listener, env=self._env, cwd="/")
        self._stack.enter_context(server)
        self._stack.callback(server.kill)
        return [sys.executable, "-I", "-S", _CLIENT, path]


def _fixed_at_start(env):
    """What a forked process has from its server, and cannot take from its caller."""
    namespaces = [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("net", "mnt")]
    return namespaces, {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}
