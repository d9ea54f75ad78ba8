"""Watches and renews the credentials of the queue's jobs, and holds and releases the jobs to match.

Idle jobs stay on disk, so what is remembered is the files that each unfinished cluster names.
"""

from __future__ import annotations

import asyncio
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import classads
from glidein.threads import in_own_thread
from gridmanager.delegation import reading
from gridmanager.delegation.credential import WatchedCredential
from gridmanager.delegation.reading import Reading
from gridmanager.errors import UserError
from gridmanager.jobs.credentials import JobCredential, credentials_of
from gridmanager.jobs.events import Edit, Hold, HoldCode, Record, Release
from gridmanager.jobs.job import FINISHED, LIVE, WAITING_AT_SITE, Job, JobId, State
from gridmanager.queue.queue import Change, Queue
from gridmanager.queue.selection import Selection
from gridmanager.tasks import Tasks, pause

log = logging.getLogger(__name__)

LOOK_SECONDS = 1
GRACE_SECONDS = 10
"""How long the holding of jobs waits for a renewal that is under way, as one is when a laptop wakes."""
WARN_SECONDS = 3 * 3600
WARN_AT_SUBMIT_SECONDS = 24 * 3600
MANY_JOBS = 1000

_NAMED_BY = "credentials/"
_PINNED = "pinned credentials"
_EXPIRATION = "x509UserProxyExpiration"
_UNSTARTED = WAITING_AT_SITE | {State.IDLE, State.VACATING}
_HELD = (State.HELD, State.HOLDING)


class CredentialMonitor:
    """It must listen to the queue before whatever sends jobs does, so that it can stop them first."""

    def __init__(self, queue: Queue, lifetime: Callable[[], float]) -> None:
        self.listeners: list[Callable[[JobCredential], None]] = []
        """Called when there is a new copy."""
        self.tasks = Tasks()
        self._queue = queue
        self._lifetime = lifetime
        self._credentials: dict[JobCredential, WatchedCredential] = {}
        self._settled: dict[JobCredential, object] = {}
        """The state of each credential that all its jobs are known to agree with."""
        stored = queue.store.settings(_NAMED_BY)
        self._clusters = {int(id): {JobCredential(*use) for use in uses} for id, uses in stored.items()}
        self._named = Counter(use for uses in self._clusters.values() for use in uses)
        self._doubted = set(self._clusters)
        """The clusters that may have ended, or never have been queued."""
        self._pinned = {
            tag: [JobCredential(*use) for use in uses] for tag, uses in queue.recall(_PINNED, {}).items()
        }
        """What attempts were started with, whose jobs have since been edited to name other files."""
        self._failures: dict[JobCredential, tuple[float | None, str]] = {}
        """Of each one's last renewal, with its expiry then. They outlast the jobs that name it."""
        self._wake = asyncio.Event()
        queue.listeners.append(self._notice)
        self.tasks.keep(self._run)

    async def examine(self, uses: Iterable[JobCredential]) -> dict[JobCredential, WatchedCredential]:
        """For a submit. It renews one that has run out. Raises UserError unless jobs could start with all."""
        examined = {}
        for use in uses:
            known, lifetime = self._credentials.get(use), self._lifetime()
            if known and not known.is_outdated(reading.version(use, lifetime), self._queue.clock()):
                seen = known.reading
            else:
                seen = await asyncio.to_thread(reading.read, use, lifetime)
            credential, failed = WatchedCredential(use, seen, self._queue.clock()), ""
            if seen.renewable and credential.trouble(self._queue.clock()):
                failure = await in_own_thread(functools.partial(reading.renew, use))
                seen = await asyncio.to_thread(reading.read, use, lifetime)
                credential = WatchedCredential(use, seen, self._queue.clock())
                self._failures[use], failed = (
                    (seen.expires, failure),
                    failure and f"; renewing it failed: {failure}",
                )
            if trouble := credential.trouble(self._queue.clock()):
                raise UserError(f"{trouble}{failed}. {seen.mend(failed)}")
            examined[use] = credential
        return examined

    def failure(self, use: JobCredential, seen: Reading) -> str:
        """Why the last renewal of a credential failed, unless the file has gained time since."""
        expires, failure = self._failures.get(use, (None, ""))
        return failure if expires == seen.expires else ""

    def adopt(self, cluster: int, examined: Mapping[JobCredential, WatchedCredential]) -> list[str]:
        """Call it just before the cluster is added. Returns warnings."""
        now = self._queue.clock()
        for use, credential in examined.items():
            if use in self._credentials:
                self._take(use, credential.reading)
            else:
                self._credentials[use], self._settled[use] = credential, self._state(credential)
        self._watch(cluster, examined)
        warnings = (self._credentials[use].warning(now, WARN_AT_SUBMIT_SECONDS) for use in examined)
        return [text for text in warnings if text][:5]

    def of_attempt(self, job: Job) -> list[JobCredential]:
        if job.attempt is None or job.id.cluster not in self._clusters:
            return []
        return self._pinned[job.attempt.tag] if job.attempt.tag in self._pinned else credentials_of(job)

    def content(self, use: JobCredential) -> str | None:
        """What to give jobs. An attempt is never sent unless there is something."""
        copy = self._credential(use).copy
        return copy.content if copy else None

    def watched(self) -> list[tuple[WatchedCredential, list[int]]]:
        """Each credential in use, with the unfinished clusters that name it."""
        naming: dict[JobCredential, list[int]] = {use: [] for use in self._credentials}
        for id, uses in self._clusters.items():
            for use in uses & naming.keys():
                naming[use].append(id)
        return [(self._credentials[use], sorted(ids)) for use, ids in naming.items()]

    def notes(self) -> list[str]:
        now = self._queue.clock()
        return [text for each in self._credentials.values() if (text := each.warning(now, WARN_SECONDS))][:5]

    async def _run(self) -> None:
        self._settled.clear()  # an earlier run may have failed half way
        while True:
            for use in self._in_use():
                await self._tend(use)
            await self._settle_all()
            await pause(self._wake, LOOK_SECONDS if self._clusters else None)

    def _in_use(self) -> set[JobCredential]:
        """All else is forgotten."""
        for cluster in [id for id in self._doubted if not self._queue.expects(id)]:
            self._doubted.remove(cluster)
            if cluster not in self._queue.counters.clusters:
                self._named.subtract(self._clusters.pop(cluster))
                self._queue.remember(f"{_NAMED_BY}{cluster}", None)
        self._named = +self._named
        uses = set(self._named)
        for use in self._credentials.keys() - uses:
            del self._credentials[use]
            self._settled.pop(use, None)
        return uses

    async def _tend(self, use: JobCredential) -> None:
        known, lifetime = self._credentials.get(use), self._lifetime()
        if known is None or known.is_outdated(reading.version(use, lifetime), self._queue.clock()):
            self._take(use, await asyncio.to_thread(reading.read, use, lifetime))
        credential, now = self._credentials[use], self._queue.clock()
        if credential.is_due(now):
            credential.renewing_since = now
            self.tasks.start(self._renew(credential))

    async def _renew(self, credential: WatchedCredential) -> None:
        failure = "see the manager's log"
        try:
            if failure := await in_own_thread(lambda: reading.renew(credential.use)):
                log.warning("cannot renew %s: %s", credential.use.path, failure)
        finally:
            credential.tried(failure, self._queue.clock())
            if credential.reading.renewable:
                self._failures[credential.use] = (credential.reading.expires, failure)
            self._wake.set()

    def _credential(self, use: JobCredential) -> WatchedCredential:
        """It blocks only for a file that is needed before its first look, after a restart or an edit."""
        if use not in self._credentials:
            self._take(use, reading.read(use, self._lifetime()))
        return self._credentials[use]

    def _take(self, use: JobCredential, seen: Reading) -> None:
        if (credential := self._credentials.get(use)) is None:
            self._credentials[use] = WatchedCredential(use, seen, self._queue.clock())
            return
        before = credential.copy
        credential.take(seen, self._queue.clock())
        if credential.copy is not before:
            for listener in self.listeners:
                listener(use)

    def _state(self, credential: WatchedCredential) -> object:
        return credential.trouble(self._queue.clock()), credential.attributes

    async def _settle_all(self) -> None:
        """Go through the jobs of each credential that has expired, or has been replaced."""
        now = self._queue.clock()
        changed = {
            use: state
            for use, each in self._credentials.items()
            if (state := self._state(each)) != self._settled.get(use)
            and not (each.trouble(now) and now < (each.renewing_since or 0) + GRACE_SECONDS)
        }
        if not changed:
            return
        self._settled |= changed
        clusters = frozenset(id for id, uses in self._clusters.items() if not uses.isdisjoint(changed))
        amended = frozenset(filter(self._amend, clusters))
        await self._settle_each(clusters - amended, LIVE)
        await self._settle_each(amended, set(_HELD))
        await self._settle_each(amended, LIVE, _EXPIRATION)

    async def _settle_each(self, clusters: frozenset[int], states: Set[State], mentioning: str = "") -> None:
        if clusters:
            async for page in Selection(clusters).pages(self._queue, states, mentioning=mentioning):
                for job in page:
                    self._settle(self._describe(job))

    def _amend(self, id: int) -> bool:
        """Bring very many idle jobs up to date in one step, if their proxy was no more than renewed."""
        idle = self._queue.counters.clusters.get(id, Counter())[State.IDLE]
        if idle < MANY_JOBS or any(
            self._credential(u).trouble(self._queue.clock()) for u in self._clusters[id]
        ):
            return False
        usual = Job(JobId(id, 0), self._queue.store.cluster(id), State.IDLE, {})
        if set(credentials_of(usual)) != self._clusters[id]:
            return False
        changes = self._changes(usual)
        return changes.keys() <= {_EXPIRATION} and (not changes or self._queue.amend(id, changes))

    def _notice(self, changes: list[Change]) -> None:
        for before, after, effects in changes:
            renamed = any(isinstance(e, Record) and e.kind in ("edited", "retried") for e in effects)
            if renamed and before.attempt and credentials_of(after) != (earlier := credentials_of(before)):
                self._pin(before.attempt.tag, earlier)
            if after.state in FINISHED and after.id.cluster in self._clusters:
                self._doubted.add(after.id.cluster)
            # The manager may have died between an edit and our note of it.
            if (renamed or after.state is State.SUBMITTING) and not after.id.is_glidein:
                self._watch(after.id.cluster, credentials_of(after))
            if after.id.cluster not in self._clusters or not (renamed or after.state in _UNSTARTED):
                continue
            if (job := self._queue.get(after.id)) and job.state not in FINISHED:
                self._settle(self._describe(job) if renamed else job)

    def _describe(self, job: Job) -> Job:
        """Bring the job's ad up to date with its proxy."""
        return self._queue.apply(job, Edit(changes, quietly=True)) if (changes := self._changes(job)) else job

    def _changes(self, job: Job) -> dict[str, Any]:
        return {
            name: value
            for use in credentials_of(job)
            for name, value in self._credential(use).attributes.items()
            if classads.to_json(job.ad.evaluate(name)) != value
        }

    def _settle(self, job: Job) -> None:
        now, reason = self._queue.clock(), ""
        for use in credentials_of(job):
            credential, lifetime = self._credential(use), self._lifetime()
            if credential.trouble(now) and credential.is_outdated(reading.version(use, lifetime), now):
                self._take(use, reading.read(use, lifetime))
            if trouble := credential.trouble(now):
                if self._settled.get(use) != self._state(credential):
                    self._settled.pop(use, None)  # it may be mended before the next look, and seem unchanged
                reason = f"The job cannot start: {trouble}. It is released when that is renewed or replaced."
                break
        ours = job.state in _HELD and job.number("HoldReasonCode") == HoldCode.CREDENTIAL
        if ours and job.text("HoldReason") != reason:
            job = self._queue.apply(job, Release("its credential was replaced"))
        if reason and job.state in _UNSTARTED:
            self._queue.apply(job, Hold(reason, HoldCode.CREDENTIAL, gently=True))

    def _watch(self, cluster: int, uses: Iterable[JobCredential]) -> None:
        if new := set(uses) - self._clusters.get(cluster, set()):
            self._clusters.setdefault(cluster, set()).update(new)
            self._named.update(new)
            self._doubted.add(cluster)
            self._queue.remember(f"{_NAMED_BY}{cluster}", sorted(self._clusters[cluster]))
            self._wake.set()

    def _pin(self, tag: str, uses: list[JobCredential]) -> None:
        self._pinned.setdefault(tag, uses)
        placed = self._queue.placed.values()
        self._pinned = {t: pinned for t, pinned in self._pinned.items() if any(t in at for at in placed)}
        self._queue.remember(_PINNED, dict(self._pinned))
