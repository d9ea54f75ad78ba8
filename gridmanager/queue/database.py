"""The queue's database, SQLite or PostgreSQL: opened, brought to the present schema, and spoken to."""

from __future__ import annotations

import json
import os
import sqlite3
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Dialect, Executable, NullPool, Table, create_engine, inspect, text
from sqlalchemy.exc import DBAPIError

from gridmanager.errors import Damaged, StorageError, UserError
from gridmanager.queue import sqlitefile
from gridmanager.queue.schema import REVISION, metadata

if TYPE_CHECKING:
    from gridmanager.queue.postgresql import PostgresSession

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_VERSION_TABLE = "CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)"

Parameters = Mapping[str, Any]


class Prepared:
    """A statement that is compiled once and then goes straight to the driver, at a tenth of the cost.

    Values are not converted either way, so SQLite returns booleans as 0 and 1, and `in_` cannot be used.
    An insert or update sets the columns that its first parameters name.
    """

    def __init__(self, statement: Any) -> None:
        self._statement = statement
        self._compiled: dict[str, tuple[str, dict[str, Any]]] = {}

    def compile(self, dialect: Dialect, parameters: Parameters) -> tuple[str, dict[str, Any]]:
        """Its text, and the constants in it."""
        if dialect.name not in self._compiled:
            compiled = self._statement.compile(dialect=dialect, column_keys=list(parameters))
            constants = {name: value for name, value in compiled.params.items() if name not in parameters}
            self._compiled[dialect.name] = compiled.string, constants
        return self._compiled[dialect.name]


Statement = Executable | Prepared


class Database:
    """One connection, on which a read takes no transaction of its own."""

    def __init__(
        self,
        place: Path | PostgresSession | None,
        declared: bool = False,
        spool: Path | None = None,
        expected: bool = False,
    ) -> None:
        """With no place, the queue lives in memory. `declared` says that the extras' tables have all been
        imported, so that a new queue can be made without Alembic. A migration may write in `spool`.
        If a queue is `expected`, none is made, and one that is not whole raises Damaged."""
        self.path = place if isinstance(place, Path) else None
        self._descriptor: int | None = None
        """Of the file. To close any descriptor of it would end SQLite's lock, so this one stays open."""
        self.name = str(place or "the queue")
        self._session = None if place is None or isinstance(place, Path) else place
        self._driver: Any
        self._failure: type[Exception]
        if place is None or isinstance(place, Path):
            url, style, self._failure = "sqlite://", "named", sqlite3.Error
            if place and expected and not (place.exists() and place.stat().st_size):
                raise Damaged(f"{place} is {'empty' if place.exists() else 'missing'}, and it held a queue")
            self._descriptor = os.open(place, os.O_CREAT | os.O_RDWR, 0o600) if place else None
            with self._translating():
                self._driver = _open_sqlite(place)
        else:
            url, style, self._failure = "postgresql+psycopg://", "pyformat", place.connection.Error
            self._driver = place.connection
        # Both drivers commit each statement unless we send BEGIN, which makes migrations atomic too.
        engine = create_engine(
            url,
            creator=lambda: self._driver,
            poolclass=NullPool,
            pool_reset_on_return=None,
            paramstyle=style,
            hide_parameters=True,
        )
        self._dialect = engine.dialect
        with self._translating():
            self._connection = engine.connect()
            self._connection.begin()  # for good, so that neither SQLAlchemy nor Alembic ends one of ours
        try:
            with self._translating():
                if self.path and expected and (fault := sqlitefile.verify(self._driver)):
                    raise Damaged(f"{self.name} is damaged: {fault}")
            if self._migrate(declared, spool, expected) and not self._session:
                with self._translating():  # free pages still hold what the migration took out
                    self._driver.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
        except BaseException:
            self.close()
            raise

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """All that is done inside is durable when the block ends, or else undone. It must not await."""
        with self._translating():
            self._driver.execute("BEGIN")
            try:
                yield self._connection
                self._driver.commit()
            except BaseException:
                with suppress(self._failure):
                    self._driver.rollback()
                raise

    def run(self, statement: Statement, rows: Iterable[Parameters]) -> None:
        """Execute it for each row, inside a transaction."""
        if not (rows := list(rows)):
            return
        if not isinstance(statement, Prepared):
            self._connection.execute(statement, rows)
            return
        sql, constants = statement.compile(self._dialect, rows[0])
        if constants:
            rows = [{**constants, **row} for row in rows]
        if len(rows) == 1:
            self._driver.execute(sql, rows[0])
        else:
            self._driver.cursor().executemany(sql, rows)

    def rows(self, query: Statement, parameters: Parameters | None = None) -> Sequence[Any]:
        """Named tuples."""
        parameters = parameters or {}
        if not isinstance(query, Prepared):
            with self._translating():
                return self._connection.execute(query, parameters).all()
        sql, constants = query.compile(self._dialect, parameters)
        try:
            cursor = self._driver.execute(sql, {**constants, **parameters})
            if not (found := cursor.fetchall()):
                return ()
        except self._failure as error:
            raise self._translated(error) from error
        return list(map(_row_maker(*(column[0] for column in cursor.description)), found))

    def upsert(self, table: Table) -> Prepared:
        """A statement that inserts a whole row, or replaces the one with its primary key. Build it once."""
        statement = import_module(f"sqlalchemy.dialects.{self._dialect.name}").insert(table)
        key = list(table.primary_key)
        others = {c.name: statement.excluded[c.name] for c in table.c if not c.primary_key}
        return Prepared(
            statement.on_conflict_do_update(index_elements=key, set_=others)
            if others
            else statement.on_conflict_do_nothing()
        )

    @property
    def size(self) -> int:
        """Of an SQLite database, in bytes."""
        return int(
            self.rows(text("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))[0][0]
        )

    @contextmanager
    def frozen(self) -> Iterator[int]:
        """A descriptor of the SQLite file, which is whole and does not change during the block.

        Commits go on meanwhile, into the write-ahead log.
        """
        assert self._descriptor is not None
        with self._translating():
            (usual,) = self._driver.execute("PRAGMA wal_autocheckpoint").fetchone()
            self._driver.executescript("PRAGMA wal_checkpoint(RESTART); PRAGMA wal_autocheckpoint=0")
        try:
            yield self._descriptor
        finally:
            self._driver.execute(f"PRAGMA wal_autocheckpoint={usual}").close()

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._connection.invalidate()  # closes it with no rollback, which a lost one would refuse
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise self._translated(error.orig) from error
        except self._failure as error:
            raise self._translated(error) from error

    def _translated(self, error: BaseException | None) -> StorageError:
        if self._session:
            self._session.check()
        if sqlitefile.is_corruption(error):
            return Damaged(f"{self.name} is damaged: {error}")
        return StorageError(f"cannot use {self.name}: {str(error).splitlines()[0]}")

    def _migrate(self, declared: bool, spool: Path | None, expected: bool) -> bool:
        """Returns whether it upgraded an older queue."""
        with self.transaction() as connection:
            stamped = inspect(connection).has_table("alembic_version")
            found = connection.scalar(text("SELECT version_num FROM alembic_version")) if stamped else None
            if found == REVISION:
                return False
            if found and found > REVISION:
                raise UserError(f"{self.name} was written by a newer gridmanager; install that version")
            if expected and not stamped:
                raise Damaged(f"{self.name} is empty, and it held a queue")
            if declared and not stamped:
                metadata.create_all(connection, checkfirst=False)
                connection.execute(text(_VERSION_TABLE))
                connection.execute(text("INSERT INTO alembic_version VALUES (:new)"), {"new": REVISION})
                return False
            from alembic import command, config  # slow to import, and seldom needed

            alembic = config.Config(attributes={"connection": connection, "spool": spool})
            alembic.set_main_option(
                "script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%")
            )
            command.upgrade(alembic, "head")
        return stamped


@cache
def _row_maker(*names: str) -> Callable[[Any], Any]:
    return partial(tuple.__new__, namedtuple("Row", names, rename=True))


def _open_sqlite(path: Path | None) -> sqlite3.Connection:
    connection = sqlite3.connect(path or ":memory:", isolation_level=None)
    # With an exclusive lock the write-ahead log needs no shared memory, so it is safe on NFS and Lustre.
    try:
        for pragma in ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=FULL", "fullfsync=ON"):
            connection.execute(f"PRAGMA {pragma}")
    except sqlite3.Error:
        connection.close()
        raise
    connection.execute(f"PRAGMA journal_size_limit={64 << 20}")
    return connection
