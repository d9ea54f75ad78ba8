"""Knows which jobs have outputs kept at sites, fetches those on request, and frees those that are spent."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from collections.abc import Sequence
from weakref import WeakValueDictionary

import msgspec

from gahp.messages import Delivery
from gahp.server import Failure
from gahp.store import Store
from gridmanager.errors import UserError
from gridmanager.jobs import kept
from gridmanager.jobs.events import Recall
from gridmanager.jobs.heritage import draws_on
from gridmanager.jobs.intermediates import REMAKING
from gridmanager.jobs.job import LOCAL, Job, JobId
from gridmanager.jobs.kept import KeptRecord
from gridmanager.queue.queue import Change, Queue
from gridmanager.queue.selection import Selection
from gridmanager.sandbox.ancestry import BatchLogs
from gridmanager.sandbox.collection import notes_of
from gridmanager.sandbox.delivery import OutputSandbox
from gridmanager.sandbox.destinations import RunOutcome
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sandbox.stageout import StageOutError, stage_out, staging_folder
from gridmanager.sites.registry import Sites
from gridmanager.tasks import pause

_SETTING, _SPENT = "kept/", "spent/"
RETRY_SECONDS = 60


class Loss(str):
    """A note that some files did not come home."""


class KeptIndex:
    """The jobs' ads say what is kept. This has a copy, so that nothing need search the history for it."""

    def __init__(self, queue: Queue, sites: Sites, store: Store, quota: SpoolQuota) -> None:
        self._queue, self._sites, self._store, self._quota = queue, sites, store, quota
        self._clusters: defaultdict[int, dict[JobId, list[KeptRecord]]] = defaultdict(dict)
        self._busy: WeakValueDictionary[JobId, asyncio.Lock] = WeakValueDictionary()
        for name, listed in queue.store.settings(_SETTING).items():
            id = JobId(*map(int, name.split(".")))
            self._clusters[id.cluster][id] = msgspec.convert(listed, list[KeptRecord])
        self._spent: dict[str, str] = dict(queue.store.settings(_SPENT))
        """The site of each tag whose files no job records any more, and which are yet to be freed."""
        self._wake = asyncio.Event()
        queue.recorders.append(self._record)

    def __contains__(self, cluster: int) -> bool:
        return cluster in self._clusters

    def among(self, chosen: Selection) -> dict[JobId, list[KeptRecord]]:
        """In order of id."""
        whole = () if chosen.owner else self._clusters.keys() if chosen.everything else chosen.clusters
        found = {id: theirs for cluster in whole for id, theirs in self._clusters.get(cluster, {}).items()}
        found |= {id: self._of(id) for id in chosen.jobs if self._of(id)}
        return dict(sorted(found.items()))

    def at(self, site: str) -> list[JobId]:
        return [id for id, theirs in self.among(Selection()).items() if any(r.site == site for r in theirs)]

    def abandon(self, site: str) -> None:
        """Stop recording what is kept there. The files stay."""
        for id in self.at(site):
            self._write(id, [record for record in self._of(id) if record.site != site])

    def intermediates(self, id: JobId) -> list[KeptRecord]:
        return [record for record in self._of(id) if record.intermediate]

    def of_dag(self, dag: int) -> set[JobId]:
        """Those of its own nodes' jobs that have anything kept."""
        cluster = self._queue.store.cluster
        own = (
            jobs for id, jobs in self._clusters.items() if cluster(id).attributes.get("DAGManJobId") == dag
        )
        return {id for jobs in own for id in jobs}

    def spend(self, id: JobId, but_the_last: bool = False) -> None:
        """Give up the job's intermediate files. They are freed as soon as their sites can be reached."""
        if spent := self.intermediates(id)[: -1 if but_the_last else None]:
            for record in spent:
                self._spent[record.tag] = record.site
                self._queue.remember(_SPENT + record.tag, record.site)
            self._write(id, [record for record in self._of(id) if record not in spent])
            self._wake.set()

    async def free_spent(self) -> None:
        while True:
            spent, silent = dict(self._spent), set()
            if spent:
                await self._queue.durable()
            for tag, site in spent.items():
                try:
                    if site not in silent:
                        if driver := self._sites.find(site):
                            await driver.call("FREE", tag=tag, paths=[])
                        del self._spent[tag]
                        self._queue.remember(_SPENT + tag, None)
                except Failure:
                    silent.add(site)
            await pause(self._wake, RETRY_SECONDS if silent else None)

    async def settle(self, id: JobId, paths: Sequence[str], discard: bool, wanted: bool = False) -> list[str]:
        """Bring home these paths or all, unless `discard`, and free them at the site. Raises Failure.

        The latest run comes first, so that its files get the usual names. Returns what the user should know.
        If the paths are `wanted` by a job, those that another has brought home meanwhile are left out.
        """
        notes: list[str] = []
        async with self._busy.setdefault(id, asyncio.Lock()):
            if wanted:
                home = await asyncio.to_thread(BatchLogs(self._store).fetched, id)
                if not (paths := [path for path in paths if not os.path.isfile(home.get(path, ""))]):
                    return []
            for record in self._of(id)[::-1][: 1 if paths else None]:
                driver = self._sites.named(record.site)
                if not discard:
                    said, whole = await self._fetch(id, record, paths)
                    notes += said
                    if not whole:
                        notes.append(
                            Loss(f"{id}: nothing is freed at {record.site} until `grid fetch {id} --discard`")
                        )
                        continue
                left = await driver.call("FREE", tag=record.tag, paths=paths)
                now = [KeptRecord.reported(record.tag, record.site, record.succeeded, left)] if left else []
                now = [msgspec.structs.replace(new, intermediate=record.intermediate) for new in now]
                self._write(id, [new for old in self._of(id) for new in (now if old == record else [old])])
                for job in [job for job in self._queue.attempts().values() if draws_on(job, record.tag)]:
                    self._queue.apply(job, Recall(f"the files that {id} left there have been freed"))
                await self._queue.durable()
        return notes

    async def _fetch(self, id: JobId, record: KeptRecord, paths: Sequence[str]) -> tuple[list[str], bool]:
        """Also returns whether the site could send everything."""
        job = self._job(id).overlaid({REMAKING: True} if record.intermediate else {"TransferOutput": None})
        driver = self._sites.named(record.site)
        budget = None if record.site == LOCAL else driver.config.store_budget
        outcome = RunOutcome.SUCCEEDED if record.succeeded else RunOutcome.FAILED
        try:
            with staging_folder(job, f"{record.tag}.kept", driver.home.spool) as folder:
                delivery: Delivery = await driver.call(
                    "RECOVER", tag=record.tag, paths=paths, folder=str(folder), store=budget
                )
                sandbox, whole = OutputSandbox(folder, delivery), not (folder / "left").exists()
                report = await asyncio.to_thread(
                    stage_out, job, sandbox, outcome, self._store, self._quota, with_streams=False
                )
        except StageOutError as error:
            raise UserError(f"{error}. They are still kept at {record.site}") from None
        notes = [f"{id}: {text}" for text in notes_of(report).values()]
        if not paths and (absent := record.files - report.delivered) > 0 and whole:
            notes.append(
                Loss(f"{id}: {record.site} no longer had at least {absent:,} of the {record.files:,} files")
            )
        return notes, whole

    def _job(self, id: JobId) -> Job:
        job = self._queue.get(id)
        assert job  # history spares a cluster that has anything kept
        return job

    def _of(self, id: JobId) -> list[KeptRecord]:
        return self._clusters.get(id.cluster, {}).get(id, [])

    def _write(self, id: JobId, records: list[KeptRecord]) -> None:
        self._queue.annotate(self._job(id), kept.attributes(records))
        self._index(id, records)

    def _record(self, change: Change) -> None:
        before, job, _ = change
        if job.own.get(kept.ATTRIBUTE) != before.own.get(kept.ATTRIBUTE):
            self._index(job.id, kept.records(job))

    def _index(self, id: JobId, records: list[KeptRecord]) -> None:
        self._queue.remember(f"{_SETTING}{id}", msgspec.to_builtins(records) or None)
        self._clusters[id.cluster][id] = records
        if not records:
            del self._clusters[id.cluster][id]
        if not self._clusters[id.cluster]:
            del self._clusters[id.cluster]
