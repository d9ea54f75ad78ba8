"""What jobs need, and what startds offer: all that the negotiator knows of the pool."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

from classads import ClassAd
from glidein.starter import RESOURCES, Needs
from gridmanager.jobs.job import Job
from gridmanager.jobs.launch import is_coreless
from gridmanager.jobs.placename import PlaceName


def needs_of(job: Job) -> Needs:
    cpus, *rest = (max(math.ceil(job.number(f"Request{name}")), 0) for name in RESOURCES)
    return Needs(0 if is_coreless(job) else cpus or 1, *rest)


def offered(ad: ClassAd) -> Needs:
    values = (ad.evaluate(name) for name in RESOURCES)
    return Needs(*(value if type(value) is int and 0 < value < 1 << 53 else 0 for value in values))


class ResourceOffer(ABC):
    """One startd's ad and room, and the attempts that it has been given."""

    def __init__(self, place: PlaceName, queue: str | None = None) -> None:
        self.place = place
        self.queue = queue
        """The one that its glide-in asked for."""
        self.name = str(place)
        """The `site` of its attempts."""
        self.round_trip = 0.0
        self.ends = math.inf
        self.ad = ClassAd()
        self.total = self.free = Needs(0, 0, 0, 0)
        """`free` is negative while it has work sent ahead."""
        self.jobs: dict[str, tuple[Needs, int, float]] = {}
        """The needs, autocluster and time of assignment of each attempt that has not ended."""
        self.coreless = 0
        """How many of them take no core."""
        self.claim: int | None = None
        """The autocluster that it last had room for, and so may be sent ahead."""
        self.matches: dict[int, float | None] = {}
        """Each autocluster's rank of it; None if they do not match."""
        self.unrecorded = 0
        """Results that have arrived and are not yet in their places."""

    @property
    @abstractmethod
    def connected(self) -> bool: ...

    @property
    @abstractmethod
    def takes_work(self) -> bool: ...

    @abstractmethod
    def serves(self, job: Job) -> bool:
        """Whether it may be trusted with this owner's job and its credentials."""

    def take(self, tag: str, needs: Needs, autocluster: int, now: float) -> None:
        self.jobs[tag] = (needs, autocluster, now)
        self.coreless += not needs.cpus
        self.free = self.free.minus(needs)

    def release(self, tag: str) -> int | None:
        """Returns the attempt's autocluster, unless it was released before."""
        if tag not in self.jobs:
            return None
        needs, autocluster, _ = self.jobs.pop(tag)
        self.coreless -= not needs.cpus
        self.free = self.free.plus(needs)
        return autocluster
