"""What a helper knows of an attempt, and what follows from it. No I/O.

The evidence is the token, which is the truth about the program, and the scheduler's list, which says
only whether anything may still happen. No attempt is declared gone while its token could start it.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from backends.dialects.base import Ending, Entry, Phase
from backends.runner.statefile import Token
from backends.shell.requests import summary
from gahp.messages import Cause, News

VERDICT_SECONDS = 60
"""How long a program's death by signal waits for the scheduler to say whether it was the cause."""
MAX_CANCELS = 5

_CAUSES = {
    Ending.TIME_LIMIT: Cause.TIME_LIMIT,
    Ending.MEMORY_LIMIT: Cause.MEMORY_LIMIT,
    Ending.CANCELLED: Cause.CANCELLED,
    Ending.EVICTED: Cause.EVICTED,
}
_START_FAULTS = {
    "127": "the program, or the interpreter on its #! line, was not found",
    "126": "the program is not executable, or was built for another kind of machine",
}


class Stage(Enum):
    STAGING = auto()
    """No ticket exists."""
    SUBMITTING = auto()
    DOUBT = auto()
    """Tickets may exist and the scheduler may have the job, but no id came back."""
    PLACED = auto()
    """The id is known, or is known to be unobtainable."""


@dataclass
class Attempt:
    tag: str
    stage: Stage
    since: float
    """When it entered this stage."""
    batch_id: str | None = None
    submission: str | None = None
    """Its submission's name; "" if the site no longer tells."""
    token: Token | None = None
    token_since: float = 0
    unseen_since: float | None = None
    """Since when its folder has shown no token."""
    entry: Entry | None = None
    left: float | None = None
    """Since when the scheduler has not listed it as active."""
    ending: Ending | None = None
    cancel: bool = False
    gently: bool = False
    """Cancel it only if it has not started."""
    cancels: int = 0
    """How often a scheduler that answers has been told to cancel it."""
    verdict: tuple[Cause, str] = (Cause.UNSENT, "")
    """Why it is over, as far as this helper knows."""
    awaited: tuple[str, float] | None = None
    """A state that the inbox announced and the token does not show yet, and when to stop looking."""
    log: str | None = None
    reported: News | None = None

    @property
    def over(self) -> bool:
        return self.reported is not None and self.reported["state"] in ("finished", "gone")

    @property
    def disposable(self) -> bool:
        """Its folder may go. `grid rm --force` is for jobs that a scheduler will not let go of."""
        return self.over or self.cancels >= MAX_CANCELS

    @property
    def condemned(self) -> bool:
        """It has no token to run with, and the scheduler may still hold it."""
        if self.token is None or self.batch_id is None or self.left is not None:
            return False
        return self.token.state == "revoked" or (self.cancel and self.token.state in ("absent", "unreadable"))

    @property
    def unsettled(self) -> bool:
        """Its token needs another look even if no hint comes."""
        return self.suspect or any(wait is not None for wait in (self.unseen_since, self.awaited, self.left))

    @property
    def suspect(self) -> bool:
        """It ended in a way that the scheduler may have caused."""
        if self.token is None:
            return False
        if self.token.state == "done":
            return "signal" in self.token.fields or (self.token.number("exit") or 0) > 128
        return "interrupted" in self.token.fields


@dataclass(frozen=True)
class Revoke:
    cause: Cause
    detail: str = ""


def decide(attempt: Attempt, now: float, grace: float) -> News | Revoke | None:
    """What to tell the manager or do next; None to wait for more evidence."""
    token = attempt.token
    if token is None or attempt.stage in (Stage.STAGING, Stage.SUBMITTING):
        return None
    if token.state == "done":
        return _done(attempt, token, now)
    if token.live:
        return _live(attempt, token, now, grace)
    if attempt.stage is Stage.DOUBT or attempt.condemned:
        return None
    if token.state == "revoked":
        cause, detail = attempt.verdict if attempt.verdict[0] is token.cause else (token.cause, "")
        return _news(attempt, "gone", cause=cause, detail=detail)
    if attempt.cancel:
        return _news(attempt, "gone", cause=Cause.REVOKED)
    if token.state == "absent" and attempt.batch_id is None:
        return _news(attempt, "gone", cause=attempt.verdict[0], detail=attempt.verdict[1])
    quiet_since = attempt.left if attempt.batch_id else attempt.since
    if quiet_since is not None and now >= max(quiet_since, attempt.token_since) + grace:
        return _news(attempt, "gone", cause=Cause.LOST, detail="its folder at the site was removed")
    return None


def _done(attempt: Attempt, token: Token, now: float) -> News | None:
    if fault := token.fields.get("fault"):
        if attempt.log is None:
            return None
        said = summary(attempt.log)
        if fault == "fetch":
            return _news(attempt, "gone", cause=Cause.NOT_FETCHED, detail=said)
        if fault == "sandbox":
            return _news(
                attempt, "gone", cause=Cause.NODE_FAULT, detail=said or "its sandbox could not be made"
            )
        detail = said or _START_FAULTS.get(token.fields.get("exit", ""), "its setup line failed")
        return _news(attempt, "gone", cause=Cause.CANNOT_RUN, detail=detail)
    if attempt.suspect:
        if attempt.ending:
            return _news(attempt, "gone", cause=_CAUSES[attempt.ending], detail=_state(attempt))
        if attempt.left is None and now < attempt.token_since + VERDICT_SECONDS:
            return None
    if (result := token.result()) is None:
        return _news(attempt, "gone", cause=Cause.LOST, detail="its exit record is damaged")
    return _news(attempt, "finished", result=result)


def _live(attempt: Attempt, token: Token, now: float, grace: float) -> News | Revoke | None:
    started = token.state == "claim"
    if attempt.cancel and not (attempt.gently and started):
        return Revoke(Cause.REVOKED)
    if attempt.stage is Stage.DOUBT:
        return None
    if attempt.batch_id is None:
        return Revoke(*attempt.verdict)
    if attempt.entry and attempt.entry.phase is Phase.STUCK:
        ending = attempt.entry.ending
        if ending is Ending.EVICTED and not started:  # a launch that failed is tried again, but not for ever
            return Revoke(Cause.VANISHED, _state(attempt))
        return Revoke(_CAUSES[ending] if ending else Cause.STUCK, _state(attempt))
    if attempt.left is not None:
        signal = token.fields.get("interrupted")
        if attempt.ending:
            return Revoke(_CAUSES[attempt.ending], _state(attempt))
        if signal and now >= attempt.left + min(grace, 10):
            return Revoke(
                Cause.LOST, summary(f"it was stopped by SIG{signal}, and the scheduler does not say why")
            )
        if now >= attempt.left + grace:
            return Revoke(Cause.LOST if started else Cause.VANISHED, _state(attempt))
    # An entry is dropped when the token changes, so this one is the newer of the two.
    requeued = attempt.entry is not None and attempt.entry.phase is Phase.PENDING
    running = started and not requeued and not token.fetching
    return _news(attempt, "running" if running else "queued", detail=_state(attempt))


def _state(attempt: Attempt) -> str:
    if (entry := attempt.entry) is None:
        return ""
    return summary(f"{entry.state} ({entry.reason})" if entry.reason else entry.state)


def _news(attempt: Attempt, state: str, **more: object) -> News:
    assert attempt.token is not None
    known = {
        "batch_id": attempt.batch_id,
        "runs": max(attempt.token.runs - attempt.token.fetching, 0),
        "host": summary(attempt.token.fields.get("host", "")),
        "started": int(attempt.token.number("started") or 0),
    }
    return {"tag": attempt.tag, "state": state} | {k: v for k, v in (known | more).items() if v}  # type: ignore[return-value]
