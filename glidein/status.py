"""What a helper or a startd reports of an attempt."""

from __future__ import annotations

from enum import Enum
from typing import Literal, TypedDict


class Result(TypedDict, total=False):
    """How a program ended: by `exit_code` or by `signal`."""

    exit_code: int
    signal: int
    unsure: bool
    """The site had only `sh`, which cannot tell exit code 128+N from signal N."""
    ended: int
    wall: float
    user_cpu: float
    system_cpu: float
    memory_mb: int
    disk_kb: int
    value: str
    """What an executor's task returned or raised, if it ran in a lasting worker."""


class Cause(str, Enum):
    """Why an attempt is over with no result. It can never start again."""

    REVOKED = "revoked"
    """The manager asked."""
    UNSENT = "unsent"
    """It never reached the scheduler, through nobody's fault."""
    BUSY = "busy"
    """The site's limit on jobs is reached."""
    NO_ROOM = "no-room"
    """Its inputs do not fit in the budget of the site's backlog."""
    NEEDS_HOME = "needs-home"
    """It went ahead of its ancestors, and the site cannot give it what they made."""
    REFUSED = "refused"
    """The request is wrong for this site."""
    DECLINED = "declined"
    """The scheduler refused it in words that we do not know, so a later try may succeed."""
    CLOSED = "closed"
    """Its queue takes no jobs for now."""
    MISSHAPEN = "misshapen"
    """The scheduler refused the form of the submission, and the next will have another."""
    BAD_INPUT = "bad-input"
    """An input cannot be read on this computer."""
    SITE_FAULT = "site-fault"
    """The site's folder is full or cannot be written."""
    NODE_FAULT = "node-fault"
    """The sandbox could not be made on the node."""
    NOT_FETCHED = "not-fetched"
    """The node could not fetch a URL."""
    NO_SOFTWARE = "no-software"
    """Its software is neither on the node nor in the site's store."""
    BUILD_FAILED = "build-failed"
    """Its software could not be installed."""
    CANNOT_RUN = "cannot-run"
    HOOK_FAILED = "hook-failed"
    HOOK_DECLINED = "hook-declined"
    """PREPARE_JOB asked for another try."""
    VANISHED = "vanished"
    """It left the scheduler without starting."""
    STUCK = "stuck"
    EVICTED = "evicted"
    TIME_LIMIT = "time-limit"
    DURATION_LIMIT = "duration-limit"
    """Its program ran for longer than the plan's `allowed_seconds`."""
    MEMORY_LIMIT = "memory-limit"
    DISK_LIMIT = "disk-limit"
    INPUT_ALTERED = "input-altered"
    """While it ran, some job wrote to a file that they shared. The detail is the file's name."""
    CANCELLED = "cancelled"
    """By somebody at the site."""
    LOST = "lost"
    """It may have started, and nothing says how it ended."""

    __str__ = str.__str__


LIMITS = (Cause.TIME_LIMIT, Cause.DURATION_LIMIT, Cause.MEMORY_LIMIT, Cause.DISK_LIMIT)


class _State(TypedDict):
    tag: str
    state: Literal["queued", "running", "finished", "gone"]


class StatusUpdate(_State, total=False):
    """The present state of an attempt. A later one replaces it, so states may be skipped."""

    batch_id: str
    runs: int
    """How often it has started. More than once means that the scheduler requeued it."""
    failures: list[int]
    """The exit codes of the runs after which the site tried it again."""
    host: str
    started: int
    ended: int
    """When its last run ended, if that gave no result."""
    memory_mb: int
    """The most that such a run was seen to use."""
    detail: str
    """The scheduler's own state and reason, or what went wrong."""
    warning: str
    """The error of a hook whose failure does not fail the job."""
    outbox: str
    """At its end, what is left in that of `glidein.chirp`."""
    cause: str
    result: Result


def printable(text: str, filler: str = "?") -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else filler for c in text)


def summary(text: str) -> str:
    """A site's message, or the end of a log, as one printable line of bounded length."""
    lines = (" ".join(line.split()) for line in text[-4000:].splitlines())
    return printable("; ".join(dict.fromkeys(filter(None, lines)))[-600:])
