"""Parking with no command, in glide-ins on real Slurm."""

import time

import pytest

from tests.e2e.pool_user import ONLY_IN_POOL, Site
from tests.researcher import until


def parked(grid, id):
    return [job["ProcId"] for job in grid.jobs(id) if job.get("Parked") and job["GridState"] == "queued"]


def test_glideins_finish_what_was_safe_to_leave_and_only_that(grid, make_cluster):
    north = Site(grid, "north", make_cluster("slurm"))
    north.start("--cpus", 2)
    script = f"echo $1 >>{north.notes}/starts; {north.gate('go')}; echo result $1"
    id = grid.submit(script, count=8)
    assert "Safe to close" in grid("wait", "--safe").stderr
    assert "It is parked at north" in grid("why", f"{id}.7").stdout

    lower = grid.submit("true", "priority = -1", count=2)
    until(lambda: not parked(grid, id), what="the priorities to bring them back")
    assert "8 jobs, as they wait for slots" in grid("wait", "--safe", code=1).stderr
    grid("rm", lower)

    needs = ("job_lease_duration = 600", "request_disk = 1G", "rank = Memory", "environment = A=$$(Name)")
    others = [grid.submit("true", commands) for commands in needs]
    assert "4 jobs, as they wait for slots" in grid("wait", "--safe", code=1).stderr
    assert len(parked(grid, id)) == 6 and not any(parked(grid, other) for other in others)

    grid.kill_manager()
    north.open("go")
    until(lambda: len(north.marks("starts")) == 8)
    assert not grid.manager()["running"]
    grid("wait", id, *others)
    assert sorted(north.marks("starts")) == list("01234567")
    assert all(grid.read(f"out.{id}.{proc}") == f"result {proc}\n" for proc in range(8))
    grid("glidein", "stop")
    north.await_nothing_left()


def test_parked_jobs_come_back_for_another_sites_free_slot(grid, make_cluster):
    cluster = make_cluster("slurm")
    north, south = Site(grid, "north", cluster), Site(grid, "south", cluster)
    north.start("--cpus", 1)
    script = f"echo $1 >>{north.notes}/starts; [ $1 != 0 ] || {north.gate('go')}"
    id = grid.submit(script, ONLY_IN_POOL, count=5)
    grid("wait", "--safe")
    assert parked(grid, id) == [1, 2, 3, 4]
    south.start("--cpus", 1)
    grid("wait", *(f"{id}.{proc}" for proc in range(1, 5)))
    north.open("go")
    grid("wait", id)
    assert [job["AssignedSite"] for job in grid.jobs(id)] == ["north"] + ["south"] * 4
    assert sorted(north.marks("starts")) == list("01234")
    grid("glidein", "stop")
    north.await_nothing_left()


@pytest.mark.soak
def test_a_minutes_wait_parks_jobs_unless_they_proved_short_even_to_an_earlier_manager(grid, make_cluster):
    north = Site(grid, "north", make_cluster("slurm"))
    north.start("--cpus", 1)
    short = grid.submit(f"[ $1 != 1 ] || {north.gate('go')}", ONLY_IN_POOL, count=500)
    north.await_state(f"{short}.1", "running")
    untried = grid.submit("true", f"{ONLY_IN_POOL}\nrequest_memory = 7", count=2)
    until(lambda: parked(grid, untried) == [0, 1], 120)
    assert not parked(grid, short)

    north.restart_manager()
    time.sleep(15)  # the new manager looks over the waiting jobs, and has seen none of them run
    north.open("go")
    grid("wait", short, untried)
    assert not any("ParkedUnasked" in job for job in grid.jobs(short))
    assert all("ParkedUnasked" in job for job in grid.jobs(untried))
