"""How a site is chosen for a job, on real Slurm and real hosts."""

from collections import Counter

import pytest

from tests.researcher import until
from tests.testbeds.witness import Witness


def places(grid, id):
    return [ad.get("AssignedSite") for ad in grid.jobs(id)]


def states(grid, *ids):
    return Counter(ad["GridState"] for ad in grid.jobs(*ids))


@pytest.fixture
def two_sites(grid, slurm, plain_host):
    grid.add_site("north", slurm)
    grid.add_site("south", plain_host)
    return Witness(grid, slurm)


def test_an_ad_has_probed_facts_live_load_and_the_users_attributes(grid, make_cluster):
    cluster = make_cluster("slurm", cpus=2)
    grid.add_site("north", cluster)
    grid.configure("north", 'attributes = { Cost = 2.5, Software = ["gromacs"] }')
    jobs = Witness(grid, cluster)
    jobs.submit("pause", count=3)
    ad = until(lambda: (ad := grid.site("north"))["RunningJobs"] == 2 and ad)
    expected = {"BatchSystem": "slurm", "Cpus": 2, "TotalCpus": 2, "Memory": 16000, "Queues": ["main"]}
    expected |= {"OpSys": "LINUX", "IdleJobs": 1, "State": "ready", "Cost": 2.5, "Software": ["gromacs"]}
    assert {name: ad.get(name) for name in expected} == expected


def test_requirements_hold_both_ways_and_rank_decides_the_rest(grid, two_sites, slurm):
    grid.configure("north", 'attributes = { Cost = 1, Software = ["gromacs"] }')
    grid.configure("south", "attributes = { Cost = 5 }\nrequirements = 'TARGET.Secret =!= true'")
    wishes = {
        'requirements = member("gromacs", Software)': "north",
        'requirements = TARGET.BatchSystem == "fork"': "south",
        f'requirements = Host == "{slurm.sshd.alias}"': "north",
        "rank = Cost": "south",
        "rank = -Cost": "north",
        "rank = Cost\n+Secret = true": "north",
        "rank = Cost\nbatch_queue = main\nrequest_cpus = 16": "north",
    }
    ids = [grid.submit("true", wish) for wish in wishes]
    grid("wait")
    assert [ad["AssignedSite"] for ad in grid.jobs(*ids)] == list(wishes.values())


def test_a_job_that_matches_nothing_says_so_and_runs_once_a_site_matches(grid, two_sites):
    id = grid.submit("true", "requirements = HasMatlab")
    until(lambda: f"{id}.0 matches no site" in grid("q").stdout)
    grid.configure("south", "attributes = { HasMatlab = true }")
    grid("wait", id)
    assert places(grid, id) == ["south"]


def test_a_job_can_read_the_live_load(grid, two_sites):
    busy = two_sites.submit("pause", "", "--site", "north")
    grid.await_state(busy, "running")
    ranked = grid.submit("true", "rank = RunningJobs")
    patient = grid.submit("true", 'requirements = Name == "north" && RunningJobs == 0')
    grid("wait", ranked)
    assert places(grid, ranked) == ["north"]
    assert grid.job(patient)["GridState"] == "idle"
    two_sites.go()
    grid("wait", patient)


def test_jobs_go_where_they_can_start_even_if_that_site_answers_last(grid, make_cluster, slurm, make_relay):
    crowded = make_cluster("slurm", cpus=1)
    crowded.sshd.run("sbatch -o /dev/null --wrap 'sleep 600'")
    until(lambda: crowded.batch.run("squeue", "-h", "-t", "running").stdout)
    grid.add_site("crowded", crowded)
    grid.add_site("empty", slurm, via=make_relay(slurm.sshd, delay=0.05))
    grid.stop()
    id = grid.submit("true", count=6)
    assert until(lambda: all(found := places(grid, id)) and found) == ["empty"] * 6


def test_jobs_start_by_priority_and_a_large_one_is_not_passed(grid, plain_host):
    grid.add_site("north", plain_host)
    cores = grid.site("north")["Cpus"]
    jobs = Witness(grid, plain_host)
    first = jobs.submit("pause")
    jobs.await_starts(first)
    for priority, cpus in ((5, cores), (1, 1), (9, cores), (3, cores)):
        jobs.submit(f'echo {priority} >>"$notes/order"', f"priority = {priority}\nrequest_cpus = {cpus}")
    jobs.go()
    grid("wait")
    assert (jobs.folder / "order").read_text().split() == ["9", "5", "3", "1"]


@pytest.mark.parametrize(("limit", "at_site"), [("max_idle = 3", 5), ("max_jobs = 3", 3)])
def test_a_site_is_given_no_more_than_its_limit(grid, make_cluster, limit, at_site):
    cluster = make_cluster("slurm", cpus=2)
    grid.add_site("north", cluster)
    grid.configure("north", limit)
    jobs = Witness(grid, cluster)
    id = jobs.submit("pause", count=7)
    until(lambda: states(grid, id) == {"running": 2, "queued": 5})
    until(lambda: sum("backlog" in ad.get("GridJobStatus", "") for ad in grid.jobs(id)) == 7 - at_site)
    assert len(cluster.batch.run("squeue", "-h", "--array").stdout.splitlines()) == at_site
    jobs.go()
    grid("wait", id)
    assert jobs.starts(id) == [1] * 7


def test_work_flows_to_the_site_that_runs_it_and_what_waited_too_long_follows(grid, make_cluster, slurm):
    stalled = make_cluster("slurm", cpus=4)
    stalled.batch.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    grid.add_site("stalled", stalled)
    grid.add_site("busy", slurm)
    grid.configure("stalled", "max_idle = 5")
    jobs = Witness(grid, slurm)
    id = jobs.submit(count=50)
    until(lambda: states(grid, id) == {"completed": 45, "queued": 5})

    with stalled.replace("scancel", "exit 1"):
        grid.configure("stalled", 'max_wait = "1s"')
        until(lambda: states(grid, id)["vacating"] and stalled.calls("scancel") >= 2)
        assert sum(jobs.starts(id)) == 45
        assert places(grid, id).count("stalled") == 5
    grid("wait", id)
    assert places(grid, id) == ["busy"] * 50
    assert jobs.starts(id) == [1] * 50
    assert stalled.batch.run("squeue", "-h").stdout == ""


def test_this_computer_runs_jobs_only_when_asked_once_there_is_a_site(grid, plain_host):
    before = grid.submit("true")
    grid("wait")
    grid.add_site("north", plain_host)
    grid.configure("local", "max_jobs = 4")
    unasked, asked = grid.submit("true", count=4), grid.submit("true", "", "--site", "local")
    beside = grid.submit("true", "universe = local")
    grid("wait")
    found = [places(grid, id) for id in (before, unasked, asked, beside)]
    assert found == [["local"], ["north"] * 4, ["local"], ["local"]]


def test_jobs_that_were_meant_for_a_site_do_not_fall_back_on_this_computer(grid, plain_host):
    grid.add_site("north", plain_host)
    job = f"{grid.submit('true', 'hold = true')}.0"
    grid.write("gate", "#!/bin/sh\nuntil test -e go; do sleep 0.1; done\n", 0o755)
    grid.write("a.dag", "JOB A job0.sub\nSCRIPT PRE A gate")
    dag = grid.json("dag", "submit", "a.dag")["cluster"]
    grid("daemon", "stop")
    (grid.home / "config.toml").write_text("")
    grid.write("go", "")
    node = until(lambda: list(grid.client.jobs(constraint=f"DAGManJobId == {dag} && JobStatus == 5")))[0]
    grid("release", job, node["ClusterId"])
    grid.submit("true", "", "--wait")
    assert [grid.job(id)["GridState"] for id in (job, node["ClusterId"])] == ["idle", "idle"]
    assert f"grid edit {job} --site local" in grid("why", job).stdout
    grid("edit", job, "--site", "local")
    grid("wait", job)


def test_a_submit_limit_that_other_jobs_partly_use_costs_no_job_anything(grid, make_cluster):
    cluster = make_cluster("sge", max_u_jobs=4)
    for _ in range(2):
        cluster.sshd.run("qsub -h -b y -o /dev/null -j y true")
    grid.add_site("north", cluster)
    jobs = Witness(grid, cluster)
    # Grid Engine counts an array as one job, so each gets a request of its own.
    id = jobs.submit("pause", "batch_runtime = 60$(Process)", count=6)
    until(lambda: sum("backlog" in ad.get("GridJobStatus", "") for ad in grid.jobs(id)) == 4)
    jobs.go()
    grid("wait", id)
    assert jobs.starts(id) == [1] * 6
    assert [ad for ad in grid.jobs(id) if ad.keys() & {"NumHolds", "NumSiteFaults", "NumRetries"}] == []


def test_arrays_shrink_to_fit_under_a_submit_limit(grid, make_cluster):
    """Slurm has this limit only with accounting, so a stand-in gives its words."""
    cluster = make_cluster("slurm")
    limit = """
        size=1; for word; do case $word in --array=1-*) size=${word#*=1-};; esac; done
        [ $(($(squeue -h --array | wc -l) + size)) -gt 8 ] || exec "$real" "$@"
        echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1
    """
    cluster.sshd.run("sbatch --hold --array=1-3 -o /dev/null --wrap true")
    cluster.replace("sbatch", limit)
    grid.add_site("north", cluster)
    jobs = Witness(grid, cluster)
    id = jobs.submit(commands="+ReuseAllocation = false", count=20)
    grid("wait", id)
    assert jobs.starts(id) == [1] * 20
    arrays = Counter(ad["GridJobId"].partition("_")[0] for ad in grid.jobs(id))
    assert 1 < max(arrays.values()) <= 5
    assert "--array=1-20" in cluster.arguments("sbatch")[1].split()
