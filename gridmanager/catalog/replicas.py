"""Making, checking and deleting the replicas of files that are in the catalog."""

from __future__ import annotations

import asyncio
import json
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import insert, select

import classads
from gridmanager.catalog import names
from gridmanager.catalog.model import DAMAGED, GOOD, LOST, File, is_under, site_of
from gridmanager.catalog.places import Places, each
from gridmanager.catalog.requests import DeleteRequest
from gridmanager.catalog.store import CatalogStore
from gridmanager.catalog.tables import replications
from gridmanager.data.endpoints.base import TransferError
from gridmanager.data.work import TransferRuntime
from gridmanager.errors import UserError, listed
from gridmanager.intake.callers import Caller
from gridmanager.jobs.job import FINISHED, State
from gridmanager.jobs.locations import Location
from gridmanager.queue.database import encode
from gridmanager.queue.selection import Selection
from gridmanager.submit.transfers import limited_endpoints, transfer_ad

UNREACHABLE = "unreachable"
_ADD = insert(replications)
_RECENT = 10


class Replicas:
    def __init__(self, store: CatalogStore, runtime: TransferRuntime) -> None:
        self._store = store
        self._runtime = runtime
        self._queue = runtime.manager.queue
        self._replicating = asyncio.Lock()
        self._deleting = asyncio.Lock()
        """Two deletions must not each count on the replica that the other erases."""

    async def replicate(
        self, caller: Caller, files: Sequence[File], to: Location, attributes: dict[str, Any]
    ) -> dict[str, Any]:
        Places(self._runtime, caller).permit(to)
        if not to.scheme:
            self._runtime.manager.sites.named(to.host)
        async with self._replicating:
            under_way = await self._in_flight()
            current = filter(None, (self._store.get(file.path) for file in files))
            missing = [file for file in current if not any(is_under(place, to) for place in file.good)]
            if none := [file.path for file in missing if not file.good]:
                raise UserError(f"there is no good replica of {listed(none)}; see `grid data remake`")
            targets = [(file, to.child(file.path)) for file in missing]
            clusters = {under_way[str(at)] for _, at in targets if str(at) in under_way}
            if wanted := [(file, at) for file, at in targets if str(at) not in under_way]:
                clusters.add(await self._submit(caller, wanted, to, attributes))
        return {
            "present": len(files) - len(missing),
            "under_way": len(missing) - len(wanted),
            "queued": len(wanted),
            "clusters": sorted(clusters),
        }

    def status(self, caller: Caller) -> list[dict[str, Any]]:
        """The caller's replications that are unfinished or recent."""
        own = [(id, one) for id, one in self._replications() if caller.remote_user in (None, one["user"])]
        shown = []
        for position, (id, record) in enumerate(own):
            live = self._queue.counters.clusters.get(id) or Counter()
            if live or len(own) - position <= _RECENT:
                counts = {state.value: n for state, n in (live + self._queue.store.endings([id])).items()}
                shown.append({"cluster": id, "to": record["to"], "bytes": record["bytes"], "counts": counts})
        return shown

    async def verify(self, caller: Caller, files: Sequence[File], quick: bool, record: bool) -> list[Any]:
        """Check each replica. One that cannot be reached keeps its recorded state."""
        places = Places(self._runtime, caller)

        async def check(pair: tuple[File, str]) -> dict[str, str]:
            file, replica = pair
            try:
                (state, stamp), detail = await places.state(file, replica, quick), ""
            except TransferError as error:
                state, stamp, detail = UNREACHABLE, "", str(error)
            now, before = self._store.get(file.path), file.replicas[replica]
            unchanged = now and now.checksum == file.checksum and now.replicas.get(replica) == before
            if record and now and unchanged and state != UNREACHABLE:
                after = (now.with_verified(replica, stamp) if stamp else now).with_replica(replica, state)
                if after != now:
                    self._store.note(now, after, self._store.collections[now.collection])
            return {"file": file.path, "location": replica, "state": state, "detail": detail}

        found = await each(((file, replica) for file in files for replica in file.replicas), check)
        await self._queue.durable()
        return found

    async def delete(
        self, caller: Caller, files: Sequence[File], under: Sequence[Location], wanted: DeleteRequest
    ) -> dict[str, int]:
        """All is checked before anything is erased. A file's record goes only after its data."""
        places, totals = Places(self._runtime, caller), Counter({"replicas": 0, "files": 0})

        def to_delete(file: File) -> list[str]:
            return [at for at in file.replicas if not under or any(is_under(at, folder) for folder in under)]

        async def is_last(file: File) -> bool:
            going = to_delete(file)
            if all(file.replicas[at] == LOST for at in going):
                return False
            if not (staying := [at for at in file.good if at not in going]):
                return True
            erased = [] if wanted.keep_data else [at for at in going if file.replicas[at] != LOST]
            gone = {await places.identity(at) for at in erased} - {""}
            for other in staying:
                try:
                    if (
                        await places.identity(other) not in gone
                        and (await places.state(file, other))[0] == GOOD
                    ):
                        return False
                except TransferError:
                    continue
            return True

        async def remove(file: File) -> None:
            for replica in to_delete(file):
                shared = any(other.path != file.path for other in self._store.holders(replica))
                if not (wanted.keep_data or shared or file.replicas[replica] == LOST):
                    await places.erase(Location.parse(replica))
                if now := self._store.get(file.path):
                    self._store.save([(now, now.without_replica(replica))])
                    totals["replicas"] += 1
            now = self._store.get(file.path)
            if now and not now.replicas and (wanted.forget or not now.derivation):
                self._store.save([(now, None)])
                totals["files"] += 1

        async with self._deleting:
            files = list(filter(None, (self._store.get(file.path) for file in files)))
            for replica in (at for file in files for at in to_delete(file) if not wanted.keep_data):
                places.permit(Location.parse(replica))
            verdicts = [] if wanted.last_replica else await each(files, is_last)
            if last := [file.path for file, verdict in zip(files, verdicts, strict=False) if verdict]:
                raise UserError(
                    f"no sound and separate replica would be left of {listed(last)}, "
                    "so nothing was deleted; add --last-replica if you mean that"
                )
            await each(files, remove)
        return dict(totals)

    async def _submit(
        self, caller: Caller, wanted: list[tuple[File, Location]], to: Location, attributes: dict[str, Any]
    ) -> int:
        def ads(cluster: int) -> Iterator[dict[str, Any]]:
            shared: dict[str, Any] = {}
            for file, target in wanted:
                ad = transfer_ad(names.url(file.path), str(target), "/")
                del ad["Iwd"]
                ad["DataOverwrite"] = file.replicas.get(str(target)) == DAMAGED
                ad["DataEndpoints"] = " ".join(limited_endpoints(file.best_first(site_of(to))[0], to))
                if shared:
                    yield {name: value for name, value in ad.items() if value != shared[name]}
                else:
                    more = {"DataRegister": True, "JobBatchName": f"replicate to {to}"[:200], **attributes}
                    yield (shared := ad | {name: classads.to_json(value) for name, value in more.items()})

        cluster = self._queue.reserve()
        record = {"user": caller.remote_user, "to": str(to), "bytes": sum(file.size for file, _ in wanted)}
        writes = [(_ADD, {"cluster": cluster, "record": encode(record)})]
        submissions, token = self._runtime.manager.submissions, f"replicate/{secrets.token_hex(16)}"
        return (await submissions.submit(ads, token, caller, cluster=cluster, writes=writes)).cluster

    def _replications(self) -> list[tuple[int, dict[str, Any]]]:
        rows = self._queue.store.database.rows(select(replications).order_by(replications.c.cluster))
        return [(id, json.loads(record)) for id, record in rows]

    async def _in_flight(self) -> dict[str, int]:
        """The cluster of each unfinished transfer, by its destination."""
        live = frozenset(id for id, _ in self._replications() if id in self._queue.counters.clusters)
        under_way: dict[str, int] = {}
        if live:
            async for page in Selection(clusters=live).pages(self._queue, set(State) - FINISHED):
                under_way |= {job.text("DataDestination"): job.id.cluster for job in page}
        return under_way
