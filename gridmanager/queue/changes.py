"""What a commit writes, and how: jobs as rows."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Integer, Table, Text, bindparam, cast, delete, func, insert, select, update

from gridmanager.client import series
from gridmanager.jobs import policy
from gridmanager.jobs.causes import cause_id
from gridmanager.jobs.events import Record
from gridmanager.jobs.job import FINISHED, REMOTE_USER, Cluster, Job, JobId, State
from gridmanager.queue.autoclusters import Autoclusters
from gridmanager.queue.database import Database, Parameters, Prepared, Statement, encode
from gridmanager.queue.schema import clusters, discards, events, history, jobs, settings

Row = dict[str, Any]
Write = tuple[Statement, Parameters]
SERIAL = "serial"
"""The setting that numbers the commits."""


@dataclass
class NewCluster:
    """A new cluster. Its jobs exist once its own row does."""

    cluster: Cluster
    token: str
    time: int
    writes: Sequence[Write] = ()
    size: int = 0
    rows: list[Row] = field(default_factory=list)
    """Those of its jobs that are not written yet."""
    series: list[Row] = field(default_factory=list)
    """Likewise, each for the jobs from `p` to `last`."""
    counts: Counter[tuple[State, int]] = field(default_factory=Counter)
    """How many jobs have each state and autocluster."""
    logs: list[list[Any]] = field(default_factory=list)
    """The first proc, the count and the event log of each run of jobs that share a log."""
    jobs: list[Job] = field(default_factory=list)
    """All of them, if they are few."""

    def events(self) -> Iterable[Row]:
        shared = {"time": self.time, "delay": 0, "cluster": self.cluster.id, "kind": "submitted"}
        for proc, count, log in self.logs:
            yield {**shared, "proc": proc, "data": f'{{"count":{count}}}', "log": log}


@dataclass
class Changes:
    """What one commit will write."""

    jobs: dict[JobId, tuple[State, Job]] = field(default_factory=dict)
    """Each with the state in which it is stored now."""
    events: list[Row] = field(default_factory=list)
    discards: dict[str, str | None] = field(default_factory=dict)
    """The site of each new one; None for one that is done."""
    settings: dict[str, Any] = field(default_factory=dict)
    submissions: dict[str, NewCluster] = field(default_factory=dict)
    """By token."""
    writes: list[Write] = field(default_factory=list)
    serial: int = 0

    def __bool__(self) -> bool:
        return any((self.jobs, self.events, self.discards, self.settings, self.submissions, self.writes))


def urgency(job: Job) -> int:
    return -int(job.number("JobPrio"))


def log_of(job: Job) -> str | None:
    """The full path of its event log, as JSON."""
    log = job.own.get("UserLog", job.cluster.attributes.get("UserLog")) and job.text("UserLog")
    if not log:
        return None
    return encode(log if log.startswith("/") else os.path.join(job.text("Iwd"), log))


def event_row(job: Job, record: Record, now: int) -> Row:
    return {
        "time": now - record.delay,
        "delay": record.delay,
        "cluster": job.id.cluster,
        "proc": job.id.proc,
        "kind": record.kind,
        "data": encode(record.data),
        "log": log_of(job),
    }


def live_row(job: Job, autoclusters: Autoclusters) -> Row:
    attempt, idle = job.attempt, job.state is State.IDLE
    return {
        "c": job.id.cluster,
        "p": job.id.proc,
        "state": str(job.state),
        "ad": encode(job.own),
        "attempt": attempt and encode(attempt._asdict()),
        "shape": autoclusters.of(job) if idle else 0,
        "urgency": urgency(job) if idle else 0,
        "watched": policy.is_watched(job),
        "cause": cause_id(job),
    }


def by_id(table: Table) -> Any:
    return (table.c.cluster == bindparam("c")) & (table.c.proc == bindparam("p"))


def _series_insert() -> Any:
    """The database counts through the jobs, several times as fast as it could be handed them."""
    first = select(cast(bindparam("p"), Integer).label("proc")).cte("procs", recursive=True, nesting=True)
    procs = first.union_all(select(first.c.proc + 1).where(first.c.proc < bindparam("last")))
    values: Row = {column.name: bindparam(column.name) for column in jobs.c}
    values |= {"cluster": bindparam("c"), "proc": procs.c.proc}
    values["ad"] = func.replace(bindparam("ad"), series.NUMBER, cast(procs.c.proc, Text))
    return insert(jobs).from_select(list(values), select(*values.values()))


_ID: Row = {"cluster": bindparam("c"), "proc": bindparam("p")}
_ADD_JOB = Prepared(insert(jobs).values(_ID))
_ADD_SERIES = Prepared(_series_insert())
_UPDATE_JOB = Prepared(update(jobs).where(by_id(jobs)))
_DROP_JOB = Prepared(delete(jobs).where(by_id(jobs)))
_ADD_HISTORY = Prepared(insert(history).values(_ID))
_DROP_HISTORY = Prepared(delete(history).where(by_id(history)))
_ADD_CLUSTER = Prepared(insert(clusters))
_ADD_EVENT = Prepared(insert(events).inline())
_ADD_DISCARD = Prepared(insert(discards))
_DROP_DISCARD = Prepared(delete(discards).where(discards.c.tag == bindparam("t")))
_ADD_SETTING = Prepared(insert(settings))
_DROP_SETTING = Prepared(delete(settings).where(settings.c.name == bindparam("n")))
_SET_SERIAL = Prepared(update(settings).where(settings.c.name == bindparam("n")))
_MORE = {state: f"more_{state}" for state in FINISHED}
_COUNT_ENDINGS = Prepared(
    update(clusters)
    .where(clusters.c.id == bindparam("c"))
    .values({state.value: clusters.c[state.value] + bindparam(more) for state, more in _MORE.items()})
    .values(reported=False)
)


def write(database: Database, autoclusters: Autoclusters, changes: Changes) -> None:
    """Inside a transaction."""
    run, writes = database.run, list(changes.writes)
    if new := changes.submissions.values():
        run(_ADD_CLUSTER, map(_cluster_row, new))
        add_jobs(database, new)
        submitted = (row for one in new for row in one.events())
        while some := list(itertools.islice(submitted, 5000)):
            run(_ADD_EVENT, some)
        writes += (write for one in new for write in one.writes)
    if changes.jobs:
        _write_jobs(database, autoclusters, changes.jobs.values())
    run(_ADD_EVENT, changes.events)
    if changes.discards:
        run(_DROP_DISCARD, ({"t": tag} for tag in changes.discards))
        run(_ADD_DISCARD, ({"tag": tag, "site": site} for tag, site in changes.discards.items() if site))
    if named := changes.settings.items():
        run(_DROP_SETTING, ({"n": name} for name, _ in named))
        run(_ADD_SETTING, ({"name": n, "value": encode(value)} for n, value in named if value is not None))
    if changes.serial:
        run(_SET_SERIAL, [{"n": SERIAL, "value": str(changes.serial)}])
    for _, alike in itertools.groupby(writes, lambda write: (id(write[0]), list(write[1]))):
        statements, rows = zip(*alike, strict=True)
        run(statements[0], rows)


def add_jobs(database: Database, submissions: Collection[NewCluster]) -> None:
    database.run(_ADD_JOB, (row for one in submissions for row in one.rows))
    database.run(_ADD_SERIES, (row for one in submissions for row in one.series))


def _cluster_row(submission: NewCluster) -> Row:
    cluster = submission.cluster
    whole = cluster.attributes.get("DAGManJobId")
    return {
        "id": cluster.id,
        "token": submission.token,
        "name": encode(cluster.name),
        "owner": cluster.attributes.get(REMOTE_USER),
        "part_of": whole if type(whole) is int and 0 < whole < cluster.id else None,
        "submitted": submission.time,
        "size": submission.size,
        "ad": encode(cluster.attributes),
    }


def _write_jobs(database: Database, autoclusters: Autoclusters, changed: Iterable[tuple[State, Job]]) -> None:
    rows: dict[Prepared, list[Row]] = {
        statement: [] for statement in (_UPDATE_JOB, _DROP_JOB, _DROP_HISTORY, _ADD_JOB, _ADD_HISTORY)
    }
    endings: dict[int, Row] = {}
    moved: set[int] = set()
    for stored, job in changed:
        was_over, is_over = stored in FINISHED, job.state in FINISHED
        if not was_over and not is_over:
            rows[_UPDATE_JOB].append(live_row(job, autoclusters))
            continue
        cluster, proc = job.id
        if stored is not job.state:
            moved.add(cluster)
        if cluster not in endings:
            endings[cluster] = {"c": cluster, **dict.fromkeys(_MORE.values(), 0)}
        rows[_DROP_HISTORY if was_over else _DROP_JOB].append(key := {"c": cluster, "p": proc})
        if was_over:
            endings[cluster][_MORE[stored]] -= 1
        if is_over:
            endings[cluster][_MORE[job.state]] += 1
            rows[_ADD_HISTORY].append(
                {**key, "state": str(job.state), "ad": encode(job.own), "cause": cause_id(job)}
            )
        else:
            rows[_ADD_JOB].append(live_row(job, autoclusters))
    for statement, theirs in rows.items():
        database.run(statement, theirs)
    database.run(_COUNT_ENDINGS, (row for cluster, row in endings.items() if cluster in moved))
