"""What a running job is doing, as its node tells it: one line of `NAME=NUMBER` fields with commas between.

    at              when it was measured, by the node's clock
    age, cpu        seconds for which the program has run, and those of CPU that it has used
    cores           how many it kept busy since the measurement before
    memory          the peak so far, in MiB
    quiet           seconds for which it has done no work, moved no data and written no output
    stdout, stderr  the size of each, and as `stdout_age` and `stderr_age` the seconds since it was written
    remote          1 if a launcher has processes of the job that cannot be seen from here

`backends/runner/supervisor.pl` writes the same line for a batch job, by the same rules.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

from glidein import processes

STREAM = "usage"
"""The name under which it is asked for, as if it were a third stream."""
FIRST_SECONDS, LONGEST_PAUSE = 4, 32
"""A shorter job is never measured. The pause between measurements doubles up to the second."""
WORKING_CORES, WORKING_BYTES = 0.01, 64 << 10
"""In each second. A loop that only polls stays below both."""
_LAUNCHERS = frozenset({"srun", "pbsdsh", "blaunch", "qrsh", "ssh", "docker"})


class Meter:
    def __init__(self) -> None:
        self.due = float(FIRST_SECONDS)
        self.line = ""
        self._age = self._cpu = self._used = self._quiet = 0.0
        self._moved = self._written = 0

    def measure(self, age: float, pids: list[int], path_of: Callable[[str], str], memory_mb: float) -> None:
        """`age` leaves out any time for which the job was suspended. `path_of` finds a stream."""
        now, seconds = time.time(), age - self._age
        cpu, moved = sum(processes.cpu_seconds(pids)), sum(map(_bytes_moved, pids))
        fields: dict[str, float] = {}
        for name in ("stdout", "stderr"):
            with contextlib.suppress(OSError):
                status = os.stat(path_of(name))
                fields.update({name: status.st_size, f"{name}_age": max(now - status.st_mtime, 0)})
        written = int(fields.get("stdout", 0) + fields.get("stderr", 0))
        used = cpu - self._cpu if cpu >= self._cpu else cpu  # after a checkpoint, the count starts anew
        works = used >= WORKING_CORES * seconds or abs(moved - self._moved) >= WORKING_BYTES * seconds
        self._quiet = 0 if works or written != self._written else self._quiet + seconds
        self._age, self._cpu, self._moved, self._written = age, cpu, moved, written
        self._used += used
        self.due = age + min(age, LONGEST_PAUSE)
        fields.update(at=now, age=age, cpu=self._used, cores=used / seconds, memory=memory_mb)
        fields.update(quiet=self._quiet, remote=any(_read(pid, "comm").strip() in _LAUNCHERS for pid in pids))
        self.line = ",".join(f"{name}={value:.2f}" for name, value in fields.items())


def _bytes_moved(pid: int) -> int:
    """Through any file or pipe."""
    return sum(map(int, _read(pid, "io").split()[1:4:2]))


def _read(pid: int, name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as file:
        return file.read()
    return ""
