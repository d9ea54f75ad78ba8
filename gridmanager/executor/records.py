"""What a named executor keeps for its later programs: each task's job, and its value if it succeeded."""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_SCHEMA = """
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS tasks (key TEXT PRIMARY KEY, submit TEXT, proc INTEGER, value TEXT);
CREATE INDEX IF NOT EXISTS tasks_by_job ON tasks (submit, proc);
CREATE TABLE IF NOT EXISTS submits (submit TEXT PRIMARY KEY, cluster INTEGER UNIQUE);
CREATE TABLE IF NOT EXISTS feed (id INTEGER PRIMARY KEY, after INTEGER NOT NULL);
CREATE TEMP TABLE calls (digest TEXT PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID;
"""
_OF_A_JOB = "submit = (SELECT submit FROM submits WHERE cluster = ?) AND proc = ? AND value IS NULL"
_RECORDS = "SELECT key, cluster || '.' || proc, value, tasks.rowid FROM tasks JOIN submits USING (submit)"


class Record(NamedTuple):
    key: str
    job: str
    value: str | None
    """None while its job has not ended."""
    place: int


class Records:
    """A task is written down before its submit, so a program that is killed leaves none unknown."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, timeout=60, check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._turn = threading.Lock()

    def key_for(self, digest: str) -> str:
        """Equal calls are different tasks, which a later program gets back in the same order."""
        statement = (
            "INSERT INTO calls VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
        )
        return f"{digest}-{self._run(statement, [digest])[0][0]}"

    def find(self, key: str) -> Record | None:
        return next(
            map(Record._make, self._run(f"{_RECORDS} WHERE key = ? AND cluster NOT NULL", [key])), None
        )

    def key_of(self, job: str) -> str | None:
        rows = self._run(f"SELECT key FROM tasks WHERE {_OF_A_JOB}", [*map(int, job.split("."))])
        return next((key for (key,) in rows), None)

    def all(self) -> Iterator[Record]:
        """In the order of their submits."""
        page, after = (
            f"{_RECORDS} WHERE tasks.rowid > ? AND cluster NOT NULL ORDER BY tasks.rowid LIMIT 1000",
            0,
        )
        while records := list(map(Record._make, self._run(page, [after]))):
            yield from records
            after = records[-1].place

    def begin(self, submit: str, keys: Sequence[str]) -> None:
        with self._turn, self._database as database:
            database.execute("INSERT INTO submits VALUES (?, NULL)", [submit])
            rows = ((key, submit, proc) for proc, key in enumerate(keys))
            database.executemany("INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, NULL)", rows)

    def queued(self, submit: str, cluster: int) -> None:
        """A queue that was restored from a backup may give an id again."""
        self._run("UPDATE OR REPLACE submits SET cluster = ? WHERE submit = ?", [cluster, submit])

    def in_doubt(self) -> list[str]:
        return [submit for (submit,) in self._run("SELECT submit FROM submits WHERE cluster IS NULL")]

    def after(self) -> int | None:
        """The last event that has been taken into account."""
        return next((after for (after,) in self._run("SELECT after FROM feed")), None)

    def ended(self, values: Mapping[str, str | None], after: int) -> None:
        """By job. A task with no value has not succeeded, and runs again when it is next asked for."""
        rows = [(value, *map(int, job.split("."))) for job, value in values.items()]
        with self._turn, self._database as database:
            database.executemany(
                f"UPDATE tasks SET value = ? WHERE {_OF_A_JOB}", (row for row in rows if row[0])
            )
            database.executemany(
                f"DELETE FROM tasks WHERE {_OF_A_JOB}", (row[1:] for row in rows if not row[0])
            )
            database.execute("INSERT OR REPLACE INTO feed VALUES (1, ?)", [after])

    def keep_only(self, live: Iterable[str]) -> None:
        """Of the tasks that have not ended, forget those whose jobs are not among these."""
        kept = set(live)
        rows = self._run(f"{_RECORDS} WHERE value IS NULL")
        with self._turn, self._database as database:
            database.executemany(
                "DELETE FROM tasks WHERE key = ?", (row[:1] for row in rows if row[1] not in kept)
            )

    def _run(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        with self._turn, self._database as database:
            return database.execute(statement, values).fetchall()
