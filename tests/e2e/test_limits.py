"""Jobs that reach a limit of memory or time, on this computer and on real Slurm."""

import pytest

from tests.researcher import Researcher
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
def _user(limited):
    with Researcher() as grid:
        grid.add_site("north", limited)
        yield grid
        assert "Traceback" not in grid.log(), grid.log()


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
    assert "No node that it may use has more" in ad["HoldReason"]
    assert (ad["RequestMemory"], ad["MemoryUsage"] > 150, ad["MemoryUsageIsLowerBound"]) == (150, True, True)
    assert not list(user.folder.glob(f"unfinished/{fits}.*"))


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
