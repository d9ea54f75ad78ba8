"""Mistakes in a batch, and faults of one site or node. All the systems are real."""

from collections import Counter

import pytest

from tests.researcher import until
from tests.testbeds.machine import write_file
from tests.testbeds.witness import Witness


def states(grid, id):
    return Counter(ad["GridState"] for ad in grid.jobs(id))


@pytest.fixture
def two_sites(grid, plain_host):
    """Jobs can tell them apart by $SITE."""
    for name in ("good", "bad"):
        grid.add_site(name, plain_host)
    for name in ("good", "bad"):
        grid.configure(name, f'max_jobs = 4\n[[sites.{name}.routes]]\nsetup = "export SITE={name}"')
    return Witness(grid, plain_host)


def test_a_batch_whose_first_jobs_all_fail_is_paused_and_can_be_retried_with_a_change(grid, slurm):
    grid.add_site("north", slurm)
    grid.configure("north", "max_jobs = 8")
    jobs = Witness(grid, slurm)
    id = jobs.submit('[ "$SLURM_MEM_PER_NODE" -ge 200 ]', "request_memory = 100", count=30)
    assert "The batch is paused" in grid("wait", id, code=1).stderr
    before = jobs.starts(id)
    assert 10 <= sum(before) < 18
    assert states(grid, id) == {"failed": sum(before), "held": 30 - sum(before)}

    assert grid("retry", id, "--failed", "request_memory=200").stdout == "30 jobs queued again.\n"
    grid("wait", id)
    assert jobs.starts(id) == [starts + 1 for starts in before]


@pytest.mark.parametrize("slots", [1, 2])
def test_a_batch_that_cannot_start_is_paused_and_a_release_goes_on(grid, slots):
    grid.configure("local", f"max_jobs = {slots}")
    grid.write("job.sh", "#!/no/such/shell\n", 0o755)
    grid.write("job.sub", "executable = job.sh\n+PauseAfterFailures = 3\nqueue 12\n")
    grid("submit", "job.sub", "--wait", code=1)
    codes = Counter(ad["HoldReasonCode"] for ad in grid.jobs())
    assert codes.keys() == {6, 26} and 3 <= codes[6] < 3 + slots
    grid("release", "--all")
    grid("wait", 1, code=1)
    assert {ad["HoldReasonCode"] for ad in grid.jobs()} == {6}


def test_failures_are_grouped_by_cause_and_only_they_are_retried(grid):
    id = grid.submit("case $1$MENDED in 1 | 3 | 5) exit 3 ;; 2) kill -s TERM $$ ;; esac", count=6)
    grid("wait", id, code=1)
    assert [line.partition(" [--cause ")[0] for line in grid("q").stdout.splitlines()[-2:]] == [
        "3 failed (1.1, 1.3, 1.5): exit code 3",
        "1 failed (1.2): signal 15 (Terminated)",
    ]
    grid("retry", id, "--failed", "environment=MENDED=yes")
    grid("wait", id)
    assert [ad["NumJobStarts"] for ad in grid.jobs(id)] == [1, 2, 2, 2, 1, 2]


@pytest.mark.parametrize("fault", ["program", "setup", "refusal", "sandbox", "folder"])
def test_a_site_that_fails_every_job_is_set_aside(grid, two_sites, plain_host, fault):
    route = {
        "setup": 'setup = "false"',
        "refusal": 'options = "--no-such-option"',
    }.get(fault)
    if route:
        with open(grid.home / "config.toml", "a") as file:
            file.write(f"\n[[sites.bad.routes]]\n{route}\n")
    if fault == "folder":
        (folder,) = plain_host.sshd.workdir.glob(f"{grid.root.name}-bad")
        plain_host.sshd.run(f"chmod -R a-w {folder}")
    if fault == "sandbox":
        shim = f'case $* in *{grid.root.name}-bad/*/run.*) exit 1 ;; esac; exec /bin/mkdir "$@"'
        write_file(plain_host.sshd.bin / "mkdir", f"#!/bin/sh\n{shim}\n", 0o755)
    try:
        id = two_sites.submit('[ "$SITE" = good ] && sleep 0.3', count=20)
        grid("wait", id)
    finally:
        (plain_host.sshd.bin / "mkdir").unlink(missing_ok=True)
    assert {ad["AssignedSite"] for ad in grid.jobs(id)} == {"good"}
    assert max(two_sites.starts(id)) == (2 if fault == "program" else 1)
    if fault != "folder":
        assert "bad: jobs like" in grid("site", "list").stdout


def test_a_typo_bans_no_site(grid, two_sites):
    grid.write("job.sub", "executable = job.sh\nqueue 30\n")
    grid.write("job.sh", "#!/bin/sh\nehco\n", 0o755)
    assert "The batch is paused" in grid("submit", "job.sub", "--wait", code=1).stderr
    assert [ad for ad in grid.jobs() if ad["NumJobStarts"] > 1] == []
    grid.write("job.sh", "#!/bin/sh\necho\n", 0o755)
    grid("submit", "job.sub", "--wait")
    assert {ad["AssignedSite"] for ad in grid.jobs(2)} == {"good", "bad"}


def test_a_site_that_awaits_a_verdict_is_free_again_when_the_batch_is_removed(grid, two_sites):
    id = two_sites.submit('[ "$SITE" = good ] && pause', count=40)
    until(lambda: "wait for another site's verdict" in grid("q").stdout)
    grid("rm", id)
    grid("wait", id, code=1)
    until(lambda: [ad["Reason"] for ad in grid.json("site", "list")] == [""] * 3)


def test_a_node_that_fails_every_job_is_avoided_even_if_it_paused_the_batch(grid, make_cluster):
    cluster = make_cluster("slurm", cpus=3, nodes=2)
    grid.add_site("north", cluster)
    jobs = Witness(grid, cluster)
    id = jobs.submit('[ "$SLURMD_NODENAME" = node2 ] && pause', "+PauseAfterFailures = 6", count=18)
    until(lambda: states(grid, id)["held"])
    jobs.go()
    until(lambda: states(grid, id) == {"completed": 18})
    assert {ad["LastRemoteHost"] for ad in grid.jobs(id)} == {"node2"}
    assert max(jobs.starts(id)) == 2
    assert "--exclude=node1" in cluster.arguments("sbatch")[-1]
    assert "fail on node node1 at north" in grid("site", "list").stdout


def test_a_node_that_cannot_make_sandboxes_is_avoided_before_any_job_ends(grid, make_cluster):
    cluster = make_cluster("slurm", cpus=2, nodes=2)
    shim = '[ "$SLURMD_NODENAME" != node1 ] && exec /bin/mkdir "$@"'
    write_file(cluster.sshd.bin / "mkdir", f"#!/bin/sh\n{shim}\n", 0o755)
    grid.add_site("north", cluster)
    jobs = Witness(grid, cluster)
    id = jobs.submit("pause", count=6)
    until(lambda: "cannot be set up on node node1" in grid("site", "list").stdout)
    jobs.go()
    grid("wait", id)
    assert jobs.starts(id) == [1] * 6
