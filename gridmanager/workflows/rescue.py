"""Rescue files, and save files, which have the same form. DAGMan reads ours, and we read its."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path

from glidein.durable import write_whole
from gridmanager.workflows.graph import DagGraph, DagNode
from gridmanager.workflows.progress import NOT_SUBMITTED, DagProgress, NodeState

_HIGHEST = 999


def name(file: str, number: int) -> str:
    return f"{file}.rescue{number:03}"


def latest(dag: DagGraph) -> str | None:
    numbers = _numbers(dag)
    return name(dag.file, numbers[-1]) if numbers else None


def retire(dag: DagGraph, keeping: str | None) -> None:
    """Rename the rescue files after this one, or all, so that no later submit resumes from them."""
    paths = [Path(dag.directory, name(dag.file, number)) for number in _numbers(dag)]
    for path in reversed(paths):
        if keeping and path.resolve() == Path(dag.directory, keeping).resolve():
            return
        path.replace(f"{path}.old")


def write(progress: DagProgress) -> str:
    """Returns the file's name. A run has only one, however often it is written."""
    dag = progress.dag
    number = min(max(_numbers(dag), default=0) + 1, dag.settings.max_rescue, _HIGHEST)
    file = progress.summary.rescue_file or name(dag.file, number)
    replace_file(Path(dag.directory, file), "".join(_lines(progress, dag.settings.reset_retries)))
    return file


def save(progress: DagProgress, node: DagNode) -> None:
    path = Path(progress.dag.directory, node.save_point)
    path.parent.mkdir(exist_ok=True)
    if path.is_file():
        path.replace(f"{path}.old")
    replace_file(path, "".join(_lines(progress, reset_retries=True)))


def replace_file(path: Path, text: str) -> None:
    write_whole(path, text.encode(errors="replace"), 0o666)


def _numbers(dag: DagGraph) -> list[int]:
    path = os.path.join(dag.directory, dag.file)
    highest = min(dag.settings.max_rescue, _HIGHEST)
    return [number for number in range(1, highest + 1) if os.path.exists(name(path, number))]


def _lines(progress: DagProgress, reset_retries: bool) -> Iterator[str]:
    dag, counts = progress.dag, progress.counts
    failed = (node.name for node in dag.nodes if progress[node].state is NodeState.FAILED)
    yield (
        f"# Rescue DAG file, created after running\n#   the {ascii(dag.file)[1:-1]} DAG file\n"
        f"# Created {time.strftime('%m/%d/%Y %H:%M:%S', time.gmtime())} UTC\n# Rescue DAG version: 2.1.0\n#\n"
        f"# Total number of Nodes: {counts.total()}\n# Nodes premarked DONE: {counts[NodeState.DONE]}\n"
        f"# Nodes that failed: {counts[NodeState.FAILED]}\n#   {','.join([*failed, '<ENDLIST>'])}\n\n"
    )
    for node in (node for node in dag.nodes if node.ordinary):
        record = progress[node]
        # A failure is all that its children needed, if they depend on it weakly.
        enough = record.state is NodeState.FAILED and node.below and all(link.weak for link in node.below)
        if record.state is NodeState.DONE or (enough and not progress.summary.stopped):
            yield f"DONE {node.name}\n"
        if node.retries and not reset_retries:
            unless = "" if node.unless_exit is None else f" UNLESS-EXIT {node.unless_exit}"
            left = 0 if record.job_result == NOT_SUBMITTED else node.retries - record.retries
            yield f"RETRY {node.name} {left}{unless}\n"
