"""The gateways' contract at a real HTCondor schedd, and what is particular to one."""

import time

import pytest

from tests.e2e.gateway_contract import *  # noqa: F403
from tests.e2e.gateway_contract import check_refresh, check_waiting
from tests.researcher import until
from tests.testbeds.grid_security import ORGANISATION, Authority


@pytest.fixture(scope="module")
def gateway(schedd):
    return schedd


def test_requests_reach_the_schedd_and_what_it_does_to_a_job_is_told(grid, gateway, jobs):
    asks = "request_cpus = 2\nrequest_memory = 300\nbatch_extra_submit_args = +Colour=7"
    evicted, removed = jobs.submit('echo begun; pause; cat "$_CONDOR_JOB_AD"', asks), jobs.submit("pause")
    late = jobs.submit("while :; do sleep 1; done", "batch_runtime = 2")
    refused = {
        "HTCondor has no queues": "batch_queue = long",
        "cannot honour machine_count": "universe = parallel\nmachine_count = 2",
        "output is gridmanager's own": "batch_extra_submit_args = Output=x",
        "is not a submit command": "batch_extra_submit_args = -dry-run",
    }
    refused = {said: jobs.submit("", commands) for said, commands in refused.items()}
    for id, command in ((evicted, "condor_vacate_job"), (removed, "condor_rm")):
        jobs.await_starts(id)
        gateway.pool.run(command, grid.await_state(id, "running")["GridJobId"], user=True)
    jobs.await_starts(evicted, 2)
    assert "was cancelled at far" in grid.await_state(removed, "held")["HoldReason"]
    assert "reached its time limit at far" in grid.await_state(late, "held")["HoldReason"]
    for said, id in refused.items():
        assert said in grid.await_state(id, "held")["HoldReason"]

    # A new helper renews the lease, which is all that keeps an abandoned job at the schedd.
    grid.stop()
    soon = int(time.time()) + 86400
    gateway.pool.run("condor_qedit", "-constraint", "GridTag isnt undefined", "TimerRemove", soon, user=True)
    grid.client.status()
    until(lambda: max(map(int, gateway.ask("TimerRemove"))) > soon + 86400, what="a longer lease")

    jobs.go()
    grid("wait", evicted)
    assert {"RequestCpus = 2", "RequestMemory = 300", "Colour = 7"} <= set(
        grid.read(f"out.{evicted}.0").splitlines()
    )
    assert [event["kind"] for event in grid.client.events(f"{evicted}.0")].count("evicted") == 1
    assert (grid.job(evicted)["NumJobStarts"], grid.read(f"out.{evicted}.0").count("begun")) == (2, 1)


def test_jobs_that_wait_there_are_removed_held_and_edited(grid, jobs):
    check_waiting(grid, jobs)


def test_a_running_job_gets_a_fresh_proxy_and_a_token_is_refused(grid, jobs):
    with Authority() as authority:
        holder = authority.issue(f"{ORGANISATION}/CN=alice")
        check_refresh(grid, jobs, "x509userproxy", "X509_USER_PROXY", lambda path: holder.proxy().save(path))
    id = jobs.submit("", f"scitokens_file = {grid.write('token', 'opaque', 0o600)}")
    assert "cannot keep a job's scitokens_file fresh" in grid.await_state(id, "held")["HoldReason"]


def test_a_gateway_that_cannot_be_used_is_refused_and_not_saved(grid, gateway):
    pool, wrong = gateway.target.split()[-1], grid.write("wrong", "opaque", 0o600)
    for said, words in {
        "lists no schedd nobody": [f"condor nobody {pool}", *gateway.options],
        "does not take our credential": [gateway.target, "--credential", wrong],
        "cannot read the credential": [gateway.target, "--credential", "absent"],
        "grace must be a number of seconds, not 0": [gateway.target, "--set", "grace=0"],
        "has no setting 'colour'": [gateway.target, "--set", "colour=red"],
    }.items():
        assert said in grid("site", "add", "other", *words, code=None).stderr
    assert [site["Name"] for site in grid.client.sites()] == ["far", "local"]


def test_jobs_wait_at_the_schedds_limit(grid, gateway, jobs):
    """It comes last, because it leaves the limit in place."""
    with open(gateway.folder / "condor_config", "a") as config:
        config.write("MAX_JOBS_PER_OWNER = 1\n")
    gateway.pool.run("condor_reconfig", "-schedd", user=True)
    asking = ("condor_config_val", "-schedd", "MAX_JOBS_PER_OWNER")
    until(lambda: gateway.pool.run(*asking, user=True).stdout == "1\n", what="the new limit")
    id = jobs.submit("pause", count=2)
    until(
        lambda: any("takes no more jobs" in ad.get("GridMessage", "") for ad in grid.jobs(id)),
        what="a refusal",
    )
    jobs.go()
    grid("wait", id)
    assert jobs.starts(id) == [1, 1]
