"""`dependency`, in sbatch's syntax: its text, and the rules by which it is met. There is no I/O here."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable
from enum import Enum, IntEnum, StrEnum, auto
from typing import NamedTuple

from gridmanager.errors import Invalid, shown
from gridmanager.jobs.job import ACTIVE, State

ATTRIBUTE = "GridDependency"
ON_FAILURE = "GridDependencyFailure"
WAITING = "GridWaiting"
"""True until the dependency is met. No place is offered it, but it may go ahead to its ancestors' site."""
FOLLOWED = ACTIVE | {State.IDLE, State.COLLECTING}
"""The states in which such a job can be let go."""
STAYS_HOME = "GridStaysHome"
"""It went ahead once, and the site could not start it."""
NEVER_MET = "Its dependency can never be met"
"""Begins the reason for which such a job is held or removed."""
SINGLETON_SINCE = "GridSingletonSince"
"""The first batch of its name that was unfinished at the submit of a singleton."""


class Kind(StrEnum):
    AFTER = "after"
    ANY = "afterany"
    OK = "afterok"
    NOT_OK = "afternotok"
    CORRESPONDING = "aftercorr"
    SINGLETON = "singleton"


class Ancestor(NamedTuple):
    cluster: int
    proc: int | None = None
    """None for all of the cluster's jobs."""

    def __str__(self) -> str:
        return str(self.cluster) if self.proc is None else f"{self.cluster}.{self.proc}"


class Condition(NamedTuple):
    kind: Kind
    ancestor: Ancestor = Ancestor(0)
    minutes: int = 0
    task: int | None = None
    """As it was typed, `12_3` names an array's task. The submit turns that into a proc."""
    pattern: str = ""
    """As it was typed, `name=PATTERN` names batches. The submit turns that into their ids."""

    def __str__(self) -> str:
        if self.kind is Kind.SINGLETON:
            return self.kind
        id = f"name={self.pattern}" if self.pattern else str(self.ancestor)
        task = "" if self.task is None else f"_{self.task}"
        return f"{self.kind}:{id}{task}{f'+{self.minutes}' * bool(self.minutes)}"


class Dependency(NamedTuple):
    conditions: tuple[Condition, ...]
    either: bool = False
    """One condition is enough."""

    def __str__(self) -> str:
        words, kind = [], None
        for condition in self.conditions:
            joined = condition.kind is kind is not Kind.SINGLETON
            words.append(
                str(condition).removeprefix(condition.kind) if joined else f"{',?'[self.either]}{condition}"
            )
            kind = condition.kind
        return "".join(words)[1:]

    def has(self, kind: Kind) -> bool:
        return any(condition.kind is kind for condition in self.conditions)


_ID = re.compile(r"([0-9]{1,15})(?:\.([0-9]{1,9})|_([0-9]{1,9})|_\*)?(?:\+([0-9]{1,7}))?")
_SEPARATOR = re.compile(r"\s*([,?])\s*(?=after[a-z]*:|singleton\b)", re.IGNORECASE)
"""Any other `?` is a wildcard in a name."""
_FORMS = "write 12, 12.3, 12_3 or name=PATTERN"


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Dependency:
    """Raises Invalid."""
    if _ID.fullmatch((text := text.strip()).split(",")[0]):  # with no type, as sbatch takes it
        text = f"{Kind.ANY}:{text.replace(',', ':')}"
    pieces = _SEPARATOR.split(text)
    if len(separators := set(pieces[1::2])) > 1:
        raise Invalid("use either ',' for all of the conditions or '?' for any of them, and not both")
    conditions = (condition for piece in pieces[::2] for condition in _conditions(piece))
    return Dependency(tuple(dict.fromkeys(conditions)), separators == {"?"})


def _conditions(text: str) -> Iterable[Condition]:
    word, colon, ids = text.partition(":")
    if word.lower() not in tuple(Kind):
        raise Invalid(f"{shown(word)} is not a type of dependency; write {', '.join(Kind)}")
    if (kind := Kind(word.lower())) is Kind.SINGLETON:
        if colon:
            raise Invalid("singleton takes no job; it goes by the job's name")
        yield Condition(kind)
        return
    for id in ids.split(":"):
        if id.startswith("name=") and id != "name=":
            yield Condition(kind, pattern=id.removeprefix("name="))
        elif not (found := _ID.fullmatch(id)):
            raise Invalid(f"{kind} needs a job, and {shown(id)} is none; {_FORMS}")
        elif found[4] and kind is not Kind.AFTER:
            raise Invalid(f"{shown(id)}: only 'after' takes +MINUTES")
        else:
            proc, task = (None if number is None else int(number) for number in found.group(2, 3))
            yield Condition(kind, Ancestor(int(found[1]), proc), int(found[4] or 0), task)


class Phase(Enum):
    PENDING = auto()
    """It will end with no word from its user, or its user has held it."""
    SUCCEEDED = auto()
    FAILED = auto()
    """Or it was removed, or stopped at a limit."""
    STUCK = auto()
    """It is held by a fault, so that whether it will end is up to its user."""
    DOOMED = auto()
    """It is held because its own dependency can never be met."""
    UNKNOWN = auto()


class Progress(NamedTuple):
    """How far an ancestor has come."""

    phase: Phase
    words: str
    """Such as `12.3 failed`."""
    started: float | None = None
    """When the last of its jobs started or was removed. It need be known only for `after`."""


class Outcome(IntEnum):
    """From the best to the worst."""

    MET = auto()
    WAITING = auto()
    STUCK = auto()
    DOOMED = auto()
    NEVER = auto()


class Verdict(NamedTuple):
    outcome: Outcome
    why: str = ""
    until: float = math.inf
    """When it changes with time alone."""
    ancestors: tuple[Ancestor, ...] = ()
    """Those of the conditions that are met."""


class HeldAs(IntEnum):
    """The HoldReasonSubCode of a job that is held for its dependency."""

    NEVER = 0
    STUCK = 1
    """It is released when its ancestor is."""


Look = Callable[[Condition], Progress]
_HELD = {Phase.STUCK: Outcome.STUCK, Phase.DOOMED: Outcome.DOOMED, Phase.UNKNOWN: Outcome.NEVER}
_CAN_FAIL = (Kind.OK, Kind.NOT_OK, Kind.CORRESPONDING)


def judge(dependency: Dependency, look: Look, now: float) -> Verdict:
    """The verdict stands until `until`, or until an ancestor changes about which `look` was asked.

    For `singleton`, `look` tells of the job's namesakes together. For `aftercorr`, the ancestor must already
    be the corresponding job, or else the whole array.
    """
    verdicts = [_verdict(condition, look(condition), now) for condition in dependency.conditions]
    outcome, why = (min if dependency.either else max)(verdicts, key=lambda verdict: verdict.outcome)[:2]
    met = (ancestor for verdict in verdicts for ancestor in verdict.ancestors)
    return Verdict(outcome, why, min(verdict.until for verdict in verdicts), tuple(dict.fromkeys(met)))


def _verdict(condition: Condition, progress: Progress, now: float) -> Verdict:
    kind, phase = condition.kind, progress.phase
    met = Verdict(Outcome.MET, ancestors=() if kind is Kind.SINGLETON else (condition.ancestor,))
    if kind is Kind.AFTER and progress.started is not None:
        if not condition.minutes or (due := progress.started + 60 * condition.minutes) <= now:
            return met
        return Verdict(Outcome.WAITING, f"{condition}, which is {math.ceil((due - now) / 60)} min away", due)
    if phase is Phase.PENDING or phase in _HELD:
        outcome = _HELD.get(phase, Outcome.WAITING)
    elif kind in _CAN_FAIL and (phase is Phase.FAILED) != (kind is Kind.NOT_OK):
        outcome = Outcome.NEVER
    else:
        return met
    return Verdict(outcome, f"{condition}, and {progress.words}")
