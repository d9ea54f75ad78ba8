"""Starts `grid` and the manager by forking a process that has imported them already.

The tests start both thousands of times, and imports are most of the cost. A forked process runs the same
entry point, with the caller's arguments, environment, folder and streams. Helpers, startds and jobs always
start as they do for a user.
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
    """One server for `grid` and one for the manager, so that neither has the other's modules."""

    def __init__(self, env):
        self._env = env
        self._stack = contextlib.ExitStack()
        self._grid = None

    def close(self):
        self._stack.close()

    def grid(self, env):
        """The command that stands for `grid`, or None if this environment needs a fresh interpreter."""
        if _read_at_start(env) != _read_at_start(self._env):
            return None
        if not self._grid:
            self._grid = self._start("gridmanager.cli", *self._start("gridmanager.daemon"))
        return self._grid

    def _start(self, module, *arguments):
        path = os.path.join(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="grid-")), "socket")
        with socket.create_server(path, family=socket.AF_UNIX) as listener:
            command = [sys.executable, "-P", _SERVER, module, *arguments]
            server = subprocess.Popen(command, stdin=listener, env=self._env, cwd="/")
        self._stack.enter_context(server)
        self._stack.callback(server.kill)
        return [sys.executable, "-I", "-S", _CLIENT, path]


def is_forked_manager(process, log):
    """The system shows the server's command and environment for it, so it is known by its log."""
    return _SERVER in process.cmdline() and any(file.path == str(log) for file in process.open_files())


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}
