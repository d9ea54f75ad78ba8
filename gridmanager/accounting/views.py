"""The SQL views, which stay as documented whatever becomes of the tables.

PostgreSQL has them in the queue's own database. Nobody else can open the SQLite file while the manager runs,
so there they are added to a snapshot.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import sqlite3
from pathlib import Path
from typing import Any

from glidein.durable import replacing, sync
from gridmanager.accounting.tables import COUNTS, HOUR
from gridmanager.errors import UserError
from gridmanager.queue.queue import Queue

_DIGEST = "views"
_INVALID_JSONB = r"\\u0000|\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f].."
"""A NUL, or half a surrogate pair, in JSON. One of them would make PostgreSQL fail the whole query."""


class _Sqlite:
    def json(self, column: str) -> str:
        return column

    def string(self, column: str) -> str:
        return f"json_extract({column}, '$')"

    def text(self, column: str, name: str) -> str:
        return f"json_extract({column}, '$.{name}')"

    def number(self, column: str, name: str) -> str:
        kind = f"json_type({column}, '$.{name}')"
        return f"CASE WHEN {kind} IN ('integer', 'real') THEN {self.text(column, name)} END"

    def time(self, seconds: str) -> str:
        return f"datetime({seconds}, 'unixepoch')"


class _Postgresql(_Sqlite):
    def json(self, column: str) -> str:
        return rf"CAST(regexp_replace({column}, '{_INVALID_JSONB}', '\\ufffd', 'g') AS jsonb)"

    def string(self, column: str) -> str:
        return f"{self.json(column)} #>> '{{}}'"

    def text(self, column: str, name: str) -> str:
        return f"{self.json(column)} ->> '{name}'"

    def number(self, column: str, name: str) -> str:
        kind = f"jsonb_typeof({self.json(column)} -> '{name}')"
        return f"CASE WHEN {kind} = 'number' THEN CAST({self.text(column, name)} AS double precision) END"

    def time(self, seconds: str) -> str:
        return f"to_timestamp(CASE WHEN {seconds} BETWEEN 0 AND 1e11 THEN {seconds} END)"


def _definitions(sql: _Sqlite) -> dict[str, str]:
    def text(name: str) -> str:
        return f"coalesce({sql.text('j.ad', name)}, {sql.text('c.ad', name)})"

    def number(name: str) -> str:
        return f"coalesce({sql.number('j.ad', name)}, {sql.number('c.ad', name)})"

    batch = f"{sql.string('c.name')} AS name, {sql.text('c.ad', 'Owner')} AS owner, c.part_of"
    hours = ", ".join(
        f"{name}_seconds / {HOUR} AS {name}_hours" for name in ("core", "gpu", "cpu", "wait", "lost")
    )
    return {
        "grid_batches": f"""
            SELECT c.id AS batch, {batch}, {sql.time("c.submitted")} AS submitted,
                c.size, c.completed, c.failed, c.removed
            FROM clusters c WHERE c.id > 0""",
        "grid_jobs": f"""
            SELECT j.cluster AS batch, j.proc, {batch}, j.state, {text("AssignedSite")} AS site,
                {text("Cmd")} AS command, {text("Arguments")} AS arguments,
                {sql.time("c.submitted")} AS submitted, {sql.time(number("JobStartDate"))} AS started,
                {sql.time(number("CompletionDate"))} AS ended, {number("NumJobStarts")} AS starts,
                {number("ExitCode")} AS exit_code, {number("ExitSignal")} AS exit_signal,
                {number("RequestCpus")} AS cpus, {number("RemoteWallClockTime")} AS wall_seconds,
                {number("RemoteUserCpu")} + {number("RemoteSysCpu")} AS cpu_seconds,
                {number("MemoryUsage")} AS memory_mb, {text("HoldReason")} AS hold_reason,
                {sql.json("j.ad")} AS own_ad, {sql.json("c.ad")} AS batch_ad
            FROM (SELECT cluster, proc, state, ad FROM jobs
                UNION ALL SELECT cluster, proc, state, ad FROM history) j
            JOIN clusters c ON c.id = j.cluster WHERE c.id > 0""",
        "grid_events": f"""
            SELECT id, {sql.time("time")} AS time, cluster AS batch, proc, kind, {sql.json("data")} AS data
            FROM events WHERE cluster > 0""",
        "grid_usage": f"""
            SELECT {sql.time("hour")} AS hour, site, nullif(batch, 0) AS batch, name, owner,
                {", ".join(COUNTS)}, {hours}, (glidein_seconds - filled_seconds) / {HOUR} AS idle_hours
            FROM usage""",
    }


def publish(queue: Queue) -> None:
    """Make the views in PostgreSQL, but only if one has changed, as that waits for their readers."""
    views = _definitions(_Postgresql())
    if queue.recall(_DIGEST) != (digest := hashlib.sha256(repr(views).encode()).hexdigest()):
        with queue.store.database.transaction() as connection:
            driver: Any = connection.connection.driver_connection
            for name, query in views.items():
                driver.execute(f"CREATE OR REPLACE VIEW {name} AS {query}")
        queue.remember(_DIGEST, digest)


async def snapshot(queue: Queue, path: Path) -> None:
    """Copy an SQLite queue as it is at one moment. The file appears whole, and only its owner can read it."""
    queue.commit()
    try:
        with replacing(path) as draft:
            with contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as copy:
                copy.execute("PRAGMA locking_mode=EXCLUSIVE")
                copy.execute("PRAGMA synchronous=OFF")
                with queue.store.database.transaction() as connection:
                    source: Any = connection.connection.driver_connection
                    source.backup(copy)
                copy.execute("PRAGMA journal_mode=DELETE")
                for name, query in _definitions(_Sqlite()).items():
                    copy.execute(f"CREATE VIEW {name} AS {query}")
            await asyncio.to_thread(sync, draft)
    except (OSError, sqlite3.Error) as error:
        raise UserError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None
