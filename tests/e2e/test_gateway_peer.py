"""The gateways' contract at a second gridmanager, and what is particular to one."""

import secrets

import pytest

from tests.e2e.gateway_contract import *  # noqa: F403
from tests.e2e.gateway_contract import check_refresh, check_waiting
from tests.researcher import Researcher, until


@pytest.fixture(scope="module")
def gateway(peer):
    return peer


def test_requests_reach_the_other_manager_and_what_it_does_to_a_job_is_told(grid, gateway, jobs):
    removed = jobs.submit("pause", "request_cpus = 2\nrequest_memory = 30\nbatch_runtime = 600")
    late = jobs.submit("while :; do sleep 1; done", "batch_runtime = 2")
    forbidden = jobs.submit("", "batch_extra_submit_args = --exclusive")
    jobs.await_starts(removed)
    there = gateway.operator.job(id := grid.await_state(removed, "running")["GridJobId"])
    assert [there[name] for name in ("RequestCpus", "RequestMemory", "BatchRuntime")] == [2, 30, 600]
    gateway.operator.client.act("remove", [id], reason="maintenance")
    assert "was cancelled at far: removed (maintenance)" in grid.await_state(removed, "held")["HoldReason"]
    assert "reached its time limit at far" in grid.await_state(late, "held")["HoldReason"]
    assert "batch_options" in grid.await_state(forbidden, "held")["HoldReason"]


def test_jobs_that_wait_there_are_removed_held_and_edited(grid, jobs):
    check_waiting(grid, jobs)


def test_jobs_wait_at_the_other_managers_limit(grid, gateway, jobs):
    usual = gateway.service.settings
    gateway.service.configure(f"max_jobs = 1\n{usual}")
    try:
        id = jobs.submit("pause", count=2)

        def is_refused(ad):
            return ad["GridState"] == "held" or "takes no more jobs" in ad.get("GridMessage", "")

        until(lambda: any(map(is_refused, grid.jobs(id))), what="a refusal")
        jobs.go()
        grid("wait", id)
        assert jobs.starts(id) == [1, 1]
    finally:
        gateway.service.configure(usual)


def test_a_running_job_gets_a_fresh_token(grid, jobs):
    check_refresh(
        grid, jobs, "scitokens_file", "BEARER_TOKEN_FILE", lambda path: path.write_text(secrets.token_hex())
    )


def test_an_unlisted_gateway_takes_the_usual_proxy_and_jobs_wait_while_that_has_expired(gateway):
    holder = gateway.service.holders["alice"]
    with Researcher() as grid:
        grid.env |= gateway.env | {"X509_USER_PROXY": str(proxy := grid.root / "proxy")}
        resource = f"grid_resource = {gateway.target}"
        grid.write("job.sub", f"executable = /bin/true\n{resource}\nqueue")
        assert "cannot read the credential" in grid("submit", "job.sub", code=2).stderr

        holder.proxy().save(proxy)
        grid("wait", grid.submit("", resource))
        holder.proxy(-60, start=-7200).save(proxy)
        id = grid.submit("echo ran", resource)
        until(
            lambda: any("has expired" in site["Reason"] for site in grid.client.sites()), what="a complaint"
        )
        holder.proxy().save(proxy)
        grid("wait", id)
        assert grid.read(f"out.{id}.0") == "ran\n"
        until(lambda: not gateway.leftovers(), what="the gateway to drop our jobs")
