"""What startds report becomes the lifecycle's events. All of it is untrusted, and is checked here.

A result is put in its place, and then recorded in one step. The startd keeps it until that is committed.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gahp.arrivals import ArrivalCache
from gahp.store import Store
from glidein.messages import CheckpointSaved, FilePart, Updates
from glidein.status import Cause
from gridmanager.attributes import ERROR_LINE, TASK_CALL
from gridmanager.jobs import events, growth, launch
from gridmanager.jobs.job import ACTIVE, STOPPING, Job, State
from gridmanager.pool import updates
from gridmanager.pool.lanes import Lanes, PendingResult, Turn
from gridmanager.pool.received import Kept, ReceivedFiles
from gridmanager.pool.worker import Worker
from gridmanager.queue.queue import Queue
from gridmanager.sandbox import salvage, streams
from gridmanager.sandbox.checkpoints import Checkpoints
from gridmanager.sandbox.collection import conclude, concluding, not_collected
from gridmanager.sandbox.delivery import OutputSandbox
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sandbox.stageout import StageOutError, staged, staging_folder
from gridmanager.sandbox.syncing import Steps, together
from gridmanager.tasks import Tasks

log = logging.getLogger(__name__)

_WHERE = "in the manager's spool"

_Outcome = events.AttemptEvent | OSError | None
"""An OSError means that the result is neither in place nor kept."""


class Results:
    def __init__(
        self,
        queue: Queue,
        spool: Path,
        store: Store,
        quota: SpoolQuota,
        tasks: Tasks,
        ended: Callable[[Worker, str, events.StatusEvent], None],
        ceilings: Callable[[Worker, Job], growth.Ceilings],
    ) -> None:
        self.pick_up: Callable[[Worker, str], Job | None] = lambda worker, tag: None
        """Gives an attempt that the queue does not know to its job, if that is in doubt."""
        self.kept = Kept(spool)
        self.checkpoints = Checkpoints(store)
        self._store = store
        self._quota = quota
        self._ended, self._ceilings = ended, ceilings
        self._queue = queue
        self._spool = spool
        self._arriving: defaultdict[Worker, dict[str, ReceivedFiles]] = defaultdict(dict)
        self._replays: dict[asyncio.Task[Any] | None, dict[str, ReceivedFiles]] = {}
        self._caches = functools.cache(functools.partial(ArrivalCache.of, spool))
        self._lanes = Lanes(queue, tasks, self._stage_out_together, self._finish)

    def file(self, worker: Worker, message: FilePart, data: bytes) -> None:
        sets = self._sets(worker)
        if (name := str(message["set"])) not in sets:
            if len(sets) > 10_000:
                raise ValueError("too many sets of files at once")
            sets[name] = ReceivedFiles(self._spool, self._cache(worker))
        sets[name].add(message, data)

    def saved(self, worker: Worker, message: CheckpointSaved) -> None:
        self._lanes.add(
            PendingResult(worker, str(message["tag"]), None, self._claim(worker, message), message)
        )

    def update(self, worker: Worker, message: Updates) -> None:
        placed, received = self._queue.placed[worker.name], self._claim(worker, message)
        if "stored" in message and worker.store:
            worker.store.adopt(*updates.stored_entry(message["stored"]))
        for update in message["news"]:
            event = updates.event_of(update)
            job = placed.get(event.tag) or self.pick_up(worker, event.tag)
            final = isinstance(event, events.Finished | events.Gone)
            if job is None or job.state not in ACTIVE | STOPPING:
                self._queue.commit()  # this may repeat a result that is applied, and not yet durable
                worker.send({"op": "forget", "tags": [event.tag]})
                continue
            if final:
                self._ended(worker, event.tag, event)
            if isinstance(event, events.Gone):
                ceilings = functools.partial(self._ceilings, worker)
                event = growth.decided(job, event, ceilings, self._queue.clock())
            if not final:
                self._queue.apply(job, event)
            elif (
                received
                or worker in self._lanes.waiting
                or (isinstance(event, events.Finished) and _expects(job, event, message))
                or salvage.wanted(job, event)
                or salvage.wants_checkpoint(job, event)
            ):
                self._lanes.add(PendingResult(worker, event.tag, event, received, message))
                received = None
            else:
                self._record(job, event, events.Collected(event.tag))
        if received:
            received.discard()

    def disconnected(self, worker: Worker) -> None:
        for received in self._arriving.pop(worker, {}).values():
            received.discard()

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Keep the files that this task receives apart.

        Otherwise a link that drops would discard their beginnings, and a second reading would add to them.
        """
        self._replays[task := asyncio.current_task()] = {}
        try:
            yield
        finally:
            for received in self._replays.pop(task).values():
                received.discard()

    async def settled(self, worker: Worker) -> None:
        """Returns when all that it has delivered is applied to the queue."""
        await self._lanes.settled(worker)

    async def collect(self, job: Job) -> None:
        """Try again to put kept results in their places."""
        assert job.attempt and job.attempt.result is not None
        tag, site, result = job.attempt.tag, job.attempt.site, job.attempt.result
        if job.attempt.landed:
            return

        def stage_out() -> events.AttemptEvent:
            try:
                with staging_folder(job, tag, self._spool) as folder:
                    return conclude(
                        job, result, self.kept.copy(tag, folder), _WHERE, self._store, self._quota
                    )
            except StageOutError as error:
                return not_collected(job, error, _WHERE)
            except OSError as error:
                reason, full = (
                    f"Cannot copy the job's outputs: {error.strerror}",
                    (errno.ENOSPC, errno.EDQUOT),
                )
                return not_collected(job, StageOutError(reason, passing=error.errno in full), _WHERE)

        outcome = await asyncio.to_thread(stage_out)
        if current := self._queue.placed[site].get(tag):
            self._queue.apply(current, outcome)

    async def salvage_again(self, job: Job) -> None:
        """The same, for what an attempt left when it ended with no result."""
        assert job.attempt
        tag, site = job.attempt.tag, job.attempt.site
        end = events.Gone(tag, cause=Cause.REVOKED)

        def stage_out() -> events.StatusEvent:
            try:
                with staging_folder(job, tag, self._spool) as folder:
                    return self._salvage(job, end, self.kept.copy(tag, folder))
            except (StageOutError, OSError) as error:
                return salvage.unsaved(end, error, _WHERE)

        outcome = await asyncio.to_thread(stage_out)
        if current := self._queue.placed[site].get(tag):
            self._queue.apply(current, outcome)

    def _salvage(
        self, job: Job, end: events.StatusEvent, sandbox: OutputSandbox, changed: set[Path] | None = None
    ) -> events.StatusEvent:
        if salvage.wants_checkpoint(job, end):
            end = salvage.with_checkpoint(job, end, self.checkpoints.progress(job.id, end.tag))
        try:
            is_kept = "kept" in sandbox.delivery  # unless noted, what the site keeps would never be freed
            remains = salvage.wanted(job, end) or (salvage.Remains.FILES if is_kept else None)
            return (
                salvage.salvage(job, end, remains, sandbox, self._store, self._quota, changed)
                if remains
                else end
            )
        except StageOutError as error:
            return salvage.unsaved(end, error, _WHERE)

    def _cache(self, worker: Worker) -> ArrivalCache | None:
        """Only a batch glide-in serves one user alone."""
        glidein = worker.glidein
        if glidein.kind != "batch" or not glidein.owners:
            return None
        return self._caches(glidein.site, glidein.owners[0])

    def _sets(self, worker: Worker) -> dict[str, ReceivedFiles]:
        replayed = self._replays.get(asyncio.current_task())
        return self._arriving[worker] if replayed is None else replayed

    def _claim(self, worker: Worker, message: Updates | CheckpointSaved) -> ReceivedFiles | None:
        return self._sets(worker).pop(str(message["set"]), None) if "set" in message else None

    def _record(self, job: Job, event: events.StatusEvent, outcome: events.AttemptEvent | None) -> None:
        job = self._queue.apply(job, event)
        if outcome and job.state is State.COLLECTING:
            self._queue.apply(job, outcome)

    def _finish(self, item: PendingResult, before: Job | None, outcome: _Outcome) -> None:
        worker = item.worker
        job = self._queue.placed[worker.name].get(item.tag)
        if isinstance(outcome, OSError):
            log.warning("cannot keep a result of %s: %s", worker.name, outcome)
            worker.undelivered = True
            if worker.sender:  # it sends everything again over its next link
                asyncio.get_running_loop().call_later(5, worker.sender.close)
        elif job and isinstance(outcome, events.StatusEvent):
            self._queue.apply(job, outcome)
        elif job and item.event and before:
            if isinstance(outcome, events.Collected | events.StagedOut) and job.state is State.HOLDING:
                job = self._queue.apply(job, events.Release("it had already finished"))
            self._record(job, item.event, outcome)

    def _stage_out_together(self, turn: Turn) -> list[_Outcome]:
        """Runs in a thread."""
        with staged() as changed:
            return together([self._stage_out(item, job, changed) for item, job in turn])

    def _stage_out(self, item: PendingResult, job: Job | None, changed: set[Path]) -> Steps[_Outcome]:
        received = item.received
        try:
            if job is None or job.attempt is None or job.state not in ACTIVE | STOPPING:
                return None
            received = received or ReceivedFiles(self._spool)
            if item.event is None:
                self._store_checkpoint(job, item, received)
                return None
            if left := item.message.get("left"):
                received.note_left(left)
            if kept := item.message.get("kept"):
                received.note_kept(kept)
            if isinstance(item.event, events.Gone) or job.state is State.REMOVING:
                end = self._salvage(job, item.event, received.close(), changed)
                if end.unsaved:
                    self.kept.put(item.tag, received)
                return end
            outcome: events.AttemptEvent | None = None
            if "unreadable" in item.message:
                why = updates.text(item.message["unreadable"])
                reason = f"The job's outputs could not be read on its node: {why}"
                outcome = events.NotCollected(
                    item.tag, f"{reason}. `grid release {job.id}` takes what did arrive."
                )
            elif isinstance(item.event, events.Finished) and (job.state in ACTIVE or job.attempt.gently):
                outcome = yield from concluding(
                    job, item.event.result, received.close(), _WHERE, self._store, self._quota, changed
                )
            if not isinstance(outcome, events.Collected):
                self.kept.put(item.tag, received)
            return outcome
        except OSError as error:
            return error
        finally:
            if received:
                received.discard()

    def _store_checkpoint(self, job: Job, item: PendingResult, received: ReceivedFiles) -> None:
        try:
            if "unreadable" not in item.message:
                self.checkpoints.put(job, item.tag, updates.number(item.message.get("at")), received.close())
        except (OSError, ValueError) as error:
            log.warning("cannot keep a checkpoint of %s: %s", job.id, error)


def _expects(job: Job, event: events.Finished, message: Updates) -> bool:
    """Whether to stage out although no file came, so as to write empty streams, report missing outputs
    or note the last error."""
    wanted = not job.text(TASK_CALL) and (
        launch.declared_outputs(job)
        or launch.stream_destination(job, "Out")
        or launch.stream_destination(job, "Err")
        or job.text(ERROR_LINE)
        or (
            event.result.get("exit_code") != job.number("JobSuccessExitCode") and streams.in_place(job, "Err")
        )
    )
    return bool(wanted) or bool(message.keys() & {"unreadable", "left", "kept"}) or job.state in STOPPING
