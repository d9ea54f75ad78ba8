"""Refusals of the batch systems other than Slurm. PBS, Torque and LSF are fakes."""

import pytest

from tests.researcher import until

SMALL_ARRAYS = {
    "pbs": {"max_array": 2},
    "torque": {"max_array": 0},
    "lsf": {"max_array": 2},
    "condor": {"config": "MAX_JOBS_PER_SUBMISSION = 2"},
}


@pytest.mark.parametrize("system", SMALL_ARRAYS)
def test_an_array_that_is_refused_goes_in_parts(grid, make_cluster, system):
    grid.add_site("north", make_cluster(system, **SMALL_ARRAYS[system]))
    id = grid.submit("echo $1", count=5)
    grid("wait", id)
    assert [grid.read(f"out.{id}.{n}") for n in range(5)] == [f"{n}\n" for n in range(5)]


@pytest.mark.parametrize("system", ["pbs", "torque", "lsf"])
def test_a_closed_queue_is_waited_for_and_holds_up_no_other(grid, make_cluster, system):
    cluster = make_cluster(system)
    cluster.batch.close_queue("long")
    grid.add_site("north", cluster)
    waiting = grid.submit("true", "batch_queue = long")
    until(lambda: "closed for now" in grid.job(waiting).get("GridMessage", ""))
    grid("wait", grid.submit("true"))
    cluster.batch.open_queue("long")
    grid("wait", waiting)
    assert grid.job(waiting)["NumJobStarts"] == 1
