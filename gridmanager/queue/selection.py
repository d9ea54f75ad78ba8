"""Which jobs a request means, and reading them a page at a time so that the manager stays responsive."""

from __future__ import annotations

import asyncio
import bisect
import itertools
import re
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator
from dataclasses import dataclass

from gridmanager.attributes import ARRAY_INDEX
from gridmanager.errors import UserError
from gridmanager.jobs.causes import cause_id
from gridmanager.jobs.job import FINISHED, LIVE, REMOTE_USER, Job, JobId, State
from gridmanager.jobs.script import script_of
from gridmanager.jobs.study import meets
from gridmanager.queue.queue import Queue
from gridmanager.queue.store import LAST
from gridmanager.validation import Constraint, parse_constraint

PAGE = 1000
START = JobId(0, -1)


@dataclass(frozen=True)
class Selection:
    """With no clusters and no jobs, it means all: everyone's, or those of the remote user `owner`."""

    clusters: frozenset[int] = frozenset()
    jobs: frozenset[JobId] = frozenset()
    constraint: Constraint | None = None
    owner: str | None = None
    cause: str | None = None
    """The id of a cause, as `jobs/causes.py` gives it."""

    @classmethod
    def parse(
        cls, queue: Queue, ids: Iterable[str], constraint: str | None = None, owner: str | None = None
    ) -> Selection:
        """Each id is `CLUSTER`, `CLUSTER.PROC`, `CLUSTER_INDEX` or a batch's name, and must exist."""
        queue.commit()
        clusters, jobs = set(), set()
        for id in ids:
            if _belongs(task := _array_task(queue, id), owner) and task:
                jobs.add(task.id)
            elif not (numbers := re.fullmatch(r"([0-9]{1,15})(?:\.([0-9]{1,9}))?", id)):
                if not (named := queue.store.clusters_named(id, owner)):
                    raise UserError(f"{id!r} is neither a job id such as 12 or 12.3, nor the name of a batch")
                clusters.update(named)
            elif not _belongs(queue.get(job := JobId(int(numbers[1]), int(numbers[2] or 0))), owner):
                raise UserError(f"there is no job {id}; `grid q --all` lists the jobs")
            elif numbers[2] is None:
                clusters.add(job.cluster)
            else:
                jobs.add(job)
        expression = parse_constraint(constraint) if constraint else None
        singles = frozenset(job for job in jobs if job.cluster not in clusters)
        return cls(frozenset(clusters), singles, expression, owner)

    @property
    def everything(self) -> bool:
        return not self.clusters and not self.jobs

    async def pages(
        self, queue: Queue, states: Collection[State], after: JobId | None = None, mentioning: str = ""
    ) -> AsyncGenerator[list[Job], None]:
        """The selected jobs in order of id. Each page is current until its reader awaits.

        With `mentioning`, jobs that have none of those attributes among their own may be left out.
        """
        test = self.constraint
        for page in self._candidates(queue, frozenset(states), max(after or START, START), mentioning):
            mine = (job for job in page if _belongs(job, self.owner))
            if chosen := [job for job in mine if not test or meets(job, test)]:
                yield chosen
            await asyncio.sleep(0)

    def _candidates(
        self, queue: Queue, states: frozenset[State], after: JobId, mentioning: str
    ) -> Iterator[list[Job]]:
        scopes = itertools.groupby(self._scopes(queue, after, states), lambda scope: scope[1])
        for last, run in scopes:
            ids = (id for id, _ in run)
            if last is None:
                while some := list(itertools.islice(ids, PAGE)):
                    found = (
                        job for id in some if id > after and (job := queue.get(id)) and job.state in states
                    )
                    yield [job for job in found if not self.cause or cause_id(job) == self.cause]
                continue
            cursor = max(next(ids), after)
            while len(page := _page(queue, cursor, last, states, mentioning, self.cause)) == PAGE:
                cursor = page[-1].id
                yield page
            yield page

    def _scopes(
        self, queue: Queue, after: JobId, states: frozenset[State]
    ) -> Iterator[tuple[JobId, int | None]]:
        """In order, each run of clusters as its start and its last cluster, and each single job."""
        if not self.everything:
            yield from sorted([*_runs(self.clusters), *((job, None) for job in self.jobs)])
        elif self.owner is None:
            yield START, LAST
        else:
            last = after.cluster - 1
            while theirs := queue.store.clusters_of(self.owner, last, PAGE):
                last = theirs[-1]
                yield from _runs(id for id in theirs if states & FINISHED or id in queue.counters.clusters)


def _array_task(queue: Queue, id: str) -> Job | None:
    """The job that `CLUSTER_INDEX` names, as in Slurm. An array's jobs are in the order of their indices."""
    numbers = re.fullmatch(r"([0-9]{1,15})_([0-9]{1,10})", id)
    if not (numbers and (first := queue.get(JobId(int(numbers[1]), 0))) and (script := script_of(first))):
        return None

    def index_of(proc: int) -> int:
        """A batch that extends an array has only some of its tasks."""
        return int(job.number(ARRAY_INDEX, -1)) if (job := queue.get(first.id._replace(proc=proc))) else LAST

    proc = bisect.bisect_left(range(script.array.count if script.array else 0), int(numbers[2]), key=index_of)
    return queue.get(first.id._replace(proc=proc)) if index_of(proc) == int(numbers[2]) else None


def _belongs(job: Job | None, owner: str | None) -> bool:
    return job is not None and (owner is None or job.cluster.attributes.get(REMOTE_USER) == owner)


def _runs(clusters: Iterable[int]) -> list[tuple[JobId, int]]:
    runs: list[tuple[JobId, int]] = []
    for id in sorted(clusters):
        runs.append((runs.pop()[0] if runs and runs[-1][1] == id - 1 else JobId(id, -1), id))
    return runs


def _page(
    queue: Queue, after: JobId, last: int, states: frozenset[State], mentioning: str, cause: str | None
) -> list[Job]:
    """Both tables are read at one moment, so a job that moves between them is seen exactly once."""
    queue.commit()
    jobs = []
    for finished, all_there in ((False, LIVE), (True, FINISHED)):
        if wanted := states & all_there:
            some = None if wanted == all_there else wanted
            jobs += queue.store.page(
                finished, after, PAGE, None, some, last=last, mentioning=mentioning, cause=cause
            )
    return sorted(jobs, key=lambda job: job.id)[:PAGE]
