"""A batch job that has run a short job goes on to like ones. Slurm and Grid Engine are real."""

import pytest

from tests.e2e.test_offline import Night, batch_jobs
from tests.researcher import until
from tests.testbeds import Cluster, Missing, Slurm
from tests.testbeds.machine import write_file

ROOMY = "batch_runtime = 1h\n"
"""With this limit, no load on the machine makes a job too long to count as short."""


@pytest.fixture(scope="module")
def _one_core():
    try:
        batch = Slurm(cpus=1)
    except Missing as missing:
        pytest.skip(str(missing))
    with Cluster(batch) as cluster:
        yield cluster


@pytest.fixture
def north(grid, _one_core):
    grid.add_site("north", _one_core)
    yield _one_core
    _one_core.batch.run("scancel", f"--user={_one_core.sshd.user}")


def allocations(grid, cluster, count):
    return [grid.job(f"{cluster}.{n}")["GridJobId"] for n in range(count)]


def test_short_jobs_share_a_batch_job_with_the_manager_away(grid, north):
    night = Night(grid, north)
    id = grid.submit(f"{night.script}ls; echo $1 | tee made.$1 ../above.$1", ROOMY, count=12)
    night.fall()
    assert night.rest(12) == ["0", *map(str, range(11, 0, -1))]
    grid("wait", id)
    assert len(set(allocations(grid, id, 12))) == 1
    for n in range(12):  # each had a fresh sandbox
        assert grid.read(f"out.{id}.{n}").split()[1:] == [str(n)]
        assert grid.read(f"made.{n}") == grid.read(f"above-sandbox/above.{n}") == f"{n}\n"
    array = allocations(grid, id, 1)[0].partition("_")[0]
    states = north.batch.run("squeue", "-h", "-t", "all", "-j", array, "-o", "%T").stdout.split()
    assert states.count("COMPLETED") == 1 and "CANCELLED" in states


def test_they_are_taken_from_the_backlog_in_order_and_within_its_limits(grid, north):
    grid.configure("north", "max_jobs = 1\nnodes_submit = true")
    night, before = Night(grid, north), north.calls("sbatch")
    id = grid.submit(night.script, ROOMY, count=8)
    night.fall()
    assert night.rest(8) == list(map(str, range(8)))
    assert north.calls("sbatch") - before <= 2  # the first job, and the backlog's first
    grid("wait", id)


@pytest.mark.parametrize(
    ("script", "settings"),
    [("echo $SLURM_JOB_ID", ""), ("true", "+ReuseAllocation = false"), ("exit 1", "")],
    ids=["names its id", "is told to", "fails"],
)
def test_a_job_has_a_batch_job_of_its_own_if_it(grid, north, script, settings):
    id = grid.submit(script, ROOMY + settings, count=2)
    grid("wait", id, code=int(script == "exit 1"))
    assert len(set(allocations(grid, id, 2))) == 2


def test_a_job_that_was_taken_survives_a_requeue_and_the_end_of_the_time(grid, north):
    night = Night(grid, north)
    id = grid.submit(
        f"echo $1 >>{night.notes}; [ $1 = 0 -o -e {night.folder}/go ] || sleep 600", ROOMY, count=2
    )
    until(lambda: night.ran() == ["0", "1"])
    task = grid.await_state(f"{id}.0", "completed")["GridJobId"]
    until(lambda: grid.job(f"{id}.1").get("GridJobId") == task)
    north.batch.run("scontrol", "requeue", task)
    until(lambda: north.batch.run("squeue", "-h", "-j", task, "-o", "%T").stdout == "PENDING\n")
    north.batch.run("scontrol", "update", f"job={task}", "StartTime=now+2")  # and not in two minutes
    until(lambda: night.ran() == ["0", "1", "1"] and grid.job(f"{id}.1")["NumJobStarts"] == 2)

    # Slurm looks at time limits only twice a minute, so its word for one is put in the task's log.
    (log,) = north.sshd.workdir.glob(f"**/attempts/*/claim,id={task},*")
    submission = (log.parent / "job").read_text().split()[1]
    with (log.parents[2] / f"submissions/{submission}/1.log").open("a") as file:
        file.write("*** JOB CANCELLED DUE TO TIME LIMIT ***\n")
    write_file(night.folder / "go", "")
    with north.replace("squeue", f'"$real" "$@" | grep -v "^gm|{task}|"; true'):
        north.batch.run("scancel", task)
        assert grid.await_state(f"{id}.1", "completed", "held")["GridJobId"] != task
    assert night.ran() == ["0", "1", "1", "1"] and grid.job(f"{id}.1")["ExitCode"] == 0


def test_grid_engine(grid, sge):
    grid.add_site("north", sge)
    id = grid.submit("echo $1", ROOMY, count=30)
    grid("wait", id)
    assert [grid.read(f"out.{id}.{n}") for n in range(30)] == [f"{n}\n" for n in range(30)]
    assert len(set(allocations(grid, id, 30))) < 30
    until(lambda: not batch_jobs(sge))
