"""The main job: submit files on real Slurm, over real OpenSSH, with no accounting."""

import hashlib
import os
import shutil

import pytest

from tests.folders import matching
from tests.researcher import until
from tests.testbeds.witness import Witness

SWEEP = "cat shared in.$1 | sha256sum >sum.$1; echo job $1"
INPUTS = "transfer_input_files = shared, in.$(Process)"


def write_inputs(grid, count):
    """Returns what each job's `sum` must hold."""
    shared = grid.write("shared", os.urandom(50_000).hex()).read_bytes()
    own = (grid.write(f"in.{n}", f"input {n}\n").read_bytes() for n in range(count))
    return [f"{hashlib.sha256(shared + data).hexdigest()}  -\n" for data in own]


def check_outputs(grid, id, sums):
    assert [grid.read(f"sum.{n}") for n in range(len(sums))] == sums
    assert [grid.read(f"out.{id}.{n}") for n in range(len(sums))] == [f"job {n}\n" for n in range(len(sums))]


def test_a_sweep_is_a_good_guest(grid, make_cluster):
    cluster = make_cluster("slurm", cpus=64)
    workdir = grid.add_site("north", cluster)
    jobs, sums = Witness(grid, cluster), write_inputs(grid, 200)
    id = jobs.submit(SWEEP, INPUTS, count=200)
    grid("wait", id)

    check_outputs(grid, id, sums)
    assert jobs.starts(id) == [1] * 200
    assert cluster.sshd.logins() == 1
    assert 1 <= cluster.calls("sbatch") <= 5
    # Queries back off to one a minute, so even a sweep that took this test's whole time limit makes few.
    assert cluster.calls("squeue") <= 12
    assert len(set(cluster.arguments("squeue"))) <= 1
    assert cluster.calls("sacct") == 0
    until(lambda: not matching(workdir, "*/attempts/*"), what="the sandboxes to go")


def test_killing_the_manager_in_mid_sweep_loses_and_repeats_nothing(grid, slurm):
    grid.add_site("north", slurm)
    jobs, sums = Witness(grid, slurm), write_inputs(grid, 48)
    first_twenty = 'for n in $(seq 20); do mkdir "$notes/pass.$n" 2>/dev/null && break; done'
    id = jobs.submit(f"{first_twenty} || pause; {SWEEP}", INPUTS, count=48)
    grid.kill_manager()
    grid("q")
    jobs.await_starts(id, 30)
    until(lambda: all("GridJobId" in ad for ad in grid.jobs(id)), what="the whole sweep to be at the site")
    grid.kill_manager()
    jobs.go()
    jobs.await_starts(id, 40)
    grid("wait", id)

    check_outputs(grid, id, sums)
    assert jobs.starts(id) == [1] * 48
    assert {ad["NumJobStarts"] for ad in grid.jobs(id)} == {1}


def test_endings_are_told_truly_after_slurm_has_forgotten_them(grid, make_cluster):
    cluster = make_cluster("slurm", min_job_age=2)
    grid.add_site("north", cluster)
    jobs = Witness(grid, cluster)
    script = """case $1 in 0) pause ;; 1) pause; exit 3 ;; 2) pause; exit 99 ;; 3) pause; kill $$ ;;
        *) trap 'exit 0' TERM; sleep 300 & wait ;; esac"""
    id = jobs.submit(script, count=6)
    jobs.await_starts(id, 6)
    grid("rm", f"{id}.4")
    doomed = grid.await_state(f"{id}.5", "running")["GridJobId"]
    grid.kill_manager()
    jobs.go()
    cluster.batch.run("scancel", doomed, doomed.replace("_6", "_5"))
    until(lambda: not cluster.batch.run("squeue", "-h", "-t", "all").stdout, 200, "Slurm to forget")

    until(lambda: all(ad["JobStatus"] > 2 for ad in grid.jobs(id)))
    grid.await_state(f"{id}.4", "removed")
    ads = grid.jobs(id)
    assert [ad["GridState"] for ad in ads] == ["completed", "failed", "failed", "failed", "removed", "held"]
    assert [ad.get("ExitCode") for ad in ads] == [0, 3, 99, None, None, None]
    assert ads[3]["ExitSignal"] == 15
    assert "was cancelled at north" in ads[5]["HoldReason"]
    assert jobs.starts(id) == [1] * 6
    assert cluster.calls("sacct") == 0


def test_a_job_of_the_users_own_that_gets_our_id_is_neither_cancelled_nor_followed(grid, make_cluster):
    cluster = make_cluster("slurm")
    grid.add_site("north", cluster)
    grid.configure("north", "settings = { grace = 1 }")
    ours, ids = [], []
    for _ in range(2):
        ours.append(grid.submit("true", "batch_extra_submit_args = --hold"))
        ids.append(grid.await_state(ours[-1], "queued")["GridJobId"])
    grid.kill_manager()
    cluster.batch.lose_state()
    by_hand = cluster.sshd.run("for n in 1 2; do sbatch --parsable --hold --wrap true; done")
    assert by_hand.stdout.split() == ids
    grid("rm", ours[0])
    grid.await_state(ours[0], "removed")
    until(lambda: grid.job(ours[1]).get("GridJobId") not in (None, ids[1]), what="the other to be sent again")
    assert cluster.batch.run("squeue", "-h", "-n", "wrap", "-o", "%T").stdout.split() == ["PENDING"] * 2


def test_a_warning_for_the_batch_script_alone_reaches_the_program(grid, slurm):
    """As `--signal=B:USR1@60` does, for a job that saves a checkpoint."""
    grid.add_site("north", slurm)
    jobs = Witness(grid, slurm)
    id = jobs.submit("""trap 'echo saved; exit 0' USR1; touch "$notes/ready"; pause""")
    until((jobs.folder / "ready").exists)
    slurm.batch.run("scancel", "--batch", "--signal=USR1", grid.await_state(id, "running")["GridJobId"])
    grid("wait", id)
    assert grid.read(f"out.{id}.0") == "saved\n"


@pytest.mark.parametrize("remote", [True, False])
def test_a_grid_resource_needs_no_site(grid, slurm, remote):
    sshd = slurm.sshd
    if remote:
        (grid.root / "home/.ssh").mkdir()
        shutil.copy(sshd.ssh_config, grid.root / "home/.ssh/config")
    else:
        grid.env |= slurm.batch.environment
    resource = f"batch slurm {sshd.user}@{sshd.alias}" if remote else "batch slurm"
    id = grid.submit("echo $SLURM_JOB_ID; exit 3", f"universe = grid\ngrid_resource = {resource}")
    grid("wait", id, code=1)
    ad = grid.job(id)
    assert ad["LastRemoteHost"] == "node1"
    assert (ad.get("ExitCode"), grid.read(f"out.{id}.0")) == (3, f"{ad['GridJobId']}\n")
