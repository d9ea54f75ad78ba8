"""A queue that moves to a real PostgreSQL, and then outlives its managers and its server."""

import psutil
import pytest

from tests.processes import is_alive
from tests.researcher import until
from tests.testbeds.postgres import PASSWORD

JOBS = 450


def configure(grid, url, takeover):
    draft = grid.home / "config.new"
    draft.write_text(f'[sites.local]\nmax_jobs = 2\n[database]\nurl = "{url}"\ntakeover = {takeover}\n')
    draft.replace(grid.home / "config.toml")


def gated(grid, count, free, commands=""):
    """Jobs that each note their run, and after the first `free` wait for the function that is returned."""
    gate, runs = grid.root / f"gate{count}", grid.root / f"runs{count}"
    script = f"echo $1 >> {runs}; until [ $1 -lt {free} -o -e {gate} ]; do sleep 0.1; done; echo $1"
    cluster = grid.submit(script, commands, count=count)

    def finish():
        gate.touch()
        grid("wait", cluster)
        assert sorted(map(int, runs.read_text().split())) == list(range(count))
        assert all(grid.read(f"out.{cluster}.{proc}") == f"{proc}\n" for proc in range(count))
        assert {(ad["NumJobStarts"], ad["NumJobCompletions"]) for ad in grid.jobs(cluster)} == {(1, 1)}

    return cluster, finish


def test_a_standby_takes_over_from_a_manager_that_is_killed(grid, postgres):
    url = postgres.database()
    assert "set [database] url" in grid("daemon", "standby", code=2).stdout
    early, finish_early = gated(grid, 1, 0)
    grid.await_state(f"{early}.0", "running")
    configure(grid, url, 3600)
    assert "grid database move" in grid("daemon", "standby", code=2).stdout
    moved = grid("database", "move").stdout
    assert "Moved 1 queued" in moved and [path.name for path in grid.home.glob("queue*")] == [
        "queue.sqlite.moved"
    ]
    finish_early()

    cluster, finish = gated(grid, JOBS, 100, "log = events")
    standby = grid.start("daemon", "standby")
    assert f"standing by for process {grid.manager()['pid']}" in standby.stdout.readline()
    until(lambda: grid.client.batches([str(cluster)])["batches"][0]["counts"].get("completed", 0) == 100)
    grid.kill_manager()
    assert "took over" in standby.stdout.readline()
    assert grid.manager()["pid"] == standby.pid
    finish()
    assert grid.read("events").count("Job terminated") == JOBS

    cluster, finish = gated(grid, 40, 30)
    grid.await_state(f"{cluster}.0", "completed")
    postgres.crash()
    try:
        refusal = grid("q", code=2).stderr
        assert "cannot use postgresql://grid@" in grid("q", code=2).stderr
        until(lambda: "trying again" in grid.log())
    finally:
        postgres.boot()
    until(lambda: "took over" in grid.log())
    finish()
    assert PASSWORD not in moved + refusal + grid.log()
    grid.stop()
    standby.communicate()


@pytest.mark.parametrize("wakes", ["at once", pytest.param("when all is over", marks=pytest.mark.soak)])
@pytest.mark.no_fork
def test_a_manager_that_was_only_paused_gives_way(grid, postgres, wakes):
    """Its helper and its startd run on meanwhile. The startd takes 90 s to give up on a silent manager."""
    grid.home.mkdir()
    configure(grid, url := postgres.database(), 2)
    pooled, finish_pooled = gated(grid, 3, 0)
    batch, finish_batch = gated(grid, 2, 0, "universe = grid\ngrid_resource = batch fork")
    for cluster in (pooled, batch):
        grid.await_state(f"{cluster}.0", "running")
    status = grid.manager()
    first, helpers = psutil.Process(status["pid"]), list(map(psutil.Process, status["helpers"].values()))
    first.suspend()
    standby = grid.start("daemon", "standby")
    assert any("took over" in line for line in standby.stdout)
    configure(grid, url, 3600)  # so that on a busy machine the first does not find the second silent
    if wakes == "at once":
        first.resume()
    finish_batch()
    finish_pooled()
    if wakes != "at once":
        first.resume()
    until(lambda: not any(map(is_alive, [first, *helpers])), what="the first manager and its helper to exit")
    assert helpers and f"process {first.pid} gives way to process {standby.pid}" in grid.log()
    assert grid.manager()["pid"] == standby.pid
    grid.stop()
    assert (standby.communicate(), standby.returncode) == (("", ""), 0)


def test_a_manager_that_waits_for_the_server_is_named_and_can_be_stopped(grid, postgres):
    grid.home.mkdir()
    configure(grid, postgres.database(), 3600)
    grid("daemon", "start")
    manager = psutil.Process(grid.manager()["pid"])
    postgres.crash()
    try:
        grid("q", code=2)
        until(lambda: "trying again" in grid.log())
        assert f"Process {manager.pid} waits for the database" in grid("daemon", "status", code=1).stdout
        assert "has stopped" in grid("daemon", "stop").stdout
        until(lambda: not is_alive(manager))
    finally:
        postgres.boot()
