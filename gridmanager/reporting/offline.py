"""Whether the queue's work would go on with this computer off, and if not, what keeps it here."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import TypedDict

from glidein.terms import FOR_ROOM, IN_BACKLOG
from gridmanager.attributes import IO_PROXY
from gridmanager.errors import amount, plural
from gridmanager.jobs.job import ACTIVE, LOCAL, Job, State
from gridmanager.jobs.placename import PlaceKind, PlaceName, is_inner
from gridmanager.manager import Manager
from gridmanager.places import SENDING
from gridmanager.reporting import output
from gridmanager.scheduling import pacing
from gridmanager.sites.driver import Driver

SAFE = "Safe to close: all work goes on without this computer."
MOST_AUTOCLUSTERS = 50
MOST_REASONS = 5
_UNTRIED = "it is not yet known whether {}'s nodes can submit jobs"
_HERE = "they run here"


class Outlook(TypedDict):
    safe: bool
    sending: int
    """Jobs and nodes that are being handed over."""
    untried: int
    """Those in the backlog of a site whose nodes have yet to try a submit."""
    at_home: int
    lines: list[str]


def outlook(manager: Manager) -> Outlook:
    reasons = Counter[str]()
    for number, why in itertools.chain(_placed(manager), _idle(manager), manager.places.unqueued()):
        reasons[why] += number
    sending, reasons = reasons.pop(SENDING, 0), +reasons
    untried = sum(reasons[_UNTRIED.format(driver.name)] for driver in manager.sites)
    lines = [f"Still sending {plural(sending, 'job')}{_transfers(manager)}."] * bool(sending)
    lines += (
        f"Waiting for this computer: {plural(number, 'job')}, as {why.rstrip('.')}."
        for why, number in reasons.most_common(MOST_REASONS)
    )
    away = sum(
        counts[state]
        for places in (manager.queue.counters.sites, manager.queue.counters.parked)
        for place, counts in places.items()
        for state in ACTIVE
        if not is_inner(place)
    )
    is_safe = not lines
    if is_safe and away:
        lines = [SAFE]
    if all(driver.name == LOCAL for driver in manager.sites):  # then it is no news
        lines = []
    return Outlook(
        safe=is_safe, sending=sending, untried=untried, at_home=reasons.total() - untried, lines=lines
    )


def _placed(manager: Manager) -> Iterator[tuple[int, str]]:
    queue = manager.queue
    for name, counts in (*queue.counters.sites.items(), *queue.counters.parked.items()):
        place = PlaceName.parse(name)
        driver, moving = manager.sites.find(place.site), counts[State.SUBMITTING] + counts[State.VACATING]
        if place.kind is PlaceKind.INNER:
            jobs = queue.placed[name].values()
            yield sum(not manager.places.breakdown(job.id.cluster) for job in jobs), _HERE
        elif place.site == LOCAL:
            glideins = sum(job.id.is_glidein for job in queue.placed[name].values())
            yield max(sum(counts[state] for state in ACTIVE) - glideins, 0), _HERE
        elif moving:
            yield moving, (driver and place.kind is PlaceKind.SITE and _trouble(driver)) or SENDING
    away = (jobs.values() for name, jobs in queue.placed.items() if PlaceName.parse(name).site != LOCAL)
    callers = (job for jobs in away for job in jobs if job.state in (State.QUEUED, State.RUNNING))
    yield sum(job.flag(IO_PROXY) for job in callers), "with want_io_proxy they may ask for its files"
    for driver in manager.sites:
        if waiting := queue.counters.backlogs[driver.name][State.QUEUED]:
            yield from _backlog(manager, driver, waiting)


def _backlog(manager: Manager, driver: Driver, waiting: int) -> Iterator[tuple[int, str]]:
    """It goes on only if a job of ours will run there, and can submit the next."""
    jobs = manager.queue.placed[driver.name].values()
    if not driver.nodes_submit:
        if left := sum(job.state is State.QUEUED and not _is_with_scheduler(job) for job in jobs):
            known = driver.nodes_submit is False
            yield left, (_trouble(driver) or SENDING) if known else _UNTRIED.format(driver.name)
    elif not any(map(_is_with_scheduler, jobs)):
        heard = all(job.text("GridJobStatus") for job in jobs if job.state is State.QUEUED)
        refusal = f"{driver.name}'s scheduler has none of our jobs to start them"
        yield waiting, refusal if heard else _trouble(driver) or SENDING
    else:
        statuses = [
            job.text("GridJobStatus") for job in jobs if job.state is State.QUEUED and job.is_in_backlog
        ]
        if driver.throttle.burst is not None:  # the scheduler's limit may turn out to be one job
            yield statuses.count(""), _trouble(driver) or SENDING
        cramped = sum(FOR_ROOM in status for status in statuses)
        yield cramped, f"{driver.name}'s limit on jobs leaves no room for one to submit the next"


def _is_with_scheduler(job: Job) -> bool:
    if job.state is not State.QUEUED or job.parked or job.id.is_glidein:
        return job.state is State.RUNNING and not job.id.is_glidein
    said = job.text("GridJobStatus")
    return not job.is_in_backlog or (bool(said) and not said.startswith(IN_BACKLOG))


def _idle(manager: Manager) -> Iterator[tuple[int, str]]:
    queue, ahead = manager.queue, manager.ahead
    is_deciding = manager.places.changed.is_set() and not queue.failure
    for place, (autocluster, number) in enumerate(list(queue.counters.autoclusters.items())):
        if is_deciding or place >= MOST_AUTOCLUSTERS or queue.failure:
            yield number, SENDING if is_deciding else "no site has taken them yet"
        elif (job := queue.first_in_line(autocluster)) and not manager.places.breakdown(job.id.cluster):
            yield number, _obstacle(manager, job)
    for cluster, number in queue.counters.waiting.items():
        yield number, ahead.reasons.get(cluster, SENDING) if ahead.is_current else SENDING


def _obstacle(manager: Manager, job: Job) -> str:
    """Why no site has taken this idle job."""
    broker, now = manager.broker, manager.queue.clock()
    if (site := job.text("GridSite")) == LOCAL or is_inner(site):
        return _HERE
    if pacing.deferral(job, now):
        return "they have a deferral_time"
    if manager.quota.is_full(job):
        return "their owner's spool is full"
    if any(driver.answer_due > now for driver in manager.sites.candidates(job)):
        return SENDING
    if not (drivers := [match.driver for match in broker.matches(job)]):
        troubles = filter(None, map(_trouble, manager.sites.candidates(job)))
        return next(troubles, "no site suits them")
    if pooled := [driver.name for driver in drivers if manager.places.withholds(job, driver.name)]:
        return _HERE if pooled == [LOCAL] else "they wait for slots in the pool"
    if any(driver.condition[0] == "connecting" for driver in drivers):
        return SENDING
    whys = (_trouble(driver) or broker.backlogs.obstacle(job, driver) for driver in drivers)
    return ", and ".join(dict.fromkeys(filter(None, whys))) or "they are at a limit that they share"


def _trouble(driver: Driver) -> str:
    state = driver.condition[0]
    if state in ("ready", "connecting", "unused") or (state == "set aside" and driver.throttle.burst):
        return ""
    return f"{driver.name} {state}" if state == "needs login" else f"{driver.name} is {state}"


def _transfers(manager: Manager) -> str:
    uploads = [each for driver in manager.sites if driver.session for each in driver.session.uploads()]
    if not (left := sum(size for size, _ in uploads)):
        return ""
    seconds = max(seconds for _, seconds in uploads)
    return f": {amount(left)} left" + f", about {output.span(seconds)}" * (seconds >= 1)
