"""Forgets the batches that have been over for longer than `[history] keep`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import Table, bindparam, delete, insert, select, text

from gridmanager.jobs.job import is_users
from gridmanager.queue.database import Prepared, encode
from gridmanager.queue.eventlog import CURSOR
from gridmanager.queue.queue import Queue
from gridmanager.queue.schema import UNFINISHED, clusters, events, forgotten, history, metadata
from gridmanager.queue.store import LAST, PUBLISHED

AT_ONCE = 2000
"""The jobs that are looked at or deleted between two chances for other work."""
_CLUSTER_COST = 10


def _in_range(table: Table) -> Any:
    return (table.c.cluster == bindparam("c")) & table.c.proc.between(bindparam("first"), bindparam("last"))


_OLD = Prepared(
    select(*clusters.c["id", "token", "owner", "part_of", "size"])
    .where(clusters.c.id > bindparam("after"), clusters.c.submitted < bindparam("before"))
    .where(text(f"NOT ({UNFINISHED})"))
    .order_by(clusters.c.id)
    .limit(bindparam("most"))
)
_UNLOGGED = events.c.log.is_not(None) & (events.c.id > bindparam("logged"))
_UNPUBLISHED = events.c.id > bindparam("published")
_RECENT = events.c.time + events.c.delay >= bindparam("before")
_NEEDED = Prepared(select(events.c.id).where(_in_range(events), _RECENT | _UNLOGGED | _UNPUBLISHED).limit(1))
_DROP_JOBS = [Prepared(delete(table).where(_in_range(table))) for table in (history, events)]
_KEEP_TOKEN, _TELL = Prepared(insert(forgotten)), Prepared(insert(events).inline())


async def forget(queue: Queue, before: float, spared: Callable[[int], bool] = lambda cluster: False) -> None:
    """Delete the batches whose last event was recorded before that time, unless they are `spared`."""
    work = 0
    for cost in _Sweep(queue, int(before), spared).steps():
        # Nothing may change a job between our look at it and the commit that deletes it.
        if (work := work + cost) >= AT_ONCE:
            queue.commit()
            work = 0
            await asyncio.sleep(0.01)
            queue.commit()
    queue.commit()


class _Sweep:
    def __init__(self, queue: Queue, before: int, spared: Callable[[int], bool]) -> None:
        self._queue = queue
        self._before = before
        self._spared = spared
        self._logged = queue.recall(CURSOR, 0)
        self._published = queue.recall(PUBLISHED, LAST)
        self._gone: set[int] = set()
        marked = (c for table in metadata.tables.values() for c in table.c if c.info.get("cluster"))
        self._drops = [Prepared(delete(c.table).where(c == bindparam("c"))) for c in (*marked, clusters.c.id)]

    def steps(self) -> Iterator[int]:
        """Delete old batches. It yields the cost of each step, at moments when it is safe to commit."""
        store, after = self._queue.store, -LAST
        self._queue.commit()
        while page := store.database.rows(_OLD, {"after": after, "before": self._before, "most": 500}):
            for cluster in page:
                # A DAG reads how its nodes ended for as long as it can be resumed or retried.
                whole = cluster.part_of
                if whole is None or whole in self._gone or not store.tallies([whole]):
                    yield from self._forget(cluster)
                yield _CLUSTER_COST
            after = page[-1].id

    def _forget(self, cluster: Any) -> Iterator[int]:
        """Delete a batch from its last job to its first, so that job 0 lasts as long as any other."""
        queue, id = self._queue, cluster.id
        starts = reversed(range(0, cluster.size, AT_ONCE))
        parts = [{"c": id, "first": first, "last": first + AT_ONCE - 1} for first in starts]
        for part in parts if len(parts) > 1 else ():
            if self._is_needed(part):
                return
            yield AT_ONCE
        for part in parts:
            if self._is_needed(part):
                return
            for statement in _DROP_JOBS:
                queue.write(statement, part)
            if part["first"]:
                yield AT_ONCE
        for statement in self._drops:
            queue.write(statement, {"c": id})
        if is_users(id):
            kept = {"id": id, "token": cluster.token, "owner": cluster.owner, "size": cluster.size}
            queue.write(_KEEP_TOKEN, kept)
            if cluster.part_of is None:
                event = {"time": int(queue.clock()), "cluster": id, "proc": 0, "kind": "forgotten"}
                queue.write(_TELL, event | {"data": encode({"count": cluster.size})})
        self._gone.add(id)
        yield min(cluster.size, AT_ONCE)

    def _is_needed(self, part: dict[str, int]) -> bool:
        if part["c"] in self._queue.counters.clusters or self._spared(part["c"]):
            return True
        given = part | {"before": self._before, "logged": self._logged, "published": self._published}
        return bool(self._queue.store.database.rows(_NEEDED, given))
