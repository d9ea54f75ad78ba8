"""Carries out the lifecycle's orders for attempts in the pool."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, cast

import classads
from gahp.inputs import InputSet
from gahp.server import Failure
from gahp.store import Store
from glidein.messages import Run
from glidein.plan import CALL, Input, Launch
from gridmanager.attributes import TASK_CALL, TASK_WORKER
from gridmanager.delegation.monitor import CredentialMonitor
from gridmanager.jobs import failures
from gridmanager.jobs.credentials import JobCredential
from gridmanager.jobs.events import Cancel, Collect, Discard, Order, Record, Submit
from gridmanager.jobs.job import STOPPING, Job, State
from gridmanager.jobs.launch import checkpointing, task_call
from gridmanager.pool.collector import Collector
from gridmanager.pool.results import Results
from gridmanager.pool.worker import Worker
from gridmanager.queue.queue import Change, Queue
from gridmanager.scheduling.negotiator import Negotiator
from gridmanager.tasks import Tasks

RECONNECT_SECONDS = 10
"""How long a reader of a job's output waits for its startd, as after a restart of the manager."""
_FOR_EACH_START = ("hooked", "fetches", "start_by")
"""A task whose plan has any of these needs a process of its own."""
_OF_A_TASK = {TASK_CALL, "Out", "Err", "AssignedSite", "EnteredCurrentStatus"}
"""The attributes that a task has for itself when it is first sent."""


def lease_of(job: Job, worker: Worker) -> float:
    """Seconds for which the job may run with no word from the manager."""
    return min(job.number("JobLeaseDuration") or math.inf, worker.glidein.spec.lease or math.inf)


class Dispatcher:
    def __init__(
        self,
        queue: Queue,
        collector: Collector,
        negotiator: Negotiator,
        results: Results,
        credential_monitor: CredentialMonitor,
        launch: Callable[[Job, str, Worker], Launch],
        tasks: Tasks,
        store: Store,
    ) -> None:
        self._store = store
        self._queue = queue
        self._collector = collector
        self._negotiator = negotiator
        self._results = results
        self._launch = launch
        self._tasks = tasks
        self._requests = itertools.count()
        self._input_sets: dict[object, InputSet] = {}
        self._task_launches: dict[object, Launch] = {}
        self._listed = 0.0
        self._salvaging: set[str] = set()
        self._credential_monitor = credential_monitor
        credential_monitor.listeners.append(lambda use: self.renew(collector.workers.values(), use))
        placed = {tag: job for tag, job in queue.attempts().items() if job.attempt and job.attempt.in_pool}
        for tag in results.kept.tags - placed.keys():
            results.kept.remove(tag)
        for job in placed.values():
            if job.state is State.COLLECTING:
                tasks.start(results.collect(job))
            elif job.attempt and job.attempt.unsaved and job.state in STOPPING:
                self._carry_out(Cancel(job.attempt), job, None)

    def renew(self, workers: Iterable[Worker], only: JobCredential | None = None) -> None:
        """Send their jobs' credentials again: after a renewal, or over a new link, which may lack one."""
        for worker in workers:
            for tag, job in self._queue.placed[worker.name].items():
                if tag in worker.jobs:
                    for variable, content in self._credentials(job, only).items():
                        worker.send({"op": "renew", "tag": tag, "name": variable}, content.encode())

    def _credentials(self, job: Job, only: JobCredential | None = None) -> dict[str, str]:
        uses = (use for use in self._credential_monitor.of_attempt(job) if only in (None, use))
        return {use.variable: content for use in uses if (content := self._credential_monitor.content(use))}

    async def peek(self, job: Job, stream: str, offset: int, inbox: bytes = b"") -> bytes:
        assert job.attempt
        if (kept := self._results.kept.read(job.attempt.tag, stream, offset)) is not None:
            return kept
        if job.state is State.HELD:
            return b""
        worker = self._collector.workers.get(job.attempt.site)
        placed, patience = self._queue.placed[job.attempt.site], self._queue.clock() + RECONNECT_SECONDS
        while worker and not worker.sender and job.attempt.tag in placed and self._queue.clock() < patience:
            await asyncio.sleep(0.05)
        if job.attempt.tag not in placed:
            return b""
        if worker is None or worker.sender is None:
            raise Failure(f"the glide-in that runs {job.id} is not connected just now")
        request = next(self._requests)
        worker.peeks[request] = asyncio.get_running_loop().create_future()
        worker.send(
            {"op": "peek", "request": request, "tag": job.attempt.tag, "stream": stream, "offset": offset},
            inbox,
        )
        try:
            return await asyncio.wait_for(worker.peeks[request], 60)
        except TimeoutError:
            raise Failure(f"the glide-in that runs {job.id} does not answer") from None
        finally:
            del worker.peeks[request]

    def perform(self, changes: list[Change]) -> None:
        # What is in no snapshot is looked at afresh for each commit, or each second if it is a large folder.
        fresh = self._queue.clock() < self._listed + 1
        self._input_sets = {
            key: input_set
            for key, input_set in list(self._input_sets.items())[-100:]
            if input_set.is_stored or (fresh and len(input_set.members) > 100)
        }
        self._task_launches.clear()
        forget: defaultdict[Worker, list[str]] = defaultdict(list)
        for _, after, effects in changes:
            for effect in effects:
                if isinstance(effect, Record):
                    continue
                worker, tag = self._collector.workers.get(effect.attempt.site), effect.attempt.tag
                if isinstance(effect, Discard):
                    self._results.kept.remove(tag)
                if worker and isinstance(effect, Discard):
                    worker.release(tag)
                    forget[worker].append(tag)
                elif job := self._queue.placed[effect.attempt.site].get(tag):
                    self._carry_out(effect, job, worker)
            if (
                after.state is State.HELD
                and after.attempt
                and (worker := self._collector.workers.get(after.attempt.site))
            ):
                forget[worker].append(after.attempt.tag)  # what it had is kept here now
        for worker, tags in forget.items():
            worker.send({"op": "forget", "tags": tags})

    def _carry_out(self, order: Order, job: Job, worker: Worker | None) -> None:
        assert job.attempt
        tag = job.attempt.tag
        if isinstance(order, Collect) and job.state is State.COLLECTING:
            self._tasks.start(self._results.collect(job))
        elif isinstance(order, Cancel) and job.attempt.unsaved:
            if job.state in STOPPING and tag not in self._salvaging:
                self._salvaging.add(tag)
                task = self._tasks.start(self._results.salvage_again(job))
                task.add_done_callback(lambda _: self._salvaging.remove(tag))
        elif worker and isinstance(order, Cancel) and job.state in STOPPING:
            worker.cancel(job)
        elif worker and worker.store and isinstance(order, Submit):
            gone = failures.send(job, tag, lambda: worker.send(self._order(job, tag, worker)))
            if gone:
                self._queue.apply(job, gone)

    def _order(self, job: Job, tag: str, worker: Worker) -> Run:
        """The `run` message. Its inputs are put on their way."""
        assert worker.store
        launch = (
            self._task_launch(job, tag, worker) if job.text(TASK_CALL) else self._launch(job, tag, worker)
        )
        needs, autocluster, _ = worker.jobs[tag]
        if not needs.cpus:
            launch["request"]["cpus"] = 0
        input_sets = [self._input_set(item) for item in launch["inputs"]]
        order = Run(op="run", launch=launch)
        optional: Any = {
            "disk": needs.disk,
            "expected": self._negotiator.stats(autocluster, job).expected,
            "checkpoint": checkpointing(job),
            "credentials": self._credentials(job),
            "ad": {name: classads.to_json(job.value(name)) for name in worker.asks if name in job.ad},
        }
        order.update(cast(Run, {name: value for name, value in optional.items() if value}))
        if (lease := lease_of(job, worker)) < math.inf:
            order["lease"] = lease
        if optional["checkpoint"] and (saved := self._results.checkpoints.as_input(job.id, ".")):
            input_sets.append(InputSet(saved, self._store))
        if recipes := worker.store.provide(tag, input_sets):
            order["inputs"] = recipes[: len(launch["inputs"])]
            if len(recipes) > len(launch["inputs"]):
                order["restore"] = recipes[-1]
        # A node has no use for this computer's paths.
        launch["inputs"] = [Input(source="", name=item["name"]) for item in launch["inputs"]]
        return order

    def _task_launch(self, job: Job, tag: str, worker: Worker) -> Launch:
        """Most tasks of a batch differ only in their calls, and share the rest of one plan."""
        assert job.attempt
        kind = (
            (job.id.cluster, worker.name, repr(job.attempt.software)) if job.own.keys() <= _OF_A_TASK else tag
        )
        if (launch := self._task_launches.get(kind)) is None:
            launch = self._task_launches[kind] = self._launch(job, tag, worker)
            is_shareable = launch.keys().isdisjoint(_FOR_EACH_START) and not checkpointing(job)
            if is_shareable and job.text(TASK_WORKER) and not job.cluster.remote_user:
                launch["worker"] = job.text(TASK_WORKER)
        return {**launch, "tag": tag, "env": {**launch["env"], CALL: task_call(job)}}

    def _input_set(self, item: Input) -> InputSet:
        if known := self._input_sets.get(key := (*item.values(),)):
            known.check_pins()
            return known
        self._listed = self._queue.clock()
        return self._input_sets.setdefault(key, InputSet(item, self._store))
