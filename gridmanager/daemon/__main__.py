"""`python -m gridmanager.daemon STATE CONFIG [standby|resume]`.

With no role it goes into the background, and its output is `ready`, `running` or an error.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from gridmanager.config import Config
from gridmanager.daemon.lock import AlreadyRunning, Lock
from gridmanager.errors import UserError
from gridmanager.home import Home

if TYPE_CHECKING:
    from gridmanager.daemon.leaderlock import LeaderLock

MAX_LOG = 16 << 20
_STARTER = os.dup(1)
"""Whoever started us reads this to its end, so no startd or helper may inherit it."""


def main() -> int:
    home = Home(Path(sys.argv[1]), Path(sys.argv[2]))
    if Home.find() != home:  # a program named it, and `credentials` keeps its records there too
        os.environ["GRID_HOME"] = str(home.state)
    role = sys.argv[3] if sys.argv[3:] else "start"
    if role == "start" and os.fork():  # the client that started us need not stay to reap us
        os._exit(0)
    try:
        home.sockets()
        lock = _take_lock(home, role)  # before the slow imports, because many clients may start one at once
        try:
            with contextlib.suppress(OSError):  # on a full disk, the manager should still start and say so
                home.pid_file.write_text(f"{os.getpid()}\n")
            _open_log(home.log)
            gc.disable()  # what the imports make lives for ever, so looking for garbage in it is wasted
            from gridmanager.daemon.serve import run

            gc.freeze()
            gc.enable()
            run(home, lock, lambda: _say("ready" if role == "start" else _stamped("took over")))
        finally:
            lock.sign_off()
        return 0
    except AlreadyRunning:
        _say("running" if role == "start" else "a manager is running on the SQLite queue; stop it first")
    except UserError as error:
        _say(str(error))
    except OSError as error:
        _say(f"cannot start the manager: {error}")
    except KeyboardInterrupt:
        return 0
    return 2


def _take_lock(home: Home, role: str) -> Lock | LeaderLock:
    if (config := Config.read(home.config).database).url:
        from gridmanager.daemon.leaderlock import LeaderLock

        return LeaderLock(home, config, role, lambda message: _tell(_stamped(message)))
    if role != "start":
        raise UserError(f"a standby needs the queue in PostgreSQL: set [database] url in {home.config}")
    return Lock(home)


def _stamped(message: str) -> str:
    return f"{time.strftime('%F %T')} process {os.getpid()}: {message}"


def _open_log(path: Path) -> None:
    if path.exists() and path.stat().st_size > MAX_LOG:
        path.replace(path.with_suffix(".log.old"))
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _tell(line: str) -> None:
    with contextlib.suppress(OSError):  # the client may have given up
        os.write(_STARTER, os.fsencode(line + "\n"))


def _say(line: str) -> None:
    """The last line that whoever started us gets."""
    _tell(line)
    os.dup2(2, _STARTER, inheritable=False)


sys.exit(main())
