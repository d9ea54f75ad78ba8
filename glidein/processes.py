"""The processes of jobs: finding, measuring and ending them, wherever they have wandered.

A job leads its own session. On Linux, whatever leaves that session is still found: orphans are handed
to the startd, and every process inherits its job's mark. The mark is the soft limit on file locks, which
Linux keeps but has not enforced since 2.4.25. A variable would be lost to `env -i` or a new process title.
Where there is no /proc, as on macOS, `ps` lists and measures processes.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from glidein import files

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_RLIMIT_LOCKS = 10
_JOB_BITS = 24
_PR_SET_CHILD_SUBREAPER = 36
_HAS_PROC = os.path.exists("/proc/self/statm")
_LISTING_SECONDS = 0.4
_PAGE = os.sysconf("SC_PAGE_SIZE")


def adopt_orphans() -> None:
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):  # some builds have no ctypes
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Watchdog:
    """Marks jobs, and forks a process that ends them all if we are killed."""

    def __init__(self, scratch: str) -> None:
        self._own = int.from_bytes(os.urandom(4), "big") + 1
        self._numbers = itertools.count()
        self._unmarked = resource.getrlimit(_RLIMIT_LOCKS) if sys.platform == "linux" else (0, 0)
        self._can_mark = self._unmarked[1] == resource.RLIM_INFINITY
        theirs, self._pipe = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                self._watch(theirs)
                files.remove(scratch)
            finally:
                os._exit(0)
        os.close(theirs)

    def new_mark(self) -> int:
        return self._own << _JOB_BITS | next(self._numbers) % (1 << _JOB_BITS)

    def mark_of(self, pid: int) -> int | None:
        """None unless it is one of our marks."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                mark = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
                return mark if mark >> _JOB_BITS == self._own else None
        return None

    @contextlib.contextmanager
    def passing_on(self, mark: int, cores: list[int]) -> Iterator[None]:
        """A program started meanwhile has these from its first instruction, and so have all its children."""
        allowed = _pin(cores) if cores else None
        if self._can_mark:
            resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
        try:
            yield
        finally:
            if self._can_mark:
                resource.setrlimit(_RLIMIT_LOCKS, self._unmarked)
            if allowed:
                _pin(allowed)

    def toggle(self, group: int) -> None:
        """Where there are no marks, it is told of each process group's start, and again of its end."""
        if not self._can_mark:
            with contextlib.suppress(OSError):
                os.write(self._pipe, b"%d\n" % group)

    def _watch(self, pipe: int) -> None:
        os.close(self._pipe)
        os.setsid()
        for number in ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(null, descriptor)
        groups: set[int] = set()
        with open(pipe, "rb") as lines:
            for line in lines:
                groups ^= {int(line)}
        send([*family(groups), *(-group for group in groups)], signal.SIGKILL)
        killed: set[int] = set()
        while found := {pid for pid in _all() if self.mark_of(pid)} - killed:  # they may be forking
            send(family(found), signal.SIGKILL)
            killed |= found


def children(pid: int, threads: Iterable[object] = ()) -> list[int]:
    """Those of all its threads, unless some are named."""
    if not _HAS_PROC:  # threads are named only to find orphans, and none is handed to us there
        return [] if threads else [child for child, row in _listing().items() if row.parent == pid]
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in threads or os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as listing:
                found += map(int, listing.read().split())
    return found


def family(roots: Iterable[int]) -> list[int]:
    members = list(roots)
    for pid in members:
        members += children(pid)
    return members


def memory_of(pids: Iterable[int]) -> int:
    """Bytes in use. Pages that a job's processes share count once where the kernel can tell."""
    if not _HAS_PROC:
        return sum(row.resident for row in map(_listing().get, pids) if row)
    total = 0
    for pid in pids:
        try:
            with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
                total += int(file.read().partition(b"\nPss:")[2].split()[0]) << 10
        except (OSError, IndexError):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/statm", "rb") as file:
                total += int(file.read().split()[1]) * _PAGE
    return total


def open_files(pid: int) -> set[int]:
    """Their inodes, where there is a /proc."""
    inodes = set()
    for path in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):
            inodes.add(os.stat(path).st_ino)
    return inodes


def cpu_seconds(pids: Iterable[int]) -> tuple[float, float]:
    """User and system time, with that of the children that they have reaped."""
    if not _HAS_PROC:
        return sum(row.seconds for row in map(_listing().get, pids) if row), 0
    user = system = 0
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
            times = [int(field) for field in file.read().rpartition(b")")[2].split()[11:15]]
            user, system = user + sum(times[::2]), system + sum(times[1::2])
    return user / os.sysconf("SC_CLK_TCK"), system / os.sysconf("SC_CLK_TCK")


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class _Row(NamedTuple):
    parent: int
    resident: int
    seconds: float


def _listing() -> dict[int, _Row]:
    """Every process, by its id. One listing serves all the questions of a moment."""
    return _listed(int(time.monotonic() / _LISTING_SECONDS))


@functools.lru_cache(maxsize=1)
def _listed(moment: int) -> dict[int, _Row]:
    command = ["/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "rss=", "-o", "time="]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ps:
        lines = [line.split() for line in ps.communicate()[0].splitlines()]
    rows = {}
    for pid, parent, kib, used in lines:  # the time is [[days-]hours:]minutes:seconds
        parts = zip(reversed(used.replace("-", ":").split(":")), (1, 60, 3600, 86400))
        rows[int(pid)] = _Row(int(parent), int(kib) << 10, sum(float(part) * unit for part, unit in parts))
    rows.pop(ps.pid, None)
    return rows


def _pin(cores: Iterable[int]) -> set[int] | None:
    """Returns the cores that we had before, unless these are refused."""
    try:
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)
    except OSError:
        return None
    return before


def _all() -> Iterator[int]:
    with contextlib.suppress(OSError):
        yield from (int(name) for name in os.listdir("/proc") if name.isdigit())
