"""Inspects and erases replicas for a caller, with the same permissions as that caller's transfers."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from gridmanager.catalog.model import DAMAGED, GOOD, LOST, File, Verified
from gridmanager.data.endpoints.base import Endpoint, FileEntry
from gridmanager.data.reach import Access
from gridmanager.data.work import TransferRuntime
from gridmanager.intake.authorisation import Authorisation
from gridmanager.intake.callers import Caller
from gridmanager.jobs.locations import Checksum, Location

AT_ONCE = 8

T = TypeVar("T")
R = TypeVar("R")


class Places:
    def __init__(self, runtime: TransferRuntime, caller: Caller) -> None:
        self._runtime = runtime
        self._caller = caller

    def permit(self, location: Location) -> None:
        if self._caller.remote:
            self._caller.require("paths" if location.scheme in ("", "file") else "urls", str(location)[:200])
            if not location.scheme:
                Authorisation(self._caller, None).check_site(location.host)

    async def ask(self, location: Location, question: Callable[[Endpoint], T]) -> T:
        return await self._runtime.ask(location, question, Access(operator=not self._caller.remote))

    async def erase(self, location: Location) -> None:
        await self.ask(location, lambda endpoint: endpoint.delete(location))

    async def identity(self, replica: str) -> str:
        """Equal for two locations that are one file, through a link or a shared disk. Empty if unknown."""
        if (location := Location.parse(replica)).scheme not in ("", "file"):
            return ""
        entry = await self.ask(location, lambda endpoint: endpoint.stat(location))
        return entry.identity if entry else ""

    async def state(self, file: File, replica: str, quick: bool = False) -> tuple[str, str]:
        """Its state, and its stamp if that is good. Raises TransferError if it cannot be told.

        A `quick` look does not read a good replica that shows no change since it was last read.
        """
        location, wanted = Location.parse(replica), Checksum.parse(file.checksum)

        def look(endpoint: Endpoint) -> tuple[str, str]:
            if (entry := endpoint.stat(location)) is None or entry.folder:
                return LOST, ""
            if entry.size not in (None, file.size):
                return DAMAGED, ""
            stamp = stamp_of(entry)
            unchanged = stamp and file.verified.get(replica) == Verified(file.checksum, stamp)
            if quick and unchanged and file.replicas[replica] == GOOD:
                return GOOD, stamp
            return (GOOD, stamp) if endpoint.checksum(location, wanted.algorithm) == wanted else (DAMAGED, "")

        return await self.ask(location, look)


def stamp_of(entry: FileEntry) -> str:
    """What shows that a file has changed, with no need to read it; or empty. Take it before the checksum."""
    return entry.stamp if entry.identity else entry.version


async def each(items: Iterable[T], work: Callable[[T], Awaitable[R]]) -> list[R]:
    """Do the work on a few items at a time, with the results in order. The first failure stops the rest."""
    numbered, results = enumerate(items), {}

    async def worker() -> None:
        for number, item in numbered:
            results[number] = await work(item)

    workers = [asyncio.create_task(worker()) for _ in range(AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
    return [results[number] for number in range(len(results))]
