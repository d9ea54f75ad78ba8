"""What one stage-out has put where, for the logs from which later jobs get their ancestors' outputs."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path

from gahp.store import Store
from gridmanager.jobs import dependency
from gridmanager.jobs.job import Job
from gridmanager.sandbox import written
from gridmanager.sandbox.ancestry import BatchLogs
from gridmanager.sandbox.written import Piece, Written


class Placements:
    def __init__(self, job: Job, store: Store) -> None:
        self.files: dict[Path, Path] = {}
        """Where each is, by where it was meant to be."""
        self.for_dependents: dict[Path, Path] = {}
        """Besides those: its folders, and its unfinished files by the places of a finished job's."""
        self.pieces: dict[Path, Piece] = {}
        self._job = job
        self._logs = BatchLogs(store)

    def log(self, kept: Mapping[str, Written], changed: set[Path]) -> None:
        """`kept` are its intermediate files."""
        written.note_outputs(self._job, self.files, self.pieces, kept)
        self._logs.note_outputs(self._job, self.files | self.for_dependents, self.pieces, kept, changed)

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
