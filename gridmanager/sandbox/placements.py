"""What one stage-out has put where, for the index of outputs and the logs that later jobs inherit from."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from gahp.store import Store
from gahp.trees import id_of
from gridmanager.client.results import HASHED
from gridmanager.jobs import dependency, intermediates
from gridmanager.jobs.job import Job
from gridmanager.sandbox import written
from gridmanager.sandbox.ancestry import BatchLogs
from gridmanager.sandbox.delivery import Output
from gridmanager.sandbox.provenance import OutputFile, digest_of, index_of
from gridmanager.sandbox.provisional import fingerprint
from gridmanager.sandbox.sent import SentInputs
from gridmanager.sandbox.written import Piece, Written


class NewFile(NamedTuple):
    """What the index and the logs need of a file, taken as it is written, which saves reading it again."""

    name: str
    path: str
    digest: str
    size: int
    mtime_ns: int
    fingerprint: str

    @classmethod
    def of(cls, name: str, path: str, status: os.stat_result, content: bytes | Path) -> NewFile:
        digest = id_of(content) if isinstance(content, bytes) else digest_of(content, 0, status.st_size)
        return cls(name, path, digest, status.st_size, status.st_mtime_ns, fingerprint(content))


class Placements:
    def __init__(self, job: Job, store: Store) -> None:
        self.files: dict[Path, Path] = {}
        """Where each is, by where it was meant to be."""
        self.for_dependents: dict[Path, Path] = {}
        """Besides those: its folders, and its unfinished files by the places of a finished job's."""
        self.pieces: dict[Path, Piece] = {}
        self._job = job
        self._logs = BatchLogs(store)
        self._index = index_of(store)
        self._outputs: list[OutputFile] = []
        self._new: dict[str, Written] = {}

    def note_new(self, files: Iterable[NewFile]) -> None:
        """For the index and the logs: files that are where they were meant to be."""
        now = time.time_ns()
        for name, path, digest, size, mtime_ns, ends in files:
            self._outputs.append(OutputFile(name, path, digest, size, mtime_ns))
            self._new[path] = Written(path, size, mtime_ns, now / 1e9, max(now, mtime_ns), ends, None)

    def note(self, name: str, path: Path | None, start: int | None = None, size: int = 0) -> None:
        """For the index: a file that is in place, or a piece that was added to one."""
        if path and (file := OutputFile.at(name, path, start, size)):
            self._outputs.append(file)

    def note_as_sent(self, name: str, item: Output, sent: SentInputs) -> None:
        """For the index: an output that needs no writing, as when a project's job makes its old result."""
        member, origin = sent.member(name), sent.source_of(name)
        if (
            member
            and origin
            and member.size is not None
            and member.size <= HASHED
            and sent.is_unchanged(name, item)
        ):
            path = str(origin[0] / origin[1])
            self._outputs.append(
                OutputFile(name, path, member.content, member.size, member.mtime_ns, None, True)
            )

    def index(self, written: Mapping[str, Path], succeeded: bool, changed: set[Path]) -> None:
        """Add those, and the files that are `written` by their names in the sandbox, to the index."""
        for name, path in written.items():
            piece = self.pieces.get(path)
            self.note(name, path, *((piece.offset, piece.size) if piece else ()))
        is_late = self._job.attempt is None or self._job.flag(intermediates.REMAKING)
        if (journal := self._index.add(self._job, self._outputs, succeeded, is_late)) and written:
            changed.add(journal)

    def is_spared(self, path: Path) -> bool:
        return self._index.is_of_another_point(self._job, path)

    def log(self, kept: Mapping[str, Written], changed: set[Path]) -> None:
        """`kept` are its intermediate files."""
        written.note_outputs(self._job, self.files, self.pieces, known := {**kept, **self._new})
        self._logs.note_outputs(self._job, self.files | self.for_dependents, self.pieces, known, changed)

    def log_fetched(self, paths: Mapping[str, Path]) -> None:
        """Instead, for intermediate files that come home after their job's outputs were logged."""
        self._logs.note_fetched(self._job.id, paths)

    def is_inherited(self, path: Path, status: os.stat_result) -> bool:
        """Whether the file is as one of the job's ancestors left it."""
        return (output := self._inherited.get(str(path))) is not None and output.is_still(status)

    @functools.cached_property
    def _inherited(self) -> Mapping[str, Written]:
        outputs = self._logs.inherited(self._job).latest() if self._job.text(dependency.ATTRIBUTE) else {}
        return {output.path: output for output in outputs.values()}
