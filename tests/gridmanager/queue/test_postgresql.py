"""What only PostgreSQL has: the lock, and the move. All against the real server."""

import pytest
from sqlalchemy import delete, select, text

import gridmanager.daemon.serve  # noqa: F401 (for the tables of the extras)
from gridmanager.config import Config
from gridmanager.config.database import DatabaseConfig
from gridmanager.errors import StorageError, UserError
from gridmanager.jobs.events import Hold, Remove
from gridmanager.jobs.job import JobId, State
from gridmanager.queue import schema
from gridmanager.queue.database import Database
from gridmanager.queue.move import move
from gridmanager.queue.postgresql import Holder, PostgresSession
from gridmanager.queue.queue import Queue
from tests.researcher import until

AD = {"Cmd": "/bin/true", "Iwd": "/"}


async def test_a_holder_that_fell_silent_is_replaced_and_can_commit_no_more(in_postgresql):
    first = in_postgresql.queue()
    first.add(1, "token", AD, [{}])
    patient, eager = (
        PostgresSession(DatabaseConfig.read({"url": in_postgresql.where, "takeover": t})) for t in (999, 1)
    )
    assert patient.take() == Holder.this()
    patient.close()
    with pytest.raises(StorageError), first.store.database.transaction() as connection:
        connection.execute(delete(schema.jobs))
        until(lambda: eager.take() is None)
    first.apply(first.first_in_line(*first.counters.autoclusters), Hold("late"))
    with pytest.raises(StorageError):
        first.commit()
    second = Queue(Database(eager))
    assert second.get(JobId(1, 0)).state is State.IDLE
    second.store.database.close()


async def test_a_move_takes_every_table_and_goes_on_with_its_numbers(in_sqlite, in_postgresql):
    old, target = in_sqlite.queue(), in_postgresql.database()
    source = old.store.database
    old.add(1, "token", AD | {"JobBatchName": "\\N\t\0é"}, [{}, {"PeriodicHold": True}, {}])
    old.apply(old.apply(old.get(JobId(1, 0)), Hold("why")), Remove("why"))
    old.write(delete(schema.events).where(schema.events.c.id == 3))
    samples = {int: 7, float: 0.1, str: "é\n", bool: True, bytes: b"\0\xff"}
    for table in schema.metadata.sorted_tables:
        if table not in vars(schema).values():
            old.write(table.insert(), {column.name: samples[column.type.python_type] for column in table.c})
    old.write(text("CREATE TABLE extra (share DOUBLE PRECISION, note TEXT)"))
    old.write(text("INSERT INTO extra VALUES (0.1, :note)"), {"note": "a\0b"})
    old.commit()
    with pytest.raises(UserError, match="not the queue's: extra"):
        move(source, target)
    with target.transaction() as connection:
        connection.execute(text("CREATE TABLE extra (share DOUBLE PRECISION, note TEXT)"))
    with pytest.raises(UserError, match="NUL"):
        move(source, target)
    assert not target.rows(select(schema.clusters))
    old.write(text("UPDATE extra SET note = 'a\tb\\'"))
    old.commit()
    counts = move(source, target)
    assert (counts["jobs"], counts["history"], counts["extra"], counts["dag_plans"]) == (2, 1, 1, 1)
    assert move(source, target) == counts  # as after a crash just before the file was renamed
    new = in_postgresql.queue()
    assert (new.id, new.counters.autoclusters, new.store.tallies()) == (
        old.id,
        old.counters.autoclusters,
        old.store.tallies(),
    )
    new.add(2, "next", AD, [{}])
    assert new.store.last_event() == 4
    with pytest.raises(UserError, match="another queue"):
        move(source, new.store.database)


@pytest.mark.parametrize(
    "setting",
    [
        'database = "postgresql://grid:hunter2@{at}/x"',
        'database.url = "mysql://grid:hunter2@{at}/x"',
        'database.url = "postgresql://grid:a@hunter2@{at}/x"',
        'database.url = "postgresql://grid:hunter2/a@{at}/x"',
        'database.url = "postgresql://grid:hunter2%zz@{at}/x"',
        'database.url = "postgresql://grid:hunter2@[{at}/x"',
        'database.url = "postgresql://grid:hunter2@{at}/postgres"',
        'Database.URL = " POSTGRES://grid@{at}/postgres?password=hunter2"',
    ],
)
def test_no_error_shows_the_password(postgres, tmp_path, setting):
    (path := tmp_path / "config.toml").write_text(setting.format(at=f"127.0.0.1:{postgres.port}"))
    with pytest.raises(UserError) as refusal:
        config = Config.read(path)
        assert "hunter2" not in repr(config)
        PostgresSession(config.database)
    assert "hunter2" not in str(refusal.value)
