"""Login scripts and shells as sites have them, and a home folder that two login nodes share."""

import os
import random

import pytest

from tests.e2e.ssh_user import adding, north, transports

SCRIPTS = {
    "noisy": "printf 'Welcome\\377\\n'; echo 'Quota low' >&2; printf 'no final newline'",
    "reads its input": "printf 'Press Enter '; read answer; echo \"you said $answer\"",
    "leaves a process behind": "sleep 600 &",
    "runs another shell": "exec tcsh",
}


def hide_scheduler(cluster):
    """Take the scheduler off PATH, and return the folder that it is now in."""
    hidden = cluster.sshd.bin.rename(cluster.sshd.folder / "hidden")
    cluster.sshd.bin.mkdir()
    return hidden


def round_trip(grid):
    data = random.Random(1).randbytes(300_000)
    (grid.folder / "input").write_bytes(data)
    grid("wait", grid.submit("cp input output", "transfer_input_files = input"))
    assert (grid.folder / "output").read_bytes() == data


@pytest.mark.parametrize(
    ("transport", "script"), [("ssh", "noisy"), *(("asyncssh", script) for script in SCRIPTS)]
)
def test_awkward_login_scripts(grid, make_cluster, transport, script):
    cluster = make_cluster("slurm", sshd_config="MaxSessions 1")
    sshd, hidden = cluster.sshd, hide_scheduler(cluster)
    (sshd.home / ".bashrc").write_text(f"{SCRIPTS[script]}\n")
    with (sshd.home / ".profile").open("a") as profile:
        print(f"PATH={hidden}:$PATH\n{SCRIPTS[script]}", file=profile)
    grid(*adding(sshd, transport))
    assert north(grid)["BatchSystem"] == "slurm"
    round_trip(grid)


@transports
def test_tcsh_with_the_scheduler_behind_a_module(grid, make_cluster, transport):
    cluster = make_cluster("slurm", shell="tcsh")
    sshd, hidden = cluster.sshd, hide_scheduler(cluster)
    (sshd.home / ".cshrc").write_text("echo -n Welcome\nset noclobber\n")
    (sshd.home / ".login").write_text(f"alias module 'setenv PATH {hidden}:$PATH; true'\n")
    grid(*adding(sshd, transport), "--setup", "module load slurm")
    assert north(grid)["BatchSystem"] == "slurm"


def test_tcsh_runs_jobs(grid, make_cluster):
    cluster = make_cluster("slurm", shell="tcsh")
    (cluster.sshd.home / ".login").write_text(f"echo -n Hello\nsetenv PATH {hide_scheduler(cluster)}:$PATH\n")
    grid(*adding(cluster.sshd, "asyncssh"))
    assert north(grid)["BatchSystem"] == "slurm"
    round_trip(grid)


def test_a_scheduler_that_needs_a_setup_line(grid, make_cluster):
    cluster = make_cluster("slurm")
    sshd, hidden = cluster.sshd, hide_scheduler(cluster)
    with (sshd.home / ".profile").open("a") as profile:
        print(f'use() {{ [ "$1" = slurm ] && PATH={hidden}:$PATH || ! echo "No module $1"; }}', file=profile)
    command = adding(sshd, "asyncssh")
    command[3] = f"batch slurm {sshd.alias}"
    assert "`setup` line" in grid(*command, code=2).stderr
    assert "No module slrum" in grid(*command, "--setup", "use slrum", code=2).stderr
    assert "unexpected EOF" in grid(*command, "--setup", "use 'slurm", code=2).stderr
    grid(*command, "--setup", "use slurm")
    round_trip(grid)


def test_one_manager_only_on_a_shared_home(grid):
    """The other node is played by what it leaves in the lock file, where locks stop at the node."""
    grid.home.mkdir()
    lock = grid.home / "manager.lock"
    lock.write_text("login2\n")
    assert "runs on login2" in grid("q", code=2).stderr
    assert lock.read_text() == "login2\n"
    os.utime(lock, (0, 0))
    grid("q")
    assert lock.read_text().startswith(f"{os.uname().nodename}\n")
