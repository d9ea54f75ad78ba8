"""Work in glide-ins on real Slurm clusters, over real SSH."""

from collections import Counter

import pytest

from tests.disks import unwritable
from tests.e2e.pool_user import ONLY_IN_POOL, Site
from tests.processes import Pid
from tests.researcher import until


@pytest.mark.soak
def test_ten_thousand_jobs_survive_cancelled_glideins_and_a_killed_manager(grid, make_cluster):
    total = 10_000
    brief = "settings = { grace = 2 }"
    north, south = (Site(grid, name, make_cluster("slurm"), brief) for name in ("north", "south"))
    first, _ = north.start("--count", 2, "--cpus", 2)
    second, _ = south.start("--count", 2, "--cpus", 2)
    grid.write("shared", "common\n")
    script = f"echo $1 >>{north.notes}/starts; read word <shared; echo $word $1 $$ >made.$1"
    cluster = grid.submit(script, "transfer_input_files = shared\noutput =\nerror =", count=total)

    def reach(count):
        until(lambda: len(north.marks("starts")) >= count, 200, f"{count} starts")

    reach(1500)
    north.cluster.batch.run("scancel", north.glideins()[first]["batch_id"])
    reach(3500)
    north.restart_manager()
    reach(5500)
    south.cluster.batch.run("scancel", "--signal=KILL", south.glideins()[second]["batch_id"])
    reach(7500)
    north.restart_manager()
    grid("wait", cluster)

    logged, places, after = {"exited": Counter(), "evicted": Counter()}, set(), 0
    while (feed := north.client.feed(after))["last"] != after:
        after = feed["last"]
        for event in (event for event in feed["events"] if event["kind"] in logged):
            logged[event["kind"]][event["job"]] += 1
            places.add(event["site"].rpartition("/")[0])
    starts = Counter(north.marks("starts"))
    for proc in range(total):
        id = f"{cluster}.{proc}"
        assert grid.read(f"made.{proc}").split()[:2] == ["common", str(proc)]
        assert logged["exited"][id] == 1
        assert 1 <= starts[str(proc)] <= 1 + logged["evicted"][id], north.client.events(id)
    assert places == {"north/g1", "north/g2", "south/g3", "south/g4"}
    assert north.cluster.calls("sbatch") <= 2 and south.cluster.calls("sbatch") <= 2


def test_commands_reach_jobs_in_a_glidein(grid, make_cluster):
    north = Site(grid, "north", make_cluster("slurm"))
    north.start("--cpus", 3, "--link", "tls")
    script = f"echo $$ >>{north.notes}/pids.$1; echo early; {north.gate('go.$1')}; echo late; echo $1 >made"
    (grid.folder / "results").mkdir()
    cluster = grid.submit(script, 'transfer_output_remaps = "made=results/$(Process)"', count=3)
    held, removed, followed = (f"{cluster}.{proc}" for proc in range(3))
    until(lambda: all(north.marks(f"pids.{proc}") for proc in range(3)))

    pids = list(map(Pid, north.marks("pids.0") + north.marks("pids.1")))
    grid("hold", held)
    grid("rm", removed)
    north.await_state(held, "held")
    north.await_state(removed, "removed")
    assert all(map(Pid.has_ended, pids))

    with grid.start("logs", "-f", followed) as follower:
        try:
            assert follower.stdout.readline() == "early\n"
        finally:
            north.open("go.2")
        assert follower.stdout.read() == "late\n"
    north.await_state(followed, "completed")

    # Its destination cannot be written when it ends, and its glide-in is gone when that is mended.
    grid("release", held)
    until(lambda: len(north.marks("pids.0")) == 2)
    with unwritable(grid.folder / "results"):
        north.open("go.0")
        assert "results are kept" in north.await_state(held, "held")["HoldReason"]
        grid("glidein", "stop")
        north.await_nothing_left()
        north.restart_manager()
    grid("release", held)
    grid("wait", held)
    assert (grid.read("results/0"), grid.read(f"out.{held}")) == ("0\n", "early\nlate\n")
    assert [len(north.marks(f"pids.{proc}")) for proc in range(3)] == [2, 1, 1]
    assert not (grid.folder / "results/1").exists()


def test_a_job_with_options_for_the_scheduler_gets_them_as_a_batch_job(grid, slurm):
    Site(grid, "north", slurm).start("--cpus", "2")
    options = "batch_extra_submit_args = --comment=asked"
    id = grid.submit('squeue -h -j "$SLURM_JOB_ID" -o %k', options, "--wait")
    assert grid.read(f"out.{id}.0") == "asked\n"
    grid("glidein", "stop")


def test_checkpoints_move_between_sites_and_mpi_spans_nodes(grid, make_cluster):
    north = Site(grid, "north", make_cluster("slurm", nodes=2, cpus=4))
    south = Site(grid, "south", make_cluster("slurm"))
    grid.write(
        "ranks.c",
        """
        #include <mpi.h>
        #include <stdio.h>
        #include <stdlib.h>
        int main(int argc, char **argv) {
            int rank, sum;
            MPI_Init(&argc, &argv);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            rank += 1;
            MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            printf("%s %d\\n", getenv("SLURMD_NODENAME"), sum);
            return MPI_Finalize();
        }
        """,
    )
    # Both nodes are this computer, so Open MPI is kept to the loopback and from sharing memory.
    options = "--mca btl tcp,self --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo --bind-to none"
    parallel = "universe = parallel\nmachine_count = 2\ntransfer_input_files = ranks.c"
    mpi = grid.submit(f"mpicc -o ranks ranks.c && mpirun {options} ./ranks", parallel, "--site", "north")

    # One step for each start. Job 0 waits at its fourth step, and job 1 saves its state only when evicted.
    steps = """
        step=0 value=1
        [ ! -e state ] || read step value <state
        echo $step >>{notes}/steps.$1
        {pause}
        value=$(( (value * 31 + step) % 1000003 ))
        echo "step $step: $value"
        echo $((step + 1)) $value >state
        [ $step = 5 ] || exit 85
    """
    code = "checkpoint_exit_code = 85\ntransfer_checkpoint_files = state"
    in_batch = grid.submit(steps.format(notes=south.notes, pause=""), code, "--site", "south")
    grid("wait", in_batch, mpi)
    assert sorted(grid.read(f"out.{mpi}.0").splitlines()) == ["node1 3", "node2 3"]
    undisturbed = grid.read(f"out.{in_batch}.0")
    assert len(undisturbed.splitlines()) == 6 and south.marks("steps.0") == list("012345")
    assert "GridJobId" in grid.job(f"{in_batch}.0") and south.story(f"{in_batch}.0")["started"] == 1

    (first,) = north.start("--cpus", 2)
    pause = f"[ $step != 3 ] || {north.gate('moved')}"
    moving = grid.submit(steps.format(notes=north.notes, pause=pause), f"{code}\n{ONLY_IN_POOL}")
    saving = grid.submit(
        f"""
        [ ! -e state ] || exec cat state
        trap 'echo saved at eviction >state; exit 1' TERM
        echo begun; echo x >>{north.notes}/trapped
        {north.gate("never")}
        """,
        f"when_to_transfer_output = ON_EXIT_OR_EVICT\n{ONLY_IN_POOL}",
    )
    until(lambda: "3" in north.marks("steps.0") and north.marks("trapped"))
    grid("glidein", "stop", first)
    for cluster in (moving, saving):
        north.await_state(f"{cluster}.0", "idle")
    north.open("moved")
    south.start("--cpus", 2, "--link", "folder")
    grid("wait", moving, saving)
    assert grid.read(f"out.{moving}.0") == undisturbed
    assert north.marks("steps.0") == list("0123345")
    assert grid.read(f"out.{saving}.0") == "begun\nsaved at eviction\n"
    for cluster in (moving, saving):
        starts = [e["site"] for e in north.client.events(f"{cluster}.0") if e["kind"] == "started"]
        assert [site.partition("/")[0] for site in starts] == ["north", "south"]
