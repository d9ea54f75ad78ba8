"""A study's table: a row for each job, with its parameters, how it ended, and the fields of its result."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace
from typing import Any

from gridmanager import parameters
from gridmanager.client.results import HASHED
from gridmanager.errors import listed, plural
from gridmanager.jobs import causes
from gridmanager.jobs.job import FINISHED, LIVE, Job, JobId, State
from gridmanager.jobs.study import parameters_of
from gridmanager.manager import Manager
from gridmanager.queue import studies
from gridmanager.queue.selection import Selection
from gridmanager.reporting.output import GROUP_OF
from gridmanager.reporting.resultfields import Value
from gridmanager.reporting.resultfiles import ResultFiles
from gridmanager.sandbox.provenance import index_of
from gridmanager.sandbox.versions import Versions, key_of, versions_in

MOST_COLUMNS = 1000
_FILES_AT_ONCE = 200
_NUMBERS = re.compile(r"[0-9]+([-_.e][0-9]+)*")
_ENDED = (State.COMPLETED, State.FAILED)
_TROUBLED = (State.FAILED, State.HELD, State.REMOVED)
_OF_THE_JOB = {
    "outcome": False,
    "exit_code": True,
    "site": False,
    "seconds": True,
    "memory_mb": True,
    "snapshot": False,
}
"""Whether each is a number."""

Row = dict[str, dict[str, Any]]


class StudyTable:
    """Its `rows` are read once. Only then are its `columns` and `notes` known."""

    def __init__(self, manager: Manager, chosen: Selection, file: str | None) -> None:
        self._manager = manager
        self._chosen = studies.whole(manager.queue.store, chosen)
        self._files = ResultFiles(manager.store, file) if file else None
        self._nodes: dict[int, str] = {}
        """The name of each of a DAG's nodes, by the cluster of its last try."""
        self._versions = Versions(manager.store)
        self._parameters: dict[str, bool] = {}
        self._results: dict[str, bool] = {}
        """For each column, whether it has only numbers."""
        self._disagreeing: set[str] = set()
        """The fields of results that are named like a parameter, and do not only repeat it."""
        self._states = Counter[State]()
        self._codes = Counter[int]()
        self._unread = 0
        self._first_unread = ""
        self._example: JobId | None = None
        """The first job that has completed."""

    async def rows(self) -> AsyncIterator[list[Row]]:
        queue, chosen = self._manager.queue, self._chosen
        dags = {id for id in chosen.clusters if "DAGFile" in queue.store.cluster(id).attributes}
        for dag in dags:
            self._nodes |= {id: name for name, id in dict(studies.nodes_of(queue.store, dag)).items()}
        if batches := (chosen.clusters | {job.cluster for job in chosen.jobs}) - dags:
            self._versions = await versions_in(queue, self._manager.store, batches)
        chosen = replace(chosen, clusters=chosen.clusters - dags | set(self._nodes))
        if chosen.everything:  # a DAG that has queued nothing yet
            return
        async for page in chosen.pages(queue, LIVE | FINISHED):
            for start in range(0, len(page), _FILES_AT_ONCE):
                jobs = page[start : start + _FILES_AT_ONCE]
                ids = {job.id.cluster for job in jobs} if self._files else ()
                peers = {id: [job for proc in (0, 1) if (job := queue.get(JobId(id, proc)))] for id in ids}
                yield await asyncio.to_thread(self._rows, jobs, peers)

    def columns(self) -> list[dict[str, Any]]:
        """The user's names come first. Where one is taken, a result is `result.NAME`, and ours `job.NAME`."""
        results = {
            field: is_numeric
            for field, is_numeric in self._results.items()
            if field not in self._parameters or field in self._disagreeing
        }
        first = dict.fromkeys(["job", "node"] if self._nodes else ["job"], False)
        last = _OF_THE_JOB | ({"code": True} if len(self._codes) > 1 else {}) | {"problem": False}
        names: dict[tuple[str, str], str] = {}
        taken = set[str]()
        for group, prefix, fields in (
            ("parameters", "", self._parameters),
            ("results", "result.", results),
            ("job", "job.", first | last),
        ):
            for field in fields:
                name = field
                while name in taken:
                    name = prefix + name
                taken.add(name)
                names[group, field] = name
        order = [
            ("job", first),
            ("parameters", self._parameters),
            ("results", results),
            ("job", last),
        ]
        return [
            {"name": names[group, field], "group": group, "field": field, "numeric": is_numeric}
            for group, fields in order
            for field, is_numeric in fields.items()
        ]

    def notes(self) -> Iterator[str]:
        if len(self._codes) > 1:
            yield f"the rows come from different code: {listed(self._each_code(), 5)}"
        if left := sum(count for state, count in self._states.items() if state in LIVE):
            yield f"not finished yet: {left:,} of {plural(self._states.total(), 'job')}"
        if (failed := self._states[State.FAILED]) and not self._nodes and not self._chosen.jobs:
            batches = " ".join(map(str, sorted(self._chosen.clusters)))
            yield f"{plural(failed, 'job')} failed; to try again: `grid retry {batches} --failed`"
        if self._unread:
            yield f"no result could be read for {plural(self._unread, 'job')}, such as {self._first_unread}"

    async def files(self) -> list[str]:
        """If no file was asked for: some that could be, going by one job's outputs."""
        if self._files or not (id := self._example):
            return []
        runs = await asyncio.to_thread(index_of(self._manager.store).last_runs, *id, id.proc, "")
        names = (file.name for file in runs.get(id.proc, ()) if file.size <= HASHED)
        tables = (name for name in names if name.lower().endswith((".json", ".csv", ".tsv")))
        # A name with a number in it is likely to be another for each job.
        return list(dict.fromkeys(_NUMBERS.sub("*", name) for name in tables))[:5]

    def _each_code(self) -> Iterator[str]:
        for place, number in enumerate(sorted(self._codes)):
            changed = place and listed(self._versions.changes[number - 2].names, 4)
            yield f"{self._codes[number]:,} from code {number}" + f" (changed: {changed})" * bool(place)

    def _rows(self, jobs: list[Job], peers: Mapping[int, list[Job]]) -> list[Row]:
        found = self._files.read(jobs, peers) if self._files else {}
        return [self._row(job, found.get(job.id, {})) for job in jobs]

    def _row(self, job: Job, found: dict[str, Value] | str) -> Row:
        own, given = _facts(job), parameters_of(job)
        for name, text in given.items():
            if self._parameters.get(name, len(self._parameters) < MOST_COLUMNS):
                self._parameters[name] = not text or parameters.quantity(text) is not None
        self._states[job.state] += 1
        self._example = self._example or (job.id if job.state is State.COMPLETED else None)
        if job.id.cluster in self._nodes:
            own["node"] = self._nodes[job.id.cluster]
        else:
            own["code"] = self._versions.number(job)
            self._codes[own["code"]] += 1
        more = () if isinstance(found, str) else [name for name in found if name not in self._results]
        if len(self._results) + len(more) > MOST_COLUMNS:
            found = f"its fields would make more than {MOST_COLUMNS:,} columns"
        if isinstance(found, str):
            self._unread += 1
            self._first_unread = self._first_unread or f"{job.id}: {found}"
            own["problem"], found = found, {}
        self._note_results(found, given)
        return {"job": own, "parameters": given, "results": found}

    def _note_results(self, fields: Mapping[str, Value], given: Mapping[str, str]) -> None:
        for name, value in fields.items():
            if self._results.get(name, True):
                self._results[name] = value is None or type(value) in (int, float)
            text = given.get(name)
            if text is None or value not in (text, parameters.number(text)):
                self._disagreeing.add(name)


def _facts(job: Job) -> dict[str, Any]:
    """Its `group` is that of its state in `grid q`, and is no column.

    The manager sets these attributes under one spelling, and asking the ad would double a row's cost.
    """
    own, state, has_ended = job.own, job.state, job.state in _ENDED
    return {
        "job": str(job.id),
        "outcome": str(state),
        "group": GROUP_OF[state],
        "exit_code": _figure(own.get("ExitCode")) if has_ended else None,
        "site": own.get("AssignedSite") if state is not State.IDLE else None,
        "seconds": _figure(own.get("LastRemoteWallClockTime", own.get("RemoteWallClockTime")))
        if has_ended
        else None,
        "memory_mb": _figure(own.get("MemoryUsage")) if has_ended else None,
        "snapshot": key_of(job)[0] or None,
        "problem": causes.cause_of(job) if state in _TROUBLED else None,
    }


def _figure(value: object) -> float | None:
    return round(value, 3) if isinstance(value, int | float) else None
