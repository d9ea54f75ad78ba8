"""What a helper knows of an attempt, and what follows from it. No I/O.

The evidence is the state file, which is the truth about the program, and the scheduler's list, which says
only whether anything may still happen. No attempt is declared gone while its state file could start it.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from backends.dialects.base import Ending, Entry, Phase
from backends.following import FollowedAttempt
from backends.runner.statefile import StateFile
from glidein.status import Cause, StatusUpdate, summary

VERDICT_SECONDS = 60
"""How long a program's death by signal waits for the scheduler to say whether it was the cause."""
MAX_CANCELS = 5


class AttemptStage(Enum):
    STAGING = auto()
    """No ticket exists."""
    SUBMITTING = auto()
    DOUBT = auto()
    """Tickets may exist and the scheduler may have the job, but no id came back."""
    PLACED = auto()
    """The id is known, or is known to be unobtainable."""


@dataclass(eq=False)
class BatchAttempt(FollowedAttempt):
    stage: AttemptStage
    since: float
    """When it entered this stage."""
    batch_id: str | None = None
    submission: str | None = None
    """Its submission's name; "" if the site no longer tells."""
    state_file: StateFile | None = None
    state_since: float = 0
    unseen_since: float | None = None
    """Since when its folder has shown no state file."""
    entry: Entry | None = None
    requeued: float | None = None
    """Since when the scheduler has listed it as pending although it has a claim."""
    left: float | None = None
    """Since when the scheduler has not listed it as active."""
    ending: Ending | None = None
    memory_mb: int = 0
    """What the scheduler says that it used, once it has ended."""
    fate: str = ""
    """What the manager does with its job after the cancel: hold, remove or evict."""
    cancels: int = 0
    """How often a scheduler that answers has been told to cancel it."""
    verdict: tuple[Cause, str] = (Cause.UNSENT, "")
    """Why it is over, as far as this helper knows."""
    awaited: tuple[str, float] | None = None
    """A state that the inbox announced and the state file does not show yet, and when to stop looking."""
    log: str | None = None

    @property
    def disposable(self) -> bool:
        """Its folder may be removed: it is over, or the scheduler keeps ignoring our cancels."""
        return self.over or self.cancels >= MAX_CANCELS

    @property
    def to_cancel(self) -> bool:
        """Whether to cancel its batch job: it can no longer run, but may still be in the scheduler."""
        if self.state_file is None or self.batch_id is None or self.left is not None:
            return False
        return self.state_file.state == "revoked" or (
            self.cancel and self.state_file.state in ("absent", "unreadable")
        )

    @property
    def unsettled(self) -> bool:
        """Its state file needs another look even if no hint comes."""
        waits = (self.unseen_since, self.awaited, self.left, self.requeued)
        return self.suspect or any(wait is not None for wait in waits)

    @property
    def suspect(self) -> bool:
        """Whether it ended in a way that the scheduler may have caused, such as by a signal."""
        if self.state_file is None:
            return False
        if self.state_file.state == "done":
            return "signal" in self.state_file.fields or (self.state_file.number("exit") or 0) > 128
        return "interrupted" in self.state_file.fields

    def update(self, state: str, **fields: object) -> StatusUpdate:
        assert self.state_file is not None
        runs = max(self.state_file.runs - self.state_file.preparing, 0)
        host = summary(self.state_file.fields.get("host", ""))
        started = int(self.state_file.number("started") or 0)
        if state != "finished" and not self.state_file.preparing:
            fields["ended"] = int(self.state_file.number("ended") or 0)
        if state == "gone" and (memory := max(self.memory_mb, int(self.state_file.number("memory") or 0))):
            fields["memory_mb"] = memory
        fields["failures"] = self.state_file.failures
        return super().update(state, batch_id=self.batch_id, runs=runs, host=host, started=started, **fields)


@dataclass(frozen=True)
class Revoke:
    cause: Cause
    detail: str = ""


def decide(attempt: BatchAttempt, now: float, grace: float) -> StatusUpdate | Revoke | None:
    """What to tell the manager or do next; None to wait for more evidence."""
    state_file = attempt.state_file
    if state_file is None or attempt.stage in (AttemptStage.STAGING, AttemptStage.SUBMITTING):
        return None
    if state_file.state == "done":
        return _done(attempt, state_file, now)
    if state_file.live:
        return _live(attempt, state_file, now, grace)
    if attempt.stage is AttemptStage.DOUBT or attempt.to_cancel:
        return None
    if state_file.state == "revoked":
        cause, detail = attempt.verdict if attempt.verdict[0] is state_file.cause else (state_file.cause, "")
        return attempt.update("gone", cause=cause, detail=detail)
    if attempt.cancel:
        return attempt.update("gone", cause=Cause.REVOKED)
    if state_file.state == "absent" and attempt.batch_id is None:
        return attempt.update("gone", cause=attempt.verdict[0], detail=attempt.verdict[1])
    quiet_since = attempt.left if attempt.batch_id else attempt.since
    if quiet_since is not None and now >= max(quiet_since, attempt.state_since) + grace:
        return attempt.update("gone", cause=Cause.LOST, detail="its folder at the site was removed")
    return None


def _done(attempt: BatchAttempt, state_file: StateFile, now: float) -> StatusUpdate | None:
    if state_file.has_log and attempt.log is None:
        return None
    said = summary(attempt.log or "")
    if fault := state_file.fault(said):
        return attempt.update("gone", cause=fault[0], detail=fault[1])
    if attempt.suspect:
        if attempt.ending:
            cause, detail = _ended_by(attempt, attempt.ending)
            return attempt.update("gone", cause=cause, detail=detail)
        if attempt.left is None and now < attempt.state_since + VERDICT_SECONDS:
            return None
    if (result := state_file.result()) is None:
        return attempt.update("gone", cause=Cause.LOST, detail="its exit record is damaged")
    return attempt.update("finished", result=result, warning=said)


def _live(
    attempt: BatchAttempt, state_file: StateFile, now: float, grace: float
) -> StatusUpdate | Revoke | None:
    started = state_file.state == "claim"
    if attempt.cancel and not (attempt.gently and started):
        return Revoke(Cause.REVOKED)
    if attempt.stage is AttemptStage.DOUBT:
        return None
    if attempt.batch_id is None:
        return Revoke(*attempt.verdict)
    if state_file.has_expired:
        return Revoke(Cause.DURATION_LIMIT)
    if attempt.entry and attempt.entry.phase is Phase.STUCK:
        if attempt.entry.cause:
            return Revoke(attempt.entry.cause, attempt.entry.reason)
        ending = attempt.entry.ending
        if ending is Ending.EVICTED and not started:  # a launch that failed is tried again, but not for ever
            return Revoke(Cause.VANISHED, _state(attempt))
        return Revoke(Cause[ending.name] if ending else Cause.STUCK, _state(attempt))
    if attempt.left is not None:
        signal = state_file.fields.get("interrupted")
        if attempt.ending:
            return Revoke(*_ended_by(attempt, attempt.ending))
        if signal and now >= attempt.left + min(grace, 10):
            return Revoke(
                Cause.LOST, summary(f"it was stopped by SIG{signal}, and the scheduler does not say why")
            )
        if now >= attempt.left + grace:
            return Revoke(Cause.LOST if started else Cause.VANISHED, _state(attempt))
    # An entry is dropped when the state file changes, so this one is the newer of the two.
    requeued = attempt.entry is not None and attempt.entry.phase is Phase.PENDING
    if attempt.requeued and now < attempt.requeued + grace and "interrupted" not in state_file.fields:
        return None  # it may have ended before its batch job was requeued
    running = started and not requeued and not state_file.preparing
    return attempt.update("running" if running else "queued", detail=_state(attempt))


def _ended_by(attempt: BatchAttempt, ending: Ending) -> tuple[Cause, str]:
    if ending is Ending.TIME_LIMIT and attempt.state_file and attempt.state_file.reused:
        return Cause.EVICTED, "shorter jobs had used part of its batch job's time"
    return Cause[ending.name], _state(attempt)


def _state(attempt: BatchAttempt) -> str:
    if (entry := attempt.entry) is None:
        return ""
    return summary(f"{entry.state} ({entry.reason})" if entry.reason else entry.state)
