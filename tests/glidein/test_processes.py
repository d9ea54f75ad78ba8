import os
import resource
import subprocess
import sys

import pytest

from glidein import processes
from glidein.processes import Watchdog


def test_a_program_is_born_with_its_mark_and_cores_and_we_keep_our_own(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    watchdog, before = Watchdog(str(scratch)), (os.sched_getaffinity(0), resource.getrlimit(10))
    mark, core = watchdog.new_mark(), max(before[0])
    with watchdog.passing_on(mark, [core]):
        program = subprocess.Popen(["sleep", "600"], env={"PATH": os.defpath})
    try:
        assert (watchdog.mark_of(program.pid), os.sched_getaffinity(program.pid)) == (mark, {core})
        assert (os.sched_getaffinity(0), resource.getrlimit(10)) == before
        assert watchdog.mark_of(os.getpid()) is None
    finally:
        os.close(watchdog._pipe)  # as our death would
        os.waitpid(watchdog.pid, 0)
    assert program.wait(60) == -9
    assert not scratch.exists()


def test_ps_gives_the_figures_of_proc(monkeypatch):
    """This computer's `ps` stands in for that of macOS, which has the same columns."""
    child = "import time\nheld = b'x' * (200 << 20)\nwhile time.process_time() < 1.1: pass\n"
    child += "print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", '"$0" -c "$1"; :', sys.executable, child], **pipes) as shell:
        shell.stdout.readline()
        figures = []
        for has_proc in (True, False):
            monkeypatch.setattr(processes, "_HAS_PROC", has_proc)
            family = processes.family([shell.pid])
            figures.append((family, processes.memory_of(family) >> 20, sum(processes.cpu_seconds(family))))
        shell.communicate(b"\n")
    (family, memory, seconds), by_ps = figures
    assert (len(family), memory >= 200, by_ps[2] >= 1) == (2, True, True)
    assert by_ps == (family, pytest.approx(memory, abs=20), pytest.approx(seconds, abs=1))
