"""Faults while a job is in real Slurm or Grid Engine: the scheduler's own where it can, else from shims."""

import contextlib

import psutil
import pytest

from tests.folders import matching
from tests.processes import is_alive
from tests.researcher import until
from tests.testbeds.witness import Witness

QUERY = {"slurm": "squeue", "sge": "qstat"}
REAL = pytest.mark.parametrize("cluster", ["slurm", "sge"], indirect=True)


def add_site(grid, cluster, grace=1):
    workdir = grid.add_site("north", cluster)
    grid.configure("north", f"settings = {{ grace = {grace} }}")
    return workdir


@pytest.fixture
def jobs(grid, cluster):
    add_site(grid, cluster)
    return Witness(grid, cluster)


def ask_again(grid, cluster, times):
    """A new manager asks the scheduler at once, and then in quick succession."""
    grid.kill_manager()
    enough = cluster.calls(QUERY[cluster.dialect]) + times
    grid("q")
    until(lambda: cluster.calls(QUERY[cluster.dialect]) >= enough, what="queries")


def states(grid, *ids):
    return [ad["GridState"] for ad in grid.jobs(*ids)]


@REAL
def test_a_failed_query_changes_no_job_and_delays_no_result(grid, cluster, jobs):
    running = jobs.submit("pause")
    grid.await_state(running, "running")
    waiting = jobs.submit("", "request_cpus = 16")
    grid.await_state(waiting, "queued")
    with cluster.replace(QUERY[cluster.dialect], "echo 'error: Socket timed out' >&2; exit 1"):
        ask_again(grid, cluster, 4)
        assert states(grid, running, waiting) == ["running", "queued"]
        jobs.go()
        grid("wait", running, waiting)
    assert jobs.starts(running) + jobs.starts(waiting) == [1, 1]


def test_an_unknown_state_is_shown_and_stays_active(grid, slurm):
    add_site(grid, slurm)
    jobs = Witness(grid, slurm)
    id = jobs.submit("pause", count=2)
    jobs.await_starts(id, 2)
    with slurm.replace("squeue", '"$real" "$@" | sed "/_1|/s/RUNNING/LEVITATING/"; echo "gm|garbage"'):
        ask_again(grid, slurm, 3)
        until(lambda: grid.job(f"{id}.0").get("GridJobStatus") == "LEVITATING")
        shown = [(ad["GridState"], ad["GridJobStatus"]) for ad in grid.jobs(id)]
        assert shown == [("running", "LEVITATING"), ("running", "RUNNING")]
        jobs.go()
        grid("wait", id)


@REAL
def test_a_job_that_vanishes_is_held_if_it_started_and_sent_again_if_not(grid, cluster, jobs):
    started = jobs.submit("pause")
    jobs.await_starts(started)
    waiting = jobs.submit("", "request_cpus = 16")
    first = grid.await_state(waiting, "queued")["GridJobId"]
    grid.kill_manager()
    cluster.batch.run({"slurm": "scancel", "sge": "qdel"}[cluster.dialect], first)
    [program] = jobs.running(started)
    for process in program.parent().parent(), program.parent(), program:
        with contextlib.suppress(psutil.NoSuchProcess):  # Grid Engine ends the rest once the first is dead
            process.kill()
    # Slurm would go on saying that somebody cancelled it.
    with cluster.replace(QUERY[cluster.dialect], '"$real" "$@" | sed "/CANCELLED/d"'):
        ad = grid.await_state(started, "held")
        grid("wait", waiting)
    assert "no exit record" in ad["HoldReason"]
    assert grid.job(waiting)["GridJobId"] != first
    assert jobs.starts(started) + jobs.starts(waiting) == [1, 1]


@REAL
def test_a_requeued_job_starts_afresh_and_the_eviction_is_logged(grid, cluster, jobs):
    script = "trap 'exit 0' TERM; ls left-over 2>/dev/null; touch left-over; pause; echo whole"
    id = jobs.submit(script, "log = events")
    batch_id = grid.await_state(id, "running")["GridJobId"]
    jobs.await_starts(id)
    if cluster.dialect == "sge":
        cluster.batch.run("qmod", "-rj", batch_id)
    else:
        cluster.batch.run("scontrol", "requeue", batch_id)
        until(lambda: cluster.batch.run("squeue", "-h", "-j", batch_id, "-o", "%T").stdout == "PENDING\n")
        # Slurm would wait two minutes, for the first start's credential to expire.
        cluster.batch.run("scontrol", "update", f"job={batch_id}", "StartTime=now+2")
    jobs.await_starts(id, 2)
    jobs.go()
    grid("wait", id)
    assert (grid.read(f"out.{id}.0"), grid.job(id)["NumJobStarts"]) == ("whole\n", 2)
    until(lambda: "Job terminated" in grid.read("events"))
    assert grid.read("events").count("Job was evicted") == 1


def test_preemption_and_node_failure_are_evictions(grid, make_cluster):
    """Slurm does not requeue these jobs itself, so the queue must."""
    config = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nJobRequeue=0\n"
    cluster = make_cluster("slurm", cpus=1, config=config + "PartitionName=urgent Nodes=ALL PriorityTier=9")
    add_site(grid, cluster)
    jobs, run = Witness(grid, cluster), cluster.batch.run
    id = jobs.submit("trap 'exit 0' TERM; pause; echo whole")
    jobs.await_starts(id)
    run("sbatch", "-p", "urgent", "-o", "/dev/null", "--wrap", "true")
    jobs.await_starts(id, 2)
    programs = jobs.running(id)
    run("scontrol", "update", "node=node1", "state=down", "reason=test")
    until(lambda: not any(map(is_alive, programs)))
    run("scontrol", "update", "node=node1", "state=resume", check=False)  # it may be back already
    jobs.await_starts(id, 3)
    jobs.go()
    grid("wait", id)
    ad = grid.job(id)
    assert (grid.read(f"out.{id}.0"), ad["NumJobStarts"], ad["NumJobCompletions"]) == ("whole\n", 3, 1)


def test_a_memory_limit_is_held_as_such(grid, make_cluster):
    config = "JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherParams=OverMemoryKill\n"
    cluster = make_cluster(
        "slurm", config=config + "JobAcctGatherFrequency=1\nSelectTypeParameters=CR_CPU_Memory"
    )
    add_site(grid, cluster)
    id = grid.submit("""exec perl -e '$x = "x" x 1e8; sleep 100'""", "request_memory = 30")
    assert "went over its memory limit" in grid.await_state(id, "held", "failed")["HoldReason"]


def test_a_job_that_grid_engine_parks_is_held_with_the_reason(grid, sge):
    def listed():
        return {line.split()[0] for line in sge.sshd.run("qstat").stdout.splitlines()[2:]}

    earlier = listed()  # the cluster is shared
    add_site(grid, sge)
    id = grid.submit("true", "batch_extra_submit_args = -i /no/such/input")
    reason = grid.await_state(id, "held")["HoldReason"]
    assert "Eqw" in reason
    assert "/no/such/input" in reason
    assert listed() <= earlier


@pytest.mark.parametrize("late", [True, False])
def test_outputs_that_show_after_the_exit_record_are_waited_for(grid, slurm, late):
    """As over NFS. Here they are moved aside while the manager is away."""
    workdir = add_site(grid, slurm, grace=60 if late else 1)
    jobs = Witness(grid, slurm)
    id = jobs.submit("pause; echo whole; echo data >made")
    jobs.await_starts(id)
    grid.kill_manager()
    jobs.go()
    run = until(lambda: matching(workdir, "*/attempts/*/done,*"))[0].with_name("run.1")
    (run / "pack.tar").rename(run / "hidden")
    (run / "stdout").write_text("wh")
    ad = grid.await_state(id, "collecting" if late else "held")
    assert late or "the site shows only" in ad["HoldReason"]
    assert not (grid.folder / "made").exists()

    (run / "stdout").write_text("whole\n")
    (run / "hidden").rename(run / "pack.tar")
    if not late:
        grid("release", id, code=None)
    grid("wait", id)
    assert (grid.read(f"out.{id}.0"), grid.read("made"), jobs.starts(id)) == ("whole\n", "data\n", [1])
