"""Logs of what jobs have written on this computer, so that the jobs which come after them can be given it."""

from __future__ import annotations

import json
import os
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gridmanager.jobs.job import Job
from gridmanager.sandbox.provisional import fingerprint

ATTRIBUTE = "DAGWriteLog"
SUFFIX = ".written"
ANYONE = ""
"""In a DAG's log, the writer of the sources that the user has mended. Later nodes take those as they are."""

Period = tuple[float, float]
"""When a job could write anywhere, by the clock of the files."""


class Piece(NamedTuple):
    """The lines that a job added to an input, and so to its file at home, which others may add to as well."""

    base: str
    """The id of the input's content in the store."""
    offset: int
    size: int
    fingerprint: str


class Written(NamedTuple):
    """A file or folder as it was when it came home."""

    path: str
    """Where it is, which need not be where it was meant to be."""
    size: int | None
    """None for a folder."""
    mtime_ns: int
    time: float
    latest_ns: int
    """A file with a later mtime, where this was meant to be, is somebody's later work."""
    fingerprint: str
    piece: Piece | None
    kept: str = ""
    """The reference of an intermediate file or folder, which did not come home."""

    @classmethod
    def of(cls, meant: str, path: str, piece: Piece | None) -> Written | None:
        try:
            status, now = os.stat(path), time.time_ns()
            there = status if path == meant or not os.path.exists(meant) else os.stat(meant)
            ends = fingerprint(Path(path)) if stat.S_ISREG(status.st_mode) else ""
        except OSError:
            return None
        size = None if stat.S_ISDIR(status.st_mode) else status.st_size
        return cls(path, size, status.st_mtime_ns, now / 1e9, max(now, there.st_mtime_ns), ends, piece)

    def is_still(self, status: os.stat_result) -> bool:
        return (status.st_size, status.st_mtime_ns) == (self.size, self.mtime_ns)


def as_they_are(placed: Mapping[Any, Any], pieces: Mapping[Path, Piece] | None = None) -> dict[str, Written]:
    """`placed` has the path that each output got, by the one that it was meant for."""
    found = (
        (str(meant), Written.of(str(meant), str(got), (pieces or {}).get(got)))
        for meant, got in placed.items()
    )
    return {meant: written for meant, written in found if written}


def dag_log(spool: Path, id: int) -> Path:
    """It outlasts the DAG's folder, for the DAG around it or for `grid retry --same-files`."""
    return spool / "dags" / f"{id}{SUFFIX}"


def note_outputs(
    job: Job, placed: Mapping[Path, Path], pieces: Mapping[Path, Piece], known: Mapping[str, Written]
) -> None:
    """After the stage-out of a DAG's node. `known` are further outputs, which need no look."""
    if (placed or known) and (path := job.text(ATTRIBUTE)).endswith(SUFFIX) and not job.cluster.remote_user:
        WriteLog(Path(path)).add(job.text("DAGNodeName"), {**known, **as_they_are(placed, pieces)})


class Writes:
    """Who wrote what, in order."""

    def __init__(self) -> None:
        self.outputs: defaultdict[str, list[tuple[str, Written]]] = defaultdict(list)
        """The writers and their outputs, by the real path that those were meant for."""
        self.below: defaultdict[str, set[str]] = defaultdict(set)
        """Those paths, by each folder above them."""
        self.periods: list[tuple[str, float, float]] = []
        self.has_kept = False

    def note(self, writer: str, outputs: Mapping[str, Written], periods: Iterable[Period] = ()) -> None:
        for meant, written in outputs.items():
            last = self.outputs[meant][-1][1] if writer == ANYONE and meant in self.outputs else None
            if last and last.kept and written.mtime_ns <= last.latest_ns:
                continue  # an old file at home mends nothing
            folder = "" if meant in self.outputs else meant
            self.has_kept |= bool(written.kept)
            self.outputs[meant].append((writer, written))
            while folder := folder.rpartition("/")[0]:
                self.below[folder].add(meant)
        self.periods += ((writer, start, end) for start, end in periods)

    def latest(self) -> dict[str, Written]:
        """Each as a whole, with all that was added to it."""
        return {meant: writers[-1][1]._replace(piece=None) for meant, writers in self.outputs.items()}


class LineFile:
    """A file of JSON objects that only grows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.Lock()
        """To be held while new lines are taken in."""
        self._read = 0

    def append(self, *lines: Mapping[str, Any], sync: bool = True) -> None:
        with self.path.open("ab", buffering=0) as file:
            text = "".join(f"\n{json.dumps(line)}\n" for line in lines).encode()
            while text:
                text = text[file.write(text) :]
            if sync:
                os.fsync(file.fileno())

    def new_lines(self) -> list[dict[str, Any]]:
        if not self.path.exists() or self.path.stat().st_size == self._read:
            return []
        with self.path.open("rb") as file:
            file.seek(self._read)
            text = b"".join(file.read().rpartition(b"\n")[:2])
        self._read += len(text)
        return list(filter(None, map(_parsed, filter(None, text.splitlines()))))


def outputs_in(line: Mapping[str, Any]) -> dict[str, Written]:
    outputs = ((meant, Written(*fields)) for meant, fields in line["outputs"].items())
    return {meant: each._replace(piece=Piece(*each.piece)) if each.piece else each for meant, each in outputs}


class WriteLog(Writes):
    """A DAG's. Each line has a node's name, the outputs that it delivered, and its periods."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._file = LineFile(path)

    def add(self, node: str, outputs: Mapping[str, Written], *periods: Period) -> None:
        self._file.append({"node": node, "outputs": outputs, "periods": periods})

    def add_all(self, node: str, inner: WriteLog) -> None:
        """All that a sub-DAG wrote counts as its node's."""
        inner.update()
        self.add(node, inner.latest(), *((start, end) for _, start, end in inner.periods))

    def update(self) -> None:
        """Take in the lines that are new."""
        with self._file.lock:
            for line in self._file.new_lines():
                self.note(line["node"], outputs_in(line), line["periods"])


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except ValueError:  # the manager was killed as it wrote this, and has since written it again
        return {}
