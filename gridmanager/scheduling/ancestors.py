"""Reads from the queue which jobs a dependency names, and how far they have come."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Collection, Iterable, Iterator

from gridmanager.attributes import ARRAY_INDEX
from gridmanager.errors import Invalid, UserError, shown
from gridmanager.jobs import dependency, policy
from gridmanager.jobs.dependency import Ancestor, Condition, Dependency, HeldAs, Kind, Phase, Progress
from gridmanager.jobs.events import HoldCode, Release
from gridmanager.jobs.job import FINISHED, LIVE, WAITING_AT_SITE, Cluster, Job, JobId, State
from gridmanager.queue.queue import Queue
from gridmanager.queue.selection import PAGE

UNSTARTED = WAITING_AT_SITE | {State.IDLE}
_AT_A_LIMIT = {
    HoldCode.TOO_LONG: "its time limit",
    HoldCode.EXECUTED_TOO_LONG: "its allowed_execute_duration",
    HoldCode.OUT_OF_RESOURCES: "a limit of memory or disk",
}
_LEFT_TO_WAIT = (HoldCode.USER, HoldCode.SUBMITTED_ON_HOLD, HoldCode.CREDENTIAL, HoldCode.SYSTEM_POLICY)
_ENDED = (Phase.SUCCEEDED, Phase.FAILED)


class Ancestors:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._tasks = functools.lru_cache(maxsize=16)(self._read_tasks)

    def resolve(self, typed: Dependency, owner: str | None) -> Dependency:
        """The same with ids alone. Raises UserError if it names no job, or none of a remote `owner`."""
        self._queue.commit()
        conditions = (each for condition in typed.conditions for each in self._resolved(condition, owner))
        return typed._replace(conditions=tuple(dict.fromkeys(conditions)))

    def of(self, job: Job) -> Dependency:
        """The job's own. As in Slurm, `aftercorr` means the whole array if that has no such task."""
        try:
            own = dependency.parse(job.text(dependency.ATTRIBUTE))
        except Invalid:  # a hook can set any attribute, and this then names no job
            return Dependency((Condition(Kind.ANY),))
        if not own.has(Kind.CORRESPONDING):
            return own

        def settled(condition: Condition) -> Condition:
            cluster, proc = condition.ancestor
            if condition.kind is not Kind.CORRESPONDING or proc is not None:
                return condition
            is_task = job.number(ARRAY_INDEX, -1) >= 0 or job.id.proc or self._size(job.id.cluster) > 1
            proc = self._proc(cluster, _task(job)) if is_task else None
            return condition._replace(ancestor=Ancestor(cluster, proc))

        return own._replace(conditions=tuple(map(settled, own.conditions)))

    def namesakes(self, name: str, owner: str | None, since: int | None = None) -> list[int]:
        """One user's batches of this name: those that are unfinished, or else all from `since` on."""
        store, live = self._queue.store, self._queue.counters.clusters
        ids = (
            id for id in store.clusters_named(name, owner) if (id in live if since is None else id >= since)
        )
        return sorted(id for id in ids if store.cluster(id).remote_user == owner)

    def rivals(self, cluster: Cluster) -> list[int]:
        """The batches that a singleton waits for. A later one got into the queue first if it is let go."""
        waiting, live = self._queue.counters.waiting, self._queue.counters.clusters

        def is_ahead(id: int) -> bool:
            theirs = self._queue.store.cluster(id).attributes.get(dependency.ATTRIBUTE, "")
            return Kind.SINGLETON in theirs and id not in waiting and live[id].keys() != {State.HELD}

        others = self.namesakes(cluster.name, cluster.remote_user)
        return [id for id in others if id < cluster.id or (id > cluster.id and is_ahead(id))]

    def progress(self, ancestor: Ancestor, with_start: bool = False) -> Progress:
        """A batch has ended when all its jobs have, and has failed if any has."""
        cluster, proc = ancestor
        if proc is not None:
            return self._of_job(job) if (job := self._queue.get(JobId(cluster, proc))) else _unknown(ancestor)
        states = self._queue.counters.clusters.get(cluster, {}).keys()
        started = self._started(cluster) if with_start and states.isdisjoint(UNSTARTED) else None
        if states - {State.HELD}:
            return Progress(
                Phase.PENDING, f"{cluster} has not {'started' if with_start else 'ended'}", started
            )
        self._queue.commit()
        if not (tallies := self._queue.store.tallies([cluster])):
            return _unknown(ancestor)
        failed = None
        for job in self.jobs(cluster, [State.HELD]):
            if (failed := self._of_job(job)).phase not in _ENDED:
                return failed._replace(started=started)
        if not failed and tallies[0].completed < tallies[0].size:
            failed = self._of_job(next(self.jobs(cluster, [State.FAILED, State.REMOVED], 1)))
        return (failed or Progress(Phase.SUCCEEDED, f"{cluster} succeeded"))._replace(started=started)

    def jobs(self, cluster: int, states: Collection[State], at_once: int = PAGE) -> Iterator[Job]:
        self._queue.commit()
        for finished, those in ((False, LIVE), (True, FINISHED)):
            after, wanted = JobId(cluster, -1), those.intersection(states)
            while wanted and (page := self._queue.store.page(finished, after, at_once, cluster, wanted)):
                yield from page
                after = page[-1].id

    def _of_job(self, job: Job) -> Progress:
        started = job.number("JobStartDate") if job.number("NumJobStarts") else None
        if job.state in FINISHED:
            phase = Phase.SUCCEEDED if job.state is State.COMPLETED else Phase.FAILED
            how = {State.COMPLETED: "succeeded", State.FAILED: "failed"}.get(job.state, "was removed")
            return Progress(phase, f"{job.id} {how}", started or job.number("EnteredCurrentStatus"))
        if job.state is not State.HELD:
            return Progress(Phase.PENDING, f"{job.id} is {job.state}", started)
        code, held = job.number("HoldReasonCode"), f"{job.id} is held"
        ends_itself = job.number("ReleaseAt") or isinstance(
            policy.periodic(job, self._queue.clock()), Release
        )
        if ends_itself or code in _LEFT_TO_WAIT:
            return Progress(Phase.PENDING, held, started)
        if code == HoldCode.DEPENDENCY and job.number("HoldReasonSubCode") == HeldAs.NEVER:
            return Progress(Phase.DOOMED, f"{held} because its own dependency can never be met", started)
        is_over = not policy.may_release(job) and not (job.attempt and job.attempt.unsaved)
        if code in _AT_A_LIMIT and is_over:
            return Progress(
                Phase.FAILED, f"{job.id} was stopped at {_AT_A_LIMIT[HoldCode(int(code))]}", started
            )
        return Progress(Phase.STUCK, held, started)

    def _started(self, cluster: int) -> float | None:
        latest = 0.0
        for job in self.jobs(cluster, frozenset(State)):
            if (started := self._of_job(job).started) is None:
                return None
            latest = max(latest, started)
        return latest or None

    def _resolved(self, condition: Condition, owner: str | None) -> Iterable[Condition]:
        if condition.kind is Kind.SINGLETON:
            return [condition]
        if condition.pattern:
            return [Condition(condition.kind, Ancestor(id)) for id in self._named(condition.pattern, owner)]
        (cluster, proc), typed = condition.ancestor, str(condition._replace(minutes=0)).partition(":")[2]
        if condition.task is not None:
            proc = self._proc(cluster, condition.task)
        job = self._queue.get(JobId(cluster, proc or 0))
        if (
            not job
            or (proc is None and condition.task is not None)
            or owner not in (None, job.cluster.remote_user)
        ):
            raise UserError(f"dependency: there is no job {typed}; `grid q --all` lists the jobs")
        return [condition._replace(ancestor=Ancestor(cluster, proc), task=None)]

    def _named(self, pattern: str, owner: str | None) -> list[int]:
        """Of each name that matches, the batches that are unfinished, or else the latest."""
        by_name: dict[str, list[int]] = {}
        for tally in self._queue.store.batches(owner):
            if fnmatch.fnmatchcase(tally.name, pattern):
                by_name.setdefault(tally.name, []).append(tally.cluster)
        store, live, found = self._queue.store, self._queue.counters.clusters, list[int]()
        for ids in by_name.values():
            own = [id for id in ids if store.cluster(id).remote_user == owner]
            found += [id for id in own if id in live] or own[-1:]
        if not found:
            raise UserError(f"dependency: no batch is named {shown(pattern)}; `grid q --all` lists them")
        return sorted(found)

    def _proc(self, cluster: int, task: int) -> int | None:
        """Most arrays count in steps of one, which saves reading them all."""
        if not (first := self._queue.get(JobId(cluster, 0))):
            return None
        guess = self._queue.get(JobId(cluster, task - _task(first)))
        return guess.id.proc if guess and _task(guess) == task else self._tasks(cluster).get(task)

    def _read_tasks(self, cluster: int) -> dict[int, int]:
        return {_task(job): job.id.proc for job in self.jobs(cluster, frozenset(State))}

    def _size(self, cluster: int) -> int:
        return self._queue.store.tallies([cluster])[0].size


def _task(job: Job) -> int:
    return int(job.number(ARRAY_INDEX, job.id.proc))


def _unknown(ancestor: Ancestor) -> Progress:
    return Progress(Phase.UNKNOWN, f"{ancestor} is no longer in the history")
