"""What can happen to a job, and what the lifecycle can ask for in return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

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
    HOOK = 19
    SYSTEM_POLICY = 26
    OUT_OF_RESOURCES = 34
    TOO_LONG = 46


class Event:
    pass


# From users, policies and the broker.


@dataclass(frozen=True)
class Assign(Event):
    site: str
    tag: str
    attributes: Attributes = field(default_factory=dict)
    """What follows from this match."""
    routing: Attributes | None = None


@dataclass(frozen=True)
class Hold(Event):
    reason: str
    code: int = HoldCode.USER
    subcode: int = 0
    gently: bool = False
    """Only if it has not started."""


@dataclass(frozen=True)
class Release(Event):
    reason: str


@dataclass(frozen=True)
class Remove(Event):
    reason: str


@dataclass(frozen=True)
class Forget(Event):
    """Remove it without waiting for the site to confirm."""

    reason: str


@dataclass(frozen=True)
class Recall(Event):
    """Take it back from its site, if it has not started."""

    reason: str


@dataclass(frozen=True)
class Edit(Event):
    attributes: Attributes
    quietly: bool = False
    """It is the manager's own bookkeeping, and no part of the job's story."""


@dataclass(frozen=True)
class Retry(Event):
    reason: str


# From whatever drives an attempt. They may repeat, and those about an earlier attempt are ignored.


@dataclass(frozen=True)
class AttemptEvent(Event):
    tag: str


@dataclass(frozen=True, kw_only=True)
class StatusEvent(AttemptEvent):
    """Each tells the whole state of the attempt, so any before it may have been skipped."""

    batch_id: str | None = None
    runs: int = 0
    host: str = ""
    started: int = 0
    detail: str = ""
    warning: str = ""


@dataclass(frozen=True, kw_only=True)
class Queued(StatusEvent):
    pass


@dataclass(frozen=True, kw_only=True)
class Running(StatusEvent):
    pass


@dataclass(frozen=True, kw_only=True)
class Finished(StatusEvent):
    result: Result


@dataclass(frozen=True, kw_only=True)
class Gone(StatusEvent):
    cause: Cause


@dataclass(frozen=True)
class Translated(AttemptEvent):
    """How the job that the site gets differs from the one in the queue."""

    changes: Attributes


@dataclass(frozen=True)
class Finalized(AttemptEvent):
    changes: Attributes


@dataclass(frozen=True)
class Staged(AttemptEvent):
    """These stand for the URLs among its inputs."""

    inputs: list[Input]


@dataclass(frozen=True)
class StagedOut(AttemptEvent):
    """The outputs are home, and some have yet to go to their URLs."""

    notes: Attributes = field(default_factory=dict)


@dataclass(frozen=True)
class Collected(AttemptEvent):
    """The outputs are home, and durable."""

    notes: Attributes = field(default_factory=dict)


@dataclass(frozen=True)
class NotCollected(AttemptEvent):
    reason: str
    missing: str = ""
    passing: bool = False
    """It may mend with no word to the manager, as a full disk does."""


# Effects. They are carried out only after the change that caused them is committed.


@dataclass(frozen=True)
class Record:
    """A row of the event table."""

    kind: str
    data: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Order:
    """Something for the attempt's place to do."""

    attempt: Attempt


class Translate(Order):
    """It comes first if a route has such a hook. No site carries it out."""


class Finalize(Order):
    """It comes last if a route has such a hook. No site carries it out."""


class Stage(Order):
    """It comes before Submit if the job has URLs among its inputs. No site carries it out."""


class Upload(Order):
    """It comes after Collect if outputs go to URLs. No site carries it out."""


class Submit(Order):
    pass


class Cancel(Order):
    pass


class Collect(Order):
    pass


class Discard(Order):
    pass


Effect = Record | Order
