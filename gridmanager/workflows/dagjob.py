"""A DAG's own job in the queue. Users hold, release, remove and wait for a DAG through it."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

import classads
from glidein.status import Cause
from gridmanager.jobs import events
from gridmanager.jobs.job import Job, JobId, State
from gridmanager.queue.queue import Queue
from gridmanager.workflows.tables import SITE


class DagJob:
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
        return job.state is State.HELD and job.number("HoldReasonCode") == events.HoldCode.SYSTEM_POLICY

    @property
    def paused(self) -> bool:
        return self.job.state in (State.HOLDING, State.HELD) and not self.stalled

    def start(self) -> None:
        if self.job.state is State.IDLE:
            self._apply(events.Assign(SITE, tag := secrets.token_hex(10)))
            self._apply(events.Running(tag, runs=1, host="the manager"))

    def confirm_stop(self) -> None:
        """Confirm a hold or a removal."""
        if attempt := self.job.attempt:
            self._apply(events.Gone(attempt.tag, cause=Cause.REVOKED, runs=attempt.runs))

    def stall(self, reason: str) -> None:
        if self.job.state is State.RUNNING:
            self._apply(events.Hold(reason, events.HoldCode.SYSTEM_POLICY))
            self.confirm_stop()

    def go_on(self) -> None:
        if self.stalled:
            self._apply(events.Release("its nodes can go on"))
            self.start()

    def wind_down(self) -> None:
        """Requeue and remove again a DAG that was removed with no attempt, so that it can tidy up."""
        reason = self.job.text("RemoveReason")
        self._apply(events.Retry("to stop its nodes, and write its rescue file"))
        self.start()
        self._apply(events.Remove(reason))

    def finish(self, exit_code: int) -> None:
        self.go_on()
        job = self.job
        if job.state is State.RUNNING and job.attempt:
            wall = max(self._queue.clock() - job.number("JobCurrentStartDate"), 0)
            self._apply(
                events.Finished(job.attempt.tag, runs=1, result={"exit_code": exit_code, "wall": int(wall)})
            )
            self._apply(events.Collected(job.attempt.tag))
        else:
            self.confirm_stop()

    def describe(self, attributes: Mapping[str, Any]) -> None:
        self._apply(
            events.Edit({name: classads.to_json(value) for name, value in attributes.items()}, quietly=True)
        )

    def _apply(self, event: events.Event) -> None:
        self._queue.apply(self.job, event)
