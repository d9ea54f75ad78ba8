"""Exactly once at any gateway.

A job is prepared, its id is told to the manager, and it is committed only when the manager's database has
that id. The database takes one id for a tag. So whatever else was prepared, by any helper and however late,
never starts; and an attempt that is inherited with no id has not run and never will.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import secrets
import shutil
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence

from backends.errors import NotSubmitted, writing_in
from backends.following import FollowedAttempt, StatusReporter
from backends.gateways.attempt import GatewayAttempt, Verdict
from backends.gateways.base import INPUTS, RECORD, Envelope, Gateway, RemotePhase, RemoteStatus
from backends.gateways.envelope import ExitRecord
from gahp.messages import Code, Tracked
from gahp.server import Failure
from glidein.backoff import backoff
from glidein.status import Cause, Result, StatusUpdate, summary

log = logging.getLogger(__name__)

SHORTEST_PAUSE = 0.5
"""The gateway is asked after this, plus a tenth of the time since anything happened, up to `poll`."""
AT_ONCE = 4
"""Jobs being sent, and likewise records being read."""
LONGEST_ID = 2000

Pack = Callable[[GatewayAttempt], Awaitable[Envelope]]


class Follower(StatusReporter):
    def __init__(self, gateway: Gateway, check: Callable[[], Awaitable[None]]) -> None:
        """`check` raises Failure while there is no credential to reach the gateway with."""
        super().__init__("gateway")
        self.gateway = gateway
        self.attempts: dict[str, GatewayAttempt] = {}
        self.renewals: Callable[[], Awaitable[None]] = check
        """Called after each look at the gateway."""
        self._check = check
        self._grace: float = gateway.place.settings["grace"]
        self._failures: dict[str, Failure] = {}
        """The last failure of each attempt's own steps."""
        self._sending, self._reading = asyncio.Semaphore(AT_ONCE), asyncio.Semaphore(AT_ONCE)

    def inherit(self, old: Tracked) -> None:
        attempt = self._add(old["tag"], old["batch_id"])
        attempt.credentials, attempt.recorded = old.get("credentials", {}), attempt.id is not None
        if not attempt.recorded:
            self._gone(attempt, (Cause.UNSENT, ""))
        attempt.load()
        self.wake()

    def submit(self, tag: str, pack: Pack) -> None:
        if tag not in self.attempts:
            self._start(self._add(tag, None), functools.partial(self._send, pack=pack))

    def commit(self, tags: Iterable[str]) -> None:
        for attempt in self._open(tags):
            if attempt.id and not attempt.recorded:
                attempt.recorded = True
                attempt.decided.set()
                self.wake()

    def cancel(self, tags: Iterable[str], gently: bool) -> None:
        for attempt in self._open(tags):
            attempt.ask_to_cancel(gently)
            attempt.cancelled = False
            if not attempt.recorded:
                self._gone(attempt, (Cause.REVOKED, ""))
        self.wake()

    async def discard(self, tags: Collection[str]) -> None:
        """Remove attempts from the gateway. Any that runs, or awaits its commit, is cancelled first."""
        attempts = [self.attempts.get(tag) or self._add(tag, None) for tag in tags]
        for attempt in attempts:
            attempt.reported = attempt.update("gone")  # the manager wants no update on it
            attempt.decided.set()
            self._failures.pop(attempt.tag, None)
        for attempt in attempts:
            if attempt.work and (attempt.sending or attempt.id):
                await asyncio.wait([attempt.work])
            attempt.load()
        await self._check()
        jobs = [attempt.remote for attempt in attempts if attempt.id]
        live = [attempt.remote for attempt in attempts if attempt.id and not attempt.ended]
        if without_id := [attempt.tag for attempt in attempts if not attempt.id]:
            found = await self.gateway.find(without_id)
            jobs, live = [*jobs, *found], [*live, *found]
        patience, tries = self.now() + self._grace, 0
        while live and self.now() < patience:
            seen = await self.gateway.query(live)
            if live := [job for job in live if job.tag in seen and not _has_ended(seen[job.tag])]:
                await self.gateway.cancel(live, gently=False)
                await asyncio.sleep(backoff(tries := tries + 1, SHORTEST_PAUSE / 2, self._grace))
        if jobs:
            await self.gateway.discard(jobs)
        for attempt in attempts:
            self.attempts.pop(attempt.tag, None)
            await asyncio.to_thread(shutil.rmtree, attempt.folder, ignore_errors=True)

    async def run(self) -> None:
        while True:
            if not any(attempt.recorded for attempt in self.attempts.values()):
                self.note_trouble("gateway", None)
                await self.look.wait()
            self.look.clear()
            try:
                await self._poll()
                await self.renewals()
                self.note_trouble("gateway", next(iter(self._failures.values()), None))
            except Failure as failure:
                self.note_trouble("gateway", failure)
            await self.pause(SHORTEST_PAUSE, self.gateway.place.settings["poll"], share=0.1)

    async def _send(self, attempt: GatewayAttempt, pack: Pack) -> None:
        """Prepare and commit in one turn, so that few envelopes lie on disk and no commit waits."""
        async with self._sending:
            if not attempt.over:
                attempt.sending = True
                await self._prepare(attempt, pack)
                await attempt.decided.wait()
                await self._commit(attempt)

    async def _prepare(self, attempt: GatewayAttempt, pack: Pack) -> None:
        try:
            await self._check()
            id = await self.gateway.prepare(await pack(attempt))
            if not (0 < len(id) <= LONGEST_ID and id.isprintable()):
                raise NotSubmitted(Cause.REFUSED, "the gateway gave the job no usable id")
        except NotSubmitted as refusal:
            self._gone(attempt, (refusal.cause, str(refusal)))
        except Failure as failure:
            self._gone(attempt, (Cause.REFUSED if failure.code == Code.FAULT else Cause.UNSENT, str(failure)))
        else:
            attempt.id = id
            attempt.save()
            self.report(attempt, attempt.update("queued"))

    async def _commit(self, attempt: GatewayAttempt) -> None:
        if attempt.to_cancel or attempt.over:
            return
        try:
            await self.gateway.commit(attempt.remote)
        except NotSubmitted as refusal:
            self._mark_to_cancel(attempt, (refusal.cause, str(refusal)))
            self._gone(attempt, (refusal.cause, str(refusal)))
        else:
            attempt.committed = self.now()
            (attempt.folder / INPUTS).unlink(missing_ok=True)
            self.wake()

    async def _poll(self) -> None:
        asked = [a for a in self.attempts.values() if a.recorded and not a.over and not a.work]
        if not asked:
            return
        try:
            await self._check()
            seen = await self.gateway.query([attempt.remote for attempt in asked])
        except Failure:
            for attempt in asked:  # an outage is no part of the grace
                attempt.missing_since = None
            raise
        stopping: dict[bool, list[GatewayAttempt]] = {False: [], True: []}
        for attempt in asked:
            if attempt.over:
                continue
            if isinstance(status := seen.get(attempt.tag), Failure):
                self._failures[attempt.tag], attempt.missing_since = status, None
            else:
                self._judge(attempt, status)
            if attempt.to_cancel and not (attempt.over or attempt.work):
                stopping[attempt.gently and attempt.verdict is None].append(attempt)
        for gently, attempts in stopping.items():
            if attempts:
                await self._stop(attempts, gently)

    async def _stop(self, attempts: Sequence[GatewayAttempt], gently: bool) -> None:
        await self.gateway.cancel([attempt.remote for attempt in attempts], gently)
        for attempt in attempts:
            # A firm cancel may have come meanwhile, and a gentle one does not answer for it.
            if not attempt.cancelled and (attempt.gently or not gently):
                attempt.cancelled = True
                self.wake()

    def _judge(self, attempt: GatewayAttempt, seen: RemoteStatus | None) -> None:
        if seen is None:
            return self._miss(attempt)
        attempt.missing_since = None
        started = seen.phase is RemotePhase.RUNNING and not attempt.cancelled
        attempt.runs = max(attempt.runs, seen.runs, int(started))
        attempt.host, attempt.started = summary(seen.host) or attempt.host, seen.started or attempt.started
        if attempt.gently and attempt.runs:
            attempt.cancel = attempt.gently = False
        if seen.phase is RemotePhase.ENDED:
            attempt.ended = True
            return self._start(attempt, functools.partial(self._conclude, seen=seen))
        if seen.phase is RemotePhase.BLOCKED and not attempt.to_cancel:
            self._mark_to_cancel(attempt, (seen.cause or Cause.STUCK, seen.detail))
        # A gateway may take a moment to show a commit.
        unsent = attempt.committed is None or self.now() > attempt.committed + self._grace
        if seen.phase is RemotePhase.PREPARED and unsent and not attempt.to_cancel:
            self._start(attempt, self._commit)
        else:
            self._failures.pop(attempt.tag, None)
        state = "running" if seen.phase is RemotePhase.RUNNING and attempt.runs else "queued"
        if attempt.verdict is None:
            self.report(attempt, attempt.update(state, detail=summary(seen.detail)))
        return None

    def _miss(self, attempt: GatewayAttempt) -> None:
        """Absence ends a job only once the gateway has also been told to stop it."""
        self._failures.pop(attempt.tag, None)
        if attempt.missing_since is None:
            attempt.missing_since = self.now()
        if attempt.to_cancel and attempt.cancelled:
            attempt.ended = True
            self._gone(attempt, attempt.verdict or (Cause.REVOKED, ""))
        elif not attempt.to_cancel and self.now() >= attempt.missing_since + self._grace:
            self._mark_to_cancel(
                attempt, (Cause.LOST, "the gateway no longer knows it; its lease may have ended")
            )

    async def _conclude(self, attempt: GatewayAttempt, seen: RemoteStatus) -> None:
        asked = (Cause.REVOKED, "") if attempt.cancel or attempt.cancelled else None
        known = attempt.verdict or asked or ((seen.cause, seen.detail) if seen.cause else None)
        try:
            async with self._reading:
                record = await self.record(attempt)
        except Failure as failure:
            if failure.code != Code.FAULT or not attempt.to_cancel:
                raise
            record = None
        if record is None:
            return self._gone(attempt, known or (Cause.LOST, seen.detail), seen.usage)
        attempt.runs = max(attempt.runs, record.state_file.runs)
        attempt.host = attempt.host or summary(record.state_file.fields.get("host", ""))
        attempt.started = int(record.state_file.number("started") or attempt.started)
        if isinstance(outcome := record.outcome(known), tuple):
            return self._gone(attempt, outcome, seen.usage)
        warning = record.log if "warned" in record.state_file.fields else ""
        return self.report(attempt, attempt.update("finished", result=seen.usage | outcome, warning=warning))

    async def record(self, attempt: GatewayAttempt) -> ExitRecord | None:
        """The exit record of an attempt that has ended. It is downloaded once."""
        path, draft = attempt.folder / "outcome", attempt.folder / f"outcome.{secrets.token_hex(4)}"
        with writing_in(attempt.folder):
            if not path.exists():
                attempt.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if not await self.gateway.download(attempt.remote, RECORD, draft):
                    return None
                draft.replace(path)
            return ExitRecord.read(path)

    def _add(self, tag: str, id: str | None) -> GatewayAttempt:
        attempt = self.attempts[tag] = GatewayAttempt(tag, self.gateway.place.folder / tag, id)
        return attempt

    def _open(self, tags: Iterable[str]) -> list[GatewayAttempt]:
        return [attempt for tag in tags if (attempt := self.attempts.get(tag)) and not attempt.over]

    def _start(self, attempt: GatewayAttempt, step: Callable[[GatewayAttempt], Awaitable[None]]) -> None:
        async def work() -> None:
            try:
                await step(attempt)
                self._failures.pop(attempt.tag, None)
            except Failure as failure:  # the next look shows what is left to do
                self._failures[attempt.tag] = failure
            except Exception as error:
                log.exception("a step of %s failed", attempt.tag)
                self._failures[attempt.tag] = Failure(f"internal error: {type(error).__name__}")
                if not attempt.recorded:
                    self._gone(attempt, (Cause.REFUSED, str(self._failures[attempt.tag])))
            finally:
                attempt.work = None

        attempt.work = asyncio.create_task(work())

    def _mark_to_cancel(self, attempt: GatewayAttempt, verdict: Verdict) -> None:
        attempt.verdict, attempt.cancelled = verdict, False
        attempt.save()

    def _gone(self, attempt: GatewayAttempt, verdict: Verdict, usage: Result | None = None) -> None:
        self._failures.pop(attempt.tag, None)
        used = {name: value for name, value in (usage or {}).items() if name == "memory_mb"}
        self.report(attempt, attempt.update("gone", cause=verdict[0], detail=summary(verdict[1]), **used))
        attempt.decided.set()

    def report(self, attempt: FollowedAttempt, update: StatusUpdate) -> None:
        # The gateway's words alone can change all the time, and must not keep the pace up.
        if not attempt.over and (attempt.reported is None or update["state"] != attempt.reported["state"]):
            self.last_activity = self.now()
        super().report(attempt, update)


def _has_ended(seen: RemoteStatus | Failure) -> bool:
    return isinstance(seen, RemoteStatus) and seen.phase is RemotePhase.ENDED
