"""Hands a site the work that cannot start there yet, so that it goes on while the manager is away.

Such an attempt waits in the site's backlog. A limit that it shares with jobs elsewhere is divided: the site
holds a share, within which it starts jobs by itself, and the manager counts all of that share as used.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gridmanager.jobs import limits, urls
from gridmanager.jobs.job import Job, State
from gridmanager.jobs.limits import Throttle
from gridmanager.jobs.terms import PAUSE_AFTER, exit_rules
from gridmanager.queue.queue import Queue
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites

_OTHER_CLUSTER = re.compile(r"""--clu|(^|[\s"])-M""")


class Backlogs:
    def __init__(self, queue: Queue, sites: Sites) -> None:
        self.limits: Mapping[str, float] = {}
        """The configuration's concurrency limits."""
        self._queue = queue
        self._sites = sites
        self._proven: set[int] = set()
        """Clusters that are known to have had a success."""
        self._unproven: set[int] = set()
        queue.listeners.append(lambda changes: self._unproven.clear())

    def keeps_one(self, driver: Driver) -> bool:
        """A site that serves several users does not, as their fair shares need the manager."""
        is_able = driver.facts.get("HasBacklog") and driver.nodes_submit is not False
        return bool(is_able and driver.config.max_backlog) and not self._sites.remote.gives(driver.name)

    def obstacle(self, job: Job, driver: Driver) -> str:
        """Why the job cannot wait in the site's backlog now. Empty if it can."""
        if not self.keeps_one(driver):
            known = driver.nodes_submit is False
            return f"{driver.name}'s nodes cannot submit jobs" if known else f"{driver.name} keeps no backlog"
        if self.size(driver) >= driver.config.max_backlog:
            return f"{driver.name}'s max_backlog is {driver.config.max_backlog:,}"
        if self._queue.clock() < driver.throttle.backlog_full:
            return f"their inputs would pass {driver.name}'s store_size or store_files"
        unknown = self._queue.counters.unjournalled
        if unknown[driver.name, False] or (driver.config.max_jobs and unknown[driver.name, True]):
            return f"{driver.name}'s backlog cannot count its glide-ins, or an earlier release's jobs"
        hooked = any(route.translate for route in driver.config.routes)
        if hooked or "TransferInput" in urls.mentioned(job):
            return "a hook or a download runs here first"
        if _OTHER_CLUSTER.search(job.text("BatchExtraSubmitArgs") + job.text("GridScript")):
            return "they go to another of the site's clusters"
        return ""

    def size(self, driver: Driver) -> int:
        """How many wait there that went by way of its backlog."""
        counts = self._queue.counters.backlogs[driver.name]
        return counts[State.SUBMITTING] + counts[State.QUEUED]

    def headroom(self, job: Job) -> float:
        """How many more such jobs its limits allow, beside all that is used or shared out."""
        return min((self._free(each) // each.amount for each in self._limiting(job)), default=math.inf)

    def has_share(self, job: Job, driver: Driver) -> bool:
        """If so, only the site knows whether one more may start there."""
        shared = self._queue.counters.shares
        return any(driver.name in shared.get(each.name, ()) for each in limits.throttles(job))

    def shares(self, job: Job, driver: Driver, rivals: Sequence[Driver]) -> dict[str, int] | None:
        """What the site would hold of each of the job's limits, or None if that is too little for it."""
        shares, counters = {}, self._queue.counters
        for each in limits.throttles(job):
            held = counters.held(each.name)
            if (free := self._free(each)) == math.inf:
                shares[each.name] = 1 << 40
                continue
            ways = 1 + sum(rival is not driver and rival.name not in held for rival in rivals)
            shares[each.name] = (
                held.get(driver.name, 0) + int(free // each.amount + ways - 1) // ways * each.amount
            )
            if shares[each.name] < each.amount:
                return None
        return shares

    def terms(self, job: Job, driver: Driver, shares: Mapping[str, int] | None) -> dict[str, Any] | None:
        """For `Attempt.terms`. With `shares`, it waits in the backlog."""
        if not driver.facts.get("HasBacklog") or job.id.is_glidein:
            return None
        terms = {
            "pause": self._pause(job),
            "retries": self.keeps_one(driver)
            and bool(exit_rules(job).retries)
            and not self.obstacle(job, driver),
            "waits": shares is not None and dict(driver.limits),
            "shares": shares,
        }
        return {name: value for name, value in terms.items() if value}

    def is_outdated(self, job: Job, driver: Driver) -> bool:
        """Whether it waits in the backlog on terms that no longer hold."""
        terms = job.attempt.terms or {} if job.attempt else {}
        if not terms.get("waits"):
            return False
        is_over = any(self._free(each) < 0 for each in self._limiting(job))
        return is_over or terms["waits"] != driver.limits or not self.keeps_one(driver)

    def _limiting(self, job: Job) -> list[Throttle]:
        return [each for each in limits.throttles(job) if each.most or each.name[2:] in self.limits]

    def _free(self, throttle: Throttle) -> float:
        most = throttle.most or self.limits.get(throttle.name[2:], math.inf)
        return most * limits.UNIT - sum(self._queue.counters.held(throttle.name).values())

    def _pause(self, job: Job) -> int:
        """A batch is paused only before its first success, and a release overrules that."""
        cluster = job.id.cluster
        if job.number("NumHolds") or cluster in self._proven or not self._queue.get(job.id._replace(proc=1)):
            return 0
        if cluster not in self._unproven:
            tallies = self._queue.store.tallies([cluster])
            (self._proven if tallies and tallies[0].completed else self._unproven).add(cluster)
        return 0 if cluster in self._proven else max(int(job.number("PauseAfterFailures", PAUSE_AFTER)), 0)
