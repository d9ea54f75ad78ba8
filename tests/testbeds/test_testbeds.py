"""The faults that other tests inject must really happen, and nothing may outlive a system."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.processes import Pid, is_alive
from tests.testbeds import wait_until


def ssh(link, command):
    line = ["ssh", "-F", link.ssh_config, link.alias, command]
    return subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.mark.parametrize("system", ["fork", "sge"], ids=["listening", "in a namespace"])
def test_killing_sshd_drops_connections_and_spares_jobs(make_cluster, system):
    sshd = make_cluster(system, environment={"GREETING": "good day"}).sshd
    job = psutil.Process(int(sshd.run("nohup sleep 600 >/dev/null 2>&1 & echo $!").stdout))
    with ssh(sshd, "echo in; cat") as session:
        assert session.stdout.readline() == b"in\n"
        sshd.kill()
        assert session.wait(30) == 255
    assert sshd.run("true", check=False).returncode == 255
    assert is_alive(job)
    sshd.start()
    assert sshd.run('echo "$GREETING"').stdout == "good day\n"
    assert sshd.logins() == 3
    sshd.stop()
    assert not is_alive(job)


def test_a_plain_host_shows_no_batch_tools_even_in_a_login_shell(plain_host):
    script = 'for tool in sbatch qsub sed; do sh -lc "command -v $tool" >/dev/null && echo $tool; done'
    assert plain_host.sshd.run(script).stdout == "sed\n"


def test_the_login_shell_can_be_tcsh(make_sshd):
    sshd = make_sshd("MaxSessions 1\nMatch User nobody\n  PermitTTY no", shell="tcsh")
    with ssh(sshd, "echo $tcsh") as session:
        assert session.stdout.read().startswith(b"6.")


def test_jobs_can_run_python_39(plain_host, python39):
    assert plain_host.sshd.run(f"{python39} -V").stdout.startswith("Python 3.9.")


def test_a_relay_counts_slows_stalls_and_resets(plain_host, make_relay):
    relay = make_relay(plain_host.sshd, bandwidth=1_000_000)
    with ssh(relay, "cat") as session:

        def echo(data):
            started = time.monotonic()
            session.stdin.write(data)
            session.stdin.flush()
            assert session.stdout.read(len(data)) == data
            return time.monotonic() - started

        echo(b"hello")
        assert echo(bytes(50_000)) >= 0.05
        assert min(relay.sent, relay.received) > 50_000
        relay.delay = 0.1
        assert echo(b"x") >= 0.2

        relay.black_hole()
        sent = relay.sent
        session.stdin.write(b"late")
        session.stdin.flush()
        time.sleep(0.3)
        assert (relay.sent, session.poll()) == (sent, None)
        relay.restore()
        assert session.stdout.read(4) == b"late"

        relay.cut()
        assert session.wait(30) == 255
    with ssh(relay, "true") as refused:
        assert refused.wait(30) == 255
    relay.delay = 0
    relay.restore()
    with ssh(relay, "true") as restored:
        assert restored.wait(30) == 0


def test_shims_count_calls_and_inject_faults(slurm):
    before = slurm.calls("sinfo")
    with slurm.replace("sinfo", '"$real" "$@"; exit 7'):
        result = slurm.sshd.run("sinfo -h -o %R", check=False)
    assert (result.returncode, result.stdout) == (7, "main\n")
    assert slurm.sshd.run("sinfo -h -o %R").stdout == "main\n"
    assert slurm.calls("sinfo") == before + 2


def test_slurm_outlives_its_controller_and_leaves_no_process(make_cluster):
    cluster = make_cluster("slurm", cpus=2, nodes=2)
    record = cluster.sshd.workdir / "pids"
    cluster.sshd.run(f"cd {record.parent}; sbatch -N2 --wrap 'srun sh -c \"echo \\$\\$ >>pids; sleep 600\"'")
    wait_until(lambda: record.exists() and len(record.read_text().split()) == 2, "a task on each node")
    tasks = [psutil.Process(int(pid)) for pid in record.read_text().split()]
    steps = [task.parent() for task in tasks]
    cluster.batch.kill_controller()
    assert "DOWN" in cluster.batch.run("scontrol", "ping", check=False).stdout
    assert all(map(is_alive, tasks))
    cluster.batch.start_controller()
    cluster.stop()
    assert not any(map(is_alive, tasks + steps))


def test_repair_frees_the_cores_of_jobs_whose_end_slurm_forgot_in_a_crash(make_cluster):
    cluster = make_cluster("slurm", cpus=1)
    slurm, folder = cluster.batch, cluster.sshd.workdir
    saved = slurm.folder / "state/job_state"

    def submit(script):
        slurm.run("sbatch", "-o", "/dev/null", "--wrap", script, user=True, cwd=folder)

    def listed():
        return slurm.run("squeue", "-h", "-o", "%T").stdout.split()

    submit("touch started; until [ -e go ]; do sleep 0.1; done")
    wait_until((folder / "started").exists, "the job")
    submit("touch saved-while-running")
    wait_until(lambda: saved.exists() and b"saved-while-running" in saved.read_bytes(), "the state")
    old = saved.read_bytes()
    (folder / "go").touch()
    wait_until(lambda: not listed(), "the jobs to end")
    slurm.kill_controller()
    saved.write_bytes(old)
    slurm.start_controller()
    submit("touch later")
    wait_until(lambda: slurm.repair() or (folder / "later").exists(), "a later job", 200)


@pytest.mark.parametrize("system", ["sge", "condor", "pbs", "lsf"])
def test_no_process_outlives_a_system(make_cluster, system):
    cluster = make_cluster(system)
    submit = {
        "sge": "qsub -S /bin/sh job",
        "condor": "echo queue | condor_submit executable=job should_transfer_files=NO",
        "pbs": "qsub job",
        "lsf": "bsub <job",
    }
    folder = cluster.sshd.workdir
    (folder / "job").write_text(f"#!/bin/sh\ncd {folder}; echo $$ >new; mv new pid; exec sleep 600\n")
    (folder / "job").chmod(0o755)
    cluster.sshd.run(f"cd {folder}; {submit[system]}")
    wait_until((folder / "pid").exists, "the job")
    job = psutil.Process(int((folder / "pid").read_text()))
    processes = [job, job.parent(), *cluster.batch.processes()]
    cluster.stop()
    assert not any(map(is_alive, processes))
    assert not cluster.batch.folder.exists()


@pytest.mark.parametrize(
    "source", ["def test(): pytest.skip('why')", "pytest.importorskip('no_such_module')"]
)
def test_skips_can_be_forbidden(tmp_path, source):
    (tmp_path / "test_skip.py").write_text(f"import pytest\n{source}\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.testbeds.fixtures", "test_skip.py"]
    environment = {**os.environ, "GRID_TEST_NO_SKIPS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert "forbids this skip" in result.stdout


def test_a_pid_is_not_taken_for_a_later_process_of_its_number():
    ours = Pid.from_stat(Path("/proc/self/stat").read_text())
    assert ours.process() == Pid(int(ours)).process() == psutil.Process()
    assert Pid(ours, by=ours.by - 1).has_ended()
