"""`grid glidein auto` on real Slurm."""

import re
import time

import pytest

from tests.e2e.pool_user import ONLY_IN_POOL, Site
from tests.patience import slack
from tests.researcher import until


def test_auto_grows_within_its_limits_and_shrinks_to_nothing(grid, make_cluster):
    north = Site(grid, "north", make_cluster("slurm"))
    script = f"echo $1 >>{north.notes}/starts; {north.gate('go')}"
    burst = grid.submit(script, ONLY_IN_POOL, count=20)
    large = grid.submit("true", f"request_cpus = 4\n{ONLY_IN_POOL}")
    assert "grid glidein start" in grid("why", f"{burst}.0").stdout
    assert not north.glideins() and north.cluster.calls("sbatch") == 0

    # The core-hours pay for two glide-ins. Their idle time runs from before they join.
    idle = f"{slack(10)}s"
    grid("glidein", "auto", "--cpus", 2, "--idle", idle, "--max", 3, "--core-hours", 4)
    until(lambda: len(north.marks("starts")) == 4)
    assert list(north.glideins()) == ["g1", "g2"]
    grid("glidein", "auto", "--cpus", 2, "--idle", idle, "--max", 3)
    until(lambda: len(north.marks("starts")) == 6)
    assert list(north.glideins()) == ["g1", "g2", "g3"]

    north.open("go")
    grid("wait", burst)
    north.await_nothing_left()
    assert sorted(north.marks("starts"), key=int) == list(map(str, range(20)))
    told = grid("why", f"{large}.0").stdout
    assert "does not fit a glide-in of 2 cores, so none is started for it: it asks for 4 cores" in told
    assert 0 < north.client.glideins()["auto"]["spent"] < 1
    assert grid.json("glidein", "start", "north")[0]["name"] == "g4"


def test_auto_sizes_a_glidein_to_the_waiting_jobs(grid, make_cluster):
    north = Site(grid, "north", make_cluster("slurm"))
    id = grid.submit("true", f"batch_runtime = 4h\nrequest_memory = 2GB\n{ONLY_IN_POOL}", count=3)
    grid("glidein", "auto", "--max", 1)
    grid("wait", id)
    (asked,) = north.cluster.batch.run("squeue", "-h", "-t", "all", "-o", "%C %m %l").stdout.splitlines()
    assert asked == "3 6G 5:00:00"


def test_preemption_and_time_limits_spend_no_retry_but_do_not_go_on_for_ever(grid, make_cluster):
    north = Site(grid, "north", make_cluster("slurm"))
    grid("glidein", "auto", "--cpus", 1, "--max", 1)
    script = f"echo x >>{north.notes}/starts; {north.gate('go')}"
    id = f"{grid.submit(script, 'max_retries = 0')}.0"
    until(lambda: north.marks("starts"))
    seconds = slack(6)
    grid("glidein", "auto", "--cpus", 1, "--max", 1, "--time", f"{seconds}s")
    north.cluster.batch.run("scontrol", "requeue", until(lambda: north.glideins()["g1"]["batch_id"]))
    assert f"outlasted 3 glide-ins of {seconds} s" in north.await_state(id, "held", 200)["HoldReason"]
    reasons = [event["reason"] for event in north.client.events(id) if event["kind"] == "evicted"]
    assert "time limit" not in reasons[0] and sum("time limit" in reason for reason in reasons) >= 2

    grid("glidein", "auto", "--cpus", 1, "--max", 1)
    north.open("go")
    grid("release", id)
    grid("wait", id)
    story = north.story(id)
    assert story["evicted"] >= max(len(north.marks("starts")) - 1, 4)
    assert (story["exited"], story["held"]) == (1, 1) and "GridJobId" not in grid.job(id)


def test_glideins_that_cannot_start_are_reported_and_not_repeated(grid, make_cluster):
    cluster = make_cluster("slurm")
    broken, refusing = Site(grid, "broken", cluster, 'scratch = "/no/such"'), Site(grid, "refusing", cluster)
    grid.configure("refusing", 'queue = "missing"')
    grid("glidein", "auto", "--cpus", 1, "--max", 4)
    began = time.monotonic()
    jobs = grid.submit("true", count=2)
    until(lambda: len(broken.client.glideins()["notes"]) == 2 and not broken.client.glideins()["glideins"])
    for told in (grid("glidein", "list").stdout, grid("why", f"{jobs}.0").stdout):
        assert "/no/such" in told and "partition" in told
        assert told.count("left alone for") == 2
    # Glide-ins that fail together count as one failure, and only a pause that has passed is doubled.
    pauses = [
        int(re.search(r"left alone for (\d+) s", note)[1]) for note in broken.client.glideins()["notes"]
    ]
    assert all(30 <= pause <= 30 + time.monotonic() - began for pause in pauses), pauses
    grid("glidein", "auto", "--off")
    grid("rm", jobs)
    refusing.await_nothing_left()


@pytest.mark.soak
def test_a_job_that_checkpoints_outlasts_any_number_of_glideins_while_it_gets_further(grid, make_cluster):
    north = Site(grid, "north", make_cluster("slurm"))
    grid("glidein", "auto", "--cpus", 2, "--max", 1, "--time", f"{slack(8)}s")
    step = "n=$(cat n || echo 0); [ $n -lt 5 ] || exit 0; [ ! -e saved ] || exec sleep 600; touch saved"
    commands = f"checkpoint_exit_code = 85\ntransfer_checkpoint_files = n\n{ONLY_IN_POOL}"
    going, stalled = (grid.submit(f"{step}; echo $(({n})) >n; exit 85", commands) for n in ("n + 1", "1"))
    assert north.await_state(f"{going}.0", "completed", 400)["NumJobStarts"] >= 5
    assert "saved no newer checkpoint" in north.await_state(f"{stalled}.0", "held", 200)["HoldReason"]
