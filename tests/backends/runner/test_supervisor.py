"""The program has its own process group, and still gets what a scheduler sends to the wrapper's."""

import os
import signal
import subprocess
from importlib import resources

import psutil
import pytest

from tests.processes import is_alive
from tests.researcher import until

PROGRAM = """
trap 'echo USR1 >>heard' USR1
trap 'exit 7' USR2
echo $$ >pid
while :; do sleep 0.05; done
"""


@pytest.fixture
def job(tmp_path):
    """The supervisor, which leads the group that a scheduler knows, and its program."""
    (tmp_path / "work").mkdir()
    command = ["perl", resources.files("backends") / "runner/supervisor.pl", tmp_path, "sh", "-c", PROGRAM]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as supervisor:
        pid = until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text().strip())
        until(lambda: len(psutil.Process(supervisor.pid).children()) == 2, what="the guard")
        yield supervisor, psutil.Process(int(pid))
        supervisor.kill()


@pytest.mark.parametrize("to", ["the group", "every process"])
def test_a_signal_arrives_once(job, tmp_path, to):
    supervisor, _ = job
    others = psutil.Process(supervisor.pid).children() if to == "every process" else []
    for pid in (*(process.pid for process in others), supervisor.pid):
        os.kill(pid, signal.SIGUSR1)
    until((tmp_path / "heard").exists)
    os.killpg(supervisor.pid, signal.SIGUSR2)
    supervisor.wait()
    assert (tmp_path / "heard").read_text() == "USR1\n"
    assert len(list(tmp_path.glob("process,exit=7,*"))) == 1


def test_the_program_stops_goes_on_and_dies_with_the_group(job):
    supervisor, program = job
    os.killpg(supervisor.pid, signal.SIGSTOP)
    until(lambda: program.status() == psutil.STATUS_STOPPED)
    os.killpg(supervisor.pid, signal.SIGCONT)
    until(lambda: program.status() != psutil.STATUS_STOPPED)
    os.killpg(supervisor.pid, signal.SIGKILL)
    until(lambda: not is_alive(program))
