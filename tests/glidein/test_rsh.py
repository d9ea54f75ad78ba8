"""A parallel job's host files and remote shell, as its plan's script gives them.

PBS and LSF are stand-ins here. Each takes only the words of its manual, gives its task no streams and
almost no environment, and kills the task's session when that ends.
"""

import os
import subprocess
import textwrap

import psutil
import pytest

from glidein import plan, planscript
from tests.processes import is_alive
from tests.researcher import until

TASK = """
env -i PATH="$PATH" PBS_JOBID=1 PBS_NODENUM=there STAND_IN_NODE="$node" \\
    setsid "$@" </dev/null >/dev/null 2>&1 &
wait $!
pkill -KILL --session $!
exit 0
"""
LAUNCHERS = {
    "pbsdsh": '[ "$1 $3" = "-n --" ] || exit 2; node=$(sed -n "$(($2 + 1))p" "$PBS_NODEFILE"); shift 3',
    "blaunch": '[ "$1 $3" = "-z -no-shell" ] || exit 2; node=$2; shift 3',
}


class Job:
    def __init__(self, folder):
        self.folder = folder / "it's a $folder"
        for name in ("run", "work", "bin"):
            (self.folder / name).mkdir(parents=True)
        for name, start in LAUNCHERS.items():
            self.install(name, start + TASK)
        (folder / "nodefile").write_text("a.site\na.site\nb.site\nb.site\nc.site\nc.site\n")
        self.scheduler = {"PBS_JOBID": "1", "PBS_NODEFILE": str(folder / "nodefile"), "PBS_NODENUM": "here"}
        self.launch = plan.bare_launch("/bin/sh", {"cpus": 2}) | {"parallel": True}
        self.launch |= {"stdout": True, "stderr": None}

    def install(self, name, text):
        (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{text}")
        (self.folder / "bin" / name).chmod(0o755)

    def step(self, name):
        (self.folder / "job").write_text(planscript.script(self.launch, "out", "err"))
        command = ["sh", self.folder / "job", name, self.folder / "run", self.folder / "work"]
        env = {"PATH": f"{self.folder}/bin:{os.defpath}", **self.scheduler}
        subprocess.run(command, env=env, check=True, timeout=120)

    def __call__(self, script):
        self.launch["argv"] = ["-c", 'rsh() { "$GRID_RSH" "$@"; }\n' + textwrap.dedent(script)]
        self.step("start")
        return (self.folder / "work/out").read_text().splitlines()


def has_ended(pid):
    try:
        return not is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def job(tmp_path):
    yield (job := Job(tmp_path))
    job.step("finish")


@pytest.mark.parametrize("scheduler", [None, {"LSB_MCPU_HOSTS": "a.site 2 b.site 2 c.site 2 "}])
def test_each_system_lists_its_nodes_and_starts_a_task_on_the_one_named(job, scheduler):
    job.scheduler = scheduler or job.scheduler
    job.launch["env"] = {"PATH": os.defpath}
    script = """
        echo $(cat "$GRID_HOSTFILE"); echo $(cat "$GRID_MACHINEFILE")
        for node in c B.site a localhost; do rsh -n $node 'echo $GRID_NODE ${STAND_IN_NODE-}'; done
    """
    assert job(script) == [
        "a.site b.site c.site",
        "a.site a.site b.site b.site c.site c.site",
        *("c.site c.site", "b.site b.site", "a.site", "a.site"),
    ]


def test_a_job_outside_any_batch_system_has_its_own_node(job):
    job.scheduler = {}
    assert job("""rsh "$(cat "$GRID_HOSTFILE")" uname -n""") == [os.uname().nodename]


def test_a_command_has_the_callers_variables_folder_streams_and_exit_code(job):
    job.launch["env"] = {"ODD": 'it\'s "$a" \\n `b`\nc'}
    script = """
        mkdir sub; cd sub; umask 027
        rsh -n b 'printf %s "$ODD" >odd;' echo '$PBS_NODENUM' '$(umask)' "'two  spaces'"
        [ "$(cat odd)" = "$ODD" ] && echo same
        rsh -n b 'echo wrong >&2; exit 7' 2>err; echo "$? $(cat err)"
        rsh -n b 'kill -9 $$' 2>/dev/null; echo $?
        head -c 3000000 /dev/urandom >bytes; cat bytes | rsh b cat | cmp - bytes && echo whole
        yes | rsh b head -n 1
        echo unread | { rsh -x -o BatchMode=yes "$(id -un)@b" -n -l "$(id -un)" cat; cat; }
        ls "${GRID_RSH%/*}" | grep -c call || true
    """
    assert job(script) == ["there 0027 two  spaces", "same", "7 wrong", "137", "whole", "y", "unread", "0"]


def test_what_cannot_be_done_says_why_and_exits_255(job):
    job.install("pbsdsh", "echo 'tm_init failed' >&2")
    calls = ["d true", "b.other true", "-l nobody-else b true", "-L 1:a:1 b true", "b", "b true"]
    assert job("\n".join(f"rsh {call}; [ $? = 255 ] || echo wrong" for call in calls)) == [
        "grid-rsh: d is not a node of this job, which has a.site b.site c.site",
        "grid-rsh: b.other is not a node of this job, which has a.site b.site c.site",
        "grid-rsh: a job cannot run a command as nobody-else",
        "grid-rsh: cannot use the option -L",
        "grid-rsh: usage: grid-rsh [-n] [-l USER] HOST COMMAND...",
        "grid-rsh: its task on b.site failed: tm_init failed",
    ]


@pytest.mark.parametrize("ending", ["finish", "start"])
def test_a_daemon_outlives_its_call_but_not_the_programs_run(job, ending):
    script = """
        pids=$(for node in a b; do rsh -n $node '(trap "" TERM; exec sleep 600 >/dev/null) & echo $!'; done)
        rsh -n b true && kill -0 $pids && echo $pids
    """
    local, remote = map(int, job(script)[0].split())
    job.step("finish") if ending == "finish" else job("true")
    until(lambda: has_ended(local) and has_ended(remote))


def test_daemons_end_even_if_the_batch_system_only_kills_each_tasks_process_group(job):
    script = """
        for node in a b; do rsh -n $node 'setsid sleep 600 >/dev/null & echo $!'; done
        kill -KILL -"$(cat ../groups)"
    """
    job.install("pbsdsh", 'shift 3; setsid "$@" & echo $! >>"${0%/*}/../groups"; wait')
    local, remote = map(int, job(script))
    until(lambda: has_ended(local) and has_ended(remote))


def test_another_job_that_inherited_its_variables_is_left_alone(job):
    (pid,) = job("PBS_JOBID=2 sh -c 'sleep 600 & echo $!'")
    other = psutil.Process(int(pid))
    job.step("finish")
    assert is_alive(other)
    other.kill()


def test_a_command_ends_when_its_reader_has_gone(job):
    script = """
        pid=$(rsh -n b 'while echo $$; do sleep 0.1; done' | head -n 1)
        while kill -0 "$pid" 2>/dev/null; do sleep 0.1; done; echo ended
    """
    assert job(script) == ["ended"]
