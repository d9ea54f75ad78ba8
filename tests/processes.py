"""Finding a test's processes in /proc. Asking psutil about every process would cost more than many a test."""

import collections
import contextlib
import os
import time
from pathlib import Path

import psutil


def now():
    """In the unit of a process's start time: clock ticks since boot."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


class Pid(int):
    """A pid that is not mistaken for a later process with the same number. A busy run reuses them in minutes.

    It means the process that had started by the time `by`, which is when the number was read unless given.
    """

    def __new__(cls, number, by=None):
        pid = super().__new__(cls, number)
        pid.by = now() if by is None else by
        return pid

    @classmethod
    def from_stat(cls, line):
        """From a line of /proc/PID/stat, however long ago that was written down."""
        return cls(line.split()[0], int(line.rpartition(")")[2].split()[19]))

    def process(self):
        """None once it has ended."""
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            process = psutil.Process(int(self))
            if Pid.from_stat(Path(f"/proc/{self}/stat").read_text()).by <= self.by and is_alive(process):
                return process
        return None

    def has_ended(self):
        return self.process() is None


def find(since, wanted):
    """The living processes, started `since` then, whose pid is `wanted`, with all their descendants."""
    children, pids = collections.defaultdict(list), []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
                fields = stat.read(1024).rpartition(b")")[2].split()
            if int(fields[19]) >= since:
                children[int(fields[1])].append(pid)
                if wanted(pid):
                    pids.append(pid)
    for pid in pids:
        pids += children.pop(pid, [])
    found = []
    for pid in set(pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(pid))
    return list(filter(is_alive, found))


def has_variable(pid, name, value):
    """Whether it was started with this in its environment."""
    return os.fsencode(f"\0{name}={value}\0") in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()


def folder_of(pid):
    return Path(os.readlink(f"/proc/{pid}/cwd"))


def is_alive(process):
    try:
        # The first thread is a zombie while the others still hold sockets open.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False
