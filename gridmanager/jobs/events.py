"""What can happen to a job, and what the lifecycle can ask for in return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, IntEnum, auto
from typing import Any

from msgspec import Struct

from glidein.plan import Input
from glidein.status import Cause, Result
from gridmanager.jobs.job import Attempt, Attributes


class HoldCode(IntEnum):
    """HTCondor's values of HoldReasonCode."""

    OTHER = 0
    USER = 1
    POLICY = 3
    CREDENTIAL = 4
    CANNOT_START = 6
    OUTPUT = 12
    INPUT = 13
    SUBMITTED_ON_HOLD = 15
    HOOK = 19
    MISSED_DEFERRAL = 20
    SYSTEM_POLICY = 26
    OUT_OF_RESOURCES = 34
    TOO_LONG = 46
    EXECUTED_TOO_LONG = 47
    DEPENDENCY = 100
    """Ours."""


class Progress(Enum):
    """What a job's checkpoint shows of an attempt that has ended."""

    NONE = auto()
    """It saved none."""
    SAME = auto()
    """It saved the files that it had started from."""
    UNSEEN = auto()
    """It saved one with no files, so its state lies elsewhere."""
    MADE = auto()


class Event(Struct, frozen=True):
    pass


# From users, policies and the broker.


class Assign(Event, frozen=True):
    site: str
    tag: str
    attributes: Attributes = {}
    """What follows from this match."""
    routing: Attributes | None = None
    terms: Attributes | None = None


class Hold(Event, frozen=True):
    reason: str
    code: int = HoldCode.USER
    subcode: int = 0
    gently: bool = False
    """Only if it has not started."""


class Release(Event, frozen=True):
    reason: str
    snapshot: Attributes = {}
    """The attributes of a new one, if it gets one."""


class Remove(Event, frozen=True):
    reason: str


class Forget(Event, frozen=True):
    """Remove it without waiting for the site to confirm."""

    reason: str


class Recall(Event, frozen=True):
    """Take it back from its site, if it has not started."""

    reason: str


class Edit(Event, frozen=True):
    attributes: Attributes
    quietly: bool = False
    """It is the manager's own bookkeeping, and is not logged."""


class Retry(Event, frozen=True):
    reason: str
    snapshot: Attributes = {}


class Unblock(Event, frozen=True):
    """Its dependency is met."""

    snapshot: Attributes = {}
    """The attributes of one that has its ancestors' outputs."""


class Doubt(Event, frozen=True):
    """The queue was recovered from an older copy, so the job may have done more than it knows."""


class Found(Event, frozen=True):
    """A place has a later attempt of a job that is in doubt. The rest is as in Assign."""

    site: str
    tag: str
    batch_id: str | None = None
    attributes: Attributes = {}
    routing: Attributes | None = None


# From whatever drives an attempt. They may repeat, and those about an earlier attempt are ignored.


class AttemptEvent(Event, frozen=True):
    tag: str


class StatusEvent(AttemptEvent, kw_only=True, frozen=True):
    """Each tells the whole state of the attempt, so any before it may have been skipped."""

    batch_id: str | None = None
    runs: int = 0
    failures: Sequence[int] = ()
    host: str = ""
    started: int = 0
    ended: int = 0
    """Of its last run, by the site's clock. A result has its own."""
    detail: str = ""
    warning: str = ""
    outbox: str | None = None
    """For an end: what was left in that of `glidein.chirp`, if it has been read."""
    notes: Attributes | None = None
    """For an end whose result is not collected: what it left is home, and these say where."""
    unsaved: str = ""
    """Or else why that could not be brought home, so that its sandbox must stay."""
    resumes: bool = False
    """It ended at its time limit, and its newer checkpoint is in the store."""
    progress: Progress | None = None
    """Of a job that ended at its time limit, and would go on from a newer checkpoint."""


class Queued(StatusEvent, frozen=True):
    pass


class Running(StatusEvent, frozen=True):
    pass


class Finished(StatusEvent, kw_only=True, frozen=True):
    result: Result


class Gone(StatusEvent, kw_only=True, frozen=True):
    cause: Cause
    elsewhere: bool = False
    """The site will not run the job, and another that has not refused it could."""
    memory_mb: int = 0
    """The most that its last run was seen to use."""
    raised: int = 0
    """It ran out of memory or time, and its own commands have it run again with this much."""
    is_at_ceiling: bool = False
    """It ran out of memory or time, and none of its sites gives more."""

    @property
    def goes_on(self) -> bool:
        """Whether the job runs again by itself, although it reached a limit."""
        return self.resumes or bool(self.raised)


class Updated(AttemptEvent, frozen=True):
    """Its outbox of `glidein.chirp` has been read."""

    outbox: str


class Translated(AttemptEvent, frozen=True):
    """How the job that the site gets differs from the one in the queue."""

    changes: Attributes


class Finalized(AttemptEvent, frozen=True):
    changes: Attributes


class Provided(AttemptEvent, frozen=True):
    """Its place has its software, or else this attempt is the one that builds it there."""

    software: Attributes


class Staged(AttemptEvent, frozen=True):
    """These stand for the URLs among its inputs."""

    inputs: list[Input]


class StagedOut(AttemptEvent, frozen=True):
    """The outputs are home, and some have yet to go to their URLs."""

    notes: Attributes = {}


class Collected(AttemptEvent, frozen=True):
    """The outputs are home, and durable."""

    notes: Attributes = {}


class NotCollected(AttemptEvent, frozen=True):
    reason: str
    missing: str = ""
    passing: bool = False
    """It may mend with no word to the manager, as a full disk does."""
    notes: Attributes = {}


# Effects. They are carried out only after the change that caused them is committed.


class Record(Struct, frozen=True):
    """A row of the event table."""

    kind: str
    data: Mapping[str, Any] = {}
    delay: int = 0
    """How many seconds ago it happened."""


class Order(Struct, frozen=True):
    """Something for the attempt's place to do."""

    attempt: Attempt


class Translate(Order, frozen=True):
    """It comes first if a route has such a hook. No site carries it out."""


class Finalize(Order, frozen=True):
    """It comes last if a route has such a hook. No site carries it out."""


class Provide(Order, frozen=True):
    """It comes before Stage if the job has software. No site carries it out."""


class Stage(Order, frozen=True):
    """It comes before Submit if the job has URLs among its inputs. No site carries it out."""


class Upload(Order, frozen=True):
    """It comes after Collect if outputs go to URLs. No site carries it out."""


class Submit(Order, frozen=True):
    pass


class Cancel(Order, frozen=True):
    pass


class Collect(Order, frozen=True):
    pass


class Discard(Order, frozen=True):
    pass


Effect = Record | Order
