"""One helper process: it is given the lifecycle's orders, and its status updates become events.

Nothing is carried over from one helper to the next. Each starts from what the queue has committed.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from gahp.arrivals import ArrivalCache
from gahp.client import HelperDied
from gahp.messages import Code, Fetch, SiteSettings, StatusReport, Tracked
from gahp.server import Failure
from glidein.chirp import OUTBOX
from glidein.plan import Launch
from glidein.status import Cause, StatusUpdate
from gridmanager.attributes import IO_PROXY
from gridmanager.config.sites import SiteConfig
from gridmanager.delegation.sitecopies import SiteCopies
from gridmanager.jobs import events, failures, growth, launch
from gridmanager.jobs.dependency import WAITING
from gridmanager.jobs.events import Cancel, Collect, Discard, Order, Submit
from gridmanager.jobs.job import ACTIVE, STOPPING, Job, State
from gridmanager.jobs.tags import job_of
from gridmanager.queue.queue import Queue
from gridmanager.sandbox import salvage
from gridmanager.sandbox.collection import conclude, not_collected
from gridmanager.sandbox.delivery import OutputSandbox
from gridmanager.sandbox.stageout import StageOutError, staging_folder
from gridmanager.sites.context import SiteContext
from gridmanager.sites.helper import Helper
from gridmanager.sites.routes import fetch_options
from gridmanager.sites.salvage import salvaged
from gridmanager.sites.throttle import SubmitThrottle
from gridmanager.tasks import Tasks, pause

log = logging.getLogger(__name__)

MAX_COLLECTING = 64
IDLE_SECONDS = 2
"""A site that has had no attempt for this long has its store brought within its budget."""
SWEEP_SECONDS = 300
"""While it has attempts, that is done this often."""

_STATUS_EVENTS = {
    "queued": events.Queued,
    "running": events.Running,
    "finished": events.Finished,
    "gone": events.Gone,
}


class SessionOwner(Protocol):
    """What a session uses of the site's `Driver`."""

    name: str
    context: SiteContext
    throttle: SubmitThrottle
    config: SiteConfig
    unswept: bool
    holds: Sequence[int]

    def launch(self, job: Job, tag: str) -> Launch: ...

    def put_off(self, job: Job, said: str) -> None: ...

    def recheck(self) -> None: ...

    def learn(self, **facts: Any) -> None: ...


class HelperSession:
    def __init__(self, driver: SessionOwner, helper: Helper) -> None:
        self.helper = helper
        self.trouble: tuple[int, str] | None = None
        self.transfers: Sequence[tuple[str, int, int]] = ()
        self._began: dict[str, tuple[float, int]] = {}
        """When each of the transfers was first seen, and how far it had come."""
        self._driver = driver
        self._context = driver.context
        self._queue = driver.context.queue
        self._placed = self._queue.placed[driver.name]
        self._tasks = Tasks()
        self._two_phase = False
        self._told: set[str] = set()
        """The tags that this helper knows. None is ever submitted to it twice."""
        self._collecting: dict[str, asyncio.Task[None]] = {}
        self._salvaging: dict[str, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(MAX_COLLECTING)
        self._discards: set[str] = set()
        self._untidy = asyncio.Event()
        self.credentials = SiteCopies(
            driver.context.credential_monitor,
            lambda all: self._tasks.start(self._command("DELEGATE", credentials=all)),
        )

    def uploads(self) -> Iterator[tuple[int, float]]:
        """The bytes that are left of each, and the seconds at its pace so far, or 0 if that is unknown."""
        for name, done, size in self.transfers:
            since, first = self._began[name]
            if name.startswith("sending "):
                pace = (self._queue.clock() - since) / (done - first) if done > first else 0
                yield size - done, (size - done) * pace

    def open(self, site: SiteSettings) -> asyncio.Task[Any]:
        """Hand over all that is unfinished. The queue must have no uncommitted change."""
        self._two_phase = "gateway" in site
        tracked = []
        for tag, job in self._placed.items():
            if job.attempt and job.state in ACTIVE | STOPPING:
                credentials = self.credentials.add(tag, job)
                tracked.append(Tracked(tag=tag, batch_id=job.attempt.batch_id, credentials=credentials))
            elif job.attempt and self._two_phase:  # its results are known there by its id, and have a lease
                tracked.append(Tracked(tag=tag, batch_id=job.attempt.batch_id))
        self._told = {attempt["tag"] for attempt in tracked}
        opening = asyncio.create_task(self.helper.call("OPEN", site=site, attempts=tracked))
        self.credentials.flush()
        self._discards = set(self._queue.store.discards(self._driver.name))
        for job in list(self._placed.values()):
            if job.attempt and (job.state in STOPPING or job.state is State.COLLECTING):
                self.perform([(Cancel if job.state in STOPPING else Collect)(job.attempt)])
        self._tasks.keep(self._tidy)
        return opening

    async def listen(self) -> None:
        """Runs until the helper dies."""
        while True:
            report: StatusReport = await self.helper.call("STATUS")
            self.trouble, self.transfers = report["trouble"], report["transfers"]
            now = self._queue.clock()
            self._began = {name: self._began.get(name, (now, done)) for name, done, _ in self.transfers}
            self._driver.holds = report.get("holds", ())
            if "nodes_submit" in report:
                self._driver.learn(NodesSubmit=report["nodes_submit"])
            jobs = [self._placed.get(update["tag"]) for update in report["updates"]]
            accepted = sum(
                job is not None
                and job.state is State.SUBMITTING
                and "batch_id" in update
                and not job.is_in_backlog
                for job, update in zip(jobs, report["updates"], strict=True)
            )
            self._driver.throttle.learn(report["updates"], accepted, self._queue.clock())
            for update in report["updates"]:
                self._hear(self._event(update))
                if update["state"] in ("finished", "gone"):
                    self.credentials.drop(update["tag"])
            self.credentials.flush()
            if any(update.get("cause") == Cause.UNSENT for update in report["updates"]):
                self._driver.recheck()
            self._context.changed.set()

    async def close(self) -> None:
        await self._tasks.stop()
        await self.helper.close()

    def perform(self, orders: Sequence[Order]) -> None:
        launches: list[Launch] = []
        cancels: defaultdict[tuple[bool, str], dict[str, None]] = defaultdict(dict)
        for order in orders:
            tag = order.attempt.tag
            job = self._placed.get(tag)
            if isinstance(order, Discard):
                self._discard(tag)
            elif job is None or job.attempt is None:
                continue
            elif isinstance(order, Submit) and tag not in self._told:
                if gone := failures.send(job, tag, partial(self._add_launch, launches, job, tag)):
                    self._apply(self._redirected(gone))
            elif isinstance(order, Cancel) and job.state in STOPPING and job.attempt.unsaved:
                self._hear(events.Gone(tag, cause=Cause.REVOKED))
            elif isinstance(order, Cancel) and job.state in STOPPING:
                # The job itself may be ahead of the database, so the order says how gently.
                cancels[order.attempt.gently, job.fate][tag] = None
            elif isinstance(order, Collect) and tag not in self._collecting:
                self._collecting[tag] = self._tasks.start(self._collect(tag))
        self.credentials.flush()
        if launches:
            self._tasks.start(self._command("SUBMIT", launches=launches, mark=str(self._queue.timeline.head)))
        for (gently, fate), tags in cancels.items():
            self._tasks.start(self._command("CANCEL", tags=list(tags), gently=gently, fate=fate))

    def confirm(self, tags: list[str]) -> None:
        """These attempts' batch ids are committed, so a gateway may start them."""
        if self._two_phase:
            self._tasks.start(self._command("COMMIT", tags=tags))

    def _add_launch(self, launches: list[Launch], job: Job, tag: str) -> None:
        launches.append(launch := self._driver.launch(job, tag))
        launch["credentials"] = self.credentials.add(tag, job)  # whatever routes say
        self._told.add(tag)

    async def _command(self, command: str, **arguments: Any) -> None:
        try:
            await self.helper.call(command, **arguments)
        except HelperDied:
            pass
        except Failure as failure:  # these commands report through STATUS, so the helper is broken
            log.error("%s: %s failed: %s", self._driver.name, command, failure)
            await self.helper.close()

    def _event(self, update: StatusUpdate) -> events.StatusEvent:
        fields: dict[str, Any] = {key: value for key, value in update.items() if key != "state"}
        if "cause" in update:
            fields["cause"] = Cause(update["cause"])
        event: events.StatusEvent = _STATUS_EVENTS[update["state"]](**fields)
        return self._redirected(event) if isinstance(event, events.Gone) else event

    def _redirected(self, gone: events.Gone) -> events.Gone:
        """A job that this site cannot take is held only if no other site could."""
        if (job := self._placed.get(gone.tag)) is None:
            return gone
        if failures.is_refusal(gone, job):
            return replace(gone, elsewhere=bool(self._context.elsewhere(job, self._driver.name)))
        if gone.cause in failures.PUT_OFF:
            self._driver.put_off(job, gone.detail)
        elif gone.cause is Cause.SITE_FAULT and "ready" in self._context.elsewhere(job, self._driver.name):
            return replace(gone, cause=Cause.UNSENT)
        return growth.decided(job, gone, self._context.ceilings, self._queue.clock())

    def _apply(self, event: events.AttemptEvent) -> None:
        if job := self._placed.get(event.tag):
            self._queue.apply(job, event)

    def _hear(self, event: events.StatusEvent) -> None:
        """An end is recorded only once what the attempt left is home."""
        job, is_end = self._placed.get(event.tag), isinstance(event, events.Gone | events.Finished)
        if job is None or not is_end or job.state not in ACTIVE | STOPPING:
            self._apply(event)
        elif event.tag in self._salvaging:
            pass
        elif event.runs and event.outbox is None and job.flag(IO_PROXY) and not self._driver.config.gateway:
            self._salvaging[event.tag] = self._tasks.start(self._hear_with_outbox(event))
        elif salvage.wanted(job, event) or salvage.wants_checkpoint(job, event):
            self._salvaging[event.tag] = self._tasks.start(self._salvage(event))
        else:
            self._apply(event)

    async def _hear_with_outbox(self, end: events.StatusEvent) -> None:
        with contextlib.suppress(HelperDied):
            while end.outbox is None:
                try:
                    outboxes = await self.helper.call("EXCHANGE", files=[f"{end.tag}/{OUTBOX}"], inboxes={})
                    end = replace(end, outbox=outboxes.get(end.tag, ""))
                except Failure:
                    await asyncio.sleep(2)
            del self._salvaging[end.tag]
            self._hear(end)

    async def _salvage(self, end: events.StatusEvent) -> None:
        await self._bring(
            end.tag,
            self._salvaging,
            lambda job: job.state in ACTIVE | STOPPING,
            lambda job: salvaged(job, end, self.helper, self._context),
        )
        self._context.changed.set()

    async def _collect(self, tag: str) -> None:
        await self._bring(tag, self._collecting, _awaits_outputs, self._fetch)

    async def _bring(
        self,
        tag: str,
        running: dict[str, asyncio.Task[None]],
        is_due: Callable[[Job], bool],
        fetch: Callable[[Job], Awaitable[events.AttemptEvent | None]],
    ) -> None:
        """Take a turn, and repeat a fetch until it gives an event to apply or is no longer due."""
        try:
            async with self._turns:
                while (job := self._placed.get(tag)) and is_due(job):
                    if event := await fetch(job):
                        return self._apply(event)
                    await asyncio.sleep(2)
        except HelperDied:
            pass
        finally:
            running.pop(tag, None)

    async def _fetch(self, job: Job) -> events.AttemptEvent | None:
        """None if the site cannot be reached just now."""
        assert job.attempt and job.attempt.result is not None
        tag, result = job.attempt.tag, job.attempt.result
        where = f"at {self._driver.name}"
        try:
            with staging_folder(job, tag, self._context.home.spool) as folder:
                outputs, again = launch.wanted_outputs(job), job.attempt.fetches > 0
                fetch = Fetch(tag=tag, folder=str(folder), outputs=outputs, again=again)
                fetch |= fetch_options(job, self._driver.config)
                if outputs is None:
                    cache = ArrivalCache.of(
                        self._context.home.spool, self._driver.name, job.cluster.remote_user
                    )
                    fetch["cache"] = str(cache.folder)
                delivery = await self.helper.call("FETCH", fetch=fetch)
                outcome: events.AttemptEvent = await self._context.in_thread(
                    conclude,
                    job,
                    result,
                    OutputSandbox(folder, delivery),
                    where,
                    self._context.store,
                    self._context.quota,
                )
            if "kept" in delivery and not isinstance(outcome, events.NotCollected):
                await self.helper.call("KEEP", tag=tag)
        except Failure as failure:
            if failure.code == Code.PURGED:
                return failures.purged(job, str(failure))
            if failure.code not in (Code.FAULT, Code.LOCAL_FAULT):
                return None
            reason = f"Cannot fetch the job's outputs: {failure}. Mend that, then `grid release {job.id}`."
            return events.NotCollected(tag, reason, passing=failure.code == Code.LOCAL_FAULT)
        except StageOutError as error:
            return not_collected(job, error, where)
        return outcome

    def _discard(self, tag: str) -> None:
        if task := self._collecting.pop(tag, None) or self._salvaging.pop(tag, None):
            task.cancel()
        self.credentials.drop(tag)
        self._discards.add(tag)
        self._untidy.set()

    async def _tidy(self) -> None:
        """Remove sandboxes as soon as their jobs are recorded, and keep the store within its budget."""
        clock = self._queue.clock
        swept = clock()
        while True:
            with contextlib.suppress(HelperDied):
                try:
                    if tags := unneeded(self._queue, self._discards)[:2000]:
                        await self.helper.call("DISCARD", tags=tags)
                        self._discards.difference_update(tags)
                        self._told.difference_update(tags)
                        self._queue.discarded(tags)
                        continue
                    self._untidy.clear()
                    if self._driver.unswept:
                        await pause(self._untidy, IDLE_SECONDS)
                        busy = any(job.state is not State.HELD for job in self._placed.values())
                        if not unneeded(self._queue, self._discards) and (
                            not busy or clock() > swept + SWEEP_SECONDS
                        ):
                            budget = self._driver.config.store_budget
                            self._driver.holds = await self.helper.call("SWEEP", budget=budget)
                            swept = clock()
                            self._driver.unswept = busy or bool(self._placed) or bool(self._discards)
                    if not unneeded(self._queue, self._discards):
                        await pause(self._untidy, SWEEP_SECONDS)
                    continue
                except Failure as failure:
                    log.info("%s: cannot tidy yet: %s", self._driver.name, failure)
            await asyncio.sleep(5)


def unneeded(queue: Queue, tags: Iterable[str]) -> list[str]:
    """Those of these attempts from which no job that went ahead is to take its inputs."""
    needed = queue.counters.ancestors
    return sorted(tag for tag in tags if not (needed and (id := job_of(tag)) and id.cluster in needed))


def _awaits_outputs(job: Job) -> bool:
    """Those of a job that went ahead come home only after its ancestors'."""
    return (
        job.state is State.COLLECTING and not (job.attempt and job.attempt.landed) and not job.flag(WAITING)
    )
