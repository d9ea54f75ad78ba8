"""Gives idle jobs to sites: where their requirements match, by rank, and then by expected start.

Each site first gets enough to keep it busy. The rest is divided among the sites at once, as the manager may
be gone at any moment, and `Rebalancer` takes back what another would start sooner.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import classads
from gridmanager.jobs import failures, keywords, matching
from gridmanager.jobs.events import Assign, Hold, HoldCode, Record
from gridmanager.jobs.job import Attributes, Job, State
from gridmanager.jobs.matched import substitutions
from gridmanager.jobs.placename import PlaceName
from gridmanager.jobs.script import script_of
from gridmanager.jobs.tags import new_tag
from gridmanager.places import PlaceRouter
from gridmanager.queue.changes import urgency
from gridmanager.queue.queue import Change, Queue
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.scheduling import load, locality, pacing
from gridmanager.scheduling.backlogs import Backlogs
from gridmanager.scheduling.rebalancing import REVIEW_SECONDS, Rebalancer
from gridmanager.scheduling.shares import Shares, Turns
from gridmanager.sites import eligibility
from gridmanager.sites.driver import LOAD_SECONDS, Driver
from gridmanager.sites.nodes import LIVE
from gridmanager.sites.registry import Sites
from gridmanager.sites.routes import routing_for
from gridmanager.tasks import pause

MOST_AT_ONCE = 2000
"""Assignments between two chances for other work."""
MOST_PICKS = 50
"""How many passes the pool may make in a row before the sites get a turn."""


class Match(NamedTuple):
    rank: float
    driver: Driver


class Broker:
    def __init__(self, queue: Queue, sites: Sites, places: PlaceRouter, quota: SpoolQuota) -> None:
        self.backlogs = Backlogs(queue, sites)
        self._rebalancer = Rebalancer(
            queue, sites, places, self.backlogs, lambda job: [match.driver for match in self.matches(job)]
        )
        self.shares = Shares(queue, lambda: sites.remote)
        self._queue = queue
        self._sites = sites
        self._places = places
        self._quota = quota
        self._matches: dict[int, list[Match]] = {}
        self._unplaceable: set[int] = set()
        """The autoclusters that match no site. A pass does not look at them."""
        self._withheld: set[int] = set()
        """The autoclusters that wait for the pool. A pass does not look at them either."""
        self._watching: set[int] = set()
        """The autoclusters whose matches depend on the sites' load."""
        self._filling: set[Driver] = set()
        """The sites that have been given jobs in this pass."""
        self._ads: list[object] = []
        self._deferred = math.inf
        """The earliest time for which a job has been passed over."""
        queue.listeners.append(self._notice)

    def wake(self) -> None:
        self._places.changed.set()

    def reconsider(self) -> None:
        """Look again at the jobs that the pool kept from batch sites, since its answer may have changed."""
        self._withheld.clear()
        self.wake()

    async def run(self) -> None:
        while True:
            began, self._deferred = self._queue.clock(), math.inf
            self._forget_old_matches()
            await self._let_places_pick()
            if self._queue.failure is None and self._assign() == MOST_AT_ONCE:
                await asyncio.sleep(0)
                continue
            self._rebalancer.run()
            await pause(self._places.changed, self._until_next_pass(began))

    def matches(self, job: Job) -> list[Match]:
        """The sites where the job may run, best rank first."""
        autocluster = self._queue.store.autoclusters.of(job)
        found = self._candidates(job, autocluster)
        welcome = [match for match in found if not match.driver.avoids(autocluster)]
        if len(welcome) == len(found) or any(match.driver.condition[0] == "ready" for match in welcome):
            return welcome
        return [
            match
            for match in found
            if not ((exclusion := match.driver.avoids(autocluster)) and exclusion.firm)
        ]

    def headroom(self, job: Job) -> float:
        """How many more such jobs their own commands, the concurrency limits and the owner's spool allow."""
        return 0 if self._is_put_off(job) else self.backlogs.headroom(job)

    def allowances(self, job: Job) -> list[pacing.Allowance]:
        return list(pacing.allowances(job, self._queue.counters.held, self._queue.clock()))

    def _is_put_off(self, job: Job) -> bool:
        if deferral := pacing.deferral(job, self._queue.clock()):
            self._deferred = min(self._deferred, deferral.until)
        return bool(deferral) or self._quota.is_full(job)

    def assign(
        self,
        job: Job,
        site: str,
        tag: str,
        ad: classads.ClassAd,
        parked: bool = False,
        terms: Attributes | None = None,
        more: Attributes | None = None,
    ) -> bool:
        """Give the job to a site or startd with this ad; or hold it, if it asks for what the ad lacks."""
        self.shares.served(job)
        try:
            attributes = substitutions(job, ad) | ({"Parked": True} if parked else {}) | dict(more or {})
        except ValueError as error:
            mend = (
                f"Give it a default with `grid edit`, as in $$(Name:default), then `grid release {job.id}`."
            )
            self._queue.apply(job, Hold(f"{error}. {mend}", HoldCode.OTHER))
            return False
        driver = self._sites.find(PlaceName.parse(site).site)
        routing = (
            routing_for(job, driver.name, driver.config, ad) if driver and driver.config.routes else None
        )
        self._queue.apply(job, Assign(site, tag, attributes, routing, terms))
        return True

    def elsewhere(self, job: Job, site: str) -> list[str]:
        """The state of each other site that may run the job, and has not refused it."""
        autocluster, tried = self._queue.store.autoclusters.of(job), (site, *failures.refusers(job))
        drivers = (match.driver for match in self._candidates(job, autocluster))
        return [
            "set aside" if driver.avoids(autocluster) else driver.condition[0]
            for driver in drivers
            if driver.name not in tried
        ]

    def _candidates(self, job: Job, autocluster: int) -> list[Match]:
        if (found := self._matches.get(autocluster)) is None:
            found, read = self._match(job), self._reads(job)
            if read.isdisjoint(LIVE):
                self._matches[autocluster] = found
                if not found:
                    self._unplaceable.add(autocluster)
            if "idlecpus" in read or not read.isdisjoint(LIVE):
                self._watching.add(autocluster)
        return found

    async def _let_places_pick(self) -> None:
        for _ in range(MOST_PICKS):
            if self._queue.failure or self._places.pick():
                return
            await asyncio.sleep(0)
            self._forget_old_matches()
        self.wake()

    def _notice(self, changes: list[Change]) -> None:
        for change in changes:
            # A user who releases a job has mended something, and wants to see at once whether it worked.
            released = any(isinstance(one, Record) and one.kind == "released" for one in change.effects)
            if released and (driver := self._sites.get(change.after.text("AssignedSite"))):
                driver.throttle.resume()
        self.wake()

    def _forget_old_matches(self) -> None:
        ads = [self._sites.remote, *(driver.ad for driver in (*self._sites, *self._sites.open_to_all()))]
        if list(map(id, ads)) != list(map(id, self._ads)) or len(self._matches) > 100_000:
            self._ads = ads
            self._matches.clear()
            self._unplaceable.clear()
            self._withheld.clear()
            self._watching.clear()
            expressions = (driver.config.requirements for driver in self._sites)
            read = (name for given in expressions if given for name in given.references())
            ours = (*matching.ATTRIBUTES, *pacing.ATTRIBUTES, *eligibility.ATTRIBUTES, failures.REFUSED_BY)
            self._queue.ask_about([*read, *ours, *locality.ATTRIBUTES])

    def _reads(self, job: Job) -> set[str]:
        """The attributes that matching the job can read, in either ad."""
        ads = [job.ad, *(driver.ad for driver in self._sites.open_to(job))]
        read: set[str] = set()
        names = {"requirements"} if job.text("GridSite") else {"requirements", "rank"}
        while names:
            read |= names
            found = (ad.lookup(name) for ad in ads for name in names)
            names = {name for given in found if given is not None for name in given.references()} - read
        return read

    def _match(self, job: Job) -> list[Match]:
        lacking = self._sites.eligibility.obstacles(job)
        if name := job.text("GridSite"):
            pinned = self._sites.find(name)
            if pinned is None or pinned in lacking or not self._sites.permits(job, name):
                return []
            if not pinned.facts and (matching.clauses(job) or any(matching.shortfalls(job, pinned.ad))):
                if not self._places.withholds(job, name):
                    pinned.want()
                return []
            return [Match(0, pinned)] if pinned.suits(job, pinned.live_ad) else []
        for driver in self._sites.open_to(job):
            if not driver.facts and not self._places.withholds(job, driver.name):
                driver.want()  # its ad is not known yet
        ads = {driver: driver.live_ad for driver in self._sites.open_to(job) if driver not in lacking}
        willing = [
            driver
            for driver, ad in ads.items()
            if keywords.served(job.ad, ad) and matching.welcomes(ad, job) and driver.suits(job, ad)
        ]
        # If it seems to fit nowhere, a site will say exactly why, and the job is then held with that reason.
        chosen = [driver for driver in willing if could_fit(job, driver)] or willing
        chosen = [driver for driver in chosen if driver.name not in failures.refusers(job)] or chosen
        found = [
            Match(locality.ranked(job, driver.name, classads.rank(job.ad, ads[driver])), driver)
            for driver in chosen
        ]
        return sorted(found, key=lambda match: -match.rank)

    def _assign(self) -> int:
        """One pass over the autoclusters, by fair share, then priority, and then order of submission."""
        queue, assigned = self._queue, 0
        self._filling.clear()
        owed: dict[Driver, int] = {}
        autoclusters = queue.counters.autoclusters.keys() - self._unplaceable - self._withheld
        heads = Turns.among(
            self.shares,
            ((job, autocluster) for autocluster in autoclusters if (job := self._head(autocluster))),
        )
        while heads and assigned < MOST_AT_ONCE:
            autocluster = heads.pop()
            job = queue.first_in_line(autocluster)
            if job is None or self._is_put_off(job):
                continue
            may_start = self.backlogs.headroom(job) >= 1
            possible = self.matches(job)
            matches = [match for match in possible if not self._places.withholds(job, match.driver.name)]
            if not matches and possible == self._matches.get(autocluster):
                self._withheld.add(autocluster)
            driver, shares = self._choose(job, matches, owed) if may_start else None, None
            if driver is None and len(matches) == len(possible):  # or else the pool will need it here
                driver, shares = self._overflow(job, matches, owed, may_start)
            if driver is None:
                for match in matches if may_start else ():
                    owed.setdefault(match.driver, urgency(job))
                continue
            self.assign(
                job, driver.name, new_tag(job), driver.ad, terms=self.backlogs.terms(job, driver, shares)
            )
            self._filling.add(driver)
            assigned += 1
            if job := queue.first_in_line(autocluster):
                heads.push(job, autocluster)
        if assigned:  # reading a line commits the earlier ones, and the rest must not be left behind
            queue.commit()
        if self._awaits_load():
            for driver in self._sites.open_to_all():
                driver.want(fresh_load=True)
        return assigned

    def _awaits_load(self) -> bool:
        return any(self._queue.counters.autoclusters[autocluster] for autocluster in self._watching)

    def _head(self, autocluster: int) -> Job | None:
        """The autocluster's next job, unless it is known that none of its sites could take one."""
        known = self._matches.get(autocluster)
        if known is not None and not any(self._has_room(match.driver) for match in known):
            return None
        return self._queue.first_in_line(autocluster)

    def _has_room(self, driver: Driver) -> bool:
        in_backlog = (
            self.backlogs.keeps_one(driver) and self.backlogs.size(driver) < driver.config.max_backlog
        )
        return in_backlog or not load.is_full(driver)

    def _overflow(
        self, job: Job, matches: Sequence[Match], owed: Mapping[Driver, int], may_start: bool
    ) -> tuple[Driver | None, Mapping[str, int] | None]:
        """The site for a job that none needs yet, and its shares if it is to wait in the backlog there."""
        now, drivers = self._queue.clock(), [match.driver for match in matches]
        if any(driver.answer_due > now for driver in drivers):
            return None, None
        rivals = [driver for driver in drivers if self.backlogs.keeps_one(driver)]
        for _, driver in sorted(matches, key=lambda match: (-match.rank, load.crowding(match.driver))):
            state, is_limited = driver.condition[0], driver.throttle.burst is not None
            if driver.batch == "fork" or self._sites.remote.gives(driver.name) or driver in owed:
                continue
            may_wait = state == "ready" or (state == "set aside" and is_limited)
            may_wait = may_wait and not self.backlogs.obstacle(job, driver)
            is_direct = may_start and state == "ready" and not self.backlogs.has_share(job, driver)
            if is_direct and not load.is_full(driver) and not (is_limited and may_wait):
                if may_wait or self._has_room_for_an_array(driver, driver.config.max_idle):
                    return driver, None
            elif may_wait and (shares := self.backlogs.shares(job, driver, rivals)) is not None:
                return driver, shares
        return None, None

    def _choose(self, job: Job, matches: Sequence[Match], owed: Mapping[Driver, int]) -> Driver | None:
        """The job's site. `owed` maps each site that an earlier job waits for to that job's urgency."""
        competing = len(matches) > 1
        best: Match | None = None
        for match in matches:
            match.driver.want(fresh_load=competing)
        for match in matches:
            driver = match.driver
            if best and match.rank < best.rank:
                break
            if driver.condition[0] == "connecting" and match.rank > matches[-1].rank:
                return None  # the site that the job prefers is about to answer
            # Without a scheduler to keep cores free for it, a large job would wait for every small one.
            if driver in owed and (owed[driver] < urgency(job) or driver.batch == "fork"):
                continue
            if self._takes(driver, job, competing) and (
                best is None or load.crowding(driver) < load.crowding(best.driver)
            ):
                best = match
        if best is None:
            return None
        now = self._queue.clock()
        unheard = any(match.rank >= best.rank and match.driver.answer_due > now for match in matches)
        in_doubt = load.crowding(best.driver) > 1 or best.driver.answer_due > now
        return None if competing and unheard and in_doubt else best.driver

    def _takes(self, driver: Driver, job: Job, competing: bool) -> bool:
        if driver.condition[0] != "ready" or load.is_full(driver):
            return False
        if driver.batch == "fork":
            if not matching.has_room(job, driver.ad, self._queue.placed[driver.name].values()):
                return False
            used = self._queue.counters.cpus[driver.name]
            cores = driver.facts.get("Cpus", 1)
            return bool(driver.config.max_jobs) or not used or used + job.number("RequestCpus", 1) <= cores
        if self.backlogs.has_share(job, driver):
            return False
        if driver.throttle.burst is not None and not self.backlogs.obstacle(job, driver):
            return False  # the site's own jobs know best when its limit leaves room
        return self._has_room_for_an_array(
            driver, load.window(driver) if competing else driver.config.max_idle
        )

    def _has_room_for_an_array(self, driver: Driver, window: int) -> bool:
        """A site should see a few arrays rather than many single jobs."""
        room, idle = window - driver.waiting, self._queue.counters.total[State.IDLE]
        return room > 0 and (driver in self._filling or 2 * room >= window or room >= idle)

    def _until_next_pass(self, began: float) -> float | None:
        """How long until something changes with time alone. It may have since the last pass `began`."""
        now = self._queue.clock()
        times = [now + LOAD_SECONDS / 4] if self._awaits_load() else []
        for driver in self._sites:
            driver.avoided = {
                key: exclusion for key, exclusion in driver.avoided.items() if exclusion.until > began
            }
            times += [driver.throttle.until, driver.answer_due, *(a.until for a in driver.avoided.values())]
        if self._deferred < math.inf:  # a pause does not count the time for which this computer sleeps
            times.append(min(self._deferred, now + REVIEW_SECONDS))
        times += self._rebalancer.times()
        return min((max(time - now, 0) + 0.001 for time in times if time >= began - 0.001), default=None)


def could_fit(job: Job, driver: Driver) -> bool:
    queues, wanted = driver.facts.get("Queues"), driver.config.names.queues(job.text("BatchQueue"))
    if wanted and queues and set(wanted).isdisjoint([*queues, *driver.facts.get("HiddenQueues", ())]):
        return False
    if driver.batch == "fork" and job.number("MinHosts") > 1:
        return False
    if (script := script_of(job)) and script.tasks > 1 and script.system == driver.batch:
        return True  # the scheduler may spread its tasks over several nodes
    offered = ((name, driver.ad.evaluate(name)) for name in ("Cpus", "Memory", "GPUs"))
    return all(
        job.number(f"Request{name}") <= most for name, most in offered if isinstance(most, int | float)
    )
