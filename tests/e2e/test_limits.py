"""Jobs that reach a limit of memory or time, on this computer and on real Slurm."""

import re
import shlex

import pytest

from tests.e2e.test_unfinished import FORK, HERE
from tests.patience import slack
from tests.researcher import until
from tests.testbeds import Cluster, Missing, Slurm

CONFIG = """
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherParams=OverMemoryKill
JobAcctGatherFrequency=1
SelectTypeParameters=CR_CPU_Memory
PartitionName=short Nodes=ALL MaxTime=1
"""
# It stays for as long as it has less than it takes, so that it cannot slip between two measurements.
TAKE = """exec perl -e 'vec($x, $ARGV[0] << 20, 8) = 1; sleep 100 if $ARGV[1] < $ARGV[0]; print "done\\n"' """


@pytest.fixture(scope="module")
def limited():
    try:
        slurm = Slurm(CONFIG, cpus=4, node_config=["RealMemory=150"])
    except Missing as missing:
        pytest.skip(str(missing))
    with Cluster(slurm) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def _user(limited, module_grid):
    module_grid.add_site("north", limited)
    return module_grid


@pytest.fixture
def user(_user):
    with _user.turn() as grid:
        yield grid


@pytest.mark.testbed
def test_slurm_kills_a_job_for_memory_and_it_goes_on_with_what_the_node_has(user):
    retrying = "request_memory = 30\nretry_request_memory = 50, 1GB"
    fits, too_large = (user.submit(f"{TAKE} {mb} $SLURM_MEM_PER_NODE", retrying) for mb in (80, 200))
    ad = user.await_state(fits, "completed", "held")
    assert (ad["GridState"], ad["RequestMemory"], user.read(f"out.{fits}.0")) == ("completed", 150, "done\n")
    assert "MemoryUsageIsLowerBound" not in ad
    ad = user.await_state(too_large, "completed", "held")
    assert f"It used at least {ad['MemoryUsage']} MiB. No node that it may use has more" in ad["HoldReason"]
    assert (ad["RequestMemory"], ad["MemoryUsage"] > 150, ad["MemoryUsageIsLowerBound"]) == (150, True, True)
    assert not list(user.folder.glob(f"unfinished/{fits}.*"))


@pytest.mark.testbed
def test_the_advice_after_slurm_has_killed_jobs_for_memory_gets_them_all_through(user):
    id = user.submit(f"{TAKE} $((40 + 60 * $1)) $SLURM_MEM_PER_NODE", "request_memory = 20", count=2)
    held = [user.await_state(f"{id}.{proc}", "held") for proc in (0, 1)]
    assert all(ad["MemoryUsage"] > 20 and ad["MemoryUsageIsLowerBound"] for ad in held)
    for command in user.client.why(f"{id}.0")["command"].split(" && "):
        user(*shlex.split(command)[1:])
    user("wait", id)


@pytest.mark.testbed
def test_a_job_whose_work_runs_under_srun_is_not_said_to_wait(user):
    id = user.submit("echo begun; exec srun sleep 600", "request_memory = 100")
    said = until(lambda: "last wrote" in (text := " ".join(user.client.why(str(id))["reasons"])) and text)
    assert "Its CPU use is not known" in said and said.endswith("ago: begun")
    assert "QuietTime" not in user.job(id)


COUNT = """
    n=$(cat count 2>/dev/null || echo 0); [ "$n" -lt {steps} ] || exec echo end
    sleep {seconds}; echo $((n + 1)) | tee count; exit 85
"""


@pytest.mark.testbed
def test_a_job_that_checkpoints_asks_for_no_more_time_than_its_partition_gives(user):
    commands = "checkpoint_exit_code = 85\nbatch_queue = short\nbatch_runtime = 4m"
    id = user.submit(COUNT.format(steps=2, seconds=0), commands)
    ad = user.await_state(id, "completed", "held")
    assert (ad["GridState"], user.read(f"out.{id}.0")) == ("completed", "1\n2\nend\n")


@pytest.mark.soak
@pytest.mark.testbed
def test_a_job_that_needs_four_of_its_partitions_time_limits_finishes_with_all_its_output(user):
    """Slurm looks at time limits every 30 s, so each run lasts from 60 to 90 s."""
    id = user.submit(COUNT.format(steps=58, seconds=5), "checkpoint_exit_code = 85\nbatch_queue = short")
    stuck = user.submit("sleep 600", "checkpoint_exit_code = 85\nbatch_queue = short")
    ad = user.await_state(id, "completed", "held", seconds=900)
    assert user.read(f"out.{id}.0").split() == [*map(str, range(1, 59)), "end"]
    assert (ad["NumJobStarts"] >= 4, "NumHolds" in ad) == (True, False)
    assert ad["LastRemoteWallClockTime"] < 100 < 290 <= ad["RemoteWallClockTime"]
    assert "saved no new checkpoint in that time. Its queue allows no more" in user.job(stuck)["HoldReason"]


@HERE
def test_each_checkpoint_renews_allowed_execute_duration(grid, site):
    grid.configure(site, FORK)
    allowed = round(slack(3))
    script = COUNT.format(steps=4, seconds=allowed / 3)
    id = grid.submit(script, f"checkpoint_exit_code = 85\nallowed_execute_duration = {allowed}")
    stuck = grid.submit("sleep 600", "checkpoint_exit_code = 85\nallowed_execute_duration = 1")
    assert grid.await_state(id, "completed", "held")["GridState"] == "completed"
    assert grid.await_state(stuck, "held")["HoldReasonCode"] == 47
    assert "allowed_execute_duration=2s" in grid.client.why(str(stuck))["command"]


@HERE
def test_grid_why_tells_a_job_that_works_from_one_that_waits(grid, site):
    def told(id):
        return " ".join(grid.client.why(str(id))["reasons"])

    grid.configure(site, FORK)
    busy = grid.submit("exec perl -e 'while (1) { $n++ for 1 .. 2e5; select undef, undef, undef, 0.05 }'")
    idle = grid.submit(r"printf 'step 1\nstep 2\n' >&2; exec sleep 600")
    assert "It last wrote to its stderr" in until(
        lambda: "It waits for something" in (text := told(idle)) and text
    )
    assert told(idle).endswith("ago: step 2")
    said = until(lambda: "It uses" in (text := told(busy)) and text)
    assert "It waits" not in said
    assert "It has written no output yet" in said
    assert grid.job(busy)["CpusUsage"] >= 0.01 > grid.job(idle)["CpusUsage"]
    assert re.search(r"0% CPU; last output seen 0:\d\d:\d\d ago", grid("q", idle).stdout)
    grid("hold", idle)
    assert "CpusUsage" not in grid.await_state(idle, "held")


def test_the_pool_raises_memory_and_time(grid):
    hungry = grid.submit(
        f"[ -e {grid.folder}/ran ] && had=100; touch {grid.folder}/ran; {TAKE} 60 ${{had:-0}}",
        "request_memory = 30\nretry_request_memory_increase = 170",
    )
    slow = grid.submit(
        f"mkdir {grid.folder}/tried && exec sleep 100; echo done",
        "batch_runtime = 1\nretry_batch_runtime = 1h",
    )
    grid("wait", hungry, slow)
    assert (grid.job(hungry)["RequestMemory"], grid.job(slow)["BatchRuntime"]) == (200, 3600)
    assert grid.read(f"out.{hungry}.0") == grid.read(f"out.{slow}.0") == "done\n"
