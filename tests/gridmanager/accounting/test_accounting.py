"""Usage, retention and the views, on both databases, with a clock that the test sets."""

import asyncio
import itertools
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from sqlalchemy import func, insert, select, text

from glidein.status import Cause
from gridmanager.accounting import retention, views
from gridmanager.accounting.recorder import UsageRecorder
from gridmanager.accounting.report import report
from gridmanager.api.waits import Wait
from gridmanager.config.accounting import HistoryConfig
from gridmanager.home import Home
from gridmanager.intake.callers import Caller
from gridmanager.jobs import events as e
from gridmanager.jobs.job import JobId
from gridmanager.manager import Manager
from gridmanager.queue import schema
from gridmanager.queue.database import Database
from gridmanager.queue.eventlog import CURSOR
from gridmanager.queue.selection import Selection
from gridmanager.workflows.tables import dags

HOUR = 3600
START = 500_000 * HOUR
AD = {"Cmd": "/bin/fit", "Iwd": "/", "Owner": "me", "QDate": START, "EnteredCurrentStatus": START}


class World:
    def __init__(self, place):
        self._place, self._tags, self.now = place, itertools.count(), START
        self.restart()

    def restart(self):
        self.queue = self._place.queue()
        self.queue.clock = lambda: self.now
        self.ledger = UsageRecorder(self.queue, lambda name: name == "g1")

    def add(self, id, count=1, **ad):
        self.queue.add(id, f"key{id}", AD | ad, [{}] * count)

    def apply(self, id, make, proc=0):
        job = self.queue.get(JobId(id, proc))
        self.queue.apply(job, make(job.attempt and job.attempt.tag))

    def start(self, id, site="north", proc=0):
        self.apply(id, lambda _: e.Assign(site, str(next(self._tags))), proc)
        self.apply(id, lambda tag: e.Running(tag, runs=1), proc)

    def finish(self, id, proc=0, **result):
        self.apply(id, lambda tag: e.Finished(tag, runs=1, result={"exit_code": 0, **result}), proc)
        self.apply(id, e.Collected, proc)

    def run(self, id, count=1, **ad):
        self.add(id, count, **ad)
        for proc in range(count):
            self.start(id, proc=proc)
            self.finish(id, proc, wall=36)

    async def usage(self, *by, **more):
        rows = (await report(self.queue, self.ledger, by, **more))["rows"]
        return [{name: value for name, value in row.items() if value} for row in rows]

    def count(self, table):
        return self.queue.store.database.rows(select(func.count()).select_from(table))[0][0]


async def test_each_kind_of_time_is_counted_once_and_in_its_own_hour(place):
    world = World(place)
    world.add(-1, RequestCpus=4, MinHosts=2)
    world.add(1, RequestCpus=2, RequestGPUs=1)
    world.add(2, GridUser="alice", RequestCpus="/Expr(1 + 2)/")
    world.start(-1)
    world.now += HOUR / 2
    world.start(1, "north/g1/a")
    world.start(2, "lab/lab/b")
    world.now += HOUR
    world.apply(1, lambda tag: e.Gone(tag, runs=1, cause=Cause.EVICTED))
    assert [row["core_hours"] for row in await world.usage("site")] == [3, 2]  # one is still running
    world.restart()
    world.apply(2, lambda _: e.Remove("enough"))
    world.apply(2, lambda tag: e.Gone(tag, runs=1, cause=Cause.REVOKED))
    world.now += HOUR / 2
    assert world.ledger.totals()["north"]["core_seconds"] == 2 * HOUR
    world.start(1, "north/g1/a")
    ended = world.now + HOUR
    world.now += 9 * HOUR  # the manager hears of both ends long afterwards
    world.finish(1, wall=HOUR, ended=ended, user_cpu=5000, system_cpu=400)
    world.finish(-1, wall=3 * HOUR, ended=ended)
    alices = {"starts": 1, "core_hours": 3, "wait_hours": 0.5}
    counts = {"starts": 2, "completed": 1, "evictions": 1}
    hours = {"core_hours": 4, "gpu_hours": 2, "cpu_hours": 1.5, "wait_hours": 1, "lost_hours": 2}
    assert await world.usage("site") == [
        {"site": "lab", **alices},
        {"site": "north", **counts, **hours, "idle_hours": 24 - 4},
    ]
    assert [row.get("core_hours") for row in await world.usage("hour")][:3] == [2.5, 2.5, 2]
    assert (await world.usage(since=START + HOUR + 1, until=START + 2 * HOUR))[0]["core_hours"] == 2.5
    assert await world.usage("user", remote_user="alice") == [{"user": "alice", **alices}]
    assert world.ledger.totals()["north"]["core_seconds"] == 4 * HOUR

    world.add(3)
    world.start(3, "liar")
    world.finish(3, wall=1e14, user_cpu=float("nan"), ended=1 << 60)
    assert (await world.usage("site"))[1]["core_hours"] < 0.02


@pytest.mark.parametrize("turns", range(1, 5))
async def test_a_run_that_ends_during_a_long_report_is_counted_once(place, monkeypatch, turns):
    monkeypatch.setattr("gridmanager.accounting.report._AT_ONCE", 1)
    world = World(place)
    world.add(1)
    world.start(1)
    world.now += 3 * HOUR
    for id in range(2, 7):
        world.run(id)
        world.now += HOUR
    reading = asyncio.create_task(world.usage("batch"))
    for _ in range(turns):
        await asyncio.sleep(0)
    assert not reading.done()
    world.finish(1, wall=8 * HOUR)
    assert (await reading)[0]["core_hours"] == 8


async def test_a_batch_is_kept_while_a_wait_has_yet_to_tell_of_it(tmp_path):
    manager = Manager(Home.at(tmp_path), Database(None))
    world = World(SimpleNamespace(queue=lambda: manager.queue))

    async def kept():
        await retention.forget(world.queue, world.now + HOUR, manager.is_awaited)
        return [tally.cluster for tally in world.queue.store.tallies(range(9))]

    def fail(id):
        world.add(id, GridSite="(test)")
        world.start(id, "(test)")
        world.finish(id, exit_code=1)
        world.queue.commit()

    for id in (1, 2, 3):
        fail(id)
    with Wait(manager, Selection(frozenset({1}), frozenset({JobId(2, 0)})), Caller.operator()) as wait:
        assert await kept() == [1, 2]
        assert wait.outcome()["counts"] == {"failed": 2}
    with Wait(manager, Selection(), Caller.operator()):
        fail(4)
        assert await kept() == [2, 4]
    assert await kept() == []
    await manager.stop()


async def test_old_batches_are_forgotten_but_not_their_usage_their_keys_or_a_dags_nodes(place, monkeypatch):
    monkeypatch.setattr(retention, "AT_ONCE", 2)
    world = World(place)
    queue, store = world.queue, world.queue.store
    world.add(1, JobBatchName="dag", GridSite="(dag)")
    queue.write(insert(dags), {"id": 1, "live": True, "summary": ""})
    world.start(1, "(dag)")
    world.run(2, DAGManJobId=1)
    world.run(3, UserLog="/log")
    world.run(4, 3)
    world.run(5, 5, GridUser="alice")
    world.now += 10 * HOUR
    world.apply(4, lambda _: e.Retry("again"))
    world.start(4)
    world.finish(4)
    usage, reader = await world.usage("batch"), store.last_event()
    assert [(row["batch"], row["name"]) for row in usage] == [(1, "dag"), (3, "fit"), (4, "fit"), (5, "fit")]

    await retention.forget(queue, world.now - HOUR)
    assert [tally.cluster for tally in store.tallies(range(9))] == [1, 2, 3, 4]
    assert world.count(schema.history) == 1 + 1 + 3 and not store.story(JobId(5, 4))
    assert [(row.kind, row.cluster) for row in store.events_after(reader, 9)] == [("forgotten", 5)]

    world.finish(1)
    queue.remember(CURSOR, store.last_event())
    world.now += 10 * HOUR
    await retention.forget(queue, world.now - HOUR)
    world.restart()
    assert [world.count(table) for table in (schema.clusters, schema.history, dags)] == [0, 0, 0]
    assert world.count(schema.events) == 4
    assert await world.usage("batch") == usage
    assert world.queue.reserve() == 6 and world.queue.store.cluster(5).remote_user == "alice"
    assert await world.queue.submit(6, "key5", AD, [{}]) == (5, 5)


async def test_the_views_bear_any_text(place, tmp_path):
    world = World(place)
    world.run(1, 2, JobBatchName="fit 🙂", RequestCpus=2)
    world.add(2, JobBatchName="a\0\udc80", RequestCpus="many", JobStartDate=1e300)
    world.queue.commit()
    queries = [
        "SELECT name, owner, site, state, cpus, wall_seconds, exit_code FROM grid_jobs WHERE batch = 1",
        "SELECT count(name), count(cpus), count(started), count(batch_ad) FROM grid_jobs WHERE batch = 2",
        "SELECT name, sum(completed), sum(core_hours) FROM grid_usage GROUP BY name",
        "SELECT size, completed, substr(CAST(submitted AS text), 1, 7) FROM grid_batches WHERE batch = 1",
        "SELECT count(data) FROM grid_events WHERE kind = 'exited'",
    ]
    if isinstance(place.where, str):
        views.publish(world.queue)
        found = [list(map(tuple, world.queue.store.database.rows(text(query)))) for query in queries]
    else:
        await views.snapshot(world.queue, tmp_path / "copy")
        with closing(sqlite3.connect(tmp_path / "copy")) as copy:
            found = [copy.execute(query).fetchall() for query in queries]
    assert found[0] == [("fit 🙂", "me", "north", "completed", 2, 36, 0)] * 2
    assert found[1:] == [[(1, 0, 0, 1)], [("fit 🙂", 2, 0.04)], [(2, 2, "2027-01")], [(2,)]]


@pytest.mark.parametrize("keep", [90, "90", "90m0", "59m", True])
def test_a_doubtful_retention_is_refused(keep):
    with pytest.raises(ValueError, match="keep: must be"):
        HistoryConfig.read({"keep": keep})
