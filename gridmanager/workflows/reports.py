"""The files that a DAG asks to have kept up to date: NODE_STATUS_FILE and DOT."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import classads
from gridmanager.workflows import drawing
from gridmanager.workflows.graph import NodeKind, ProgressFile
from gridmanager.workflows.progress import DagProgress, NodeState
from gridmanager.workflows.rescue import replace_file

_CODES = {
    NodeState.WAITING: (0, "Unready"),
    NodeState.READY: (1, "Ready"),
    NodeState.PRE: (2, "Pre"),
    NodeState.SUBMITTED: (3, "Queued"),
    NodeState.POST: (4, "Post"),
    NodeState.DONE: (5, "Done"),
    NodeState.FAILED: (6, "Failed"),
    NodeState.FUTILE: (7, "Futile"),
}
"""DAGMan's NodeStatus, and its name for the count of such nodes."""
_NODES_A_SECOND = 5000
"""However short its time, a report is not written so often that it slows the DAG."""


class Reports:
    def __init__(self, progress: DagProgress) -> None:
        dag = progress.dag
        self._progress = progress
        self._writers: dict[ProgressFile, Callable[[bool], str]] = {}
        if dag.dot_file:
            self._writers[dag.dot_file] = lambda last: drawing.dot(progress)
        if dag.status_file:
            self._writers[dag.status_file] = functools.partial(_status, progress)
        self._not_before = dict.fromkeys(self._writers, 1.0)
        self._outdated = set(self._writers)

    @property
    def next_time(self) -> float | None:
        return min((self._not_before[report] for report in self._outdated), default=None)

    def outdated(self) -> None:
        self._outdated.update(report for report in self._writers if report.seconds is not None)

    def due(self, now: float, last: bool) -> Iterator[tuple[str, Callable[[], None]]]:
        """The name of each file to write now, and a function that does it and blocks."""
        if last:
            self.outdated()
        for report in [report for report in self._outdated if last or self._not_before[report] <= now]:
            self._outdated.remove(report)
            self._not_before[report] = now + max(
                report.seconds or 1, len(self._progress.records) / _NODES_A_SECOND
            )
            yield report.path, functools.partial(self._write, report, last)

    def _write(self, report: ProgressFile, last: bool) -> None:
        replace_file(Path(self._progress.dag.directory, report.path), self._writers[report](last))


def _status(progress: DagProgress, last: bool) -> str:
    dag, now = progress.dag, int(time.time())
    state = NodeState.SUBMITTED if not last else NodeState.FAILED if progress.exit_code else NodeState.DONE
    whole = {"Type": "DagStatus", "DagFiles": [dag.file], "Timestamp": now, "DagStatus": _CODES[state][0]}
    whole["NodesTotal"] = progress.counts.total()
    whole |= {f"Nodes{name}": progress.counts[state] for state, (_, name) in _CODES.items()}
    nodes = (
        {
            "Type": "NodeStatus",
            "Node": node.name,
            "NodeStatus": _CODES[progress[node].state][0],
            "StatusDetails": progress[node].reason,
            "RetryCount": progress[node].retries,
        }
        for node in dag.nodes
        if node.kind is not NodeKind.SERVICE
    )
    next_time = 0 if last else now + ((dag.status_file and dag.status_file.seconds) or 0)
    return "".join(map(_ad, [whole, *nodes, {"Type": "StatusEnd", "EndTime": now, "NextUpdate": next_time}]))


def _ad(attributes: dict[str, Any]) -> str:
    return "[\n" + "".join(f"  {name} = {_value(value)};\n" for name, value in attributes.items()) + "]\n"


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"{{ {', '.join(map(_value, value))} }}"
    return classads.quote(value) if isinstance(value, str) else str(value)
