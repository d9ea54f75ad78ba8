"""What is committed: rows read back as jobs, and the few writes that are not part of the usual commit."""

from __future__ import annotations

import json
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    bindparam,
    delete,
    func,
    literal_column,
    or_,
    select,
    text,
    true,
    tuple_,
    union_all,
    update,
)

from gridmanager.jobs.job import REMOTE_USER, Attempt, Cluster, Job, JobId, State, is_users
from gridmanager.queue.autoclusters import Autoclusters
from gridmanager.queue.changes import Changes, NewCluster, Row, add_jobs, by_id, write
from gridmanager.queue.database import Database, Prepared, encode
from gridmanager.queue.schema import (
    UNFINISHED,
    clusters,
    descriptions,
    discards,
    events,
    forgotten,
    history,
    jobs,
    settings,
)

LAST = 1 << 62
"""Beyond every cluster id."""
SKIPPED = "skipped"
"""The setting that has the highest cluster id that a lost part of the queue's history used."""
PUBLISHED = "published"
"""While there is a message broker, the setting that has the last event that it has confirmed."""
_CLUSTERS_KEPT = 1024
_STATES = {state.value: state for state in State}


class Tally(NamedTuple):
    """A cluster, and how its jobs have ended so far."""

    cluster: int
    size: int
    completed: int
    failed: int
    removed: int
    name: str
    submitted: int
    part_of: int | None


_AFTER = tuple_(bindparam("c"), bindparam("p"))
_JOB = [*jobs.c["cluster", "proc", "state", "ad", "attempt"]]
_ENDED = [*history.c["cluster", "proc", "state", "ad"]]
_TALLY = select(*clusters.c["id", "size", "completed", "failed", "removed", "name", "submitted", "part_of"])
_BATCH = is_users(clusters.c.id) & clusters.c.part_of.is_(None)
"""Neither a glide-in nor a part of another job, which answers for it."""
_GET = [Prepared(select(*_JOB).where(by_id(jobs))), Prepared(select(*_ENDED).where(by_id(history)))]
_CLUSTER = Prepared(select(clusters.c.ad).where(clusters.c.id == bindparam("c")))
_ONE_TALLY = Prepared(_TALLY.where(clusters.c.id == bindparam("c")))
_EVER = (clusters, forgotten)
_TOKEN = Prepared(union_all(*(select(t.c.id, t.c.size).where(t.c.token == bindparam("t")) for t in _EVER)))
_FORGOTTEN = Prepared(select(forgotten.c.owner).where(forgotten.c.id == bindparam("c")))
_SETTING = Prepared(select(settings.c.value).where(settings.c.name == bindparam("n")))
_LAST_CLUSTER = Prepared(union_all(*(select(func.max(table.c.id)) for table in _EVER)))
_LAST_EVENT = Prepared(select(func.max(events.c.id)))
_LATER = select(events).where(events.c.id > bindparam("after")).order_by(events.c.id).limit(bindparam("most"))
_EVENTS, _LOGGED = Prepared(_LATER), Prepared(_LATER.where(events.c.log.is_not(None)))
_LINE = (
    select(*_JOB)
    .where(jobs.c.state == State.IDLE.value, jobs.c.shape == bindparam("of"))
    .order_by(jobs.c.urgency, jobs.c.cluster, jobs.c.proc)
    .limit(bindparam("most"))
)
_IN_LINE = Prepared(_LINE)
_LAST_URGENCY = Prepared(
    select(func.max(jobs.c.urgency)).where(jobs.c.state == State.IDLE.value, jobs.c.shape == bindparam("of"))
)
_SET_AUTOCLUSTER = Prepared(update(jobs).where(by_id(jobs)))
ADD_DESCRIPTION = Prepared(descriptions.insert())
SET_CLUSTER_AD = Prepared(update(clusters).where(clusters.c.id == bindparam("c")))


class QueueStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.autoclusters = Autoclusters(self.setting("asked_about", ()))
        self.arriving: dict[int, Cluster] = {}
        """Large clusters that are written in part. Their rows are hidden from every reader."""
        self._clusters: OrderedDict[int, Cluster] = OrderedDict()
        for name in self.settings("arriving/"):
            self.purge(int(name))

    def write(self, changes: Changes) -> None:
        with self.database.transaction():
            write(self.database, self.autoclusters, changes)

    def write_ahead(self, submission: NewCluster) -> None:
        """The jobs so far of a cluster that is yet to be committed."""
        with self.database.transaction():
            self._set(f"arriving/{submission.cluster.id}", True)
            add_jobs(self.database, [submission])
        self.arriving[submission.cluster.id] = submission.cluster
        submission.rows, submission.series = [], []

    def purge(self, cluster: int, start: int = 0) -> None:
        """Delete what was written ahead, from this proc on."""
        with self.database.transaction() as connection:
            connection.execute(delete(jobs).where(jobs.c.cluster == cluster, jobs.c.proc >= start))
            if not start:
                self._set(f"arriving/{cluster}", None)
        if not start:
            self.arriving.pop(cluster, None)

    def setting(self, name: str, default: Any = None) -> Any:
        rows = self.database.rows(_SETTING, {"n": name})
        return json.loads(rows[0].value) if rows else default

    def settings(self, prefix: str) -> dict[str, Any]:
        """Those whose names begin so, by the rest of the name."""
        rows = self.database.rows(select(settings).where(settings.c.name.startswith(prefix, autoescape=True)))
        return {name.removeprefix(prefix): json.loads(value) for name, value in rows}

    def cluster(self, id: int) -> Cluster:
        if (found := self._clusters.get(id)) is not None:
            self._clusters.move_to_end(id)
            return found
        for row in self.database.rows(_CLUSTER, {"c": id}):
            return self.keep(Cluster(id, json.loads(row.ad)))
        return Cluster(id, {REMOTE_USER: self.database.rows(_FORGOTTEN, {"c": id})[0].owner})

    def description(self, cluster: int) -> str | None:
        query = select(descriptions.c.record).where(descriptions.c.cluster == cluster)
        return next((row.record for row in self.database.rows(query)), None)

    def whole(self, cluster: Cluster) -> Cluster:
        """The outermost job that it is a part of, such as a node's DAG; or else the cluster itself."""
        while type(id := cluster.attributes.get("DAGManJobId")) is int and 0 < id < cluster.id:
            if id not in self._clusters and not self.tallies([id]):
                break
            cluster = self.cluster(id)
        return cluster

    def keep(self, cluster: Cluster) -> Cluster:
        """Hold it in memory for a while."""
        self._clusters[cluster.id] = cluster
        if len(self._clusters) > _CLUSTERS_KEPT:
            self._clusters.popitem(last=False)
        return cluster

    def get(self, id: JobId) -> Job | None:
        for query in () if id.cluster in self.arriving else _GET:
            for row in self.database.rows(query, {"c": id.cluster, "p": id.proc}):
                return self._job(*row)
        return None

    def with_attempts(self) -> list[Job]:
        query = select(*_JOB).where(jobs.c.attempt.is_not(None))
        return [self._job(*row) for row in self.database.rows(query)]

    def first_in_line(self, autocluster: int, most: int) -> list[Job]:
        query = _LINE.where(jobs.c.cluster.not_in(self.arriving)) if self.arriving else _IN_LINE
        return [self._job(*row) for row in self.database.rows(query, {"of": autocluster, "most": most})]

    def last_urgency(self, autocluster: int) -> int | None:
        """That of the job at the end of its line."""
        urgency: int | None = self.database.rows(_LAST_URGENCY, {"of": autocluster})[0][0]
        return urgency

    def page(
        self,
        finished: bool,
        after: JobId,
        most: int,
        cluster: int | None = None,
        states: Collection[State] | None = None,
        watched: bool = False,
        *,
        last: int = LAST,
        mentioning: str = "",
        cause: str | None = None,
    ) -> list[Job]:
        """The next jobs in order of id, from the queue or from history: of one cluster, or up to the last.

        With `mentioning`, those are passed over whose own attributes cannot include any of those names.
        """
        if cluster is not None:
            after, last = JobId(cluster, after.proc), cluster
        groups = [None if states is None else frozenset(states)]
        if states and not finished and State.IDLE not in states:
            groups = [frozenset([state]) for state in states]
        rows: list[Any] = []
        for start, end in self._visible(after, last):
            given: Row = {"c": start.cluster, "p": start.proc, "last": end, "most": most}
            given |= {"of": cause} if cause else {}
            for group in groups:
                rows += self.database.rows(_page(finished, group, watched, mentioning, bool(cause)), given)
            if len(rows) >= most:
                break
        return [self._job(*row) for row in sorted(rows)[:most]]

    def counters(self, cluster: int | None = None) -> Iterator[tuple[State, int, int, int]]:
        """State, autocluster, cluster and count of the queue's jobs, or of a cluster that may be arriving."""
        keys = jobs.c["state", "shape", "urgency", "cluster"]
        query = select(*keys, func.count()).group_by(*keys)
        for state, autocluster, _, id, count in self.database.rows(
            Prepared(query if cluster is None else query.where(jobs.c.cluster == cluster))
        ):
            if id == cluster or id not in self.arriving:
                yield _STATES[state], autocluster, id, count

    def owners(self) -> dict[str, int]:
        """How many jobs of each remote user are not finished."""
        left = clusters.c.size - clusters.c.completed - clusters.c.failed - clusters.c.removed
        query = select(clusters.c.owner, func.sum(left)).where(
            clusters.c.owner.is_not(None), text(UNFINISHED)
        )
        return dict(map(tuple, self.database.rows(query.group_by(clusters.c.owner))))

    def recluster(self, autoclusters: Autoclusters) -> bool:
        """Go over to autoclusters that more attributes are part of. False if that changes no job's."""
        fresh = autoclusters.asked_about - self.autoclusters.asked_about
        idle = jobs.c.state + "" == State.IDLE.value
        queries = [
            select(jobs.c.cluster).where(idle, true() if "procid" in fresh else _mention(jobs, fresh)),
            select(clusters.c.id).where(
                _mention(clusters, fresh), select(jobs).where(jobs.c.cluster == clusters.c.id, idle).exists()
            ),
        ]
        ids = {row[0] for query in queries for row in self.database.rows(query.distinct())}
        with self.database.transaction() as connection:
            for id in ids | self.arriving.keys():
                cluster = self.arriving.get(id) or self.cluster(id)
                old, new = self.autoclusters.shared(cluster), autoclusters.shared(cluster)
                theirs, added = (jobs.c.cluster == id) & idle, new.names - old.names | fresh
                unlike = (
                    true() if "procid" in added else (jobs.c.shape != old.autocluster) | _mention(jobs, added)
                )
                odd = []
                for proc, ad in connection.execute(select(jobs.c.proc, jobs.c.ad).where(theirs, unlike)):
                    job = Job(JobId(id, proc), cluster, State.IDLE, json.loads(ad))
                    odd.append({"c": id, "p": proc, "shape": autoclusters.of(job)})
                if new.autocluster != old.autocluster:
                    connection.execute(update(jobs).where(theirs).values(shape=new.autocluster))
                self.database.run(_SET_AUTOCLUSTER, odd)
            self._set("asked_about", sorted(autoclusters.asked_about))
        self.autoclusters = autoclusters
        return bool(ids)

    def tallies(self, ids: Collection[int] | None = None) -> list[Tally]:
        """Of these clusters, or of those whose ending no wait has reported."""
        if ids is not None and len(ids) < 10:
            rows = [row for id in sorted(ids) for row in self.database.rows(_ONE_TALLY, {"c": id})]
        else:
            rows = [row for these in _among(ids) for row in self.database.rows(_TALLY.where(these))]
        return _tallies(rows)

    def batches(
        self,
        owner: str | None = None,
        *,
        unfinished: bool = False,
        most: int | None = None,
        latest: bool = False,
    ) -> list[Tally]:
        """The first or the latest clusters, of all or of a remote user, that are no part of another job."""
        query = _TALLY.where(_BATCH, text(UNFINISHED) if unfinished else true(), _of(owner))
        order = clusters.c.id.desc() if latest else clusters.c.id
        return _tallies(self.database.rows(query.order_by(order).limit(most)))

    def unreported(self, owner: str | None = None) -> set[int]:
        """The batches whose ending no wait has reported."""
        query = select(clusters.c.id).where(*_among(None), _of(owner))
        return {id for (id,) in self.database.rows(query)}

    def endings(self, ids: Collection[int] | None = None, owner: str | None = None) -> Counter[State]:
        """The sum of those tallies."""
        states, total = (State.COMPLETED, State.FAILED, State.REMOVED), Counter[State]()
        sums = select(*(func.coalesce(func.sum(clusters.c[state.value]), 0) for state in states))
        for these in _among(ids):
            total += Counter(
                dict(zip(states, self.database.rows(sums.where(these, _of(owner)))[0], strict=True))
            )
        return total

    def mark_reported(self, ids: Collection[int]) -> None:
        with self.database.transaction() as connection:
            for these in _among(ids):
                connection.execute(update(clusters).where(these).values(reported=True))

    def submitted_as(self, token: str) -> tuple[int, int] | None:
        """The id and size of the cluster that a transaction became."""
        rows = self.database.rows(_TOKEN, {"t": token}) if token.isprintable() else ()
        return (rows[0].id, rows[0].size) if rows else None

    def clusters_named(self, name: str, owner: str | None = None) -> list[int]:
        query = select(clusters.c.id).where(clusters.c.name == encode(name), _BATCH, _of(owner))
        return [id for (id,) in self.database.rows(query)]

    def clusters_of(self, owner: str, after: int = 0, most: int | None = None) -> list[int]:
        """A remote user's, in order."""
        query = select(clusters.c.id).where(clusters.c.owner == owner, clusters.c.id > after)
        return [id for (id,) in self.database.rows(query.order_by(clusters.c.id).limit(most))]

    def last_cluster(self) -> int:
        return max(int(self.setting(SKIPPED, 0)), *(id or 0 for (id,) in self.database.rows(_LAST_CLUSTER)))

    def discards(self, site: str | None = None) -> Mapping[str, str]:
        """The site of each attempt whose folder may still be there, by its tag."""
        return {tag: at for tag, at in self.database.rows(select(discards)) if site in (None, at)}

    def last_event(self) -> int:
        return self.database.rows(_LAST_EVENT)[0][0] or 0

    def logged_events_after(self, id: int, most: int) -> Sequence[Any]:
        """The events of jobs that have an event log."""
        return self.database.rows(_LOGGED, {"after": id, "most": most})

    def events_after(self, id: int, most: int) -> Sequence[Any]:
        return self.database.rows(_EVENTS, {"after": id, "most": most})

    def story(self, id: JobId) -> Sequence[Any]:
        mine = events.c.cluster == id.cluster, events.c.proc == id.proc, events.c.kind != "submitted"
        return self.database.rows(select(events).where(*mine).order_by(events.c.id))

    def _set(self, name: str, value: Any) -> None:
        write(self.database, self.autoclusters, Changes(settings={name: value}))

    def _visible(self, after: JobId, last: int) -> Iterator[tuple[JobId, int]]:
        """The same range of ids, in the pieces that lie between the clusters that are arriving."""
        for hidden in sorted(self.arriving):
            if after.cluster <= hidden <= last:
                yield after, hidden - 1
                after = JobId(hidden + 1, -1)
        yield after, last

    def _job(self, cluster: int, proc: int, state: str, ad: str, attempt: str | None = None) -> Job:
        tried = Attempt(**json.loads(attempt)) if attempt else None
        return Job(JobId(cluster, proc), self.cluster(cluster), _STATES[state], json.loads(ad), tried)


@cache
def _page(
    finished: bool, states: frozenset[State] | None, watched: bool, mentioning: str, of_cause: bool
) -> Prepared:
    table = history if finished else jobs
    query = (select(*_ENDED) if finished else select(*_JOB)).order_by(table.c.cluster, table.c.proc)
    query = query.where(tuple_(table.c.cluster, table.c.proc) > _AFTER, table.c.cluster <= bindparam("last"))
    if states and not finished and State.IDLE not in states:
        # Only idle jobs have an autocluster and an urgency, so the index has the others in order.
        (state,) = states
        query = query.where(jobs.c.state == state.value, jobs.c.shape == 0, jobs.c.urgency == 0)
    elif states is not None:
        # The concatenation keeps the planner off that index.
        query = query.where((table.c.state + "").in_([literal_column(f"'{state}'") for state in states]))
    if of_cause:
        query = query.where(table.c.cause + "" == bindparam("of"))
    if mentioning:
        query = query.where(_mention(table, mentioning.lower().split()))
    return Prepared((query.where(jobs.c.watched == true()) if watched else query).limit(bindparam("most")))


def _mention(table: Any, names: Iterable[str]) -> ColumnElement[bool]:
    """True of every row whose ad has one of these attributes, and of few others."""
    return or_(*(table.c.ad.ilike(f'%"{name}"%') for name in names))


def _tallies(rows: Iterable[Any]) -> list[Tally]:
    return sorted(Tally._make((*row[:5], json.loads(row[5]), *row[6:])) for row in rows)


def _of(owner: str | None) -> ColumnElement[bool]:
    return true() if owner is None else clusters.c.owner == owner


def _among(ids: Collection[int] | None) -> Iterator[ColumnElement[bool]]:
    """Conditions that together choose these clusters, or those that no wait has reported."""
    if ids is None:
        yield ~clusters.c.reported & _BATCH
        return
    ordered = sorted(ids)
    for start in range(0, len(ordered), 5000):
        yield clusters.c.id.in_(ordered[start : start + 5000])


def told(row: Any) -> dict[str, Any]:
    """A row of the event table, as the API and a message broker tell of it."""
    own = {"id": row.id, "time": row.time, "kind": row.kind, "job": f"{row.cluster}.{row.proc}"}
    return {**json.loads(row.data), **own}
