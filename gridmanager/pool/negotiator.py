"""Matches idle jobs to startds. It deals in autoclusters, so one match serves any number of like jobs.

Free room is filled first. Then each startd is sent ahead as much of its present autocluster as it will get
through in a few round trips, so a slot never waits for one. That is taken back if another has room.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass

import classads
from glidein.starter import Needs
from gridmanager.jobs.events import Recall
from gridmanager.jobs.job import WAITING_AT_SITE, Job, State
from gridmanager.pool.worker import Worker, needs_of, within
from gridmanager.queue.changes import urgency
from gridmanager.queue.queue import Queue
from gridmanager.scheduling.shares import Shares, Turns

MOST_AHEAD = 512
"""Jobs for one startd, and also its results that may wait to be put in place."""
MOST_AT_ONCE = 250
"""Jobs for one pass. No job leaves until its pass ends, so in one long pass each would wait for all."""
MOST_CORELESS = 200
"""Jobs that run beside the manager at once. HTCondor's local universe has the same limit."""
WORTH_SENDING_AHEAD = 50
"""A job that takes longer than this many horizons loses less than 1% by waiting for a round trip."""


@dataclass
class AutoclusterStats:
    """What is known of an autocluster."""

    needs: Needs
    asked: float
    """The run time that its jobs ask for."""
    seconds: float | None = None
    """The run time that they turn out to have."""
    reserved: Worker | None = None
    """A startd that is being emptied for it."""

    @property
    def expected(self) -> float:
        return self.asked or self.seconds or 0


class Negotiator:
    def __init__(
        self,
        queue: Queue,
        shares: Shares,
        admits: Callable[[Job, Worker], bool],
        assign: Callable[[Job, Worker, str], bool],
    ) -> None:
        self.open: dict[Worker, None] = {}
        """Those that may have room. A pass drops those that have none."""
        self.overfull: dict[Worker, None] = {}
        self.may_start: Callable[[Job], bool] = lambda job: True
        self.at_home: Callable[[], list[Worker]] = list
        """The startds of this computer."""
        self._shares = shares
        self._queue = queue
        self._admits = admits
        self._assign = assign
        self._kinds: dict[int, AutoclusterStats] = {}
        self._given = 0

    def kind(self, autocluster: int, job: Job) -> AutoclusterStats:
        if (kind := self._kinds.get(autocluster)) is None:
            if len(self._kinds) > 100_000:
                self._kinds.clear()
            kind = self._kinds[autocluster] = AutoclusterStats(needs_of(job), job.number("BatchRuntime"))
        return kind

    def learn(self, autocluster: int, seconds: float) -> None:
        if kind := self._kinds.get(autocluster):
            # One long job counts at once, so that no more are piled up behind such.
            kind.seconds = max(
                seconds if kind.seconds is None else 0.9 * kind.seconds + 0.1 * seconds, seconds / 4
            )

    def rank(self, job: Job, autocluster: int, worker: Worker) -> float | None:
        """None if the job cannot run there, however empty it is."""
        kind = self.kind(autocluster, job)
        if autocluster not in worker.matches:
            fits = within(kind.needs, worker.total) and self._admits(job, worker)
            agreed = fits and classads.matches(job.ad, worker.ad)
            worker.matches[autocluster] = classads.rank(job.ad, worker.ad) if agreed else None
        return worker.matches[autocluster] if self._queue.clock() + kind.expected < worker.ends else None

    def negotiate(self) -> bool:
        """One pass. False if it was cut short, and another should follow."""
        self._given = 0
        if autoclusters := self._queue.heads().coreless:
            self._serve_coreless(list(autoclusters))
        self.open = {worker: None for worker in self.open if worker.takes_work}
        if self.open and self._queue.counters.autoclusters:
            choosy = [worker for worker in self.open if "Rank" in worker.ad]
            for worker in choosy:
                self._serve_preference(worker, evict=False)
            blocked: dict[Worker, Needs] = {}
            spoken_for: set[Worker] = set()
            self._each_in_turn(
                Turns(self._shares, self._queue.heads()),
                lambda job, autocluster: self._with_room(job, autocluster, blocked, spoken_for),
                lambda: len(spoken_for) == len(self.open) and all(w.free.cpus <= 0 for w in self.open),
            )
            if self._given >= MOST_AT_ONCE:
                return False
            for worker in choosy:
                self._serve_preference(worker, evict=True)
            claimed = {worker.claim for worker in self.open if worker.claim is not None}
            self._each_in_turn(
                Turns.among(self._shares, self._heads(claimed)),
                lambda job, autocluster: self._with_claim(job, autocluster, blocked),
            )
            self.open = {
                w: None for w in self.open if w.free.cpus > 0 or self._wants_ahead(w) or "Rank" in w.ad
            }
        if self.overfull:
            self._take_back()
        return self._given < MOST_AT_ONCE

    def _serve_coreless(self, autoclusters: list[int]) -> None:
        first_in_line = self._queue.first_in_line
        for worker in (worker for worker in self.at_home() if worker.takes_work):
            heads = Turns.among(self._shares, ((job, s) for s in autoclusters if (job := first_in_line(s))))
            while heads and worker.coreless < MOST_CORELESS:
                job = first_in_line(autocluster := heads.pop())
                if job is None or not self.may_start(job) or self.rank(job, autocluster, worker) is None:
                    continue
                if within(self.kind(autocluster, job).needs, Needs(*(max(room, 0) for room in worker.free))):
                    self._give(job, autocluster, worker)
                    if job := first_in_line(autocluster):
                        heads.push(job, autocluster)

    def _heads(self, autoclusters: Iterable[int]) -> Iterator[tuple[Job, int]]:
        for autocluster in list(autoclusters):
            if job := self._head(autocluster):
                yield job, autocluster

    def _head(self, autocluster: int) -> Job | None:
        known_useless = all(worker.matches.get(autocluster, 0) is None for worker in self.open)
        job = None if known_useless else self._queue.first_in_line(autocluster)
        return job if job and self.kind(autocluster, job).needs.cpus else None

    def _each_in_turn(
        self,
        heads: Turns,
        choices: Callable[[Job, int], Iterator[Worker]],
        done: Callable[[], bool] = lambda: False,
    ) -> None:
        """Give out jobs by share, priority and age. `choices` yields startds for an autocluster's jobs."""
        workers: dict[int, Iterator[Worker]] = {}
        while heads and self._given < MOST_AT_ONCE and not done():
            autocluster = heads.pop()
            job = self._head(autocluster)
            if job is None or not self.may_start(job):
                continue
            if worker := next(
                workers.get(autocluster) or workers.setdefault(autocluster, choices(job, autocluster)), None
            ):
                self._give(job, autocluster, worker)
                if job := self._queue.first_in_line(autocluster):
                    heads.push(job, autocluster)

    def _ranked(self, job: Job, autocluster: int, blocked: Container[Worker] = ()) -> list[Worker]:
        ranks = {
            w: rank
            for w in self.open
            if w not in blocked and (rank := self.rank(job, autocluster, w)) is not None
        }
        return sorted(ranks, key=lambda worker: -ranks[worker])

    def _with_room(
        self, job: Job, autocluster: int, blocked: dict[Worker, Needs], spoken_for: set[Worker]
    ) -> Iterator[Worker]:
        """`blocked` has the room that startds are keeping for earlier jobs. `spoken_for` are those startds,
        and the ones that earlier jobs have a claim on."""
        kind, ranked = self.kind(autocluster, job), self._ranked(job, autocluster)
        for worker in ranked:
            while within(_beside(kind.needs, blocked.get(worker)), worker.free):
                if not worker.glidein.serves(job.cluster.remote_user):  # another has just taken it
                    break
                worker.claim, kind.reserved = autocluster, None
                yield worker
        # Smaller jobs that came later would fill each gap for ever, so one startd keeps room for it.
        spoken_for.update(worker for worker in ranked if worker.claim == autocluster)
        others = [worker for worker in ranked if worker not in spoken_for]
        if (
            kind.reserved is None
            or kind.reserved in spoken_for
            or not kind.reserved.takes_work
            or self.rank(job, autocluster, kind.reserved) is None
        ):
            kind.reserved = max(others, key=lambda worker: worker.free.cpus, default=None)
        if kind.reserved:
            blocked.setdefault(kind.reserved, kind.needs)
            spoken_for.add(kind.reserved)

    def _with_claim(self, job: Job, autocluster: int, blocked: Container[Worker]) -> Iterator[Worker]:
        wanting = [
            worker for worker in self._ranked(job, autocluster, blocked) if worker.claim == autocluster
        ]
        while wanting := [worker for worker in wanting if self._wants_ahead(worker)]:
            yield from wanting

    def _wants_ahead(self, worker: Worker) -> bool:
        kind = self._kinds.get(worker.claim) if worker.claim is not None else None
        if kind is None or kind.seconds is None or worker.unrecorded > MOST_AHEAD:
            return False
        horizon = self._horizon(worker)
        if kind.seconds > WORTH_SENDING_AHEAD * horizon:
            return False
        slots = min(have // need for have, need in zip(worker.total, kind.needs, strict=True) if need)
        ahead = min(math.ceil(slots * horizon / (kind.seconds + 0.001)), MOST_AHEAD)
        return len(worker.jobs) - worker.coreless < slots + ahead

    def _serve_preference(self, worker: Worker, evict: bool) -> None:
        """A machine with a RANK gets the jobs that it likes best, evicting others if there is no room."""
        placed = self._queue.placed[worker.name]
        while True:
            liked = [
                (classads.rank(worker.ad, job.ad), -urgency(job), job, autocluster)
                for job, autocluster in self._heads(self._queue.counters.autoclusters)
                if self.rank(job, autocluster, worker) is not None and self.may_start(job)
            ]
            if not liked:
                return
            best, _, job, autocluster = max(liked, key=lambda entry: entry[:2])
            held = [placed[tag] for tag in worker.jobs if tag in placed]
            displaces = any(classads.rank(worker.ad, other.ad) < best for other in held)
            if within(self.kind(autocluster, job).needs, worker.free):
                if best == min(entry[0] for entry in liked):
                    return
            elif not (evict and displaces) or any(other.state is not State.RUNNING for other in held):
                return
            self._give(job, autocluster, worker)

    def _give(self, job: Job, autocluster: int, worker: Worker) -> None:
        tag = secrets.token_hex(10)
        self._given += 1
        if self._assign(job, worker, tag):
            worker.take(tag, self.kind(autocluster, job).needs, autocluster, self._queue.clock())
            if min(worker.free) < 0:
                self.overfull[worker] = None

    def _take_back(self) -> None:
        self.overfull = {worker: None for worker in self.overfull if worker.sender and min(worker.free) < 0}
        spare = {worker: worker.free.cpus for worker in self.open if worker.free.cpus > 0}
        if not spare or any(
            self._queue.counters.sites[worker.name][State.VACATING] for worker in self.overfull
        ):
            return
        for worker in self.overfull:
            overdue, excess = self._queue.clock() - 3 * self._horizon(worker), -worker.free.cpus
            for tag, (needs, autocluster, since) in reversed(worker.jobs.items()):
                job = self._queue.placed[worker.name].get(tag)
                if excess <= 0 or since > overdue or job is None or job.state not in WAITING_AT_SITE:
                    continue
                for other in spare:
                    roomy = spare[other] >= needs.cpus and within(needs, other.free)
                    if roomy and self.rank(job, autocluster, other) is not None:
                        spare[other] -= needs.cpus
                        excess -= needs.cpus
                        self._queue.apply(job, Recall("it was sent ahead, and another slot is free"))
                        break

    def _horizon(self, worker: Worker) -> float:
        """The seconds of work that a startd should have in hand. More takes a round trip and a commit."""
        return 0.2 + 3 * (worker.round_trip + self._queue.commit_seconds)


def _beside(needs: Needs, kept: Needs | None) -> Needs:
    """The room that a job must find. What is kept for another matters only where this one takes some."""
    if kept is None:
        return needs
    return Needs(*(need and need + other for need, other in zip(needs, kept, strict=True)))
