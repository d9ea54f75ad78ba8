"""What there is to say of a job in each state, the most pressing first."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator

import classads
from glidein.terms import IN_BACKLOG
from gridmanager.delegation.monitor import WARN_SECONDS
from gridmanager.intake.callers import Caller
from gridmanager.jobs import dependency, intermediates, limits
from gridmanager.jobs.credentials import credentials_of
from gridmanager.jobs.job import FINISHED, LOCAL, STOPPING, Job, State
from gridmanager.jobs.placename import PlaceName, is_inner
from gridmanager.manager import Manager
from gridmanager.reporting.why import endings, places
from gridmanager.reporting.why.finding import Finding, Kind
from gridmanager.scheduling import load
from gridmanager.scheduling.broker import Match

_MOST_TRANSFERS = 3
_MOST_FETCHED = 20


def explain(manager: Manager, job: Job, caller: Caller) -> list[Finding]:
    """A remote caller is told nothing of others' jobs, and no command that is the operator's."""
    found, remote = list[Finding](), caller.remote
    if warning := job.text("HookWarning"):
        found.append(Finding(f"Note that {warning}."))
    if job.state in FINISHED:
        return [endings.of_ending(manager, job), *found]
    if failure := manager.queue.failure:
        cause = "The manager cannot use its queue" if remote else failure
        found.append(
            Finding(f"{cause}; work goes on when that is mended.", Kind.LOOK.words("daemon", "status"))
        )
    if job.state in (State.HELD, State.HOLDING):
        found += endings.of_hold(manager, job)
    found += _credentials(manager, job, remote)
    if job.state is State.IDLE and job.flag(dependency.WAITING):
        found.append(
            Finding(f"It waits for {manager.dependencies.awaited_by(job)}.", Kind.WAIT.words(job.id))
        )
    elif job.state is State.IDLE and (maker := job.text(intermediates.AWAITS)):
        said = f"It waits for job {maker} to make an intermediate file again, which was lost."
        found.append(Finding(said, Kind.WHY.words(maker)))
    elif job.state is State.IDLE:
        found += _idle(manager, job, remote)
    elif job.state is not State.HELD:
        found += _placed(manager, job, remote)
    return list(dict.fromkeys(found))


def _credentials(manager: Manager, job: Job, remote: bool) -> Iterator[Finding]:
    now, uses = manager.queue.clock(), credentials_of(job)
    for credential, _ in manager.credential_monitor.watched() if uses else ():
        if credential.use in uses and (warning := credential.warning(now, WARN_SECONDS)):
            if remote:
                told = warning.removesuffix(f". {credential.mend}")
                yield Finding(f"Note that {told}. Put a new one in the job's spool.")
            else:
                # Any command ends the mend, in backquotes, and has no site's words in it.
                words = shlex.split(credential.mend.partition("`")[2].removesuffix("`"))[1:]
                is_due = words and credential.trouble(now)
                yield Finding(f"Note that {warning}.", Kind.RENEW.words(*words) if is_due else None)


def _idle(manager: Manager, job: Job, remote: bool) -> Iterator[Finding]:
    if message := job.text("GridMessage"):
        yield Finding(f"Its last attempt ended so: {message}")
    if manager.quota.is_full(job):
        text = "Its owner's spools have no room for the outputs of earlier jobs, so no more start."
        spooled = (id for user, id in manager.spools.of_remote_users() if user == job.cluster.remote_user)
        finished = sorted(id for id in spooled if id not in manager.queue.counters.clusters)[:_MOST_FETCHED]
        yield Finding(text, Kind.FREE_SPOOL.words(*finished) if finished else None)
    for allowance in manager.broker.allowances(job):
        if allowance.jobs < 1:
            yield Finding(allowance.why, Kind.WAIT.words(job.id))
    for name, amount in limits.uses(job).items():
        most, used = (
            manager.broker.backlogs.limits.get(name, math.inf),
            manager.queue.counters.limits[name] / 1000,
        )
        if amount > most:
            less = (
                f"{n}:{min(a, manager.broker.backlogs.limits.get(n, a)):g}"
                for n, a in limits.uses(job).items()
            )
            text = f"It needs {amount:g} of the concurrency limit {name}, which has only {most:g}."
            where = f"ConcurrencyLimits =?= {classads.quote(job.text('ConcurrencyLimits'))}"
            lower = Kind.LOWER_LIMIT.on(job.id, f"concurrency_limits={','.join(less)}", where=where)
            yield Finding(text, lower if most > 0 else None)
        elif used + amount > most + 1e-6:
            taken = "" if remote else f": other jobs have {used:g} of {most:g}, as set under [pool.limits]"
            yield Finding(f"Its concurrency limit {name} is used up{taken}.", Kind.WAIT.words(job.id))
    if endpoints := job.text("DataEndpoints"):
        text = f"It waits for its turn at {endpoints}; the limits are under [data] in config.toml."
        yield Finding(text, Kind.WAIT.words(job.id))
    elif not is_inner(job.text("GridSite")):
        yield from places.findings(manager, job, remote)


def _placed(manager: Manager, job: Job, remote: bool) -> Iterator[Finding]:
    assert job.attempt
    attempt, wait = job.attempt, Kind.WAIT.words(job.id)
    site, said = attempt.place.site, job.text("GridJobStatus") or job.text("GridMessage")
    driver = next((driver for driver in manager.sites if driver.name == site), None)
    if driver and site != LOCAL and driver.condition[0] in places.TROUBLED:
        trouble = places.condition(driver, remote)
        yield Finding(f"{trouble.text}. So what follows may be out of date.", trouble.advice)
    if job.state in STOPPING:
        yield Finding(f"It waits for {site} to confirm that it has stopped.", wait)
    elif job.text("DataSource"):
        size = f" of {job.number('DataTotalBytes'):,.0f}" * bool(job.number("DataTotalBytes"))
        yield Finding(
            f"It has copied {job.number('DataBytes'):,.0f}{size} bytes; {said}".removesuffix("; "), wait
        )
    elif is_inner(site):
        yield Finding("The manager is running it.", wait)
    elif job.state is State.RUNNING:
        host = PlaceName.parse(job.text("RemoteHost")).site
        where = site if host in ("", site) else f"{site}, on {host}"
        yield Finding(f"It runs at {where}{f': {said}' if said else '.'}", Kind.FOLLOW.words(job.id))
    elif job.flag(dependency.WAITING) and job.state is not State.SUBMITTING:
        yield _ahead(manager, job, site)
    elif job.state is State.QUEUED or (attempt.in_pool and job.state is State.SUBMITTING and not said):
        yield _queued(manager, job, said)
    else:
        usual = (
            "its inputs are being sent" if job.state is State.SUBMITTING else "its outputs are being fetched"
        )
        way = "It is on its way to" if job.state is State.SUBMITTING else "It has ended at"
        yield Finding(f"{way} {site}: {said or usual}.", wait)
        if job.state is State.SUBMITTING and job.is_in_backlog and not job.flag(dependency.WAITING):
            yield Finding(f"It will wait in the site's backlog, as {_backlog_limits(manager, job, site)}.")
        moving = driver.session.transfers if driver and driver.session and not remote else ()
        for name, done, size_in_all in moving[:_MOST_TRANSFERS]:
            yield Finding(f"{site}: {name} has got to {done:,} of {size_in_all:,} bytes.")


def _ahead(manager: Manager, job: Job, site: str) -> Finding:
    awaited = manager.dependencies.awaited_by(job)
    if job.state is State.QUEUED:
        text = f"It went ahead to {site}, where it holds no cores while it waits for {awaited}."
    else:
        text = (
            f"It has ended at {site}. Its outputs come home after its ancestors', so it waits for {awaited}."
        )
    return Finding(text, Kind.WAIT.words(job.id))


def _backlog_limits(manager: Manager, job: Job, site: str) -> str:
    """Only the site knows which of these it has reached."""
    assert job.attempt
    causes = [f"it has {throttle}" for throttle in limits.throttles(job)]
    if driver := manager.sites.find(site):
        counts = {"max_jobs": driver.occupied, "max_idle": driver.waiting}
        for name, count in counts.items():
            if (most := getattr(driver.config, name)) is not None and count > most:
                causes.append(f"the site's {name} is {most:,}")
    return ", and ".join(causes) or "the scheduler has not yet taken it"


def _queued(manager: Manager, job: Job, said: str) -> Finding:
    assert job.attempt
    site, wait = job.attempt.place.site, Kind.WAIT.words(job.id)
    if job.parked:
        return Finding(f"It is parked at {site}, where a glide-in with room starts it with no manager.", wait)
    if job.attempt.in_pool:
        return Finding(
            f"It is in line for a slot at {site}, and starts once that has room and its inputs.", wait
        )
    text = f"It waits in the queue of {site}" + f" as {job.attempt.batch_id}" * (not job.is_in_backlog)
    if job.is_in_backlog and (not said or said.startswith(IN_BACKLOG)):
        text, said = f"It waits in the backlog of {site}, as {_backlog_limits(manager, job, site)}", ""
    there = f"AssignedSite =?= {classads.quote(site)}"
    advice = Kind.RESCHEDULE.on(job.id, where=there) if _would_move(manager, job, site) else wait
    return Finding(f"{text}, and the site says: {said}" if said else f"{text}.", advice)


def _would_move(manager: Manager, job: Job, site: str) -> bool:
    """Whether the broker would now choose another site. If not, the job would only lose its place in line."""

    def order(match: Match) -> tuple[float, float]:
        driver = match.driver
        ahead = driver.count(State.RUNNING) + driver.waiting * (driver.name != site)
        return -match.rank, (ahead + 1) / (load.capacity(driver) or 0.5)

    choices = (
        one for one in manager.broker.matches(job) if one.driver.name == site or load.spare(one.driver)
    )
    best = min(choices, key=order, default=None)
    return best is not None and best.driver.name != site
