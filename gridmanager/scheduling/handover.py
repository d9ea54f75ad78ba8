"""Lets a job go whose dependency is met, with its ancestors' outputs laid over its snapshot."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from gahp.messages import Code
from gahp.server import Failure
from gahp.store import Store
from gridmanager.errors import UserError
from gridmanager.jobs import dependency
from gridmanager.jobs.dependency import Ancestor
from gridmanager.jobs.events import Event, Hold, HoldCode, Unblock
from gridmanager.jobs.heritage import NeedsHome, check_order
from gridmanager.jobs.job import SNAPSHOT, SNAPSHOT_TIME, Attributes, Job, JobId
from gridmanager.jobs.launch import transfers, works_in_place
from gridmanager.queue.queue import Queue
from gridmanager.queue.selection import Selection
from gridmanager.sandbox.ancestry import BatchLogs, Lineage
from gridmanager.sandbox.fileclock import FileClock
from gridmanager.sandbox.named import named_by
from gridmanager.sandbox.overlay import LinkIndex, Overlay
from gridmanager.sandbox.redirections import Redirections
from gridmanager.sandbox.sent import SentInputs
from gridmanager.sandbox.snapshots import Snapshots, sources_of
from gridmanager.sites.kept import KeptIndex, Loss
from gridmanager.tasks import Tasks

AT_ONCE = 500
RETRY_SECONDS = 15


class Awaited(NamedTuple):
    """The ancestors of jobs that go ahead."""

    named: tuple[Ancestor, ...]
    unfinished: Mapping[JobId, Job]
    """Those, near and far, whose outputs the site gives them."""


class _Ready(NamedTuple):
    ancestors: tuple[Ancestor, ...]
    was: tuple[str, str]
    """The job's dependency and snapshot when that was met."""


class Handover:
    def __init__(
        self, queue: Queue, store: Store, snapshots: Snapshots, kept: KeptIndex, tasks: Tasks
    ) -> None:
        self.logs = BatchLogs(store)
        self.delays: dict[int, str] = {}
        """What the jobs of a cluster still wait for, if that may take long."""
        self._queue, self._store, self._snapshots, self._kept, self._tasks = (
            queue,
            store,
            snapshots,
            kept,
            tasks,
        )
        self._ready: dict[int, dict[int, _Ready]] = {}
        """By cluster and proc. Each cluster has a task, so that one's large files delay no other."""
        self._losses: dict[JobId, str] = {}

    def add(self, job: Job, ancestors: tuple[Ancestor, ...]) -> None:
        if (cluster := job.id.cluster) not in self._ready:
            self._ready[cluster] = {}
            self._tasks.keep(lambda: self._drain(cluster))
        self._ready[cluster][job.id.proc] = _Ready(ancestors, _circumstances(job))

    async def so_far(self, jobs: Sequence[Job], ancestors: Awaited) -> Attributes:
        """The snapshot for jobs that are alike and go ahead, with what has come home. Raises NeedsHome."""
        named, unfinished = ancestors
        events = await self._prepare(
            {_Ready(named, _circumstances(jobs[0])): [*jobs]}, LinkIndex(), unfinished
        )
        self.delays.pop(jobs[0].id.cluster, None)
        if not events or not isinstance(event := events[jobs[0].id.proc], Unblock):
            raise NeedsHome("their ancestors' outputs cannot all be had now")
        writes = await asyncio.to_thread(self.logs.inherited, jobs[0], unfinished)
        if any(output.piece for outputs in writes.outputs.values() for _, output in outputs):
            raise NeedsHome("lines that their ancestors add to a file are being joined here")
        if not jobs[0].number("DAGManJobId"):  # among a DAG's nodes, the last to end has the last word
            last = {path: writers[-1] for path, writers in writes.outputs.items()}
            files = {path: int(batch) for path, (batch, output) in last.items() if output.size is not None}
            await asyncio.to_thread(check_order, jobs, unfinished.values(), files)
        return event.snapshot

    async def appended_by(self, jobs: Iterable[Job]) -> dict[int, set[str]]:
        """`Redirections.appended` of each batch, which goes by its first and last jobs."""
        batches = itertools.groupby(sorted(jobs, key=lambda job: job.id), lambda job: job.id.cluster)
        ends = {cluster: (first, *rest[-1:]) for cluster, (first, *rest) in batches}

        def appended(job: Job) -> set[str]:
            return Redirections(job, SentInputs(job, self._store), self._store).appended()

        def read() -> dict[int, set[str]]:
            return {cluster: set[str]().union(*map(appended, theirs)) for cluster, theirs in ends.items()}

        return await asyncio.to_thread(read) if ends else {}

    async def _drain(self, cluster: int) -> None:
        ready, links = self._ready[cluster], LinkIndex()
        while some := dict(itertools.islice(ready.items(), AT_ONCE)):
            with self._snapshots.collector.paused():
                events = await self._prepare(self._current(cluster, some), links)
                for job in itertools.chain(*self._current(cluster, some).values()):
                    if events and (event := events.get(job.id.proc)):
                        self._queue.apply(job, event)
                await self._queue.durable()
            if events is None:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self.delays.pop(cluster, None)
            for proc in [proc for proc, was in some.items() if ready[proc] is was]:
                del ready[proc]
        del self._ready[cluster]

    def _current(self, cluster: int, some: dict[int, _Ready]) -> dict[_Ready, list[Job]]:
        """Those that still wait as they did, with the ones that are alike together."""
        alike: dict[_Ready, list[Job]] = {}
        for proc, ready in some.items():
            job = self._queue.get(JobId(cluster, proc))
            if (
                job
                and job.state in dependency.FOLLOWED
                and job.flag(dependency.WAITING)
                and _circumstances(job) == ready.was
            ):
                alike.setdefault(ready, []).append(job)
        return alike

    async def _prepare(
        self, alike: dict[_Ready, list[Job]], links: LinkIndex, unfinished: Container[JobId] = ()
    ) -> dict[int, Event] | None:
        """The event for each proc. None if a site that has outputs cannot be reached for now."""
        groups = list(alike.values())
        lineages = [
            Lineage([job.id.proc for job in jobs], ready.ancestors, list(self._periods(ready.ancestors)))
            for ready, jobs in alike.items()
        ]
        sources = [{source for job in jobs for source in sources_of(job)} for jobs in groups]
        events: list[Event] = []
        try:
            if groups:
                everyone = await asyncio.to_thread(self.logs.add_lineages, groups[0][0].id.cluster, lineages)
                await self._fetch_kept(groups[0][0], everyone if any(sources) else ())
                snapshots = await asyncio.to_thread(self._overlay, groups, sources, links, unfinished)
                events = list(map(Unblock, snapshots))
        except (Failure, UserError, OSError) as error:
            why = (
                f"{error.filename}: {error.strerror}"
                if isinstance(error, OSError)
                else str(error).rstrip(".")
            )
            if isinstance(error, Failure) and error.code != Code.FAULT:
                self.delays[groups[0][0].id.cluster] += f": {why}"
                return None
            reason = f"Its ancestors' outputs cannot all be had: {why}. A release goes on with what there is."
            events = [Hold(reason, HoldCode.INPUT)] * len(groups)
        return {job.id.proc: event for jobs, event in zip(groups, events, strict=True) for job in jobs}

    def _periods(self, ancestors: Iterable[Ancestor]) -> Iterable[tuple[float, float]]:
        """When those ran that write in the user's folders by themselves. A batch goes by its first job."""
        for cluster, proc in ancestors:
            job = self._queue.get(JobId(cluster, proc or 0))
            if job and works_in_place(job) and not job.text("DAGFile") and not job.cluster.remote_user:
                start = max(job.number(SNAPSHOT_TIME, job.number("QDate")), job.number("JobStartDate"))
                is_alone = proc is not None or not self._queue.get(JobId(cluster, 1))
                ended = job.number("EnteredCurrentStatus") if is_alone and job.number("CompletionDate") else 0
                end, clock = (
                    min(ended + 1 if ended else 1e18, self._queue.clock()),
                    FileClock.of(job.text("Iwd")),
                )
                yield start + clock.ahead - clock.tick, end + clock.ahead

    async def _fetch_kept(self, job: Job, ancestors: Collection[Ancestor]) -> None:
        """Bring home what passed their sites' budgets, as nothing tells which files the job will read.

        Raises UserError if some of that is lost, unless the job has been held for it and released.
        """
        keeping = [ancestor for ancestor in ancestors if ancestor.cluster in self._kept]
        whole = frozenset(id for id, proc in keeping if proc is None)
        chosen = Selection(whole, frozenset(JobId(id, proc) for id, proc in keeping if proc is not None))
        for id, records in self._kept.among(chosen).items() if keeping else ():
            if all(record.intermediate for record in records):
                continue
            self.delays[job.id.cluster] = f"the outputs of {id} that are kept at {records[-1].site}"
            notes = await self._kept.settle(id, (), discard=False)
            if losses := [note for note in notes if isinstance(note, Loss)]:
                self._losses[id] = losses[0]
        for id, loss in self._losses.items():
            is_theirs = Ancestor(*id) in ancestors or Ancestor(id.cluster) in ancestors
            if is_theirs and loss not in job.text("LastHoldReason"):
                raise UserError(loss)

    def _overlay(
        self,
        groups: Sequence[list[Job]],
        sources: Sequence[set[str]],
        links: LinkIndex,
        unfinished: Container[JobId],
    ) -> list[Attributes]:
        """The attributes of the snapshot for each group of like jobs. It blocks."""
        found: list[Attributes] = []
        with self._store.writing() as writer:
            for (job, *others), theirs in zip(groups, sources, strict=True):
                id, own = job.text(SNAPSHOT), dict[str, object]()
                is_reader = theirs or not transfers(job)
                if is_reader and ((writes := self.logs.inherited(job, unfinished)).outputs or writes.periods):
                    taken = job.number(SNAPSHOT_TIME)
                    files = Overlay(self._store, self._snapshots, id, writes, taken=taken, links=links)
                    own |= self._snapshots.add(writer, theirs, id, files.record) if theirs else {}
                    own |= named_by([job, *others], files)
                found.append(own)
        return found


def _circumstances(job: Job) -> tuple[str, str]:
    return job.text(dependency.ATTRIBUTE), job.text(SNAPSHOT)
