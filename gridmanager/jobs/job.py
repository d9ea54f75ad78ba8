"""A job, its cluster and its attempt, as immutable values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from classads import UNDEFINED, ClassAd
from glidein.plan import Input
from glidein.status import Result
from gridmanager.jobs.placename import PlaceKind, PlaceName

Attributes = Mapping[str, Any]
"""An ad, or part of one, in JSON form. None takes away an attribute that the cluster has."""

LOCAL = "local"
FOR_SITES = "GridForSites"
"""True in a job that had other sites to go to at its submit. It never falls back on this computer."""
"""The site that is this computer."""
MATCHED = "MATCH_EXP_"
"""Begins the name of an attribute that holds another's text with its `$$(…)` filled in."""
REMOTE_USER = "GridUser"
"""Names the user whose cluster it is, if that is a remote user. Only the manager sets it."""
SNAPSHOT, SNAPSHOT_TIME = "GridSnapshot", "GridSnapshotTime"
"""The id of the snapshot that holds a job's inputs, and its time, which jobs with no inputs have too."""
SNAPSHOTS = "snapshots"
"""Their kind of root in the store."""
_NUMBERS = frozenset({bool, int, float})


def is_users(cluster: Any) -> Any:
    """Whether a cluster id, or in SQL a column of them, is a user's. Those of glide-ins are negative."""
    return cluster > 0


class JobId(NamedTuple):
    cluster: int
    proc: int

    @classmethod
    def of_glidein(cls, number: int) -> JobId:
        return cls(-number, 0)

    @property
    def is_glidein(self) -> bool:
        """Such a job is the manager's own. No listing or wait includes it."""
        return not is_users(self.cluster)

    def __str__(self) -> str:
        return f"{self.cluster}.{self.proc}"


class State(StrEnum):
    IDLE = "idle"
    """Waits here for a site."""
    SUBMITTING = "submitting"
    QUEUED = "queued"
    """Waits at a site."""
    RUNNING = "running"
    COLLECTING = "collecting"
    VACATING = "vacating"
    """Its attempt is being stopped, and then it is idle again."""
    HOLDING = "holding"
    REMOVING = "removing"
    HELD = "held"
    COMPLETED = "completed"
    FAILED = "failed"
    REMOVED = "removed"


WAITING_AT_SITE = frozenset({State.SUBMITTING, State.QUEUED})
ACTIVE = WAITING_AT_SITE | {State.RUNNING}
STOPPING = frozenset({State.VACATING, State.HOLDING, State.REMOVING})
FINISHED = frozenset({State.COMPLETED, State.FAILED, State.REMOVED})
LIVE = frozenset(State) - FINISHED

JOB_STATUS = {
    **dict.fromkeys((State.IDLE, State.SUBMITTING, State.QUEUED, State.VACATING), 1),
    **dict.fromkeys((State.RUNNING, State.COLLECTING), 2),
    **dict.fromkeys((State.REMOVING, State.REMOVED), 3),
    **dict.fromkeys((State.COMPLETED, State.FAILED), 4),
    **dict.fromkeys((State.HOLDING, State.HELD), 5),
}
"""HTCondor's codes."""


@dataclass(frozen=True, eq=False)
class Cluster:
    """The jobs of one submit. They share this ad, and each keeps only its differences."""

    id: int
    attributes: Attributes

    @cached_property
    def ad(self) -> ClassAd:
        return ClassAd.from_json(dict(self.attributes))

    @cached_property
    def name(self) -> str:
        """The batch's name, or else its program's."""
        name, program = self.ad.evaluate("JobBatchName"), self.ad.evaluate("Cmd")
        return name if isinstance(name, str) else str(program).rpartition("/")[2]

    @property
    def remote_user(self) -> str | None:
        return self.attributes.get(REMOTE_USER)

    @cached_property
    def templates(self) -> list[str]:
        """The attributes that hold a `$$(…)`."""
        return [name for name, value in self.attributes.items() if isinstance(value, str) and "$$(" in value]

    @cached_property
    def spellings(self) -> Mapping[str, str]:
        return {name.lower(): name for name in self.attributes}

    @cached_property
    def folded(self) -> Attributes:
        """Its attributes by their names in lower case."""
        return {name.lower(): value for name, value in self.attributes.items()}


class Attempt(NamedTuple):
    """One try at running a job at a site. Its tag is committed before the site hears of it."""

    tag: str
    site: str
    """Its `place`, as text."""
    assigned: int
    batch_id: str | None = None
    runs: int = 0
    """The starts that have been logged."""
    ends: int = 0
    """Those of them whose end has been logged."""
    gently: bool = False
    """While it is being stopped: let it be if it has started."""
    result: Result | None = None
    fetches: int = 0
    """Fetches that failed."""
    missing: str = ""
    """The declared outputs that the last fetch did not find."""
    staged: list[Input] | None = None
    """What stands for the URLs among its inputs."""
    landed: bool = False
    """Its outputs are home, and on their way to URLs, or it is being finalized."""
    routing: Attributes | None = None
    """If its routes have hooks: those to `translate` and `finalize`, and the `changes` to the job's ad."""
    unsaved: bool = False
    """It has ended with no result, and what it left has yet to come home."""
    software: Attributes | None = None
    """Once provided: the job's `file`, the node's `plan`, more `inputs`, and whether it `builds` it."""
    terms: Attributes | None = None
    """What its placement decided of `jobs/terms.py`. In a backlog, `waits` has the site's limits."""
    failures: int = 0
    """The runs after which the site tried it again, as far as they have been logged."""
    latest: int = 0
    """When its scheduler last accepted, started or ended it, as far as we know."""
    updates: int = 0
    """The number of the last update that it has sent by Chirp."""

    @property
    def finalizing(self) -> bool:
        return self.routing is not None and "finalizing" in self.routing

    @property
    def place(self) -> PlaceName:
        return PlaceName.parse(self.site)

    @property
    def in_pool(self) -> bool:
        return self.place.kind is PlaceKind.POOL


@dataclass(frozen=True)
class Job:
    id: JobId
    cluster: Cluster = field(repr=False, compare=False)
    state: State
    own: Attributes
    attempt: Attempt | None = None

    @cached_property
    def ad(self) -> ClassAd:
        return ClassAd.from_json({**self.own, **self._identity()}, parent=self.cluster.ad)

    @property
    def parked(self) -> bool:
        """Its attempt waits in the site's folder for a glide-in, and not in the site's scheduler."""
        return bool(self.own.get("Parked"))

    @property
    def is_in_backlog(self) -> bool:
        """Its attempt went by way of the site's backlog, and may have left that since."""
        return bool(self.attempt and self.attempt.terms and self.attempt.terms.get("waits"))

    @property
    def fate(self) -> str:
        """What becomes of it once its attempt has been stopped, in the words that JOB_EXIT gets."""
        return {State.HOLDING: "hold", State.REMOVING: "remove"}.get(self.state, "evict")

    def overlaid(self, values: Attributes) -> Job:
        """A copy with these attributes, each spelled as the job already spells it."""
        spellings = {**self.cluster.spellings, **{name.lower(): name for name in self.own}}
        return replace(self, own={**self.own, **{spellings.get(k.lower(), k): v for k, v in values.items()}})

    def attributes(self) -> dict[str, Any]:
        """The whole ad in JSON form."""
        whole = {**self.cluster.attributes, **self.own, **self._identity()}
        return {name: value for name, value in whole.items() if value is not None}

    def value(self, name: str) -> Any:
        """As `ad.evaluate`. A job is asked some fifty times on its way, and mostly needs no ad to answer."""
        own, key = self._folded, name.lower()
        found = own[key] if key in own else self.cluster.folded.get(key)
        if found is None:
            return UNDEFINED
        plain = found[-2:] != ")/" if type(found) is str else type(found) in _NUMBERS
        return found if plain else self.ad.evaluate(name)

    def text(self, name: str) -> str:
        """The attribute's value if that is a string, and otherwise nothing."""
        if type(value := self.value(name)) is not str:
            return ""
        return filled if "$$(" in value and type(filled := self.value(MATCHED + name)) is str else value

    def number(self, name: str, default: float = 0) -> float:
        value = self.value(name)
        return value if type(value) in _NUMBERS and abs(value) < 1e18 else default

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.number(name, default))

    @cached_property
    def _folded(self) -> Attributes:
        own = dict(zip(map(str.lower, self.own), self.own.values(), strict=True))
        own.update(procid=self.id.proc, jobstatus=JOB_STATUS[self.state], gridstate=str(self.state))
        return own

    def _identity(self) -> dict[str, Any]:
        return {"ProcId": self.id.proc, "JobStatus": JOB_STATUS[self.state], "GridState": self.state.value}
