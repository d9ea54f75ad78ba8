"""What every batch system must do with a job that is under way. PBS, Torque and LSF are fakes."""

import pytest

from tests.researcher import until
from tests.testbeds.witness import Witness

# Takes its time to leave, so that it would hear a second signal.
TIDY = """trap '' INT; trap 'echo >>"$notes/terms"; left=1' TERM
echo >>"$notes/ready"
until [ "$left" ]; do sleep 0.2; done; sleep 1; sleep 1; echo partial >result"""


@pytest.fixture
def jobs(grid, cluster):
    grid.add_site("north", cluster)
    grid.configure("north", "max_jobs = 16")  # a plain host would get one for each core
    return Witness(grid, cluster)


def test_jobs_are_held_removed_and_adopted(grid, cluster, jobs):
    """The cases run side by side, because each mostly waits for the scheduler."""
    adopted = jobs.submit("pause; echo done $1", count=2)
    held = jobs.submit("pause; echo done $1")
    removed = jobs.submit(TIDY)
    jobs.await_starts(adopted, 2)
    jobs.await_starts(held)
    until((jobs.folder / "ready").exists)
    if cluster.batch:
        pending = jobs.submit("", "request_cpus = 16", count=2)
        until(lambda: all(ad["GridState"] == "queued" for ad in grid.jobs(pending)))

    grid.kill_manager()
    grid("hold", held)
    if cluster.batch:
        grid("rm", f"{pending}.0")
        grid("hold", f"{pending}.1")
    grid("rm", removed)
    grid.await_state(held, "held")
    assert "ExitCode" not in grid.await_state(removed, "removed")
    until(lambda: not jobs.running(held) + jobs.running(removed), what="the programs to end")
    assert not (grid.folder / "result").exists()
    if cluster.dialect != "sge":  # which sends only SIGKILL
        assert (jobs.folder / "terms").read_text() == "\n"
    assert len(jobs.running(adopted)) == 2
    if cluster.batch:  # they would start if the cores came free before the scheduler had dropped them
        grid.await_state(f"{pending}.0", "removed")
        grid.await_state(f"{pending}.1", "held")

    jobs.go()
    grid("release", held)
    grid("wait", adopted, held)
    assert [grid.read(f"out.{adopted}.{n}") for n in range(2)] == ["done 0\n", "done 1\n"]
    assert (jobs.starts(adopted), jobs.starts(held), jobs.starts(removed)) == ([1, 1], [2], [1])
    assert grid.job(held)["NumJobStarts"] == 2
    if cluster.batch:
        assert [ad["GridState"] for ad in grid.jobs(pending)] == ["removed", "held"]
        assert jobs.starts(pending) == [0, 0]
