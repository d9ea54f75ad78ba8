import asyncio
import re
import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import Column, MetaData, Table, Text, func, select, text

import gridmanager.daemon.serve  # noqa: F401 (for the tables of the extras)
from gridmanager.client import ApiError, Client
from gridmanager.errors import StorageError, UserError
from gridmanager.jobs.events import Hold, Remove
from gridmanager.jobs.job import JobId, State
from gridmanager.queue import schema
from gridmanager.queue.database import Database
from gridmanager.queue.queue import AT_ONCE, Queue

AD = {"Cmd": "/bin/true", "Iwd": "/", "JobStatus": 5}
IDLE = AD | {"JobStatus": 1}
START = JobId(0, -1)


def stored(queue):
    return queue.store.database.rows(select(func.count()).select_from(schema.jobs))[0][0]


async def test_a_large_submit_is_hidden_until_it_is_whole_and_leaves_no_trace_if_it_fails(place):
    def differences(then):
        yield from [{}] * (2 * AT_ONCE + 1)
        then()

    def refuse():
        raise UserError("the last job is wrong")

    queue = place.queue()
    with pytest.raises(UserError):
        await queue.submit(1, "token", IDLE, differences(refuse))
    assert (stored(queue), queue.store.last_event(), queue.store.submitted_as("token")) == (0, 0, None)

    large = [queue.submit(1, "token", IDLE | {"Colour": 1}, differences(bool)) for _ in range(2)]
    both = asyncio.gather(*large)
    await asyncio.sleep(0)
    queue.add(2, "small", IDLE, [{}] * 20)
    (autocluster,) = queue.counters.autoclusters
    assert stored(queue) == AT_ONCE + 20 and queue.get(JobId(1, 0)) is None
    assert queue.first_in_line(autocluster).id == queue.store.page(False, START, 1)[0].id == (2, 0)
    queue.ask_about(["Colour"])
    assert await both == [(1, 2 * AT_ONCE + 1)] * 2
    assert sorted(queue.counters.autoclusters.values()) == [20, 2 * AT_ONCE + 1]
    assert [row.cluster for row in queue.store.events_after(0, 9)] == [2, 1]

    def die():
        queue.store.database.close()
        queue.store.purge = lambda *_: None
        raise UserError("killed")

    counted = queue.counters.autoclusters
    with pytest.raises(UserError):
        await queue.submit(3, "cut short", IDLE, differences(die))
    queue = place.queue()
    assert (queue.counters.autoclusters, stored(queue)) == (counted, counted.total())


async def test_jobs_keep_only_their_differences_and_finished_ones_move_to_history(place):
    queue, odd = place.queue(), "b\0\udc80é%"
    queue.add(1, "token", AD | {"JobBatchName": odd}, [{}, {"Arguments": odd}])
    queue.apply(queue.get(JobId(1, 0)), Remove(odd))
    queue.commit()
    queue = place.queue()
    (live,), (finished,) = (queue.store.page(over, START, 10) for over in (False, True))
    assert (live.own, live.text("Cmd"), finished.state) == ({"Arguments": odd}, "/bin/true", State.REMOVED)
    assert (queue.counters.total, queue.store.clusters_named(odd)) == ({State.HELD: 1}, [1])


async def test_one_moment_shares_a_commit_and_one_that_failed_is_repeated_with_one_effect(place):
    queue = place.queue()
    database, commits, write = queue.store.database, [], queue.store.write
    queue.store.write = lambda changes: (write(changes), commits.append(changes))
    await asyncio.gather(*(queue.submit(queue.reserve(), f"t{n}", IDLE, [{}]) for n in range(30)))
    assert (len(commits), queue.counters.total) == (1, {State.IDLE: 30})

    notes = Table("notes", MetaData(), Column("job", Text, primary_key=True), Column("state", Text))
    note = database.upsert(notes)
    queue.recorders.append(lambda change: queue.write(note, {"job": "1.0", "state": str(change.after.state)}))
    queue.apply(queue.apply(queue.get(JobId(1, 0)), Hold("why")), Remove("why"))
    queue.stage(31, "staged", IDLE, [{}])
    with pytest.raises(StorageError, match="notes"):  # the table is missing, and its rows are written last
        await queue.submit(32, "refused", IDLE, [{}])
    assert (queue.store.get(JobId(1, 0)).state, stored(queue), len(commits)) == (State.IDLE, 30, 1)
    with database.transaction() as connection:
        notes.create(connection)
    await queue.durable()
    queue.commit()
    assert [row.kind for row in queue.store.story(JobId(1, 0))] == ["held", "removed"]
    assert database.rows(select(notes)) == [("1.0", "removed")]
    assert [queue.store.submitted_as(token) for token in ("staged", "refused")] == [(31, 1), None]
    assert queue.failure is None


async def test_changes_wait_while_the_disk_is_full():
    queue = Queue(Database(None))
    queue.add(1, "token", IDLE, [{}])
    queue.store.database.rows(text("PRAGMA max_page_count = 1"))
    queue.apply(queue.get(JobId(1, 0)), Hold("long " * 9000))
    with pytest.raises(StorageError, match="full"):
        queue.commit()
    assert queue.store.get(JobId(1, 0)).state is State.IDLE
    queue.store.database.rows(text("PRAGMA max_page_count = 100000"))
    queue.commit()
    assert [row.kind for row in queue.store.story(JobId(1, 0))] == ["held"]


async def test_a_failure_lasts_until_something_can_be_written():
    queue = Queue(Database(None))
    queue.store.database.run(text("PRAGMA query_only = ON"), [{}])
    with pytest.raises(StorageError):
        queue.add(1, "token", IDLE, [{}])
    with pytest.raises(StorageError):
        queue.commit()
    assert queue.failure
    queue.store.database.run(text("PRAGMA query_only = OFF"), [{}])
    queue.commit()
    assert (queue.failure, queue.store.submitted_as("token")) == (None, None)


def test_a_repeated_submit_is_harmless_and_a_manager_makes_the_same_tables_as_the_migrations(grid):
    client = Client(grid.home)
    grid("daemon", "start")
    done, forgotten = (client.connection.call("POST", "transactions")["transaction"] for _ in range(2))
    lines = grid.write("ads", '{"Cmd": "/bin/true", "Iwd": "/", "JobStatus": 5}\n{}\n')

    def commit(token):
        with lines.open("rb") as file:
            return client.connection.call("PUT", f"transactions/{token}", file=file)

    first = commit(done)
    assert commit(done) == first
    grid.kill_manager()
    grid("daemon", "start")
    assert commit(done) == first
    with pytest.raises(ApiError, match="nothing was queued"):
        commit(forgotten)
    with pytest.raises(ApiError, match="ProcId"):
        client.submit(lambda cluster: [AD, {}, {"ProcId": 7}])
    assert len(grid.jobs()) == 2
    grid.stop()
    Database(migrated := grid.root / "migrated").close()
    assert structure(grid.client.home.database) == structure(migrated), "is a table imported too late?"


def structure(path):
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT sql FROM sqlite_master WHERE tbl_name != 'alembic_version'")
        return {" ".join(re.findall(r"\w+|\S", sql)) for (sql,) in rows if sql}


def test_the_migrations_give_exactly_the_schema(place):
    with place.database().transaction() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


def test_a_newer_schema_is_refused(place):
    with place.database().transaction() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(UserError, match="newer gridmanager"):
        place.database()
