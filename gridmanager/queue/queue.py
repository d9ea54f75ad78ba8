"""The queue: applies events to jobs, commits the changes together, and only then lets anyone act on them.

Jobs with an attempt stay in memory. The rest stay on disk, however many they are.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gridmanager.errors import StorageError
from gridmanager.jobs import lifecycle
from gridmanager.jobs.events import Discard, Effect, Event, Record
from gridmanager.jobs.job import REMOTE_USER, Attributes, Cluster, Job, JobId, State
from gridmanager.jobs.placename import PlaceKind
from gridmanager.queue import rows
from gridmanager.queue.autoclusters import Autoclusters
from gridmanager.queue.changes import Changes, NewCluster, Write, event_row
from gridmanager.queue.counters import Counters
from gridmanager.queue.database import Database, Parameters, Statement, encode
from gridmanager.queue.lines import LONGEST, Heads, Lines
from gridmanager.queue.store import SET_CLUSTER_AD, SKIPPED, QueueStore
from gridmanager.queue.timeline import Timeline

log = logging.getLogger(__name__)

AT_ONCE = 4000
"""The jobs of a submit that are written in one turn of the loop."""
BACKLOG = 32
GATHER_SECONDS = 0.005
"""With that many idle jobs the rate matters more than the delay, so commits are at least this far apart."""


class Change(NamedTuple):
    before: Job
    after: Job
    effects: list[Effect]


Listener = Callable[[list[Change]], None]
"""Called after each commit, or several in a row. The list is empty after a submit."""


class Queue:
    def __init__(self, database: Database, clock: Callable[[], float] = time.time) -> None:
        self.store = QueueStore(database)
        self.timeline = Timeline(self.store)
        self.clock = clock
        self.counters = Counters()
        self.listeners: list[Listener] = []
        self.recorders: list[Callable[[Change], None]] = []
        """Called with each change before its commit. They may `write` and `remember`, and do no more."""
        self.failure: StorageError | None = None
        """Why the last commit failed. Its changes wait in memory, and nothing acts on them."""
        self.commits = 0
        """Until this grows, a row that was given to `write` may still be changed."""
        self.commit_seconds = 0.0
        """What a commit has taken lately."""
        self.placed: defaultdict[str, dict[str, Job]] = defaultdict(dict)
        """The jobs that have an attempt, by site and tag."""
        self._placed_by_id: dict[JobId, Job] = {}
        self._lines = Lines()
        self._heads = Heads()
        self._unsaved = Changes()
        self._unannounced: list[Change] = []
        self._committed: deque[list[Change]] = deque()
        self._scheduled: asyncio.Handle | None = None
        self._last_commit = 0.0
        self._submitting: dict[str, asyncio.Event] = {}
        self._last_reserved = self._last_used = self.store.last_cluster()
        if self.store.setting("id") is None:
            self.store.write(Changes(settings={"id": secrets.token_hex(6)}))
        self.id: str = self.store.setting("id")
        for counted in self.store.counters():
            self.counters.count(*counted)
        self.counters.owners.update(self.store.owners())
        for job in self.store.with_attempts():
            self._place(job, 1)

    def get(self, id: JobId) -> Job | None:
        if id in self._unsaved.jobs:
            return self._unsaved.jobs[id][1]
        return self._placed_by_id.get(id) or self.store.get(id)

    def attempts(self) -> dict[str, Job]:
        """All the jobs that have an attempt, by its tag."""
        return {tag: job for jobs in self.placed.values() for tag, job in jobs.items()}

    def reserve(self) -> int:
        """An id for a new cluster."""
        self._last_reserved = max(self._last_reserved, self._last_used) + 1
        return self._last_reserved

    def skip_to(self, id: int) -> None:
        """Give no new cluster this id or a lower one."""
        if id > self._last_used:
            self._last_used = id
            self.remember(SKIPPED, id)

    def unreserve(self, id: int) -> None:
        """Give back an id that was not used, so that a mistake leaves no gap in the numbers."""
        if id == self._last_reserved:
            self._last_reserved -= 1

    def stage(self, id: int, token: str, shared: Attributes, differences: Iterable[Attributes]) -> int:
        """Queue a small cluster with the next commit, and return its size. Its jobs appear only then."""
        submission = self._begin(id, token, shared, iter(differences), math.inf)
        self._unsaved.submissions[token] = submission
        self._schedule()
        return submission.size

    def add(self, id: int, token: str, shared: Attributes, differences: Iterable[Attributes]) -> int:
        """Queue a small cluster now, durably or not at all. Returns its size."""
        size = self.stage(id, token, shared, differences)
        try:
            self.commit()
        finally:
            self._unsaved.submissions.pop(token, None)
        return size

    async def submit(
        self,
        id: int,
        token: str,
        shared: Attributes,
        differences: Iterable[Attributes],
        writes: Sequence[Write] = (),
    ) -> tuple[int, int]:
        """Queue a cluster of any size along with `writes`, durably or not at all. Returns the id and size
        of the cluster that has this token, which an earlier call may have queued."""
        while token in self._submitting:
            await self._submitting[token].wait()
        if token in self._unsaved.submissions:
            self.commit()
        if done := self.store.submitted_as(token):
            return done
        remaining = iter(differences)
        submission = self._begin(id, token, shared, remaining, AT_ONCE)
        submission.writes = writes
        self._submitting[token] = asyncio.Event()
        try:
            if submission.size >= AT_ONCE:
                await self._write_ahead(submission, remaining)
            self._unsaved.submissions[token] = submission
            self._schedule()
            await self.durable()
        except BaseException:
            self._unsaved.submissions.pop(token, None)
            await self._withdraw(submission)
            raise
        finally:
            self._submitting.pop(token).set()
        return id, submission.size

    def expects(self, id: int) -> bool:
        """Whether this cluster is on its way in."""
        return id in self.store.arriving or any(
            s.cluster.id == id for s in self._unsaved.submissions.values()
        )

    def apply(self, job: Job, event: Event) -> Job:
        """The job after the event, which is `job` itself if nothing changed. `job` must be current:
        read since the last await, and not changed since."""
        now = int(self.clock())
        after, effects = lifecycle.step(job, event, now)
        if after is job:
            return job
        self._replace(job, after)
        for effect in effects:
            if isinstance(effect, Record):
                self._unsaved.events.append(event_row(after, effect, now))
            elif isinstance(effect, Discard) and effect.attempt.place.kind is PlaceKind.SITE:
                # Only a site must be reminded: a startd says what it has, and the rest keep no folder.
                self._unsaved.discards[effect.attempt.tag] = effect.attempt.site
        self._unannounced.append(change := Change(job, after, effects))
        for recorder in self.recorders:
            recorder(change)
        return after

    def annotate(self, job: Job, attributes: Attributes) -> None:
        """Set attributes on which nothing acts, even of a finished job. None takes one away."""
        own = {name: value for name, value in job.own.items() if name not in attributes}
        own |= {name: value for name, value in attributes.items() if value is not None}
        self._replace(job, replace(job, own=own))

    def amend(self, id: int, attributes: Attributes) -> bool:
        """Change a cluster's own ad, and so at once all its jobs that do not override these attributes.
        False, and nothing is changed, if placement reads them."""
        self.commit()
        old = self.store.cluster(id)
        if not self.store.autoclusters.shared(old).names.isdisjoint(map(str.lower, attributes)):
            return False
        new = self.store.keep(Cluster(id, {**old.attributes, **attributes}))
        self._lines.clear()
        for job in [job for job in self._placed_by_id.values() if job.id.cluster == id]:
            self._place(job, -1)
            self._place(replace(job, cluster=new), 1)
        self.write(SET_CLUSTER_AD, {"c": id, "ad": encode(new.attributes)})
        return True

    def first_in_line(self, autocluster: int) -> Job | None:
        """The idle job of this autocluster that should run next."""
        if not (line := self._lines.get(autocluster)) and self.counters.autoclusters[autocluster]:
            self.commit()
            # Many autoclusters are only ever looked at, so a line is read at length once it has moved.
            share = min(LONGEST, 4 + 20 * LONGEST // len(self.counters.autoclusters))
            most = min(1 if line is None else share, self.counters.autoclusters[autocluster])
            line = self._lines[autocluster] = deque(self.store.first_in_line(autocluster, most))
        return line[0] if line else None

    def heads(self) -> Heads:
        """The work for this grows with the autoclusters that have moved since the last call, not with all."""
        while self.counters.moved:
            for autocluster in list(self.counters.moved):
                self._heads.move(autocluster, self.first_in_line(autocluster))
                self.counters.moved.discard(autocluster)
        return self._heads

    def ask_about(self, names: Iterable[str]) -> None:
        """Make job attributes part of the autocluster, because a site or slot reads them."""
        known = self.store.autoclusters.asked_about
        if known.issuperset(names := {name.lower() for name in names}):
            return
        self.commit()
        if self.store.recluster(Autoclusters(known | names)):
            self._lines.clear()
            self.counters.moved.update(self.counters.autoclusters)
            self.counters.autoclusters.clear()
            for state, autocluster, _, number in self.store.counters():
                if state is State.IDLE and autocluster >= 0:
                    self.counters.autoclusters[autocluster] += number
                    self.counters.moved.add(autocluster)

    def remember(self, name: str, value: Any) -> None:
        """Store a setting with the next commit. None deletes it."""
        self._unsaved.settings[name] = value
        self._schedule()

    def recall(self, name: str, default: Any = None) -> Any:
        value = self._unsaved.settings[name] if name in self._unsaved.settings else self.store.setting(name)
        return default if value is None else value

    def write(self, statement: Statement, row: Parameters | None = None) -> None:
        """Run a statement on an extra's table in the next commit. It must break no constraint."""
        self._unsaved.writes.append((statement, row or {}))
        self._schedule()

    def discarded(self, tags: Iterable[str]) -> None:
        self._unsaved.discards.update(dict.fromkeys(tags))
        self._schedule()

    async def durable(self) -> None:
        """Returns when all changes so far are committed, along with the rest of this turn of the loop."""
        if unsaved := self._unsaved:
            await asyncio.sleep(0)
            if self._unsaved is unsaved:
                self.commit()

    def commit(self) -> None:
        """Make all changes so far durable. Raises StorageError, and then tries again by itself."""
        if not self._unsaved and self.failure is None:
            return
        if self.failure:  # A refused submit leaves nothing to write, and only a write shows that all is well.
            self._unsaved.settings["write_probe"] = secrets.token_hex(6)
        start = self.clock()
        try:
            self.timeline.write(self._unsaved, self._last_used)
        except StorageError as error:
            if self.failure is None:
                log.error("%s", error)
            self.failure = error
            raise
        self.commits += 1
        self._last_commit = self.clock()
        self.commit_seconds += (min(max(self._last_commit - start, 0), 1) - self.commit_seconds) / 8
        submitted, changes, recovered = self._unsaved.submissions, self._unannounced, self.failure
        self._unsaved, self._unannounced, self.failure = Changes(), [], None
        for submission in submitted.values():
            self._admit(submission)
        if changes:
            self._announce(changes)
        if submitted or recovered:
            self._announce([])

    def _begin(
        self, id: int, token: str, shared: Attributes, jobs: Iterator[Attributes], most: float
    ) -> NewCluster:
        submission = NewCluster(Cluster(id, shared), token, int(self.clock()))
        rows.take(submission, jobs, self.store.autoclusters, most)
        if id in self.store.arriving:  # an earlier try could not be withdrawn
            self.store.purge(id)
        self._last_used = max(self._last_used, id)
        return submission

    async def _write_ahead(self, submission: NewCluster, remaining: Iterator[Attributes]) -> None:
        """Write the jobs in parts, hidden, so that other work goes on meanwhile."""
        cluster, autoclusters = submission.cluster, self.store.autoclusters
        while submission.rows or submission.series:
            self.store.write_ahead(submission)
            await asyncio.sleep(0.001)  # a request takes several turns of the loop
            rows.take(submission, remaining, self.store.autoclusters, AT_ONCE)
        if self.store.autoclusters is not autoclusters:
            submission.counts = Counter()
            for state, autocluster, _, number in self.store.counters(cluster.id):
                submission.counts[state, autocluster] += number
        self.remember(f"arriving/{cluster.id}", None)

    async def _withdraw(self, submission: NewCluster) -> None:
        if (id := submission.cluster.id) in self.store.arriving:
            self._unsaved.settings.pop(f"arriving/{id}", None)
            with contextlib.suppress(StorageError):  # the rows stay hidden, and the next start deletes them
                for start in reversed(range(0, submission.size, 4 * AT_ONCE)):
                    self.store.purge(id, start)
                    await asyncio.sleep(0)

    def _admit(self, submission: NewCluster) -> None:
        cluster, counters = self.store.keep(submission.cluster), self.counters
        owner = cluster.attributes.get(REMOTE_USER)
        self.store.arriving.pop(cluster.id, None)
        if submission.jobs:
            for job, row in zip(submission.jobs, submission.rows, strict=True):
                if job.state is State.IDLE:
                    self._lines.join(row["shape"], job, counters.autoclusters[row["shape"]])
                counters.count(job.state, row["shape"], cluster.id, 1, owner)
            return
        for (state, autocluster), number in submission.counts.items():
            counters.count(state, autocluster, cluster.id, number, owner)
            self._lines.pop(autocluster, None)

    def _announce(self, changes: list[Change]) -> None:
        # Listeners change jobs, so they must not run inside a caller that is holding some.
        if changes and self._committed and self._committed[-1]:
            self._committed[-1] += changes  # jobs that were placed together go to their site as one array
        else:
            self._committed.append(changes)
            asyncio.get_running_loop().call_soon(self._tell_listeners)

    def _tell_listeners(self) -> None:
        changes = self._committed.popleft()
        for listener in list(self.listeners):
            listener(changes)

    def _schedule(self) -> None:
        if self._scheduled:
            return
        loop, since = asyncio.get_running_loop(), self.clock() - self._last_commit
        if self.counters.total[State.IDLE] >= BACKLOG and 0 <= since < GATHER_SECONDS:
            self._scheduled = loop.call_later(GATHER_SECONDS - since, self._commit_soon)
        else:
            self._scheduled = loop.call_soon(self._commit_soon)

    def _commit_soon(self) -> None:
        self._scheduled = None
        try:
            self.commit()
        except StorageError:
            self._scheduled = asyncio.get_running_loop().call_later(1, self._commit_soon)

    def _replace(self, before: Job, after: Job) -> None:
        unsaved, counters, cluster = self._unsaved.jobs, self.counters, before.id.cluster
        unsaved[before.id] = (unsaved[before.id][0] if before.id in unsaved else before.state, after)
        old, new = (
            self.store.autoclusters.of(job) if job.state is State.IDLE else 0 for job in (before, after)
        )
        owner = before.cluster.attributes.get(REMOTE_USER)
        counters.count(after.state, new, cluster, 1, owner)
        counters.count(before.state, old, cluster, -1, owner)
        if before.state is State.IDLE:
            self._lines.leave(old, before, counters.autoclusters[old] - (old == new))
        if after.state is State.IDLE:
            self._lines.join(new, after, counters.autoclusters[new] - 1)
        self._place(before, -1)
        self._place(after, 1)
        self._schedule()

    def _place(self, job: Job, number: int) -> None:
        if job.attempt is None:
            return
        self.counters.count_attempt(job, number)
        if number > 0:
            self.placed[job.attempt.site][job.attempt.tag] = self._placed_by_id[job.id] = job
        else:
            del self.placed[job.attempt.site][job.attempt.tag], self._placed_by_id[job.id]
