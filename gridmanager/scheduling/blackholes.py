"""Watches how the jobs of a batch end, to tell a mistake in the batch from a fault in one place.

Failures at one site or node, while like jobs succeed elsewhere, set that place aside and are run again.
Failures with no success anywhere pause the batch, and blame no site.
"""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gridmanager.errors import StorageError
from gridmanager.jobs import failures, policy
from gridmanager.jobs.events import Hold, HoldCode, Recall, Release, Retry
from gridmanager.jobs.job import ACTIVE, WAITING_AT_SITE, Job, JobId, State
from gridmanager.jobs.placename import PlaceName
from gridmanager.jobs.terms import PAUSE_AFTER
from gridmanager.queue.queue import Change, Queue
from gridmanager.queue.selection import Selection
from gridmanager.scheduling.broker import Broker
from gridmanager.sites.driver import Exclusion
from gridmanager.sites.registry import Sites
from gridmanager.tasks import Tasks

SUSPECT_AFTER = 5
"""Quick failures in one place, with no success there, that make it suspect."""
QUICK_SECONDS = 60
PROOF = 3
"""Successes elsewhere that show a suspect place to be at fault."""
STAGING_FAULTS = 3
"""Jobs that a place refuses, or makes no sandbox for, before it is set aside."""
EXCLUSION_SECONDS = 1800

_UNDER_WAY = ACTIVE | {State.COLLECTING}
_OWN_FAILURES = (
    HoldCode.CANNOT_START,
    HoldCode.TOO_LONG,
    HoldCode.EXECUTED_TOO_LONG,
    HoldCode.OUT_OF_RESOURCES,
)
"""Holds that count towards a pause, as a bad exit code does."""

SiteNode = tuple[str, str]
"""A site and a node. The whole site has the node ""."""


@dataclass
class _BatchOutcomes:
    successes: Counter[SiteNode] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    """By site."""
    quick: defaultdict[SiteNode, list[JobId]] = field(default_factory=lambda: defaultdict(list))
    staging: Counter[SiteNode] = field(default_factory=Counter)
    faulty: set[SiteNode] = field(default_factory=set)
    retried: set[tuple[JobId, SiteNode]] = field(default_factory=set)
    exclusion: defaultdict[SiteNode, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The autoclusters that stay away from each place on this batch's account."""
    doubted: set[SiteNode] = field(default_factory=set)
    """Those of the places that only await a verdict."""
    paused: bool = False
    """It has been paused, and so will not be again."""
    held: bool = False


class BlackHoleDetector:
    def __init__(self, queue: Queue, sites: Sites, broker: Broker) -> None:
        self.tasks = Tasks()
        self._queue = queue
        self._sites = sites
        self._broker = broker
        self._batches: defaultdict[int, _BatchOutcomes] = defaultdict(_BatchOutcomes)
        queue.listeners.append(self._notice)

    def rearm(self, cluster: int) -> None:
        """Forget what was seen of a batch. So after a retry it may be paused again."""
        if batch := self._batches.pop(cluster, None):
            self._end_doubts(batch)

    def _notice(self, changes: list[Change]) -> None:
        ended = {job.id.cluster: job for before, job, _ in changes if self._count(before, job)}
        for cluster, job in ended.items():
            batch = self._batches[cluster]
            self._blame_places(batch)
            if not batch.successes:
                self._blame_batch(batch, job)
            elif batch.held and (batch.faulty or self._suspects(batch)):
                with contextlib.suppress(StorageError):  # the next ending tries again
                    self._resume(cluster)
                    batch.held = False
        for cluster in {job.id.cluster for _, job, _ in changes}:
            if cluster not in self._queue.counters.clusters:
                self.rearm(cluster)

    def _count(self, before: Job, job: Job) -> bool:
        """Whether the change is an ending that tells something."""
        if before.attempt is None or job.state in _UNDER_WAY or job.id.is_glidein:
            return False
        site, result = before.attempt.place.site, before.attempt.result
        # Only the site's word makes a new hold without passing through HOLDING.
        held = (
            job.state is State.HELD and not result and job.own.get("NumHolds") != before.own.get("NumHolds")
        )
        code = job.number("HoldReasonCode") if held else None
        refused = code == HoldCode.OTHER and not job.text("GridJobId")
        ran = before.attempt.runs or job.own.get("NumJobStarts") != before.own.get("NumJobStarts")
        places = list(dict.fromkeys([(site, ""), (site, job.text("LastRemoteHost") if ran else "")]))
        if job.state is State.COMPLETED:
            self._count_success(self._batches[job.id.cluster], places)
        elif job.own.get("NumSiteFaults") not in (None, before.own.get("NumSiteFaults")):
            self._count_staging_fault(self._batches[job.id.cluster], job, places)
        elif site in failures.refusers(job) and site not in failures.refusers(before):
            self._count_staging_fault(self._batches[job.id.cluster], before, places)
        elif (
            job.state is State.FAILED or code in _OWN_FAILURES or refused or _failed_into_policy(before, job)
        ):
            batch = self._batches[job.id.cluster]
            if not refused:  # which costs nothing, and the site's own words say more than a pause would
                batch.failures[site] += 1
            if refused or code == HoldCode.CANNOT_START or (result and result.get("wall", 0) < QUICK_SECONDS):
                for place in places:
                    if not batch.successes[place]:
                        batch.quick[place].append(job.id)
        else:
            return False
        return True

    def _count_success(self, batch: _BatchOutcomes, places: list[SiteNode]) -> None:
        for place in places:
            batch.successes[place] += 1
            batch.quick.pop(place, None)
            batch.faulty.discard(place)
            self._lift(batch, place)

    def _count_staging_fault(self, batch: _BatchOutcomes, job: Job, places: list[SiteNode]) -> None:
        for place in places:
            batch.staging[place] += 1
            if batch.staging[place] < STAGING_FAULTS or batch.successes[place]:
                continue
            if self._has_other_node(batch, place) if place[1] else self._has_elsewhere(job, place[0]):
                self._set_aside(batch, job, place, f"jobs like {job.id} cannot be set up {_where(place)}")

    def _suspects(self, batch: _BatchOutcomes) -> list[SiteNode]:
        return [
            place
            for place, failed in batch.quick.items()
            if len(failed) >= SUSPECT_AFTER and _successes_beside(batch, place)
        ]

    def _blame_places(self, batch: _BatchOutcomes) -> None:
        batch.faulty.update(p for p in self._suspects(batch) if _successes_beside(batch, p) >= PROOF)
        for place in sorted(batch.faulty & batch.quick.keys()):
            for id in batch.quick.pop(place):
                self._run_elsewhere(batch, id, place)
        if batch.successes.total() >= 2 * PROOF:  # each counts for a site and for a node
            self._end_doubts(batch)

    def _run_elsewhere(self, batch: _BatchOutcomes, id: JobId, place: SiteNode) -> None:
        site, node = place
        job = self._queue.get(id)
        if job is None or (id, place) in batch.retried or job.text("AssignedSite") != site:
            return
        held = job.state is State.HELD and job.number("HoldReasonCode") in (HoldCode.OTHER, *_OWN_FAILURES)
        there = job.text("LastRemoteHost") == node if node else self._has_elsewhere(job, site)
        if there and (held or job.state is State.FAILED) and job.flag("RetryElsewhere", True):
            batch.retried.add((id, place))
            batch.doubted.discard(place)
            why = f"jobs like {job.id} fail {_where(place)}, and succeed elsewhere"
            self._set_aside(batch, job, place, why)
            self._queue.apply(job, Release(why) if held else Retry(why))

    def _set_aside(self, batch: _BatchOutcomes, job: Job, place: SiteNode, why: str) -> None:
        """Like jobs that wait at the site are taken back, since they would meet the same end."""
        site, node = place
        queue, driver = self._queue, self._sites.get(site)
        autocluster = queue.store.autoclusters.of(job)
        if driver is None:
            return
        known = driver.avoids(autocluster, node)
        driver.avoided[autocluster, node] = Exclusion(queue.clock() + EXCLUSION_SECONDS, why)
        batch.exclusion[place].add(autocluster)
        if not known:
            for other in list(queue.placed[site].values()):
                if other.state in WAITING_AT_SITE and queue.store.autoclusters.of(other) == autocluster:
                    queue.apply(other, Recall(why))

    def _lift(self, batch: _BatchOutcomes, place: SiteNode) -> None:
        batch.doubted.discard(place)
        for autocluster in batch.exclusion.pop(place, ()):
            if driver := self._sites.get(place[0]):
                driver.avoided.pop((autocluster, place[1]), None)
            self._broker.wake()

    def _end_doubts(self, batch: _BatchOutcomes) -> None:
        for place in list(batch.doubted):
            self._lift(batch, place)

    def _blame_batch(self, batch: _BatchOutcomes, job: Job) -> None:
        cluster, limit = job.id.cluster, job.number("PauseAfterFailures", PAUSE_AFTER)
        if not 0 < limit <= batch.failures.total() or batch.paused:
            return
        untried = any(
            other.id.cluster == cluster and other.state in _UNDER_WAY
            for site, placed in self._queue.placed.items()
            if PlaceName.parse(site).site not in batch.failures
            for other in placed.values()
        )
        if untried:
            for site in batch.failures:
                batch.doubted.add((site, ""))
                why = f"jobs like {job.id} have all failed at {site}, and wait for another site's verdict"
                self._set_aside(batch, job, (site, ""), why)
        elif not self._queue.store.tallies([cluster])[0].completed:
            batch.paused = batch.held = True
            self._pause(job, batch)

    def _pause(self, job: Job, batch: _BatchOutcomes) -> None:
        cluster = job.id.cluster
        reason = (
            f"The batch is paused, because its first {batch.failures.total()} jobs all failed. See why with "
            f"`grid logs {job.id}`. After the mend, `grid retry {cluster} --failed` runs them all; "
            f"`grid release {cluster}` just goes on."
        )
        hold = Hold(reason, HoldCode.SYSTEM_POLICY, gently=True)
        for other in self._queue.attempts().values():  # at once, or one that has just been placed is sent
            if other.id.cluster == cluster and other.state in WAITING_AT_SITE:
                self._queue.apply(other, hold)
        self.tasks.start(self._hold_rest(cluster, batch, hold))

    async def _hold_rest(self, cluster: int, batch: _BatchOutcomes, hold: Hold) -> None:
        states = {State.IDLE, State.VACATING, *WAITING_AT_SITE}
        async for page in Selection(frozenset({cluster})).pages(self._queue, states):
            if not batch.held or self._batches.get(cluster) is not batch:
                break
            for waiting in page:
                self._queue.apply(waiting, hold)
        self._end_doubts(batch)

    def _resume(self, cluster: int) -> None:
        """Undo a pause. It is done at once, lest a wait see the batch held and give up on it."""
        queue, last = self._queue, JobId(cluster, -1)
        release = Release("its first jobs failed in one place only")
        queue.commit()
        while page := queue.store.page(False, last, 1000, cluster, (State.HELD, State.HOLDING)):
            last = page[-1].id
            for job in page:
                if job.number("HoldReasonCode") == HoldCode.SYSTEM_POLICY:
                    queue.apply(job, release)

    def _has_other_node(self, batch: _BatchOutcomes, place: SiteNode) -> bool:
        """A scheduler refuses a job that excludes all of its nodes, so another must be known to work."""
        site, node = place
        running = (job for job in self._queue.placed[site].values() if job.state is State.RUNNING)
        hosts = (job.text("RemoteHost") for job in running)
        return _successes_beside(batch, place) > 0 or any(
            host != node and not batch.staging[site, host] for host in hosts
        )

    def _has_elsewhere(self, job: Job, site: str) -> bool:
        return any(match.driver.name != site for match in self._broker.matches(job))


def _failed_into_policy(before: Job, job: Job) -> bool:
    """Its first run failed, and `on_exit_hold` or an `on_exit_remove` with no bound on retries took over."""
    first = job.own.get("NumJobCompletions") == 1 and not before.own.get("NumJobCompletions")
    return first and not policy.succeeded(job) and (job.state is State.HELD or "JobMaxRetries" not in job.ad)


def _successes_beside(batch: _BatchOutcomes, place: SiteNode) -> int:
    """At the other sites or, for a node, on the other nodes of its site."""
    return sum(
        number
        for (site, node), number in batch.successes.items()
        if (site, node) != place and ((site == place[0] and node) if place[1] else not node)
    )


def _where(place: SiteNode) -> str:
    site, node = place
    return f"on node {node} at {site}" if node else f"at {site}"
