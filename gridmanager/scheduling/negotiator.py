"""Matches idle jobs to startds. It deals in autoclusters, so one match serves any number of like jobs.

Free room is filled first. Then each startd is sent ahead as much of its present autocluster as it will get
through in a few round trips, so a slot never waits for one. That is taken back if another has room.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass

import classads
from glidein.starter import Needs
from gridmanager.attributes import Universe
from gridmanager.jobs import keywords, matching
from gridmanager.jobs.events import Recall
from gridmanager.jobs.job import LOCAL, WAITING_AT_SITE, Job, State
from gridmanager.jobs.placename import PlaceName
from gridmanager.jobs.tags import new_tag
from gridmanager.queue.changes import urgency
from gridmanager.queue.queue import Queue
from gridmanager.scheduling.broker import Broker, could_fit
from gridmanager.scheduling.locality import is_too_far
from gridmanager.scheduling.offers import ResourceOffer, needs_of
from gridmanager.scheduling.shares import Turns
from gridmanager.sites.driver import Driver
from gridmanager.sites.eligibility import suits_glidein
from gridmanager.sites.registry import Sites

MOST_AHEAD = 512
"""The most jobs sent to a startd beyond its slots. None is sent while more results await stage-out."""
MOST_AT_ONCE = 250
"""Jobs for one pass. No job leaves until its pass ends, so in one long pass each would wait for all."""
MOST_CORELESS = 200
"""Jobs that run beside the manager at once. HTCondor's local universe has the same limit."""
WORTH_SENDING_AHEAD = 50
"""A job that runs longer than this many times `_horizon` is not sent ahead: it would gain under 1%."""
_OPTIONS = "BatchExtraSubmitArgs"


def poolable(job: Job) -> bool:
    return job.number("JobUniverse") not in (Universe.GRID, Universe.PARALLEL)


@dataclass
class AutoclusterStats:
    """What is known of an autocluster."""

    needs: Needs
    asked: float
    """The run time that its jobs ask for."""
    seconds: float | None = None
    """The run time that they turn out to have."""
    reserved: ResourceOffer | None = None
    """A startd that is being emptied for it."""

    @property
    def expected(self) -> float:
        return self.asked or self.seconds or 0


class Negotiator:
    def __init__(
        self,
        queue: Queue,
        sites: Sites,
        broker: Broker,
        at_home: Callable[[], Iterable[ResourceOffer]],
        dedicate: Callable[[Job, PlaceName], None],
    ) -> None:
        """`at_home` gives the startds of this computer. `dedicate` is told of each match beforehand."""
        self.open: dict[ResourceOffer, None] = {}
        """The startds that may take more jobs, now or sent ahead. A pass drops the others."""
        self.overfull: dict[ResourceOffer, None] = {}
        queue.ask_about([_OPTIONS])
        self._queue = queue
        self._sites = sites
        self._broker = broker
        self._shares = broker.shares
        self._at_home = at_home
        self._dedicate = dedicate
        self._stats: dict[int, AutoclusterStats] = {}
        self._given = 0

    def stats(self, autocluster: int, job: Job) -> AutoclusterStats:
        if (stats := self._stats.get(autocluster)) is None:
            if len(self._stats) > 100_000:
                self._stats.clear()
            stats = self._stats[autocluster] = AutoclusterStats(needs_of(job), job.number("BatchRuntime"))
        return stats

    def learn(self, autocluster: int, seconds: float) -> None:
        if stats := self._stats.get(autocluster):
            # One long job counts at once, so that no more are piled up behind such.
            stats.seconds = max(
                seconds if stats.seconds is None else 0.9 * stats.seconds + 0.1 * seconds, seconds / 4
            )

    def rank(self, job: Job, autocluster: int, offer: ResourceOffer) -> float | None:
        """None if the job cannot run there, however empty it is."""
        stats = self.stats(autocluster, job)
        if autocluster not in offer.matches:
            fits = stats.needs.within(offer.total) and self._admits(job, offer)
            agreed = fits and matching.agree(job, offer.ad)
            offer.matches[autocluster] = classads.rank(job.ad, offer.ad) if agreed else None
        return offer.matches[autocluster] if self._queue.clock() + stats.expected < offer.ends else None

    def may_go(self, job: Job, site: str, queue: str | None) -> bool:
        """Whether the job may run on a startd of that site, whose glide-in asked for this queue."""
        pinned, driver = job.text("GridSite"), self._sites.find(site)
        if not poolable(job) or not self._sites.permits(job, site):
            return False
        if is_too_far(job, site, self._sites, could_fit):
            return False
        if self._sites.eligibility.obstacle(job, driver) or (
            driver and not suits_glidein(job, driver, queue)
        ):
            return False
        if driver and site != LOCAL and (matching.custom_requests(job) or job.text(_OPTIONS)):
            return False  # a glide-in has not been granted those
        choosy = site == LOCAL or site in self._sites.remote.reserved
        if pinned != site if pinned else choosy and driver and driver not in self._sites.open_to(job):
            return False
        if driver and driver.config.requirements and not driver.config.requirements.holds(driver.ad, job.ad):
            return False
        return not (driver and _excludes(driver, self._queue.store.autoclusters.of(job), ""))

    def negotiate(self) -> bool:
        """One pass. False if it was cut short, and another should follow."""
        self._given = 0
        if autoclusters := self._queue.heads().coreless:
            self._serve_coreless(list(autoclusters))
        self.open = {offer: None for offer in self.open if offer.takes_work}
        if self.open and self._queue.counters.autoclusters:
            choosy = [offer for offer in self.open if "Rank" in offer.ad]
            for offer in choosy:
                self._serve_preference(offer, evict=False)
            blocked: dict[ResourceOffer, Needs] = {}
            spoken_for: set[ResourceOffer] = set()
            self._each_in_turn(
                Turns(self._shares, self._queue.heads()),
                lambda job, autocluster: self._with_room(job, autocluster, blocked, spoken_for),
                lambda: len(spoken_for) == len(self.open) and all(one.free.cpus <= 0 for one in self.open),
            )
            if self._given >= MOST_AT_ONCE:
                return False
            for offer in choosy:
                self._serve_preference(offer, evict=True)
            claimed = {offer.claim for offer in self.open if offer.claim is not None}
            self._each_in_turn(
                Turns.among(self._shares, self._heads(claimed)),
                lambda job, autocluster: self._with_claim(job, autocluster, blocked),
            )
            self.open = {
                one: None
                for one in self.open
                if one.free.cpus > 0 or self._wants_ahead(one) or "Rank" in one.ad
            }
        if self.overfull:
            self._take_back()
        return self._given < MOST_AT_ONCE

    def _admits(self, job: Job, offer: ResourceOffer) -> bool:
        driver = self._sites.find(offer.place.site)
        node = str(offer.ad.evaluate("Machine")).partition(".")[0]
        avoided = driver is not None and _excludes(driver, self._queue.store.autoclusters.of(job), node)
        equipped = keywords.served(job.ad, offer.ad)
        return (
            offer.serves(job) and equipped and not avoided and self.may_go(job, offer.place.site, offer.queue)
        )

    def _may_start(self, job: Job) -> bool:
        return self._broker.headroom(job) > 0

    def _has_room(self, job: Job, offer: ResourceOffer) -> bool:
        """Of its custom resources. Nothing is sent ahead of those."""
        return matching.has_room(job, offer.ad, self._queue.placed[offer.name].values())

    def _serve_coreless(self, autoclusters: list[int]) -> None:
        first_in_line = self._queue.first_in_line
        for offer in (offer for offer in self._at_home() if offer.takes_work):
            heads = Turns.among(self._shares, ((job, s) for s in autoclusters if (job := first_in_line(s))))
            while heads and offer.coreless < MOST_CORELESS:
                job = first_in_line(autocluster := heads.pop())
                if job is None or not self._may_start(job) or self.rank(job, autocluster, offer) is None:
                    continue
                free = Needs(*(max(room, 0) for room in offer.free))
                if self.stats(autocluster, job).needs.within(free) and self._has_room(job, offer):
                    self._give(job, autocluster, offer)
                    if job := first_in_line(autocluster):
                        heads.push(job, autocluster)

    def _heads(self, autoclusters: Iterable[int]) -> Iterator[tuple[Job, int]]:
        for autocluster in list(autoclusters):
            if job := self._head(autocluster):
                yield job, autocluster

    def _head(self, autocluster: int) -> Job | None:
        known_useless = all(offer.matches.get(autocluster, 0) is None for offer in self.open)
        job = None if known_useless else self._queue.first_in_line(autocluster)
        return job if job and self.stats(autocluster, job).needs.cpus else None

    def _each_in_turn(
        self,
        heads: Turns,
        choices: Callable[[Job, int], Iterator[ResourceOffer]],
        done: Callable[[], bool] = lambda: False,
    ) -> None:
        """Give out jobs by share, priority and age. `choices` yields startds for an autocluster's jobs."""
        offers: dict[int, Iterator[ResourceOffer]] = {}
        while heads and self._given < MOST_AT_ONCE and not done():
            autocluster = heads.pop()
            job = self._head(autocluster)
            if job is None or not self._may_start(job):
                continue
            if offer := next(
                offers.get(autocluster) or offers.setdefault(autocluster, choices(job, autocluster)), None
            ):
                self._give(job, autocluster, offer)
                if job := self._queue.first_in_line(autocluster):
                    heads.push(job, autocluster)

    def _ranked(
        self, job: Job, autocluster: int, blocked: Container[ResourceOffer] = ()
    ) -> list[ResourceOffer]:
        ranks = {
            one: rank
            for one in self.open
            if one not in blocked
            and (rank := self.rank(job, autocluster, one)) is not None
            and self._has_room(job, one)
        }
        return sorted(ranks, key=lambda offer: -ranks[offer])

    def _with_room(
        self, job: Job, autocluster: int, blocked: dict[ResourceOffer, Needs], spoken_for: set[ResourceOffer]
    ) -> Iterator[ResourceOffer]:
        """`blocked` has the room that startds are keeping for earlier jobs. `spoken_for` are those startds,
        and the ones that earlier jobs have a claim on."""
        stats, ranked = self.stats(autocluster, job), self._ranked(job, autocluster)
        for offer in ranked:
            while _beside(stats.needs, blocked.get(offer)).within(offer.free):
                if not offer.serves(job) or not self._has_room(job, offer):  # another has just taken it
                    break
                offer.claim, stats.reserved = autocluster, None
                yield offer
        # Smaller jobs that came later would fill each gap for ever, so one startd keeps room for it.
        spoken_for.update(offer for offer in ranked if offer.claim == autocluster)
        others = [offer for offer in ranked if offer not in spoken_for]
        if (
            stats.reserved is None
            or stats.reserved in spoken_for
            or not stats.reserved.takes_work
            or not self._has_room(job, stats.reserved)
            or self.rank(job, autocluster, stats.reserved) is None
        ):
            stats.reserved = max(others, key=lambda offer: offer.free.cpus, default=None)
        if stats.reserved:
            blocked.setdefault(stats.reserved, stats.needs)
            spoken_for.add(stats.reserved)

    def _with_claim(
        self, job: Job, autocluster: int, blocked: Container[ResourceOffer]
    ) -> Iterator[ResourceOffer]:
        wanting = [offer for offer in self._ranked(job, autocluster, blocked) if offer.claim == autocluster]
        while wanting := [
            offer for offer in wanting if self._wants_ahead(offer) and self._has_room(job, offer)
        ]:
            yield from wanting

    def _wants_ahead(self, offer: ResourceOffer) -> bool:
        stats = self._stats.get(offer.claim) if offer.claim is not None else None
        if stats is None or stats.seconds is None or offer.unrecorded > MOST_AHEAD:
            return False
        horizon = self._horizon(offer)
        if stats.seconds > WORTH_SENDING_AHEAD * horizon:
            return False
        slots = min(have // need for have, need in zip(offer.total, stats.needs, strict=True) if need)
        ahead = min(math.ceil(slots * horizon / (stats.seconds + 0.001)), MOST_AHEAD)
        return len(offer.jobs) - offer.coreless < slots + ahead

    def _serve_preference(self, offer: ResourceOffer, evict: bool) -> None:
        """A machine with a RANK gets the jobs that it likes best, evicting others if there is no room."""
        placed = self._queue.placed[offer.name]
        while True:
            liked = [
                (classads.rank(offer.ad, job.ad), -urgency(job), job, autocluster)
                for job, autocluster in self._heads(self._queue.counters.autoclusters)
                if self.rank(job, autocluster, offer) is not None
                and self._may_start(job)
                and self._has_room(job, offer)
            ]
            if not liked:
                return
            best, _, job, autocluster = max(liked, key=lambda entry: entry[:2])
            held = [placed[tag] for tag in offer.jobs if tag in placed]
            displaces = any(classads.rank(offer.ad, other.ad) < best for other in held)
            if self.stats(autocluster, job).needs.within(offer.free):
                if best == min(entry[0] for entry in liked):
                    return
            elif not (evict and displaces) or any(other.state is not State.RUNNING for other in held):
                return
            self._give(job, autocluster, offer)

    def _give(self, job: Job, autocluster: int, offer: ResourceOffer) -> None:
        tag = new_tag(job)
        self._given += 1
        self._dedicate(job, offer.place)
        if self._broker.assign(job, offer.name, tag, offer.ad):
            offer.take(tag, self.stats(autocluster, job).needs, autocluster, self._queue.clock())
            if min(offer.free) < 0:
                self.overfull[offer] = None

    def _take_back(self) -> None:
        self.overfull = {offer: None for offer in self.overfull if offer.connected and min(offer.free) < 0}
        spare = {offer: offer.free.cpus for offer in self.open if offer.free.cpus > 0}
        if not spare or any(
            self._queue.counters.sites[offer.name][State.VACATING] for offer in self.overfull
        ):
            return
        for offer in self.overfull:
            overdue, excess = self._queue.clock() - 3 * self._horizon(offer), -offer.free.cpus
            for tag, (needs, autocluster, since) in reversed(offer.jobs.items()):
                job = self._queue.placed[offer.name].get(tag)
                if excess <= 0 or since > overdue or job is None or job.state not in WAITING_AT_SITE:
                    continue
                for other in spare:
                    roomy = spare[other] >= needs.cpus and needs.within(other.free)
                    if roomy and self.rank(job, autocluster, other) is not None:
                        spare[other] -= needs.cpus
                        excess -= needs.cpus
                        self._queue.apply(job, Recall("it was sent ahead, and another slot is free"))
                        break

    def _horizon(self, offer: ResourceOffer) -> float:
        """The seconds of work that a startd should have in hand. More takes a round trip and a commit."""
        return 0.2 + 3 * (offer.round_trip + self._queue.commit_seconds)


def _beside(needs: Needs, kept: Needs | None) -> Needs:
    """The room that a job must find. What is kept for another matters only where this one takes some."""
    if kept is None:
        return needs
    return Needs(*(need and need + other for need, other in zip(needs, kept, strict=True)))


def _excludes(driver: Driver, autocluster: int, node: str) -> bool:
    """A long wait in the site's batch queue says nothing against its glide-ins."""
    exclusion = driver.avoids(autocluster, node)
    return exclusion is not None and exclusion.firm
