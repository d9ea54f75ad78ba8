"""What transfers need of a catalog, to read and write `lfn://COLLECTION/NAME`. Call it in the event loop."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from gridmanager.jobs.job import Job
from gridmanager.jobs.locations import Checksum, Location


class Resolved(NamedTuple):
    sources: tuple[Location, ...]
    """The best comes first."""
    checksum: Checksum | None = None
    outdated: Checksum | None = None
    """What an earlier copy of this file left at the destination."""


class StoredFile(NamedTuple):
    url: Location
    location: Location
    size: int
    checksum: Checksum | None


class ReplicaCatalog(Protocol):
    """Its methods raise TransferError."""

    def resolve(self, job: Job, urls: list[Location], near: Location | str) -> list[Resolved]:
        """All of a job's logical inputs, for a reader at this destination or site."""

    def place(self, job: Job, url: Location) -> Location:
        """Where an output is to be kept."""

    def expected(self, job: Job, url: Location) -> Checksum | None:
        """What an output must add up to, if the job is run to make a lost file again."""

    def stored(self, tag: str, outputs: list[StoredFile]) -> None:
        """The attempt's outputs are in their places, and it is about to end."""
