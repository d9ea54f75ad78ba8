"""A DAG's intermediate files: which of them a later run of its file inherits, and which are freed.

A DAG that fails leaves a legacy beside its log, under a name that comes from its file's. It has the lines of
the log that concern intermediate files.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gahp.trees import id_of
from glidein.durable import write_whole
from gridmanager.jobs.intermediates import Intermediate
from gridmanager.jobs.job import Attributes, Cluster, Job, JobId, State
from gridmanager.sandbox.written import ANYONE, WriteLog, Written, outputs_in
from gridmanager.sites.kept import KeptIndex
from gridmanager.workflows.progress import DagProgress, NodeState


class Makers(NamedTuple):
    logged: set[JobId]
    """The jobs, of this run or an earlier one, whose intermediate files a log has."""
    wanted: set[JobId]
    """Those whose files a rescue run, or the DAG around this one, may need."""


class Legacy:
    """It all blocks."""

    def __init__(self, log: WriteLog, file: str) -> None:
        self._log = log
        self._path = log.path.with_name(f"{id_of(os.fsencode(os.path.realpath(file)))}.legacy")

    def inherit(self, progress: DagProgress) -> None:
        """Log those of the nodes that are done, but for files that the user has since made at home."""
        if not (lines := self._lines()):
            return
        done = {ANYONE, *(node.name for node in progress.dag.nodes if progress[node].state is NodeState.DONE)}
        for line in (line for line in lines if line["node"] in done):
            outputs = {meant: one for meant, one in outputs_in(line).items() if not _is_superseded(one)}
            self._log.add(line["node"], outputs)

    def conclude(self, failed: bool, is_inner: bool) -> Makers:
        """Leave a new legacy, or remove the old one."""
        self._log.update()
        history = {meant: all for meant, all in self._log.outputs.items() if any(w.kept for _, w in all)}
        logged = _makers(one for writers in history.values() for _, one in writers)
        earlier = _makers(one for line in self._lines() for one in outputs_in(line).values())
        if failed and history:
            lines: list[dict[str, Any]] = []
            for meant, node, one in ((m, *entry) for m, writers in history.items() for entry in writers):
                if not lines or lines[-1]["node"] != node or meant in lines[-1]["outputs"]:
                    lines.append({"node": node, "outputs": {}})
                lines[-1]["outputs"][meant] = one
            write_whole(self._path, json.dumps(lines).encode(), 0o600)
        else:
            self._path.unlink(missing_ok=True)
        wanted = logged if failed else _makers(self._log.latest().values()) if is_inner else set()
        return Makers(logged | earlier, wanted)

    def _lines(self) -> list[dict[str, Any]]:
        return list(json.loads(self._path.read_bytes())) if self._path.exists() else []


def free_unwanted(kept: KeptIndex, dag: int, makers: Makers | None) -> None:
    """At a DAG's end. If its legacy could not be written, all stay."""
    for id in (makers.logged | kept.of_dag(dag)) - makers.wanted if makers else ():
        kept.spend(id)


def jobs_of(ads: Sequence[Attributes]) -> Iterator[Job]:
    """From the first job's ad and the others' differences."""
    cluster = Cluster(0, ads[0])
    return (Job(JobId(0, proc), cluster, State.IDLE, ad) for proc, ad in enumerate(ads))


def _makers(outputs: Iterable[Written]) -> set[JobId]:
    return {Intermediate.parse(one.kept).job for one in outputs if one.kept}


def _is_superseded(output: Written) -> bool:
    path = Path(output.path)
    return bool(output.kept) and path.is_file() and path.stat().st_mtime_ns > output.latest_ns
