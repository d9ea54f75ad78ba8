"""What the manager keeps in its store, and for how long.

    snapshots/ID   for as long as a job in the queue names it; then for a time, within a budget
    abridged/ID    its small files, for as long as history has a job that ran with it
    software/NAME  for that time after its last use, within the same budget
    replaced/NAME  for that time, whatever its size
    checkpoints/ID until the job ends

A root of any other kind stays until its owner drops it.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from gahp import arrivals, origins
from gahp.store import Store
from gridmanager.config.store import StoreConfig
from gridmanager.errors import UserError
from gridmanager.jobs.job import LIVE, SNAPSHOT, SNAPSHOTS
from gridmanager.queue.queue import Queue
from gridmanager.queue.selection import Selection
from gridmanager.sandbox.abridged import ABRIDGED, abridge
from gridmanager.sandbox.appends import AppendJournal
from gridmanager.sandbox.provenance import index_of
from gridmanager.sandbox.provisional import ProvisionalOutputs

log = logging.getLogger(__name__)

REPLACED = "replaced"
"""The kind of root that holds files which were about to be replaced, each under its path."""
SOFTWARE = "software"
"""The kind of root that holds locks and package files, which can be had again."""
COLLECT_SECONDS = 3600


class StoreCollector:
    def __init__(self, store: Store, queue: Queue, config: Callable[[], StoreConfig]) -> None:
        self._store = store
        self._queue = queue
        self._config = config
        self._paused = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a block that makes a snapshot and then commits the jobs that name it."""
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1

    async def run(self) -> None:
        delay = 60.0
        while True:
            await asyncio.sleep(min(delay, max(self._config().keep, 1)))
            try:
                delay = COLLECT_SECONDS if await self.collect(self._config().size) else 10
            except OSError as error:
                log.warning("cannot tidy the store: %s", error)

    async def collect(self, room: int) -> bool:
        """Free what is not needed, leaving `room` bytes to finished jobs. False if now is not the time.

        With less than no room, even their small files go.
        """
        await asyncio.to_thread(ProvisionalOutputs(self._store.folder.parent).drop_old)
        await asyncio.to_thread(AppendJournal(self._store.folder.parent).drop_old)
        await asyncio.to_thread(arrivals.trim, self._store.folder.parent / "spool")
        await asyncio.to_thread(origins.drop_old, self._store)
        roots = await asyncio.to_thread(self._store.roots)
        if self._paused:
            return False
        if roots:
            self._queue.commit()
            await asyncio.to_thread(self._collect, roots, await self._named() | self._awaited(roots), room)
        return True

    async def _named(self) -> set[str]:
        """The snapshots of the jobs in the queue."""
        queue, ids = self._queue, set()
        for number, cluster in enumerate(list(queue.counters.clusters), 1):
            with contextlib.suppress(LookupError):  # it has ended, and its history was deleted
                ids.add(queue.store.cluster(cluster).attributes.get(SNAPSHOT))
            if not number % 200:
                await asyncio.sleep(0.001)
        async for page in Selection().pages(queue, LIVE, mentioning=SNAPSHOT):
            ids.update(job.own.get(SNAPSHOT) for job in page)
        return {f"{SNAPSHOTS}/{id}" for id in ids if id}

    def _awaited(self, roots: dict[str, float]) -> set[str]:
        """What was replaced since a waiting job's submit may be an output that it is to get."""
        if not (waiting := self._queue.counters.waiting):
            return set()
        since = self._queue.store.cluster(min(waiting)).attributes["QDate"]
        return {name for name, when in roots.items() if name.startswith(f"{REPLACED}/") and when >= since}

    def _collect(self, roots: dict[str, float], named: set[str], room: int) -> None:
        for name in named & roots.keys():
            self._store.renew(name)
        since = time.time() - self._config().keep
        unnamed = {name: when for name, when in roots.items() if name not in named}
        kinds = (f"{SNAPSHOTS}/", f"{SOFTWARE}/")
        expendable = {name: when for name, when in unnamed.items() if name.startswith(kinds)}
        old = {name: when for name, when in unnamed.items() if when < since}
        expired = {name: when for name, when in old.items() if name.startswith((*kinds, f"{REPLACED}/"))}
        self._store.collect(expired | self._abridge(roots, unnamed, room >= 0), expendable, room)

    def _abridge(
        self, roots: dict[str, float], unnamed: dict[str, float], is_wanted: bool
    ) -> dict[str, float]:
        """Keep the small files of finished jobs' snapshots. Returns such roots that history has lost."""
        try:
            ran = index_of(self._store).snapshots() if is_wanted else set()
        except UserError as error:
            log.warning("%s", error)
            return {}
        wanted = {f"{ABRIDGED}/{id}": id for id in ran}
        if new := [id for name, id in wanted.items() if name not in roots and f"{SNAPSHOTS}/{id}" in unnamed]:
            abridge(self._store, new)
        return {
            name: when
            for name, when in roots.items()
            if name.startswith(f"{ABRIDGED}/") and name not in wanted
        }
