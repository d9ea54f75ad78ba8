"""The places that run jobs: the sites, the pool, and any that an extra adds. One router serves them all."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from glidein.attach import Attach
from gridmanager.errors import UserError
from gridmanager.jobs.job import Attempt, Job, State
from gridmanager.jobs.placename import PlaceKind, PlaceName, is_inner
from gridmanager.queue.queue import Change

Breakdown = tuple[int, Counter[State]]
"""How much work a cluster stands for, and in what states."""
SENDING = ""
"""In place of a reason why work waits for the manager: it is still being handed over."""


class Channel(ABC):
    """A link to `glidein.terminal` beside a job."""

    @abstractmethod
    async def send(self, data: bytes) -> None: ...

    @abstractmethod
    async def receive(self) -> bytes:
        """As soon as there is anything. Nothing once the link has ended."""

    @abstractmethod
    async def close(self) -> None: ...


class Place(ABC):
    @abstractmethod
    def perform(self, changes: list[Change]) -> None:
        """Carry out the orders in these committed changes, which are all of its own jobs."""

    def pick(self) -> bool:
        """Take idle jobs, before the broker gives any to sites. False if it stopped with more to take."""
        return True

    def withholds(self, job: Job, site: str) -> bool:
        """Whether an idle job should wait for this place, rather than go to that site as a batch job."""
        return False

    async def peek(self, job: Job, stream: str, offset: int) -> bytes | None:
        """Part of a started job's stdout or stderr. None if its attempt ended meanwhile. Raises Failure."""
        return b""

    async def excerpt(self, job: Job, stream: str, offset: int) -> bytes | None:
        """As `peek`, for a reader that wants all the rest. The part may be larger."""
        return await self.peek(job, stream, offset)

    async def exchange(self, site: str, name: str, inboxes: dict[str, str]) -> Mapping[str, str]:
        """By tag: write the Chirp inboxes that have text, and read each attempt's file of one line, which
        is `activity.STREAM` or `chirp.OUTBOX`. Raises Failure."""
        return {}

    async def attach(self, job: Job, wanted: Attach) -> Channel:
        """Start a terminal beside a job that has a sandbox here. Raises Failure or UserError."""
        raise UserError(f"{job.id} has no sandbox")

    def breakdown(self, cluster: int) -> Breakdown | None:
        """Only for a cluster of its own that stands for other work, as a DAG's does."""
        return None

    def unqueued(self) -> Iterable[tuple[int, str]]:
        """Work that only the manager can turn into jobs, as numbers with the reasons."""
        return ()


class PlaceRouter:
    def __init__(self) -> None:
        self.changed = asyncio.Event()
        """Set when a place may take more jobs. The broker waits for it."""
        self._places: dict[str, Place] = {}

    def register(self, name: PlaceKind | str, place: Place) -> None:
        """An inner place gives its name. The others serve all the names of their kind."""
        self._places[name] = place
        self.changed.set()

    def route(self, changes: list[Change]) -> None:
        """Hand each change to the place of the job's attempt, or else the inner place that the job is for."""
        routed: defaultdict[str, list[Change]] = defaultdict(list)
        for change in changes:
            job = change.after
            if attempt := job.attempt or change.before.attempt:
                routed[_owner(attempt)].append(change)
            elif is_inner(site := str(job.own.get("GridSite") or job.cluster.attributes.get("GridSite"))):
                routed[site].append(change)
        for name, theirs in routed.items():
            if place := self._places.get(name):
                place.perform(theirs)

    def pick(self) -> bool:
        return all([place.pick() for place in self._places.values()])  # noqa: C419 (each must have its turn)

    def withholds(self, job: Job, site: str) -> bool:
        return any(place.withholds(job, site) for place in self._places.values())

    async def peek(self, job: Job, stream: str, offset: int) -> bytes | None:
        place = self._places.get(_owner(job.attempt)) if job.attempt else None
        return await place.peek(job, stream, offset) if place else b""

    async def excerpt(self, job: Job, stream: str, offset: int) -> bytes | None:
        place = self._places.get(_owner(job.attempt)) if job.attempt else None
        return await place.excerpt(job, stream, offset) if place else b""

    async def exchange(self, site: str, name: str, inboxes: dict[str, str]) -> Mapping[str, str]:
        place = self._places.get(PlaceName.parse(site).kind)
        return await place.exchange(site, name, inboxes) if place else {}

    async def attach(self, job: Job, wanted: Attach) -> Channel:
        assert job.attempt
        return await self._places[_owner(job.attempt)].attach(job, wanted)

    def breakdown(self, cluster: int) -> Breakdown | None:
        return next(filter(None, (place.breakdown(cluster) for place in self._places.values())), None)

    def unqueued(self) -> Iterable[tuple[int, str]]:
        return (each for place in self._places.values() for each in place.unqueued())


def _owner(attempt: Attempt) -> str:
    place = attempt.place
    return place.site if place.kind is PlaceKind.INNER else place.kind
