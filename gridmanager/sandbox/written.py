"""A log of what the steps of one DAG have written on this computer. Later nodes read that as it is now."""

from __future__ import annotations

import json
import os
import threading
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gridmanager.jobs.job import Job

ATTRIBUTE = "DAGWriteLog"
SUFFIX = ".written"


def note_outputs(job: Job, placed: Mapping[Path, Path]) -> None:
    """After a stage-out. `placed` has the path that each output got, by the one that it was meant for."""
    if placed and (path := job.text(ATTRIBUTE)).endswith(SUFFIX) and not job.cluster.remote_user:
        WriteLog(Path(path)).add(
            job.text("DAGNodeName"), {str(meant): str(got) for meant, got in placed.items()}
        )


class WriteLog:
    """Each line has a node's name, the outputs that it delivered, and when it could write anywhere."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outputs: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        """The node and the path, for each path that outputs were meant for, in order."""
        self.periods: list[tuple[str, float, float]] = []
        self._read = 0
        self._reading = threading.Lock()

    def add(self, node: str, outputs: Mapping[str, str], *periods: tuple[float, float]) -> None:
        with self.path.open("a") as file:
            file.write(f"\n{json.dumps({'node': node, 'outputs': outputs, 'periods': periods})}\n")
            file.flush()
            os.fsync(file.fileno())

    def add_all(self, node: str, inner: WriteLog) -> None:
        """All that a sub-DAG wrote counts as its node's."""
        inner.update()
        outputs = {meant: writers[-1][1] for meant, writers in inner.outputs.items()}
        self.add(node, outputs, *((start, end) for _, start, end in inner.periods))

    def update(self) -> None:
        """Take in the lines that are new."""
        with self._reading:
            if not self.path.exists() or self.path.stat().st_size == self._read:
                return
            with self.path.open("rb") as file:
                file.seek(self._read)
                text = file.read().rpartition(b"\n")[0]
            self._read += len(text)
            for line in map(_parsed, text.splitlines()):
                for meant, got in line.get("outputs", {}).items():
                    self.outputs[meant].append((line["node"], got))
                self.periods += ((line["node"], start, end) for start, end in line.get("periods", ()))


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except ValueError:  # the manager was killed as it wrote this, and has since written it again
        return {}
