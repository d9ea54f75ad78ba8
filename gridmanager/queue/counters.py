"""Counts of the jobs in the queue, kept in step with every change so that nothing needs a scan."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TypeVar

from gridmanager.jobs import limits
from gridmanager.jobs.job import FINISHED, REMOTE_USER, Job, State, is_users

Key = TypeVar("Key")


class Counters:
    def __init__(self) -> None:
        self.total: Counter[State] = Counter()
        self.clusters: dict[int, Counter[State]] = {}
        """Only those with jobs that are not finished."""
        self.owners: Counter[str] = Counter()
        """The jobs of each remote user that are not finished."""
        self.sites: defaultdict[str, Counter[State]] = defaultdict(Counter)
        self.parked: defaultdict[str, Counter[State]] = defaultdict(Counter)
        """The parked jobs of each site, which `sites` leaves out."""
        self.cpus: Counter[str] = Counter()
        """What the attempts at each site ask for."""
        self.busy: Counter[str | None] = Counter()
        """The cores that each remote user's attempts ask for. None is the operator."""
        self.limits: Counter[str] = Counter()
        """In thousandths, what the attempts use of each concurrency limit."""
        self.backlogs: defaultdict[str, Counter[State]] = defaultdict(Counter)
        """Those among `sites` that went by way of the site's backlog."""
        self.unjournalled: Counter[tuple[str, bool]] = Counter()
        """By site, and by whether they are glide-ins, the batch jobs of which its backlog knows nothing."""
        self.throttled: dict[str, Counter[str]] = {}
        """For each throttle and place, what the attempts use that the manager let start."""
        self.shares: dict[str, dict[str, Counter[int]]] = {}
        """For each throttle and site, how many attempts in the backlog were promised each share."""
        self.ancestors: Counter[int] = Counter()
        """For each cluster, the attempts that went ahead of it, and need its own to stay at the site."""
        self.autoclusters: Counter[int] = Counter()
        """Of idle jobs that may be placed."""
        self.waiting: Counter[int] = Counter()
        """By cluster, the idle jobs that wait for their dependencies."""
        self.moved: set[int] = set()
        """The autoclusters that have gained or lost one since this was emptied."""

    def count(
        self, state: State, autocluster: int, cluster: int, number: int, owner: str | None = None
    ) -> None:
        if state is State.IDLE and autocluster < 0:
            _add(self.waiting, cluster, number)
        elif state is State.IDLE:
            _add(self.autoclusters, autocluster, number)
            self.moved.add(autocluster)
        if state in FINISHED or not is_users(cluster):
            return
        _add(self.total, state, number)
        if (states := self.clusters.get(cluster)) is None:
            states = self.clusters[cluster] = Counter()
        _add(states, state, number)
        if not states:
            del self.clusters[cluster]
        if owner is not None:
            _add(self.owners, owner, number)

    def count_attempt(self, job: Job, number: int) -> None:
        if job.attempt is None:
            return
        site, parked = job.attempt.site, job.parked
        _add((self.parked if parked else self.sites)[site], job.state, number)
        terms = job.attempt.terms or {}
        if job.attempt.terms is None and not parked and job.state in limits.USING:
            _add(self.unjournalled, (site, job.id.is_glidein), number)
        if terms.get("waits"):
            _add(self.backlogs[site], job.state, number)
        for cluster in terms.get("ancestors", ()) if job.state in limits.USING else ():
            _add(self.ancestors, cluster, number)
        for throttle in limits.throttles(job):
            if share := terms.get("shares", {}).get(throttle.name):
                if job.state in limits.USING:
                    _add_within(self.shares.setdefault(throttle.name, {}), site, share, number)
                    if not self.shares[throttle.name]:
                        del self.shares[throttle.name]
            elif throttle.counts(job.state):
                # A backlog does not count an attempt with no terms, so that is no part of its share.
                holder = site if job.attempt.terms is not None else ""
                _add_within(self.throttled, throttle.name, holder, number * throttle.amount)
        if job.state in limits.USING:
            cores = number * max(int(job.number("RequestCpus")), 1)
            if not parked and not job.attempt.in_pool:
                _add(self.cpus, site, cores)
            if is_users(job.id.cluster):
                _add(self.busy, job.cluster.attributes.get(REMOTE_USER), cores)
            for name, amount in limits.uses(job).items():
                _add(self.limits, name, number * round(amount * 1000))

    def held(self, throttle: str) -> dict[str, int]:
        """How much of it each place uses, or may use with no word from the manager."""
        used, shared = self.throttled.get(throttle, Counter()), self.shares.get(throttle, {})
        return {site: max([used[site], *shared.get(site, ())]) for site in used.keys() | shared.keys()}


def _add_within(counters: dict[str, Counter[Key]], name: str, key: Key, number: int) -> None:
    _add(counters.setdefault(name, Counter()), key, number)
    if not counters[name]:
        del counters[name]


def _add(counter: Counter[Key], key: Key, number: int) -> None:
    if total := counter.get(key, 0) + number:
        counter[key] = total
    else:
        counter.pop(key, None)
