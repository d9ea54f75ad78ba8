"""What one manager does for several users, with no network."""

import asyncio
from collections import Counter

import pytest

from gridmanager.home import Home
from gridmanager.intake.callers import Caller
from gridmanager.intake.transactions import Transactions
from gridmanager.jobs.events import Assign, Remove
from gridmanager.jobs.job import JobId
from gridmanager.manager import Manager
from gridmanager.queue.database import Database
from gridmanager.remote.access import sweep
from gridmanager.scheduling.shares import Turns

JOB = {"Cmd": "/bin/true", "TransferExecutable": False}


@pytest.fixture
async def manager(tmp_path):
    """Its users have no site, so their jobs stay idle."""
    (tmp_path / "config.toml").write_text("[remote]\nkeep_spools = 0\nusers.double.share = 2\n")
    manager = Manager(Home.at(tmp_path), Database(None))
    yield manager
    await manager.stop()


async def submit(manager, user, ads, key="key"):
    return await manager.submissions.submit(lambda _: ads, key, Caller.named(user, manager.config))


async def test_cores_are_given_out_in_proportion_to_the_shares(manager):
    for user, own in {"eager": {"JobPrio": 99}, "wide": {"RequestCpus": 4}, "double": {}}.items():
        await submit(manager, user, [JOB | own, *[{}] * 30])
    queue, given = manager.queue, Counter()
    turns = Turns(manager.broker.shares, queue.heads())
    for tag in range(26):
        job = queue.first_in_line(autocluster := turns.pop())
        queue.apply(job, Assign(site="nowhere", tag=str(tag)))
        given[job.text("Owner")] += 1
        turns.push(queue.first_in_line(autocluster), autocluster)
    assert given == {"eager": 8, "wide": 2, "double": 16}


async def test_submits_with_one_key_at_one_moment_queue_one_cluster_for_each_user(manager):
    receipts = await asyncio.gather(*(submit(manager, user, [JOB]) for user in "aabbab"))
    assert [receipt.cluster for receipt in receipts] == [1, 1, 2, 2, 1, 2]
    assert manager.queue.counters.owners == {"a": 1, "b": 1}


async def test_only_the_spools_of_finished_clusters_are_swept_away(manager):
    transactions = Transactions(
        manager.queue,
        manager.submissions,
        manager.spools,
        manager.home.spool / "transactions",
        lambda: manager.config,
        manager.tasks,
    )
    live, finished = [(await submit(manager, "a", [JOB], key)).cluster for key in ("live", "finished")]
    pending = transactions.begin(Caller.named("a", manager.config), "pending", None, None).cluster
    for cluster in (live, finished, pending):
        manager.spools.of("a", cluster).make_folder("data")
    manager.queue.apply(manager.queue.get(JobId(finished, 0)), Remove("done with"))
    for left in ({live, finished, pending}, {live, pending}):
        await sweep(manager, transactions)
        assert {cluster for _, cluster in manager.spools.of_remote_users()} == left
