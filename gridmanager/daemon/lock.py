"""One manager for each queue, even where several login nodes share the home folder."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from gridmanager.errors import UserError
from gridmanager.home import Home

HEARTBEAT_SECONDS = 30


class AlreadyRunning(Exception):
    """Another manager on this computer has the lock."""


class Lock:
    """A file lock, and a heartbeat for file systems whose locks stop at the node (Lustre's `localflock`)."""

    def __init__(self, home: Home) -> None:
        self.place = home.database
        self._descriptor = os.open(home.lock, os.O_RDWR | os.O_CREAT, 0o600)
        self._here = f"{socket.gethostname()}\n{_boot_id()}".strip()
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = False
        except OSError as error:
            if not (taken := error.errno in (errno.EACCES, errno.EAGAIN)):
                raise UserError(
                    f"the file system of {home.state} has no file locks ({error.strerror}); "
                    "set GRID_HOME to a folder on another one"
                ) from None
        holder, _, boot = self._holder().partition("\n")
        # A laptop's name can change with its network, while a boot's id lasts.
        elsewhere = holder not in ("", socket.gethostname()) and not (boot and boot == _boot_id())
        beating = time.time() < os.fstat(self._descriptor).st_mtime + 3 * HEARTBEAT_SECONDS
        if elsewhere and (taken or beating):
            raise UserError(
                f"the manager of this queue runs on {holder}; run `grid` there, or stop it there with "
                "`grid daemon stop`. If that computer is down, try again in two minutes"
            )
        if taken:
            raise AlreadyRunning
        with contextlib.suppress(OSError):  # on a full disk, the manager should still start and say so
            os.pwrite(self._descriptor, f"{self._here}\n\n".encode(), 0)
            os.fsync(self._descriptor)

    def beat(self) -> bool:
        """False if another computer has taken over: it started at the same moment, or this one stalled."""
        with contextlib.suppress(OSError):
            if self._holder() not in ("", self._here):
                return False
            os.utime(self._descriptor)
        return True

    def sign_off(self) -> None:
        """Take this computer's name out of the lock file. The lock itself ends with the process."""
        with contextlib.suppress(OSError):
            if self._holder() == self._here:
                os.ftruncate(self._descriptor, 0)

    def close(self) -> None:
        self.sign_off()
        os.close(self._descriptor)

    def _holder(self) -> str:
        return os.pread(self._descriptor, 300, 0).decode(errors="replace").partition("\n\n")[0]


@functools.cache
def _boot_id() -> str:
    """What tells this run of this kernel from all others, on Linux and macOS."""
    with contextlib.suppress(OSError):
        if sys.platform != "darwin":
            return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return subprocess.getoutput("/usr/sbin/sysctl -n kern.bootsessionuuid")
    return ""
