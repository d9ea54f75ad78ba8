"""What a batch system's dialect provides. A dialect builds commands and parses their text; it does no I/O.

Commands are `sh` text, and every value in them goes through `shlex.quote` or `shlex.join`. All output
comes from a site, so a parser skips what it does not understand and never trusts a field's shape.
"""

from __future__ import annotations

import re
import shlex
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar

from glidein.status import Cause

OVERTIME = "gridmanager: the job used up its time"
"""Ends a task's log, as the helper reads it, if the wrapper saw the time run out."""
NODE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_NEVER = "(?!)"
_SUBMISSION = re.compile(r"(?:^|submissions/|-N |\|)(g[0-9a-f]{12})\b")


@dataclass(frozen=True)
class Request:
    """What each job asks of the scheduler. Jobs with equal requests can share one array."""

    cpus: int = 1
    """On each node."""
    memory_mb: int | None = None
    """On each node, for all its cores together. 0 is all that the node has, where that can be asked for."""
    gpus: int = 0
    nodes: int = 1
    seconds: int | None = None
    queue: str | None = None
    project: str | None = None
    options: tuple[str, ...] = ()
    """Further words for the submit command."""
    avoid: tuple[str, ...] = ()
    """Nodes to stay off. PBS cannot, and is given only those that fail every job, which it ignores."""
    only: tuple[str, ...] = ()
    """If any, the nodes to choose among. PBS is given exactly as many as it needs."""
    resources: tuple[str, ...] = ()
    """`NAME=COUNT` for each custom resource, on each node."""
    worded: tuple[str, ...] = ()
    """Those of "cores" (with the nodes), "memory" and "gpus" that `options` ask for, in our stead."""
    alone: bool = False
    """It must not be a task of an array."""
    parked: bool = False
    """For the site's glide-ins to take, rather than for the scheduler."""

    @classmethod
    def of(cls, request: Mapping[str, Any]) -> Request:
        """From that of a launch."""
        wanted: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in request.items()}
        return cls(**wanted)

    @property
    def goes_alone(self) -> bool:
        """Launchers find a job's other nodes by its place in its array, which we hide from its program."""
        return self.alone or self.nodes > 1


@dataclass(frozen=True)
class Submission:
    """One call of the submit command, which runs with `folder` as its working directory.

    The folder holds `script`, a POSIX script with a `#!/bin/sh` line, no directives and no arguments. The
    scheduler's own output for task N (counted from 1) belongs in `N.log` there, or else nowhere.
    """

    name: str
    """A letter and then hexadecimal digits, 13 characters in all, to be used as the job's name."""
    folder: str
    """An absolute path, which may hold any character."""
    count: int
    request: Request
    form: str = ""
    """How to word the request: in the usual way, or as a key of `Dialect.trials` says."""


class Phase(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    """Also suspended, finishing, or in a state that nobody listed: anything that may still do work."""
    STUCK = "stuck"
    """Blocked by an error, and will not start unless somebody acts."""
    ENDED = "ended"


class Ending(StrEnum):
    """Why the scheduler ended a job. Each has a Cause of its name. A job's exit code is never among them."""

    TIME_LIMIT = "time limit"
    MEMORY_LIMIT = "memory limit"
    CANCELLED = "cancelled"
    EVICTED = "evicted"
    """Preempted, requeued, or lost with its node."""


@dataclass(frozen=True)
class Entry:
    """One job, or one task of an array, in the scheduler's list."""

    id: str
    name: str
    phase: Phase
    state: str
    """In the scheduler's own words."""
    reason: str = ""
    ending: Ending | None = None
    origin: str = field(default="", compare=False)
    """Any text with the path of its script, its log or the folder of its submit. It outlasts a new name."""
    cause: Cause | None = None
    """For one that is stuck in the site's backlog."""
    memory_mb: int = 0
    """The most that one which has ended was seen to use."""

    @property
    def submission(self) -> str | None:
        """The name of our submission that made it, if any. An id proves nothing, as ids are used again."""
        found = _SUBMISSION.search(self.name) or _SUBMISSION.search(self.origin)
        return found[1] if found else None


class Refusal(StrEnum):
    """Why a submit command gave no id."""

    BUSY = "busy"
    """A limit on the number of jobs: fewer may fit now, and more later."""
    UNSURE = "unsure"
    """The scheduler is down or slow, and may have taken the job all the same."""
    INVALID = "invalid"
    """The request itself is wrong, so trying again is useless."""
    CLOSED = "closed"
    """The job's queue takes no jobs for now, though others may."""
    ARRAY = "array"
    """The array is too large, or arrays are forbidden. Its jobs go in smaller ones, or singly."""
    UNKNOWN = "unknown"
    """None of these, so it is tried again for a while."""


REFUSAL_CAUSES = {
    Refusal.BUSY: Cause.BUSY,
    Refusal.UNSURE: Cause.UNSENT,
    Refusal.INVALID: Cause.REFUSED,
    Refusal.CLOSED: Cause.CLOSED,
    Refusal.ARRAY: Cause.DECLINED,  # if it was a single job, or an earlier helper's array
    Refusal.UNKNOWN: Cause.DECLINED,
}


class Dialect(ABC):
    name: ClassVar[str]
    """As in `grid_resource = batch NAME`."""
    detect: ClassVar[str]
    """A quick command that succeeds only where this batch system's tools are on PATH."""
    task_id: ClassVar[str]
    """Shell text that expands, inside a job, to the id that `parse_submit` and `parse_query` give it."""
    task_number: ClassVar[str]
    """Shell text that expands, inside a job, to its place in the submission, counted from 1."""
    cancel_tasks: ClassVar[str] = ""
    """Shell text that cancels, from inside a task, those at the places "$@" of its array. Without it, no
    batch job runs more than one attempt."""
    job_variables: ClassVar[tuple[str, ...]] = ()
    """Shell patterns for the variables that a job inherits, and that must not leak into new submissions."""
    kept_variables: ClassVar[tuple[str, ...]] = ()
    """Exceptions to `job_variables`: those that say where the scheduler is."""
    time_signal: ClassVar[str] = ""
    """The signal by which the scheduler says that the time is up, if it sends that one for nothing else."""
    grace: ClassVar[float] = 90
    """Seconds for which the login node may not see what a job wrote. NFS caches a folder for up to 60."""
    keeps_backlog: ClassVar[bool] = False
    """Its jobs may be able to submit others. It then needs `refusal_test`."""
    list_projects: ClassVar[str] = ""
    """A command that prints those to which the user may charge jobs, or fails if it cannot tell."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The settings that a site may give, with their default values."""

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self.settings = {**self.defaults, **(settings or {})}
        self.facts: Mapping[str, Any] = {}
        """What `parse_describe` last returned; set before the first submission."""

    @property
    def max_array(self) -> int:
        """The most jobs that one submission may hold."""
        return 1000

    @abstractmethod
    def submit(self, submission: Submission) -> str:
        """The submit command. Raises ValueError, saying what to change, for a request it cannot express."""

    @abstractmethod
    def parse_submit(self, output: str, count: int) -> list[str] | None:
        """One id for each task, or None if the output (stdout and stderr together) has no id."""

    @abstractmethod
    def refusal(self, output: str) -> Refusal:
        """Classify the output of a submit command that gave no id."""

    @abstractmethod
    def query(self, ids: Collection[str]) -> str:
        """One command that lists all the user's jobs, and fails if the list may be incomplete.

        `ids` are those that are followed, in case some are in another cluster or need a closer look.
        """

    @abstractmethod
    def parse_query(self, output: str) -> list[Entry]:
        """One entry for each task, in order within an array. Raises ValueError if this is no list of jobs."""

    @abstractmethod
    def cancel(self, ids: Sequence[str]) -> str:
        """The command that cancels these jobs. Its result is ignored: only a query confirms it."""

    @abstractmethod
    def describe(self) -> str:
        """The command that reports the version, queues and load."""

    @abstractmethod
    def parse_describe(self, output: str) -> dict[str, Any]:
        """Attributes for the site's ad, as many as the output gives.

        BatchVersion, Queues (a list), DefaultQueue, TotalCpus, IdleCpus, and the most that one node offers:
        Cpus, Memory (MiB), GPUs. NodeGroups comes from `node_groups`. QueueLimits lists, by Name, the most
        Memory and MaxRuntime (seconds) that each queue gives, and its DefaultRuntime. A dialect may add
        its own.
        """

    def trials(self, submission: Submission) -> Mapping[str, str]:
        """For each form of a refused request, a command that succeeds if the site would take it so.

        They submit nothing. The best form comes first, and the submission's own is among them.
        """
        return {}

    def dry_run(self, submission: Submission) -> str | None:
        """A command that succeeds where one such job could be submitted, and submits none."""
        return None

    def refusal_test(self, kind: Refusal) -> str:
        """Shell text that succeeds if the file "$1" has a refusal of this kind, BUSY or UNSURE."""
        return "false"

    def preamble(self, request: Request) -> str:
        """Shell text that the batch script runs first, to set the scheduler's variables as a job needs."""
        return ""

    def enter(self, id: str, host: str, command: str) -> str:
        """A command that runs another on a node of this running job, with the same input and output.

        Most sites let a user log in to the nodes that have their jobs.
        """
        ssh = shlex.join(["ssh", "-T", "-x", "-a", "-oBatchMode=yes", "-oConnectTimeout=30", host, command])
        return (
            f"case $(uname -n) in {shlex.quote(host)} | {shlex.quote(host)}.*) {command} ;; *) {ssh} ;; esac"
        )

    def explain(self, log: str) -> Ending | None:
        """Read the end of a task's log, which outlives the scheduler's memory of the job."""
        return self.parse_log(log) or (Ending.TIME_LIMIT if OVERTIME in log else None)

    def parse_log(self, log: str) -> Ending | None:
        """What the scheduler itself wrote there."""
        return None

    def memory_in(self, log: str) -> int:
        """The MiB that the scheduler says there that the job used, or 0."""
        return 0

    def claimant(self, task_id: str, submitted: str) -> str:
        """The full id of the job that calls itself `task_id`, given the id that the submission returned."""
        return task_id


class PatternDialect(Dialect):
    """A dialect that tells its scheduler's messages apart by regular expressions."""

    busy: ClassVar[str]
    unsure: ClassVar[str]
    invalid: ClassVar[str]
    array: ClassVar[str] = _NEVER
    closed: ClassVar[str] = _NEVER
    """What the submit command prints for each kind of Refusal, in any letter case. The rest is UNKNOWN."""
    endings: ClassVar[Sequence[tuple[str, Ending]]] = ()
    """What a task's log says for each Ending. The first that matches counts."""
    used_memory: ClassVar[str] = _NEVER
    """How it tells the memory that the job used: a number, and the first letter of any unit but bytes."""

    def refusal(self, output: str) -> Refusal:
        if not output.strip():
            return Refusal.UNSURE
        patterns = {
            Refusal.ARRAY: self.array,
            Refusal.CLOSED: self.closed,
            Refusal.BUSY: self.busy,
            Refusal.UNSURE: self.unsure,
            Refusal.INVALID: self.invalid,
        }
        return next(
            (kind for kind, said in patterns.items() if re.search(said, output, re.I)), Refusal.UNKNOWN
        )

    def refusal_test(self, kind: Refusal) -> str:
        return f'grep -Eiq -- {shlex.quote(self.busy if kind is Refusal.BUSY else self.unsure)} "$1"'

    def parse_log(self, log: str) -> Ending | None:
        return next((ending for pattern, ending in self.endings if re.search(pattern, log)), None)

    def memory_in(self, log: str) -> int:
        found = re.findall(self.used_memory, log)
        sizes = (int(number) << 10 * " KMGT".index(unit.upper()) for number, unit in found)
        return -(-max(sizes, default=0) >> 20)


def capacity(nodes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Attributes for the site's ad, from each node's cores, idle cores, MiB and GPUs."""
    if not nodes:
        return {}
    cpus, idle, memory, gpus = zip(*nodes.values(), strict=True)
    largest = {"Cpus": max(cpus), "Memory": max(memory), "GPUs": max(gpus)}
    sizes = {name: {"Cpus": each[0], "Memory": each[2], "GPUs": each[3]} for name, each in nodes.items()}
    return {"TotalCpus": sum(cpus), "IdleCpus": sum(idle), **largest, **node_groups(sizes)}


def node_groups(sizes: Mapping[str, Mapping[str, int]]) -> dict[str, Any]:
    """NodeGroups: for each kind of node, its Cpus, Memory and GPUs where known, and its Names."""
    groups = defaultdict(list)
    for name in filter(NODE_NAME.fullmatch, sizes):
        groups[tuple(sizes[name].items())].append(name)
    listed = [dict(size) | {"Names": ",".join(names)} for size, names in groups.items()]
    return {"NodeGroups": listed} if listed else {}
