"""Results that wait to be staged out: each startd's in order, in a thread, and many at a time."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from glidein.messages import CheckpointSaved, Updates
from gridmanager.jobs import events
from gridmanager.jobs.job import Job
from gridmanager.pool.received import ReceivedFiles
from gridmanager.pool.worker import Worker
from gridmanager.queue.queue import Queue
from gridmanager.tasks import Tasks

LANES = 1
"""Stage-outs under way at once. More threads fight over the interpreter, and slow the loop and each other."""
LANE_SECONDS, RESULT_SECONDS = 0.3, 0.005
"""One that takes longer than the first, and the second for each result, waits for a disk, and makes way."""
TOGETHER = 200
"""The results in one of them."""

Outcome = TypeVar("Outcome")


class PendingResult(NamedTuple):
    worker: Worker
    tag: str
    event: events.StatusEvent | None
    """None for a checkpoint."""
    received: ReceivedFiles | None
    message: Updates | CheckpointSaved


Turn = list[tuple[PendingResult, Job | None]]
"""Results, each with its job as that was when their turn came. No attempt has two of them."""


class Lanes(Generic[Outcome]):
    def __init__(
        self,
        queue: Queue,
        tasks: Tasks,
        stage_out: Callable[[Turn], list[Outcome]],
        finish: Callable[[PendingResult, Job | None, Outcome], None],
    ) -> None:
        """`stage_out` runs in a thread, and `finish` then on the loop."""
        self.waiting: dict[Worker, list[PendingResult]] = {}
        """It has each startd that has any result here, even one that is having its turn."""
        self._queue, self._tasks, self._stage_out, self._finish = queue, tasks, stage_out, finish
        self._ready: dict[Worker, None] = {}
        self._emptied: dict[Worker, asyncio.Event] = {}
        self._lanes = asyncio.Semaphore(LANES)

    def add(self, result: PendingResult) -> None:
        result.worker.unrecorded += 1
        if result.worker not in self.waiting:
            self.waiting[result.worker], self._emptied[result.worker] = [], asyncio.Event()
            self._line_up(result.worker)
        self.waiting[result.worker].append(result)

    async def settled(self, worker: Worker) -> None:
        while emptied := self._emptied.get(worker):
            await emptied.wait()

    def _line_up(self, worker: Worker) -> None:
        self._ready[worker] = None
        self._tasks.start(self._take_turn())

    async def _take_turn(self) -> None:
        async with self._lanes:
            if not (turn := self._next_turn()):
                return
            staging = asyncio.get_running_loop().run_in_executor(None, self._stage_out, turn)
            await asyncio.wait([staging], timeout=LANE_SECONDS + RESULT_SECONDS * len(turn))
        try:
            for (result, before), outcome in zip(turn, await staging, strict=True):
                self._finish(result, before, outcome)
        finally:
            for result, _ in turn:
                result.worker.unrecorded -= 1
            for worker in dict.fromkeys(result.worker for result, _ in turn):
                if self.waiting[worker] and not staging.cancelled():
                    self._line_up(worker)
                else:
                    del self.waiting[worker]
                    self._emptied.pop(worker).set()

    def _next_turn(self) -> Turn:
        """Other startds join the first only with jobs of its batches, as a folder that hangs holds up all."""
        turn: Turn = []
        batches = set[int]()
        for worker in list(itertools.islice(self._ready, TOGETHER)):
            placed, own = self._queue.placed[worker.name], dict[str, PendingResult]()
            for result in self.waiting[worker][: TOGETHER - len(turn)]:
                job = placed.get(result.tag)
                if result.tag in own or (turn and not (job and job.id.cluster in batches)):
                    break
                own[result.tag] = result
            if own:
                del self._ready[worker], self.waiting[worker][: len(own)]
                turn += ((result, placed.get(tag)) for tag, result in own.items())
                batches = batches or {job.id.cluster for _, job in turn if job}
        return turn
