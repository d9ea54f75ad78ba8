"""Widens the advice for one job to all that are like it in its batch, or in its DAG."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sqlalchemy import func, select

import classads
from gridmanager.intake.callers import Caller
from gridmanager.jobs.causes import WORDS, cause_id
from gridmanager.jobs.job import WAITING_AT_SITE, Job, State
from gridmanager.manager import Manager
from gridmanager.queue.schema import clusters, jobs
from gridmanager.queue.selection import Selection
from gridmanager.reporting.causes import count_alike
from gridmanager.reporting.why import endings
from gridmanager.reporting.why.finding import Advice, Finding, Kind
from gridmanager.reporting.why.refusals import RequestMends
from gridmanager.reporting.why.states import explain

_MOST_AUTOCLUSTERS = 300
_MOST_NAMED = 50


async def advice_of(manager: Manager, findings: Iterable[Finding], caller: Caller) -> list[Advice]:
    """The steps that would help, in order."""
    steps = next(((one.advice, one.then) for one in findings if one.advice), ())
    return [await for_group(manager, step, caller) for step in steps if step]


async def for_group(manager: Manager, advice: Advice, caller: Caller) -> Advice:
    if not (job := advice.example and manager.queue.get(advice.example)):
        return advice
    group = _Group(manager, job, caller)
    if cause := cause_id(job):
        wide = await group.by_cause(advice, cause)
    else:
        wide = group.by_constraint(advice) if advice.where else advice
    return (wide if wide.size > 1 else advice)._replace(example=None)


class _Group:
    def __init__(self, manager: Manager, job: Job, caller: Caller) -> None:
        self._manager, self._queue, self._job, self._caller = manager, manager.queue, job, caller
        self._dag = 0 if caller.remote else int(job.number("DAGManJobId"))
        nodes = select(clusters.c.id).where(clusters.c.part_of == self._dag)
        siblings = self._queue.store.database.rows(nodes) if self._dag else ()
        self._clusters = frozenset({job.id.cluster, *(id for (id,) in siblings)})

    async def by_cause(self, advice: Advice, cause: str) -> Advice:
        chosen, size = self._choice("--cause", cause), count_alike(self._queue, self._clusters, self._job)
        wide = advice._replace(jobs=chosen, size=size)
        if size < 2 or advice.kind not in (*endings.RAISED, Kind.MEND_REQUEST):
            return wide
        states = [state for state, word in WORDS.items() if word == WORDS[self._job.state]]
        pages = Selection(self._clusters, cause=cause).pages(self._queue, states)
        if advice.kind in endings.RAISED:
            neediest = [endings.neediest(advice.kind, page) async for page in pages]
            words = endings.raised(self._manager, advice.kind, [self._job, *neediest])
            return wide._replace(words=tuple(words))
        # One message of a scheduler may stand for several faults, so the jobs may need other changes.
        mends = RequestMends(self._manager)
        same = [str(job.id) async for page in pages for job in page if mends.of(job) == advice.words]
        if len(same) == size:
            return wide
        named = tuple(dict.fromkeys([*advice.jobs, *same[: _MOST_NAMED - 1]]))
        return advice._replace(jobs=named, size=len(named))

    def by_constraint(self, advice: Advice) -> Advice:
        holds = classads.parse(advice.where).holds
        if self._job.attempt:
            there = self._queue.placed[self._job.attempt.site].values()
            waiting = (job for job in there if job.state in WAITING_AT_SITE)
            size, where = sum(job.id.cluster in self._clusters for job in waiting), advice.where
        else:
            alike = [(job, count) for job, count in self._idle() if holds(job.ad)]
            if not all(self._also_needs(job, advice) for job, _ in alike):
                return advice
            size, where = sum(count for _, count in alike), f'GridState == "idle" && {advice.where}'
        counts = self._queue.counters.clusters
        is_all = not self._dag and size == sum(counts.get(self._job.id.cluster, {}).values())
        return advice._replace(jobs=self._choice(where="" if is_all else where), size=size)

    def _idle(self) -> Sequence[tuple[Job, int]]:
        """A job of each autocluster, with the number that it stands for. None if there are too many."""
        self._queue.commit()
        store, ours = self._queue.store, jobs.c.cluster == self._job.id.cluster
        if self._dag:
            ours = jobs.c.cluster.in_(select(clusters.c.id).where(clusters.c.part_of == self._dag))
        query = select(jobs.c.shape, func.count()).where(jobs.c.state == State.IDLE.value, ours)
        rows = store.database.rows(query.group_by(jobs.c.shape).limit(_MOST_AUTOCLUSTERS + 1))
        if len(rows) > _MOST_AUTOCLUSTERS:
            return []
        return [(job, count) for shape, count in rows for job in store.first_in_line(shape, 1)]

    def _also_needs(self, job: Job, advice: Advice) -> bool:
        """A job that can run as it is must not be changed. One that waits for another cannot tell yet."""
        if self._queue.store.autoclusters.of(job) < 0:
            return True
        own = (one.advice for one in explain(self._manager, job, self._caller) if one.advice)
        return any(one.kind is advice.kind and set(advice.words) <= set(one.words) for one in own)

    def _choice(self, *options: str, where: str = "") -> tuple[str, ...]:
        """Each node of a DAG is a cluster of its own, so only a constraint names them all."""
        where = " && ".join(filter(None, (f"DAGManJobId == {self._dag}" * bool(self._dag), where)))
        batch = () if self._dag else (str(self._job.id.cluster),)
        return (*batch, *options, *(("--constraint", where) if where else ()))
