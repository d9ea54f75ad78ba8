"""The job that stands for a DAG in the queue. Users hold, release, remove and wait for a DAG through it."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

import classads
from glidein.status import Cause
from gridmanager.jobs.events import (
    Assign,
    Collected,
    Edit,
    Event,
    Finished,
    Gone,
    Hold,
    HoldCode,
    Release,
    Remove,
    Retry,
    Running,
)
from gridmanager.jobs.job import Job, JobId, State
from gridmanager.queue.queue import Queue
from gridmanager.workflows.tables import SITE


class StandIn:
    def __init__(self, queue: Queue, id: int) -> None:
        self._queue = queue
        self._id = JobId(id, 0)

    @property
    def job(self) -> Job:
        job = self._queue.get(self._id)
        assert job is not None
        return job

    @property
    def stalled(self) -> bool:
        """Held by the DAG itself, so that waits return while only held jobs are left."""
        job = self.job
        return job.state is State.HELD and job.number("HoldReasonCode") == HoldCode.SYSTEM_POLICY

    @property
    def paused(self) -> bool:
        return self.job.state in (State.HOLDING, State.HELD) and not self.stalled

    def start(self) -> None:
        if self.job.state is State.IDLE:
            self._apply(Assign(SITE, tag := secrets.token_hex(10)))
            self._apply(Running(tag, runs=1, host="the manager"))

    def let_go(self) -> None:
        """Confirm a hold or a removal."""
        if attempt := self.job.attempt:
            self._apply(Gone(attempt.tag, cause=Cause.REVOKED, runs=attempt.runs))

    def stall(self, reason: str) -> None:
        if self.job.state is State.RUNNING:
            self._apply(Hold(reason, HoldCode.SYSTEM_POLICY))
            self.let_go()

    def go_on(self) -> None:
        if self.stalled:
            self._apply(Release("its nodes can go on"))
            self.start()

    def wind_down(self) -> None:
        """A job with no attempt leaves at once when it is removed, but a DAG must first tidy up."""
        reason = self.job.text("RemoveReason")
        self._apply(Retry("to stop its nodes, and write its rescue file"))
        self.start()
        self._apply(Remove(reason))

    def finish(self, exit_code: int) -> None:
        self.go_on()
        job = self.job
        if job.state is State.RUNNING and job.attempt:
            wall = max(self._queue.clock() - job.number("JobCurrentStartDate"), 0)
            self._apply(Finished(job.attempt.tag, runs=1, result={"exit_code": exit_code, "wall": int(wall)}))
            self._apply(Collected(job.attempt.tag))
        else:
            self.let_go()

    def describe(self, attributes: Mapping[str, Any]) -> None:
        self._apply(Edit({name: classads.to_json(value) for name, value in attributes.items()}, quietly=True))

    def _apply(self, event: Event) -> None:
        self._queue.apply(self.job, event)
