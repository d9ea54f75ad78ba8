"""One startd, as the manager knows it: its ad, its link, and what it has been given."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Mapping
from typing import Any

from classads import ClassAd
from glidein.messages import Message
from glidein.sender import Sender
from gridmanager.attributes import IO_PROXY
from gridmanager.jobs.job import Job
from gridmanager.jobs.placename import PlaceKind, PlaceName
from gridmanager.pool.registry import Glidein
from gridmanager.pool.store import StartdStore
from gridmanager.scheduling.offers import ResourceOffer, offered


class Worker(ResourceOffer):
    def __init__(self, glidein: Glidein, id: str, now: float) -> None:
        super().__init__(PlaceName(PlaceKind.POOL, glidein.site, glidein.name, id), glidein.spec.queue)
        self.glidein = glidein
        self.id = id
        self.sender: Sender | None = None
        self.store: StartdStore | None = None
        self.link = ""
        self.heard = now
        self.asks: list[str] = []
        self.draining = False
        self.outdated = False
        """It is of an earlier release, so it may hand in what it has, and gets no more work."""
        self.inherited: set[str] = set()
        self.undelivered = False
        """A result of its could be neither placed nor kept, so it must be delivered again."""
        self.faults = 0
        self.peeks: dict[int, asyncio.Future[bytes]] = {}
        self.terminals: dict[int, Callable[[bytes], None]] = {}
        """What takes the data of each session."""

    @property
    def connected(self) -> bool:
        return self.sender is not None

    @property
    def takes_work(self) -> bool:
        return self.sender is not None and not self.draining and self.glidein.ended is None

    def serves(self, job: Job) -> bool:
        stranger = self.glidein.kind == "invited" and not self.glidein.trusted
        if stranger and (job.text("x509userproxy") or job.text("ScitokensFile") or job.flag(IO_PROXY)):
            return False
        return self.glidein.serves(job.cluster.remote_user)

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
        self.free = self.free.plus(total).minus(self.total)
        self.total = total
        self.draining = self.draining or self.ad.evaluate("Draining") is True
        self.matches.clear()

    def release(self, tag: str) -> int | None:
        if (autocluster := super().release(tag)) is not None and self.store:
            self.store.release(tag)
            if tag in self.inherited:
                self.inherited.remove(tag)
                if not self.inherited:
                    self.store.release_inherited()
        return autocluster

    def cancel(self, job: Job) -> None:
        assert job.attempt
        self.send({"op": "cancel", "tag": job.attempt.tag, "gently": job.attempt.gently, "fate": job.fate})

    def drain(self) -> None:
        self.draining = True
        self.send({"op": "drain"})

    def send(self, message: Message, data: bytes = b"") -> None:
        """With no link it is dropped. A new link begins by reconciling the startd's state with the queue."""
        if self.sender:
            self.sender.send(message, data)
