"""Where a user's queue and configuration live."""

from __future__ import annotations

import os
import stat
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from gridmanager.errors import UserError

_LONGEST_SOCKET_FOLDER = 70
"""A socket's path may have about 104 bytes, and ssh adds a suffix of 17 to that of a control socket."""


class Home(NamedTuple):
    state: Path
    config: Path

    @classmethod
    def find(cls) -> Home:
        if home := os.environ.get("GRID_HOME"):
            return cls.at(home)
        state = _resolve(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "gridmanager")
        return cls(
            state, _resolve(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "gridmanager/config.toml"
        )

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> Home:
        state = _resolve(folder)
        return cls(state, state / "config.toml")

    @property
    def database(self) -> Path:
        return self.state / "queue.sqlite"

    @property
    def backup(self) -> Path:
        return self.state / "backup" / "queue.sqlite"

    @property
    def log(self) -> Path:
        return self.state / "manager.log"

    @property
    def lock(self) -> Path:
        return self.state / "manager.lock"

    @property
    def spool(self) -> Path:
        return self.state / "spool"

    @property
    def store(self) -> Path:
        return self.state / "store"

    @property
    def socket(self) -> Path:
        return self.sockets() / "manager.sock"

    @property
    def pid_file(self) -> Path:
        return self.sockets() / "manager.pid"

    def manager_pid(self) -> int | None:
        """That of the last manager to take the lock."""
        try:
            return int(self.pid_file.read_text())
        except (OSError, ValueError):
            return None

    def daemon(self) -> list[str]:
        """The command that starts its manager."""
        # -P keeps the current folder off sys.path, where a user's own `credentials.py` could be.
        return [sys.executable, "-P", "-m", "gridmanager.daemon", str(self.state), str(self.config)]

    def sockets(self) -> Path:
        """A folder for sockets that only this user can enter."""
        folder = self.state / "run"
        if len(os.fsencode(folder)) > _LONGEST_SOCKET_FOLDER:
            folder = Path(f"/tmp/gridmanager-{os.getuid()}-{zlib.crc32(os.fsencode(self.state)):08x}")
        try:
            self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
        except OSError as error:
            raise UserError(
                f"cannot make {error.filename}: {error.strerror}; set GRID_HOME to another folder"
            ) from None
        if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
            raise UserError(f"{folder} must be a folder that only you can open; remove it, or set GRID_HOME")
        return folder


def _resolve(*parts: str | os.PathLike[str]) -> Path:
    try:
        return Path(*parts).expanduser().resolve()
    except RuntimeError as error:  # an unknown user, or a loop of links
        raise UserError(f"cannot find {Path(*parts)} ({error}); set GRID_HOME to another folder") from None
