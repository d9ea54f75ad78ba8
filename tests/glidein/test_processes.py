import os
import resource
import subprocess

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
