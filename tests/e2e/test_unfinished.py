"""Jobs that are cut short: what they return, and how they go on."""

import pytest

from tests.folders import files_in, matching
from tests.patience import slack
from tests.researcher import until
from tests.testbeds.machine import make_folder

HERE = pytest.mark.parametrize("site", ["local", "north"], ids=["pool", "batch job"])
FORK = 'batch = "fork"\nmax_jobs = 4'
"""The site `local` runs its jobs in the pool, and any other as batch jobs."""


@HERE
def test_a_time_limit_holds_only_a_job_that_has_got_no_further(grid, site):
    """Each program waits for its limit, unless it starts from the state of an earlier attempt."""
    grid.configure(site, FORK)
    wait, limit = "sleep 600 & wait", f"batch_runtime = {slack(6)}\n"
    asked = grid.submit(
        f"[ -e state ] || {{ echo 1 >state; touch same; echo first; exit 85; }}; "
        f"[ -e same ] || exec cat state; {wait}",
        f"{limit}checkpoint_exit_code = 85\ntransfer_checkpoint_files = state",
    )
    evicted = grid.submit(
        f"[ -e kept ] && exec cat kept; trap 'echo 2 >kept; exit 1' TERM; echo first; {wait}",
        f"{limit}when_to_transfer_output = ON_EXIT_OR_EVICT",
    )
    stuck = grid.submit(
        f"trap 'exit 1' TERM; [ -e state ] || echo 3 >state; echo half >result; {wait}",
        f"{limit}when_to_transfer_output = ON_EXIT_OR_EVICT\ntransfer_checkpoint_files = state",
    )
    circling = grid.submit(
        f"[ -e mark ] || {{ echo 4 >state; touch mark; exit 85; }}; {wait}",
        f"{limit}checkpoint_exit_code = 85\ntransfer_checkpoint_files = state",
    )
    grid("wait", asked, evicted)
    assert [grid.read(f"out.{id}.0") for id in (asked, evicted)] == ["first\n1\n", "first\n2\n"]
    assert [grid.job(f"{id}.0")["NumJobStarts"] for id in (asked, evicted)] == [2, 2]
    assert (grid.read("state"), grid.read("kept")) == ("1\n", "2\n")
    assert "reached its time limit" in grid("wait", stuck, code=1).stderr
    assert files_in(grid.folder / f"unfinished/{stuck}.0-2") == ["result", "state"]
    ad = grid.await_state(circling, "held")
    assert "its checkpoint's files are unchanged" in ad["HoldReason"]
    assert {path.name for path in grid.folder.glob("unfinished/*")} == {f"{stuck}.0-2", f"{circling}.0-2"}
    grid("rm", stuck, circling)
    until(lambda: not matching(grid.home, "store/roots/checkpoints/*"))


@HERE
def test_files_so_far_that_cannot_come_home_wait_through_a_restart_and_a_release(grid, site):
    grid.configure(site, FORK)
    begun = grid.root / "begun"
    grid.submit(f"[ -e {begun} ] && exit; echo half >result; echo so far; touch {begun}; sleep 600")
    until(begun.exists)
    grid.await_state("1.0", "running")
    grid("edit", 1, "output=/proc/out")
    grid("hold", 1)
    assert "Cannot write the job's outputs to /proc" in grid.await_state("1.0", "held")["HoldReason"]
    grid.kill_manager()
    grid("release", 1)
    until(lambda: grid.job("1.0")["NumHolds"] > 1)
    grid("hold", 1)  # or it would try again by itself
    grid.await_state("1.0", "held")
    assert grid("logs", "1.0").stdout == "so far\n"
    grid("edit", 1, "output=mended")
    grid("release", 1)
    assert grid.await_state("1.0", "completed")["NumJobStarts"] == 2
    assert files_in(grid.folder / "unfinished") == ["1.0/result"]
    grid("recover", "mended")
    assert grid.read("mended.recovered") == "so far\n"


def test_a_checkpoint_outlasts_a_requeue_and_moves_to_the_pool(grid, slurm):
    grid.add_site("north", slurm)
    marks = make_folder(slurm.sshd.workdir / f"{grid.root.name}-marks")
    marks.chmod(0o777)
    script = f"""read n <state/n; echo "at $n"
        if [ -e {marks}/go.$n ]; then [ $n = 2 ] && exit; echo $((n + 1)) >state/n; exit 85; fi
        echo lost >state/n; echo >>{marks}/waits; sleep 600"""
    grid.write("state/n", "0\n")
    (marks / "go.0").touch()
    grid.submit(script, "checkpoint_exit_code = 85\ntransfer_input_files = state", "--site", "north")

    def await_waits(count):
        until(lambda: (marks / "waits").exists() and len((marks / "waits").read_text()) == count)
        return until(lambda: (ad := grid.job("1.0"))["NumJobStarts"] == count and ad)

    id = await_waits(1)["GridJobId"]
    (marks / "go.1").touch()
    slurm.batch.run("scontrol", "requeue", id)
    until(lambda: slurm.batch.run("squeue", "-h", "-j", id, "-o", "%T").stdout == "PENDING\n")
    slurm.batch.run("scontrol", "update", f"job={id}", "StartTime=now+2")  # and not in two minutes
    await_waits(2)
    grid("hold", 1)
    grid.await_state("1.0", "held")
    (marks / "go.2").touch()
    grid("edit", 1, "--site", "local")
    grid("release", 1)
    grid("wait")
    assert (grid.read("out.1.0"), grid.read("state/n")) == ("at 0\nat 1\nat 2\n", "2\n")
