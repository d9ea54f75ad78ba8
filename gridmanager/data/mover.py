"""Runs the jobs of the data universe. It is the place `(data)`."""

from __future__ import annotations

import contextlib
import functools
import heapq
import json
import os
import re
import secrets
import time
from collections import Counter
from typing import Any

from classads import to_json
from classads.arguments import split_arguments
from glidein.status import Cause, Result
from gridmanager.attributes import Universe
from gridmanager.data.copying import Copy
from gridmanager.data.endpoints.base import TransferError
from gridmanager.data.logical import Resolved
from gridmanager.data.progress import CopyProgress, Unfinished
from gridmanager.data.reach import Access
from gridmanager.data.replacing import Writer
from gridmanager.data.work import Stopped, TransferRuntime, Work
from gridmanager.errors import Invalid
from gridmanager.intake.admission import Occasion
from gridmanager.jobs import events, intermediates, launch
from gridmanager.jobs.events import Cancel, Collect, Submit
from gridmanager.jobs.job import ACTIVE, STOPPING, Job, State
from gridmanager.jobs.locations import LOGICAL, Checksum, Location
from gridmanager.places import Place
from gridmanager.queue.changes import urgency
from gridmanager.queue.queue import Change
from gridmanager.submit.transfers import SITE
from gridmanager.tasks import Tasks

STOP_SECONDS = 10
"""How long a hold or removal waits for a thread, which a silent server may keep for longer."""
_OUTCOME = ("DataError", "DataVerifiedChecksum", "DataSourceUsed")
_ASKED = "DataAskedTime"
"""It replaces no file that has changed since then. QDate is too coarse for a script's next command."""


class Mover(Place):
    def __init__(self, runtime: TransferRuntime, tasks: Tasks) -> None:
        self._runtime = runtime
        self._tasks = tasks
        self._manager = runtime.manager
        self._queue = runtime.manager.queue
        self._placed = self._queue.placed[SITE]
        self._running: dict[str, Work] = {}
        self._ours: dict[int, bool] = {}
        """For each autocluster of idle jobs, whether they are transfers."""
        self._changed = True
        """Whether a transfer has changed since the last look at the queue."""
        self._manager.places.register(SITE, self)
        self._manager.submissions.rules.append(_admit)
        for job in list(self._placed.values()):
            self._carry_on(job, again=True)

    def perform(self, changes: list[Change]) -> None:
        self._changed = True
        for before, job, effects in changes:
            for order in effects:
                if isinstance(order, Submit | Cancel | Collect) and order.attempt.tag in self._placed:
                    self._carry_on(self._placed[order.attempt.tag], job.number("NumJobStarts") > 1)
            if job.state is State.REMOVED:
                if before.attempt and (work := self._running.get(before.attempt.tag)):
                    work.stop(keep_drafts=False)
                elif job.text("DataDraft"):
                    self._tasks.start(self._abandon(job))

    def pick(self) -> bool:
        """Start idle transfers. The queue is searched only if it may hold any."""
        idle = self._queue.counters.autoclusters.keys()
        unseen = SITE in self._manager.sites.inner and not idle <= self._ours.keys()
        if self._changed or unseen or any(self._ours.values()):
            self._changed = False
            self._assign()
        return True

    def _assign(self) -> None:
        """Start transfers by priority and then by age, skipping those whose endpoints are busy."""
        queue, config = self._queue, self._manager.config.data
        working = [job for job in self._placed.values() if job.state is not State.HELD]
        if (room := config.max_transfers - len(working)) <= 0:
            return
        heads = [
            (urgency(job), job.id, autocluster)
            for autocluster in self._autoclusters()
            if (job := queue.first_in_line(autocluster))
        ]
        heapq.heapify(heads)
        busy = Counter(name for job in working for name in job.text("DataEndpoints").split())
        while heads and room > 0:
            job = queue.first_in_line(autocluster := heapq.heappop(heads)[-1])
            if job is None or self._manager.broker.headroom(job) < 1:
                continue
            endpoints = job.text("DataEndpoints").split()
            if any(busy[name] >= config.limit(name) for name in endpoints):
                continue
            job = queue.apply(job, events.Assign(SITE, tag := secrets.token_hex(10), dict.fromkeys(_OUTCOME)))
            if not intermediates.are_read(job):  # which must first come home
                queue.apply(job, events.Running(tag, runs=1))
            busy.update(endpoints)
            room -= 1
            if job := queue.first_in_line(autocluster):
                heapq.heappush(heads, (urgency(job), job.id, autocluster))

    def _autoclusters(self) -> list[int]:
        queue, known = self._queue, self._ours
        self._ours = {
            autocluster: known[autocluster]
            if autocluster in known
            else _is_transfer(queue.first_in_line(autocluster))
            for autocluster in list(queue.counters.autoclusters)
        }
        if any(self._ours.values()) and "dataendpoints" not in queue.store.autoclusters.asked_about:
            queue.ask_about(["DataEndpoints"])
            return self._autoclusters()
        return [autocluster for autocluster, ours in self._ours.items() if ours]

    def _carry_on(self, job: Job, again: bool) -> None:
        """Do what the job's state calls for."""
        assert job.attempt
        tag = job.attempt.tag
        work = self._running.get(tag)
        if job.state is State.SUBMITTING and job.attempt.staged is None:  # a restart has cut that short
            self._apply(events.Gone(tag, cause=Cause.REVOKED))
        elif job.state in ACTIVE and work is None:
            if job.state is State.SUBMITTING:
                self._apply(events.Running(tag, runs=1))
            self._running[tag] = Work(self._runtime, Access(), lambda progress: self._note(tag, progress))
            self._tasks.start(self._run(job, tag, again))
        elif job.state in STOPPING and work:
            work.stop(keep_drafts=job.state is not State.REMOVING)
            self._runtime.loop.call_later(STOP_SECONDS, self._apply, events.Gone(tag, cause=Cause.REVOKED))
        elif job.state in STOPPING:
            self._apply(events.Gone(tag, cause=Cause.REVOKED))
        elif job.state is State.COLLECTING:
            self._apply(events.Collected(tag))

    async def _run(self, job: Job, tag: str, again: bool) -> None:
        work, started, error = self._running[tag], time.monotonic(), None
        progress = CopyProgress(unfinished=_unfinished(job))

        def body(logical: Resolved | None) -> None:
            said = ""
            try:
                self._copy(job, work, progress, again, logical).run()
            except TransferError as failure:
                said = f"{failure}\n"
                raise
            finally:
                _write_streams(job, said, work.access.umask)

        try:
            await work.run(functools.partial(body, self._resolve(job)))
        except Stopped:
            self._note(tag, progress)
            return self._apply(events.Gone(tag, cause=Cause.REVOKED, runs=1))
        except TransferError as failure:
            error = str(failure)
            if progress.unfinished and failure.passing:
                error += ". What arrived is kept, and `grid retry` goes on from it"
        finally:
            del self._running[tag]
        progress.trouble = ""
        proven = {"DataVerifiedChecksum": progress.checksum, "DataSourceUsed": progress.source}
        outcome = {name: str(value) if value and not error else None for name, value in proven.items()}
        # Running it again may replace what it has just written.
        self._note(tag, progress, DataError=error, **outcome, **({} if error else {_ASKED: time.time()}))
        result = Result(
            exit_code=1 if error else 0, ended=int(time.time()), wall=round(time.monotonic() - started, 3)
        )
        self._apply(events.Finished(tag, runs=1, result=result))
        return self._apply(events.Collected(tag))

    async def _abandon(self, job: Job) -> None:
        work = Work(self._runtime, Access())
        with contextlib.suppress(TransferError, Stopped):
            await work.run(
                lambda: self._copy(job, work, CopyProgress(unfinished=_unfinished(job)), False).abandon()
            )

    def _resolve(self, job: Job) -> Resolved | None:
        """A logical file's replicas, as they are when the transfer starts."""
        if not (source := job.text("DataSource")).startswith(f"{LOGICAL}://"):
            return None
        try:
            url, destination = Location.parse(source), Location.parse(job.text("DataDestination"))
        except Invalid as error:
            raise TransferError(str(error)) from None
        return self._runtime.catalog().resolve(job, [url], destination)[0]

    def _copy(
        self, job: Job, work: Work, progress: CopyProgress, again: bool, logical: Resolved | None = None
    ) -> Copy:
        work.access = Access.of(job)
        try:
            texts = [
                job.text("DataDestination"),
                job.text("DataSource"),
                *split_arguments(job.text("DataFallbacks")),
            ]
            destination, *sources = (Location.parse(text, job.text("Iwd")) for text in texts)
            checksum = Checksum.parse(text) if (text := job.text("DataChecksum")) else None
        except (Invalid, ValueError) as error:
            raise TransferError(str(error)) from None
        if logical:
            sources, checksum = [*logical.sources, *sources[1:]], logical.checksum
        retries = int(job.number("DataRetries", self._manager.config.data.retries))
        overwrite = job.flag("DataOverwrite", True)
        outdated, asked = logical.outdated if logical else None, job.number(_ASKED, job.number("QDate") + 1)
        writer = Writer(asked, unseen=job.flag("DataOverwrite"))
        rules = overwrite, outdated, writer, self._runtime.charger(job, destination)
        return Copy(sources, destination, work, retries, checksum, again, progress, *rules)

    def _note(self, tag: str, progress: CopyProgress, **more: Any) -> None:
        values = {
            "DataBytes": progress.bytes,
            "DataTotalBytes": progress.total,
            "DataFiles": progress.files,
            "DataResumedBytes": progress.resumed,
            "DataFailures": progress.failures,
            "DataDraft": progress.unfinished and json.dumps(progress.unfinished),
            "GridMessage": f"it will try again: {progress.trouble}" if progress.trouble else None,
            **more,
        }
        if job := self._placed.get(tag):
            edits = {name: None if value is None else to_json(value) for name, value in values.items()}
            self._queue.apply(job, events.Edit(edits, quietly=True))

    def _apply(self, event: events.AttemptEvent) -> None:
        if job := self._placed.get(event.tag):
            self._queue.apply(job, event)


def _admit(ad: dict[str, Any], occasion: Occasion) -> None:
    if ad.get("JobUniverse") == Universe.DATA and not occasion.editing:
        ad[_ASKED] = time.time()


def _is_transfer(job: Job | None) -> bool:
    return job is not None and job.text("GridSite") == SITE


def _unfinished(job: Job) -> Unfinished | None:
    with contextlib.suppress(ValueError, TypeError):
        left = Unfinished(*json.loads(job.text("DataDraft")))
        if list(map(type, left)) == [str, str, str, int, str] and re.fullmatch("[0-9a-f]+", left.key):
            return None if ".." in left.name.split("/") else left
    return None


def _write_streams(job: Job, error: str, umask: int) -> None:
    opener = functools.partial(os.open, mode=0o666 & ~umask)
    mode = "a" if launch.appends(job) else "w"
    for stream, text in (("Out", ""), ("Err", error)):
        if path := launch.stream_destination(job, stream):
            with contextlib.suppress(OSError), open(path, mode, encoding="utf-8", opener=opener) as file:
                file.write(text)  # the ad has it too
