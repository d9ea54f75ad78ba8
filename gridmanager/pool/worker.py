"""One startd, as the manager knows it: its ad, its link, and what it has been given."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Mapping
from typing import Any

from classads import ClassAd
from glidein.sender import Sender
from glidein.starter import Needs
from gridmanager.jobs.job import Job, State
from gridmanager.jobs.launch import is_coreless
from gridmanager.jobs.placename import PlaceKind, PlaceName
from gridmanager.pool.inputcache import InputCache
from gridmanager.pool.registry import Glidein

NOTHING = Needs(0, 0, 0, 0)
_FATES = {State.HOLDING: "hold", State.REMOVING: "remove"}
_RESOURCES = ("Cpus", "Memory", "Disk", "GPUs")


def needs_of(job: Job) -> Needs:
    cpus, *rest = (max(math.ceil(job.number(f"Request{name}")), 0) for name in _RESOURCES)
    return Needs(0 if is_coreless(job) else cpus or 1, *rest)


def offered(ad: ClassAd) -> Needs:
    values = (ad.evaluate(name) for name in _RESOURCES)
    return Needs(*(value if type(value) is int and 0 < value < 1 << 53 else 0 for value in values))


def within(needs: Needs, room: Needs) -> bool:
    return (
        needs.cpus <= room.cpus
        and needs.memory <= room.memory
        and needs.disk <= room.disk
        and needs.gpus <= room.gpus
    )


class Worker:
    def __init__(self, glidein: Glidein, id: str, now: float) -> None:
        self.glidein = glidein
        self.id = id
        self.name = str(PlaceName(PlaceKind.POOL, glidein.site, glidein.name, id))
        """The `site` of its attempts."""
        self.sender: Sender | None = None
        self.input_cache: InputCache | None = None
        self.link = ""
        self.heard = now
        self.round_trip = 0.0
        self.ends = math.inf
        self.ad = ClassAd()
        self.asks: list[str] = []
        self.total = self.free = NOTHING
        """`free` is negative while it has work sent ahead."""
        self.draining = False
        self.jobs: dict[str, tuple[Needs, int, float]] = {}
        """The needs, autocluster and time of assignment of each attempt that has not ended."""
        self.coreless = 0
        """How many of them take no core."""
        self.inherited: set[str] = set()
        self.claim: int | None = None
        """The autocluster that it last had room for, and so may be sent ahead."""
        self.matches: dict[int, float | None] = {}
        """Each autocluster's rank of it; None if they do not match."""
        self.unrecorded = 0
        """Results that have arrived and are not yet in their places."""
        self.undelivered = False
        """A result of its could be neither placed nor kept, so it must be delivered again."""
        self.faults = 0
        self.peeks: dict[int, asyncio.Future[bytes]] = {}

    @property
    def takes_work(self) -> bool:
        return self.sender is not None and not self.draining and self.glidein.ended is None

    def describe(self, told: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
        """What we know of it overrides what it says of itself."""
        # Names ignore case, so a second spelling must not outlive the one that we override.
        self.ad = ClassAd.from_json(dict({item[0].lower(): item for item in told.items()}.values()))
        self.ad.update(ours)
        machine = self.ad["Machine"] = re.sub(r"[^\w.-]", "_", str(told.get("Machine"))[:255])
        self.ad["Name"] = f"{self.glidein.name}-{self.id[:6]}@{machine}"
        if not isinstance(self.ad.get("SuspendedTags", []), list):
            del self.ad["SuspendedTags"]
        total = offered(self.ad)
        self.free = Needs(
            *(new - old + free for new, old, free in zip(total, self.total, self.free, strict=True))
        )
        self.total = total
        self.draining = self.draining or self.ad.evaluate("Draining") is True
        self.matches.clear()

    def take(self, tag: str, needs: Needs, autocluster: int, now: float) -> None:
        self.jobs[tag] = (needs, autocluster, now)
        self.coreless += not needs.cpus
        free = self.free
        self.free = Needs(
            free.cpus - needs.cpus, free.memory - needs.memory, free.disk - needs.disk, free.gpus - needs.gpus
        )

    def release(self, tag: str) -> int | None:
        """Returns the attempt's autocluster, unless it was released before."""
        if tag not in self.jobs:
            return None
        (needs, autocluster, _), free = self.jobs.pop(tag), self.free
        self.coreless -= not needs.cpus
        self.free = Needs(
            free.cpus + needs.cpus, free.memory + needs.memory, free.disk + needs.disk, free.gpus + needs.gpus
        )
        if self.input_cache:
            self.input_cache.release(tag)
            if tag in self.inherited:
                self.inherited.remove(tag)
                if not self.inherited:
                    self.input_cache.release_inherited()
        return autocluster

    def cancel(self, job: Job) -> None:
        assert job.attempt
        fate = _FATES.get(job.state, "evict")
        self.send({"op": "cancel", "tag": job.attempt.tag, "gently": job.attempt.gently, "fate": fate})

    def drain(self) -> None:
        self.draining = True
        self.send({"op": "drain"})

    def send(self, message: dict[str, Any], data: bytes = b"") -> None:
        """With no link it is dropped. The next one begins by comparing notes."""
        if self.sender:
            self.sender.send(message, data)
