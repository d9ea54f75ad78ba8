"""Removes the tasks of an executor with no name if its program is killed, as when its terminal is closed."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading

from gridmanager.client import Client
from gridmanager.errors import UserError

_CLEAN_UP = f"import sys, {__name__} as watchdog; watchdog.clean_up(*sys.argv[1:])"


class Watchdog:
    """A shell that waits on a pipe from this process. If that closes with no line, it runs `clean_up`."""

    def __init__(self, home: str | os.PathLike[str] | None, constraint: str, plan: str) -> None:
        self._dismissing = threading.Lock()
        command = [sys.executable, "-P", "-c", _CLEAN_UP, os.fspath(home or ""), constraint, plan]
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r line || exec "$@"', "grid-watchdog", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def dismiss(self) -> None:
        with self._dismissing:
            if self._shell.returncode is None:
                self._shell.communicate(b"\n")


def clean_up(home: str, constraint: str, plan: str) -> None:
    client = Client(home or None, start=False, url="")
    with contextlib.suppress(UserError):
        client.act("remove", None, constraint, reason="its executor's program was killed")
        client.provision(None, plan)
