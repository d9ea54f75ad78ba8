"""Waiting for jobs. The reply streams their progress, and ends with how they did."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from typing import Any, Literal, NotRequired, Self

from aiohttp import web

from gridmanager.api.access import caller, still_authorised
from gridmanager.api.actions import DISMISSED
from gridmanager.api.base import CAUSE, COUNTS, MANAGER, STOPPING, Ids, selection
from gridmanager.api.routing import Lines, Routes, noted, record
from gridmanager.errors import StorageError
from gridmanager.intake.callers import Caller
from gridmanager.jobs.job import FINISHED, State
from gridmanager.manager import Manager
from gridmanager.queue.queue import Change
from gridmanager.queue.selection import Selection
from gridmanager.reporting import overview
from gridmanager.reporting.causes import causes
from gridmanager.tasks import pause

PROGRESS_SECONDS = 0.5
PROGRESS_SHARE = 0.03
"""The share of a core that one wait may spend on progress. It matters only with very many batches."""
_SETTLED = FINISHED | {State.HELD}
_PROGRESS = record(
    outcome=NotRequired[noted(Literal["succeeded", "failed", "timeout", "stopped"], "On the last line")],
    counts=NotRequired[COUNTS],
    causes=NotRequired[list[CAUSE]],
    notes=NotRequired[list[str]],
    transfers=NotRequired[noted(list, "Each has a name, the bytes so far, and the size")],
)

routes = Routes()


class Wait:
    """One wait for jobs. With no ids, it covers every batch whose end no wait has yet reported."""

    def __init__(self, manager: Manager, chosen: Selection, who: Caller) -> None:
        self._everything = chosen.everything and not who.remote
        if chosen.everything and who.remote:
            live = (tally.cluster for tally in manager.queue.store.batches(who.user, unfinished=True))
            chosen = Selection(frozenset({*manager.queue.store.unreported(who.user), *live}))
        self._caller = who
        self.wake = asyncio.Event()
        self._manager = manager
        self._queue = manager.queue
        self._chosen = chosen
        self._states = {id: job.state for id in chosen.jobs if (job := self._queue.get(id))}
        self._excused = self._replaced() if self._everything else 0
        self._covered = self._clusters() | {job.cluster for job in chosen.jobs}
        self._newest = self._queue.store.last_cluster()

    def __enter__(self) -> Self:
        self._queue.listeners.append(self.notice)
        self._manager.waits.append(self._covers)
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.listeners.remove(self.notice)
        self._manager.waits.remove(self._covers)

    def notice(self, changes: list[Change]) -> None:
        self._states.update((job.id, job.state) for _, job, _ in changes if job.id in self._states)
        if self.settled():
            self.wake.set()

    def settled(self) -> bool:
        counters = self._queue.counters
        chosen = (counters.clusters.get(cluster, ()) for cluster in self._chosen.clusters)
        groups = [counters.total] if self._everything else chosen
        return all(map(_SETTLED.issuperset, groups)) and _SETTLED.issuperset(self._states.values())

    def counts(self) -> Counter[State]:
        store, counters = self._queue.store, self._queue.counters
        if self._everything:
            return store.endings() + counters.total
        total = Counter(self._states.values()) + store.endings(self._chosen.clusters)
        for cluster in self._chosen.clusters:
            total.update(counters.clusters.get(cluster, ()))
        return total

    def progress(self) -> dict[str, Any]:
        transfers = [
            moving for site in self._manager.sites if site.session for moving in site.session.transfers
        ]
        chosen = self._chosen.clusters | {job.cluster for job in self._chosen.jobs}
        parts = self._manager.places.breakdown(min(chosen)) if len(chosen) == 1 else None
        return {
            "counts": parts[1] if parts else self.counts(),
            "transfers": [] if self._caller.remote else transfers,
            "notes": overview.notes(self._manager, chosen, self._caller),
        }

    def outcome(self) -> dict[str, Any]:
        counts, clusters = self.counts(), self._clusters()
        bad = {state for state in (State.FAILED, State.HELD) if counts[state]}
        bad |= {State.REMOVED} if counts[State.REMOVED] > self._excused else set()
        covered = Selection(frozenset(clusters), self._chosen.jobs)
        found = causes(self._queue, covered, bad)
        if counts[State.COMPLETED] and not covered.everything:
            found += causes(self._queue, covered, {State.COMPLETED})
        with contextlib.suppress(StorageError):  # a later wait reports them again
            self._queue.store.mark_reported([c for c in clusters if c not in self._queue.counters.clusters])
        outcome = {"outcome": "failed" if bad else "succeeded", "counts": counts, "causes": found}
        kept = (
            [] if covered.everything or self._caller.remote else overview.kept_notes(self._manager, covered)
        )
        return outcome | {"notes": kept} if kept else outcome

    def _covers(self, cluster: int) -> bool:
        """Whether the wait needs this cluster's history, without which a failure would pass as success."""
        return cluster in self._covered or (self._everything and cluster > self._newest)

    def _replaced(self) -> int:
        """Jobs that the user removed and then followed with another batch: a mistake, already dealt with."""
        dismissed = set(self._queue.recall(DISMISSED, ())) & self._clusters()
        latest = {tally.cluster for tally in self._queue.store.batches(latest=True, most=1)}
        tallies = self._queue.store.tallies(dismissed - latest)
        counts = (overview.counts(self._manager, tally) for tally in tallies)
        return sum(count[State.REMOVED] + count[State.REMOVING] for count in counts)

    def _clusters(self) -> set[int]:
        if self._everything:
            return self._queue.store.unreported() | self._queue.counters.clusters.keys()
        return set(self._chosen.clusters)


@routes.add("POST /v1/jobs/wait", _PROGRESS, remote=True)
async def wait(request: web.Request, *, ids: Ids = (), timeout: float | None = None) -> Lines:
    """Report progress until the jobs are finished or held."""
    manager, loop = request.app[MANAGER], asyncio.get_running_loop()
    deadline = loop.time() + (float("inf") if timeout is None else timeout)
    with Wait(manager, selection(request, ids), caller(request)) as waiting:
        while True:
            if waiting.settled() and await _is_final(manager) and waiting.settled():
                last = waiting.outcome()
            elif request.app[STOPPING].is_set() or not await still_authorised(request):
                last = {"outcome": "stopped"}
            elif loop.time() >= deadline:
                last = {"outcome": "timeout", **waiting.progress()}
            else:
                start, progress = time.thread_time(), waiting.progress()
                rest = max(PROGRESS_SECONDS, (time.thread_time() - start) / PROGRESS_SHARE)
                yield [progress]
                await pause(waiting.wake, min(rest, deadline - loop.time()))
                continue
            yield [last]
            return


async def _is_final(manager: Manager) -> bool:
    """What the counts say is committed, has been seen by all who might act on it, and is in the logs."""
    try:
        manager.queue.commit()
        await manager.logs.caught_up()
        manager.queue.commit()
    except StorageError:
        return False
    return True
