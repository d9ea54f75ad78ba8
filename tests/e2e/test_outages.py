"""Sites that go down and come back. All the systems are real."""

from collections import Counter

import pytest

from tests.folders import matching
from tests.researcher import until
from tests.testbeds.witness import Witness


def left_in(workdir):
    return [str(path) for path in matching(workdir, "*/attempts/*")]


@pytest.fixture
def outage(grid, make_cluster):
    """Two jobs run and one waits at `north`, which no longer answers."""
    cluster = make_cluster("slurm", cpus=2)
    workdir = grid.add_site("north", cluster)
    jobs = Witness(grid, cluster)
    id = jobs.submit("pause; echo result $1", count=3)
    until(lambda: [ad["GridState"] for ad in grid.jobs(id)] == ["running", "running", "queued"])
    cluster.sshd.kill()
    until(lambda: grid.site("north")["State"] == "unreachable")
    return cluster, workdir, jobs, id


def test_a_site_that_is_down_keeps_its_jobs_until_it_returns(grid, outage, plain_host):
    cluster, workdir, jobs, id = outage
    assert "north: unreachable" in grid("q").stdout
    grid.add_site("south", plain_host)
    pinned, free = jobs.submit("", "", "--site", "north"), jobs.submit()
    jobs.go()
    grid("wait", free)
    jobs.await_starts(id, 3)
    grid.kill_manager()
    assert [ad["GridState"] for ad in grid.jobs(id, pinned)] == ["running", "running", "queued", "idle"]

    cluster.sshd.start()
    grid("wait")
    assert [grid.read(f"out.{id}.{n}") for n in range(3)] == [f"result {n}\n" for n in range(3)]
    assert jobs.starts(id) + jobs.starts(pinned) == [1] * 4
    until(lambda: not left_in(workdir))


def test_removal_during_an_outage_is_carried_out_later(grid, outage):
    cluster, workdir, jobs, id = outage
    assert "its jobs are removed when it does" in grid("rm", f"{id}.0", f"{id}.2").stderr
    forgotten = grid.job(f"{id}.1")["GridJobId"]
    said = grid("rm", "--force", f"{id}.1").stderr
    assert f"may leave behind at north: batch job {forgotten}, and the folder" in said
    assert any(path in said for path in left_in(workdir))
    grid.kill_manager()
    assert [ad["GridState"] for ad in grid.jobs(id)] == ["removing", "removed", "removing"]
    assert len(jobs.running(id)) == 2

    cluster.sshd.start()
    grid("wait", id, code=1)
    assert [ad["GridState"] for ad in grid.jobs(id)] == ["removed"] * 3
    until(lambda: not (jobs.running(id) or left_in(workdir) or cluster.batch.run("squeue", "-h").stdout))
    assert jobs.starts(id)[:2] == [1, 1]


def test_a_site_that_is_down_is_removed_only_by_force(grid, outage):
    _, workdir, _, id = outage
    assert f"job {id}.0 still needs north" in grid("site", "remove", "north", code=2).stderr
    assert f"may be left at north in {workdir}" in grid("site", "remove", "north", "--force").stderr
    assert [ad["GridState"] for ad in grid.jobs(id)] == ["removed"] * 3
    grid.stop()
    assert [ad["Name"] for ad in grid.json("site", "list")] == ["local"]


def test_removing_a_site_ends_its_jobs_and_keeps_the_rest_of_the_file(grid, slurm):
    grid.configure("local", "max_jobs = 1  # a login node")
    before = (grid.home / "config.toml").read_text()
    workdir = grid.add_site("north", slurm)
    jobs = Witness(grid, slurm)
    id = jobs.submit("pause")
    grid.await_state(id, "running")
    assert grid("site", "remove", "north", "--force").stderr == ""
    assert left_in(workdir) == matching(workdir, "*/store/*") == []
    until(lambda: not jobs.running(id))
    assert (grid.home / "config.toml").read_text().strip() == before.strip()
    assert "there is no site 'north'" in grid("site", "remove", "north", code=2).stderr
    grid.add_site("north", slurm)
    grid("wait", jobs.submit())


@pytest.mark.soak
def test_600_jobs_on_three_sites_finish_once_though_one_site_stops_halfway(grid, make_cluster, slurm, sge):
    failing = make_cluster("slurm")
    for name, cluster in {"north": failing, "south": slurm, "west": sge}.items():
        grid.add_site(name, cluster)
    jobs = Witness(grid, slurm)
    id = jobs.submit("[ $1 -lt 300 ] || pause; echo result $1", count=600)
    until(
        lambda: list(grid.client.jobs([], 'ProcId >= 300 && JobStatus == 2 && AssignedSite == "north"')), 300
    )
    failing.sshd.kill()
    failing.batch.kill_controller()
    until(lambda: grid.site("north")["State"] == "unreachable")
    jobs.go()
    jobs.await_starts(id, 500)
    failing.batch.start_controller()
    failing.sshd.start()

    until(lambda: failing.batch.repair() or grid.client.wait([str(id)], 2)["outcome"] != "timeout", 300)
    grid("wait", id)
    assert jobs.starts(id) == [1] * 600
    assert [grid.read(f"out.{id}.{n}") for n in range(600)] == [f"result {n}\n" for n in range(600)]
    shares = Counter(ad["AssignedSite"] for ad in grid.jobs(id))
    assert min(shares[name] for name in ("north", "south", "west")) >= 16, shares
