"""A job while one event is changing it, with the bookkeeping that several transitions share."""

from __future__ import annotations

from typing import Any

from classads import to_json
from glidein.status import Result
from gridmanager.attributes import OUTPUT_NOTES
from gridmanager.jobs import activity, dependency, runs
from gridmanager.jobs.events import Discard, Effect, Finished, Gone, Order, Queued, Record, StatusEvent
from gridmanager.jobs.job import JOB_STATUS, SNAPSHOT, Attempt, Attributes, Job, State

_HOLD_ATTRIBUTES = (
    *("HoldReason", "HoldReasonCode", "HoldReasonSubCode", "HoldCause"),
    *("ReleaseAt", "HeldForFiles"),
)
_CLOCK_ERROR = 60


class Draft:
    def __init__(self, job: Job, now: int) -> None:
        self.now = now
        self.state = job.state
        self.effects: list[Effect] = []
        self._before = job
        self._own = dict(job.own)
        self._attempt = job.attempt
        self.ended: int | None = None
        """When the attempt's last run ended, if the event tells."""

    @property
    def job(self) -> Job:
        return Job(self._before.id, self._before.cluster, self.state, dict(self._own), self._attempt)

    @property
    def attempt(self) -> Attempt:
        assert self._attempt is not None
        return self._attempt

    @property
    def has_result(self) -> bool:
        return self._attempt is not None and self._attempt.result is not None

    @property
    def has_unsaved(self) -> bool:
        return self._attempt is not None and self._attempt.unsaved

    def go(self, state: State, *orders: type[Order]) -> None:
        if JOB_STATUS[state] != JOB_STATUS[self.state]:
            self._own["EnteredCurrentStatus"] = self.now
        self.state = state
        self.effects += [order(self.attempt) for order in orders]

    def record(self, kind: str, **data: Any) -> None:
        self.effects.append(Record(kind, data))

    def record_at(self, time: int, kind: str, **data: Any) -> None:
        """Record a step of the attempt that may have been taken long before we heard of it."""
        self.note(latest=time)
        self.effects.append(Record(kind, data, self.now - time))

    def bounded(self, time: float) -> int:
        """A site's clock may be wrong, so its times are kept between the attempt's last step and now."""
        return int(min(max(time, self.attempt.latest or self.attempt.assigned), self.now))

    def set(self, **values: Any) -> None:
        """Set attributes to plain values. None takes one away."""
        for name, value in values.items():
            if value is None and name not in self._before.cluster.attributes:
                self._own.pop(name, None)
            else:
                self._own[name] = to_json(value) if isinstance(value, str) else value

    def edit(self, attributes: Attributes) -> None:
        if attributes:
            self._own = dict(self.job.overlaid(attributes).own)

    def revise(self, attributes: Attributes) -> None:
        """An edit after which a job waits again, if it has another dependency or needs another overlay."""
        self.edit(attributes)
        telling = (name for name in (SNAPSHOT, dependency.ATTRIBUTE) if name in attributes)
        if any(self._before.text(name) != (attributes[name] or "") for name in telling):
            self.await_dependency()

    def await_dependency(self) -> None:
        if self.job.text(dependency.ATTRIBUTE):
            self.set(**{dependency.WAITING: True})

    def add(self, name: str, amount: float = 1) -> float:
        before = self._own.get(name)
        total = self._own[name] = (before if isinstance(before, int | float) else 0) + amount
        return total

    def begin_attempt(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def note(self, **changes: Any) -> None:
        self._attempt = self.attempt._replace(**changes)

    def end_attempt(self) -> None:
        if self._attempt is not None:
            self.effects.append(Discard(self._attempt))
            self._attempt = None
            self.set(GridJobStatus=None, RemoteHost=None)

    def note_outputs(self, notes: Attributes) -> None:
        """Say where this run's files are, in place of what was said of an earlier one's."""
        self.set(**dict.fromkeys(OUTPUT_NOTES))
        self.edit(notes)

    def mark_held(self, reason: str, code: int, subcode: int = 0, cause: str | None = None) -> None:
        """`cause` is that of the attempt whose end holds the job."""
        self.set(HoldReason=reason, HoldReasonCode=int(code), HoldReasonSubCode=subcode, ReleaseAt=None)
        self.set(HoldCause=cause)
        self.add("NumHolds")
        self.record("held", reason=reason, code=int(code), subcode=subcode)

    def mark_released(self, reason: str) -> None:
        self.set(LastHoldReason=self.job.text("HoldReason") or None, ReleaseReason=reason)
        self.clear_hold()
        self.record("released", reason=reason)

    def clear_hold(self) -> None:
        self.set(**dict.fromkeys(_HOLD_ATTRIBUTES))

    def catch_up(self, seen: StatusEvent) -> None:
        """Log all that must have happened for the attempt to be as it was seen."""
        site, is_new_run = self.attempt.site, seen.runs > self.attempt.runs
        started = self._take_times(seen, is_new_run) if seen.runs else self.now
        if seen.batch_id and seen.batch_id != self.attempt.batch_id:
            self.note(batch_id=seen.batch_id)
            self.set(GridJobId=seen.batch_id, GridMessage=None)
            self.record_at(started if is_new_run else self.now, "queued", site=site, batch_id=seen.batch_id)
        if seen.warning:
            self.set(HookWarning=seen.warning)
        if is_new_run:
            unseen = min(seen.runs - self.attempt.runs, 100)
            snapshot = {"snapshot": id} if (id := self._before.text(SNAPSHOT)) else {}
            for _ in range(unseen):  # of earlier runs we know only that they were over by then
                if self._has_failed(seen):
                    self._log_failure(seen, started, self.count_run(0))
                self.log_eviction("the scheduler requeued it", started)
                self.note(runs=self.attempt.runs + 1)
                self.add("NumJobStarts")
                self.set(JobStartDate=self._own.get("JobStartDate", started), JobCurrentStartDate=started)
                self.set(**{runs.LAST: None})
                self.record_at(started, "started", site=site, host=seen.host, **snapshot)
            self.note(runs=seen.runs, ends=seen.runs - 1)
            self.set(RemoteHost=seen.host or site, LastRemoteHost=seen.host or site)
        if isinstance(seen, Queued | Gone) and self._has_failed(seen):
            wall = self.count_run(runs.so_far(self.job, self.ended) if self.ended else 0)
            self._log_failure(seen, self.ended or self.now, wall)

    def _take_times(self, seen: StatusEvent, is_new_run: bool) -> int:
        """Set `ended`, and return when the last run started. Its length holds even if the clock is wrong."""
        ended = seen.result.get("ended", 0) if isinstance(seen, Finished) else seen.ended
        length = max(ended - seen.started, 0) if seen.started else 0
        if is_new_run:
            started = self.bounded(min(seen.started or ended or self.now, self.now - length))
        else:
            started = int(self._before.number("JobCurrentStartDate", self.now))
        if ended:
            self.ended = self.bounded(started + length if seen.started else ended)
        return started

    def _has_failed(self, seen: StatusEvent) -> bool:
        """Whether the last start is open, and the site has tried the job again since."""
        return self.attempt.ends < self.attempt.runs and len(seen.failures) > self.attempt.failures

    def _log_failure(self, seen: StatusEvent, time: int, wall: float) -> None:
        attempt, code = self.attempt, seen.failures[self.attempt.failures]
        self.note(ends=attempt.runs, failures=attempt.failures + 1)
        self.set(ExitCode=code, ExitBySignal=False)
        self.add("NumJobCompletions")
        self.record_at(time, "exited", site=attempt.site, again=True, exit_code=code, wall=wall)

    def log_eviction(self, reason: str, time: int | None = None) -> None:
        """Log the end of the last start, if that is still open."""
        if self.attempt.ends < self.attempt.runs:
            self.note(ends=self.attempt.runs)
            wall = self.count_run(runs.so_far(self.job, time := time or self.ended or self.now))
            self.record_at(time, "evicted", site=self.attempt.site, reason=reason, wall=wall)

    def take_result(self, result: Result) -> None:
        """A site cannot claim a run that is much longer than the attempt."""
        wall = self.count_run(
            min(runs.amount(result.get("wall")), self.now - self.attempt.assigned + _CLOCK_ERROR)
        )
        self.note(result={**result, "wall": wall}, ends=self.attempt.runs, latest=self.ended or self.now)

    def give_up_run(self) -> dict[str, Any]:
        """End any run that no event has ended. Returns what the event that does so is to say of it."""
        if (run := runs.unrecorded(self.job, self.ended or self.now)) is None:
            return {}
        if (result := self.attempt.result) is None:
            self.count_run(run.seconds)
        cpu = {name: value for name, value in (result or {}).items() if name.endswith("_cpu")}
        return {"site": run.place, "ended": int(run.end), "wall": run.seconds, **cpu}

    def count_run(self, seconds: float) -> float:
        """A run has ended. Returns its length."""
        self.set(**{runs.LAST: seconds}, **dict.fromkeys(activity.ATTRIBUTES))
        self.add(runs.TOTAL, seconds)
        return seconds
