"""Jobs counted by their causes. The database counts them from an index, so only the examples are read."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any, TypedDict

from sqlalchemy import ColumnElement, Table, func, select

from gridmanager.errors import plural
from gridmanager.jobs.causes import WORDS, cause_id, cause_of
from gridmanager.jobs.job import FINISHED, Job, JobId, State, is_users
from gridmanager.queue.queue import Queue
from gridmanager.queue.schema import history, jobs
from gridmanager.queue.selection import Selection

MOST_CAUSES = 10
MOST_EXAMPLES = 5
_CLUSTERS_AT_ONCE = 5000


class CauseGroup(TypedDict):
    id: str | None
    """None for the group that stands for all the rarer causes of its state."""
    state: str
    cause: str
    """In the words of the first of its jobs."""
    count: int
    jobs: list[str]


def causes(
    queue: Queue, chosen: Selection, states: Collection[State], most: int = MOST_CAUSES
) -> list[CauseGroup]:
    """The commonest first. Every chosen job that is in these states and has a cause is counted once."""
    queue.commit()
    counts, holders = Counter[tuple[str, str]](), defaultdict[str, list[tuple[int, State]]](list)
    for cluster, state, id, count in _counted(queue, chosen, states):
        counts[WORDS[state], id] += count
        holders[id].append((cluster, state))
    singles = defaultdict[str, list[JobId]](list)
    for job in filter(None, map(queue.get, chosen.jobs)):
        if job.state in states and (own := cause_id(job)):
            counts[WORDS[job.state], own] += 1
            singles[own].append(job.id)
    groups, rest = list[CauseGroup](), defaultdict[str, list[int]](list)
    for (word, id), count in counts.most_common():
        if len(groups) == most:
            rest[word].append(count)
            continue
        examples = sorted([*singles[id], *_examples(queue, id, holders[id])])[:MOST_EXAMPLES]
        first = queue.get(examples[0])
        assert first is not None
        groups.append(
            CauseGroup(id=id, state=word, cause=_told(first), count=count, jobs=list(map(str, examples)))
        )
    groups.sort(key=lambda group: (-group["count"], [*map(int, group["jobs"][0].split("."))]))
    return groups + [
        CauseGroup(id=None, state=word, cause=plural(len(each), "other cause"), count=sum(each), jobs=[])
        for word, each in rest.items()
    ]


def count_alike(queue: Queue, clusters: Collection[int], job: Job) -> int:
    """How many jobs of these clusters have the cause that this one has."""
    queue.commit()
    states = [state for state, word in WORDS.items() if word == WORDS[job.state]]
    rows, own = _counted(queue, Selection(frozenset(clusters)), states), cause_id(job)
    return sum(count for _, _, id, count in rows if id == own)


def _counted(
    queue: Queue, chosen: Selection, states: Collection[State]
) -> Iterator[tuple[int, State, str, int]]:
    for state in states:
        table = _table(state)
        keys = table.c["cluster", "state", "cause"]
        query = select(*keys, func.count()).where(table.c.cause.is_not(None)).group_by(*keys)
        # The concatenation keeps the planner off the index of the idle jobs' lines.
        query = query.where(table.c.state + "" == state.value)
        for these in _among(table.c.cluster, chosen):
            for cluster, _, id, count in queue.store.database.rows(query.where(these)):
                if cluster not in queue.store.arriving:
                    yield cluster, state, id, count


def _among(cluster: Any, chosen: Selection) -> Iterator[ColumnElement[bool]]:
    assert not chosen.constraint and not (chosen.everything and chosen.owner)
    if chosen.everything:
        yield is_users(cluster)
    ordered = sorted(chosen.clusters)
    for start in range(0, len(ordered), _CLUSTERS_AT_ONCE):
        yield cluster.in_(ordered[start : start + _CLUSTERS_AT_ONCE])


def _examples(queue: Queue, id: str, holders: list[tuple[int, State]]) -> Iterator[JobId]:
    for cluster, state in sorted(holders)[:MOST_EXAMPLES]:
        table = _table(state)
        alike = table.c.cluster == cluster, table.c.state == state.value, table.c.cause == id
        query = select(table.c.proc).where(*alike).order_by(table.c.proc).limit(MOST_EXAMPLES)
        yield from (JobId(cluster, proc) for (proc,) in queue.store.database.rows(query))


def _table(state: State) -> Table:
    return history if state in FINISHED else jobs


def _told(job: Job) -> str:
    moved = job.state is not State.COMPLETED and job.text("OutputMoved")
    cause = cause_of(job)
    return f"{cause.rstrip('.')}. {job.id}: {moved}" if moved else cause
