"""The index of outputs: which run of which job wrote each file on this computer. It all blocks.

It is a database of its own in the spool, because stage-outs write and read it in threads.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import sqlite3
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gahp.store import Store
from gahp.trees import id_of
from gridmanager.attributes import PARAMETERS, SOFTWARE
from gridmanager.client.results import HASHED
from gridmanager.errors import UserError
from gridmanager.jobs.job import SNAPSHOT, Job, JobId
from gridmanager.jobs.study import COMMIT, study_of
from gridmanager.sandbox.provisional import fingerprint

log = logging.getLogger(__name__)

NAME = "outputs.sqlite"
STREAMS = {"Out": "/stdout", "Err": "/stderr"}
"""They stand for names in the sandbox, none of which begins with a slash."""

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, cluster, proc, study, succeeded, time, facts);
CREATE INDEX IF NOT EXISTS runs_of_job ON runs (cluster, proc);
CREATE TABLE IF NOT EXISTS files (run INTEGER, name, path, digest, size, mtime_ns, start, as_sent,
                                  PRIMARY KEY (run, name, path)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS files_at_path ON files (path, digest);
CREATE INDEX IF NOT EXISTS files_by_content ON files (digest) WHERE size > 0;
CREATE TABLE IF NOT EXISTS snapshots (cluster, id, PRIMARY KEY (cluster, id)) WITHOUT ROWID;
"""
_FILE = "name, path, digest, size, mtime_ns, start, as_sent"
_JOINED = "FROM files JOIN runs ON runs.id = files.run"
_FACTS = (SNAPSHOT, COMMIT, PARAMETERS, SOFTWARE, "AssignedSite")
_finding = threading.Lock()


class OutputFile(NamedTuple):
    name: str
    """In the sandbox."""
    path: str
    digest: str
    size: int
    mtime_ns: int
    start: int | None = None
    """If the job only added to the file: where its piece begins. `digest` and `size` are the piece's."""
    as_sent: bool = False
    """The job wrote what its snapshot had there already, and so nothing was written here."""

    @classmethod
    def at(cls, name: str, path: Path, start: int | None = None, size: int = 0) -> OutputFile | None:
        """As it is now. None if it is no file."""
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := path.lstat()).st_mode):
                size = status.st_size if start is None else size
                return cls(
                    name, str(path), digest_of(path, start or 0, size), size, status.st_mtime_ns, start
                )
        return None


class Run(NamedTuple):
    job: JobId
    study: int
    succeeded: bool
    time: float
    """When its outputs came home."""
    facts: Mapping[str, str]
    """Some of the job's attributes as they were then. A retry changes them."""


def digest_of(path: Path, start: int, size: int) -> str:
    """For a small file, its id in the store."""
    if size > HASHED:
        return fingerprint(path, start, size)
    with open(path, "rb", buffering=0) as file:
        return id_of(os.pread(file.fileno(), size, start))


class OutputIndex:
    def __init__(self, spool: Path) -> None:
        self._path = spool / NAME
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._noted: tuple[int, str] | None = None

    def add(self, job: Job, files: list[OutputFile], succeeded: bool, is_late: bool) -> Path | None:
        """Record a run, or if `is_late` more files of the last one. Returns a file to sync for that to last.

        The outputs are in place by now, so a failure here is only logged.
        """
        use, facts = (job.id.cluster, job.text(SNAPSHOT)), {name: job.text(name) for name in _FACTS}
        has_run = job.number("NumRetries") or job.number("NumJobStarts") > 1
        if not (files or has_run) and (use == self._noted or not use[1]):
            return None
        try:
            with self._open() as db:
                db.execute("INSERT OR IGNORE INTO snapshots VALUES (?, ?)", use)
                last = "SELECT max(id) FROM runs WHERE cluster = ? AND proc = ?"
                if not (run := is_late and db.execute(last, job.id).fetchone()[0]):
                    row = (*job.id, study_of(job.cluster), succeeded, time.time(), json.dumps(facts))
                    run = db.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?)", row).lastrowid
                rows = ((run, os.fsencode(name), os.fsencode(path), *rest) for name, path, *rest in files)
                db.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        except UserError as error:
            log.warning("the outputs of %s are not indexed: %s", job.id, error)
            return None
        self._noted = use
        return Path(f"{self._path}-wal")

    def last_runs(self, cluster: int, first: int, last: int, ending: str) -> dict[int, list[OutputFile]]:
        """For each of these jobs that has a run: those files of its last whose name or path ends so."""
        found: dict[int, list[OutputFile]] = {}
        query = f"""
            SELECT proc, {_FILE} FROM (SELECT proc, max(id) AS id FROM runs
                                       WHERE cluster = ?1 AND proc BETWEEN ?2 AND ?3 GROUP BY proc)
            LEFT JOIN files ON run = id AND (?4 = x'' OR ?4 IN (substr(name, -?5), substr(path, -?5)))"""
        suffix = os.fsencode(ending)
        for proc, *file in self._rows(query, cluster, first, last, suffix, len(suffix)):
            found.setdefault(proc, []).extend([_file(file)] if file[0] else ())
        return found

    def writers(self, path: str, most: int, digest: str | None = None) -> list[tuple[Run, OutputFile]]:
        """The latest runs that wrote there, or that wrote that content there."""
        if digest is None:
            return self._writers("path = ?", most, os.fsencode(path))
        return self._writers("path = ? AND digest = ?", most, os.fsencode(path), digest)

    def writers_of_content(self, digest: str, most: int) -> list[tuple[Run, OutputFile]]:
        """The same, at any path."""
        return self._writers("digest = ? AND size > 0 AND start IS NULL", most, digest)

    def is_of_another_point(self, job: Job, path: Path) -> bool:
        """Whether the file is as another job of the same study made it, in a run that succeeded."""
        query = f"""SELECT 1 {_JOINED} WHERE path = ? AND digest = ? AND size > 0 AND succeeded
                    AND NOT as_sent AND study = ? AND NOT (cluster = ? AND proc = ?) LIMIT 1"""
        with contextlib.suppress(UserError):
            if now := OutputFile.at("", path):
                return bool(self._rows(query, os.fsencode(path), now.digest, study_of(job.cluster), *job.id))
        return False

    def snapshots(self) -> set[str]:
        """Those with which the jobs in history have run."""
        return {id for (id,) in self._rows("SELECT DISTINCT id FROM snapshots")}

    def clusters(self) -> list[int]:
        return [id for (id,) in self._rows("SELECT DISTINCT cluster FROM snapshots")]

    def drop(self, clusters: Iterable[int]) -> None:
        for id in clusters:
            with self._open() as db:
                db.execute("DELETE FROM files WHERE run IN (SELECT id FROM runs WHERE cluster = ?)", [id])
                for table in ("runs", "snapshots"):
                    db.execute(f"DELETE FROM {table} WHERE cluster = ?", [id])

    def relocate(self, moved: Callable[[str], str]) -> None:
        """Rewrite its paths, and let go of it for the manager that starts next."""
        if self._path.exists():
            with self._open() as db:
                db.create_function("moved", 1, lambda path: os.fsencode(moved(os.fsdecode(path))))
                db.create_function("moved_text", 1, moved)
                db.execute("UPDATE OR REPLACE files SET path = moved(path) WHERE path != moved(path)")
                db.execute("UPDATE runs SET facts = moved_text(facts) WHERE facts != moved_text(facts)")
            db.close()
            self._connection = None

    def _writers(self, where: str, most: int, *values: object) -> list[tuple[Run, OutputFile]]:
        query = f"SELECT cluster, proc, study, succeeded, time, facts, {_FILE} {_JOINED} WHERE {where}"
        return [
            (Run(JobId(cluster, proc), study, bool(succeeded), when, json.loads(facts)), _file(file))
            for cluster, proc, study, succeeded, when, facts, *file in self._rows(
                f"{query} ORDER BY run DESC LIMIT ?", *values, most
            )
        ]

    def _rows(self, query: str, *values: object) -> list[Any]:
        if not self._path.exists():
            return []
        with self._open() as db:
            return db.execute(query, values).fetchall()

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        """One transaction. Raises UserError."""
        with self._lock:
            try:
                self._connection = self._connection or self._connect()
                with self._connection:
                    yield self._connection
            except (sqlite3.Error, OSError) as error:
                raise UserError(
                    f"cannot use {self._path}: {error}; if it is damaged, stop the manager and delete it"
                ) from None

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.touch(0o600)
        with contextlib.ExitStack() as on_failure:
            connection = sqlite3.connect(self._path, timeout=0, check_same_thread=False)
            on_failure.callback(connection.close)
            connection.executescript(_SCHEMA)
            on_failure.pop_all()
        return connection


_index_in = functools.lru_cache(maxsize=16)(OutputIndex)


def index_of(store: Store) -> OutputIndex:
    """That of the manager which has this store."""
    with _finding:
        return _index_in(store.folder.parent / "spool")


def _file(row: list[Any]) -> OutputFile:
    return OutputFile(os.fsdecode(row[0]), os.fsdecode(row[1]), *row[2:])
