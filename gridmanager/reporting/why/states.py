"""What there is to say of a job in each state, the most pressing first."""

from __future__ import annotations

import math
from collections.abc import Iterator

from glidein.terms import IN_BACKLOG
from gridmanager.attributes import output_note
from gridmanager.delegation.monitor import WARN_SECONDS
from gridmanager.intake.callers import Caller
from gridmanager.jobs import dependency, intermediates, limits, policy
from gridmanager.jobs.credentials import credentials_of
from gridmanager.jobs.events import HoldCode
from gridmanager.jobs.job import FINISHED, LOCAL, STOPPING, Job, State
from gridmanager.jobs.placename import PlaceName, is_inner
from gridmanager.manager import Manager
from gridmanager.reporting.why import places
from gridmanager.reporting.why.finding import Finding, grid

_MOST_TRANSFERS = 3


def explain(manager: Manager, job: Job, caller: Caller) -> list[Finding]:
    """A remote caller is told nothing of others' jobs, and no command that is the operator's."""
    found, remote = list[Finding](), caller.remote
    if warning := job.text("HookWarning"):
        found.append(Finding(f"Note that {warning}."))
    if job.state in FINISHED:
        return [_ending(job), *found]
    if failure := manager.queue.failure:
        cause = "The manager cannot use its queue" if remote else failure
        found.append(Finding(f"{cause}; work goes on when that is mended.", grid("daemon", "status")))
    if job.state in (State.HELD, State.HOLDING):
        found += _held(job)
    found += _credentials(manager, job, remote)
    if job.state is State.IDLE and job.flag(dependency.WAITING):
        found.append(Finding(f"It waits for {manager.dependencies.awaited_by(job)}.", grid("wait", job.id)))
    elif job.state is State.IDLE and (maker := job.text(intermediates.AWAITS)):
        said = f"It waits for job {maker} to make an intermediate file again, which was lost."
        found.append(Finding(said, grid("why", maker)))
    elif job.state is State.IDLE:
        found += _idle(manager, job, remote)
    elif job.state is not State.HELD:
        found += _placed(manager, job, remote)
    return list(dict.fromkeys(found))


def _ending(job: Job) -> Finding:
    if job.state is State.REMOVED:
        return Finding(f"It was removed: {job.text('RemoveReason')}", grid("retry", job.id))
    if job.state is State.COMPLETED:
        skipped = output_note(job.text)
        return Finding(f"It succeeded, but {skipped}" if skipped else "It succeeded.")
    if error := job.text("DataError") or job.text("ExitReason"):
        return Finding(f"It failed: {error}", grid("retry", job.id))
    how = "signal" if job.flag("ExitBySignal") else "exit code"
    number = int(job.number("ExitSignal" if job.flag("ExitBySignal") else "ExitCode"))
    note = output_note(job.text)
    return Finding(f"It failed with {how} {number}{f'; {note}' * bool(note)}.", grid("logs", job.id))


def _held(job: Job) -> Iterator[Finding]:
    code, reason, release = job.number("HoldReasonCode"), job.text("HoldReason"), grid("release", job.id)
    more = ""
    if code == HoldCode.TOO_LONG:
        more = _doubled("batch_runtime", job.number("BatchRuntime") or job.number("RemoteWallClockTime"))
    elif code == HoldCode.MISSED_DEFERRAL:
        more = "deferral_window="
    elif code == HoldCode.OUT_OF_RESOURCES and "request_disk=" in reason:
        more = _doubled("request_disk", job.number("RequestDisk"))
    elif code == HoldCode.OUT_OF_RESOURCES:
        more = _doubled("request_memory", max(job.number("RequestMemory"), job.number("MemoryUsage")))
    command = f"{grid('edit', job.id, more)} && {release}" if more else release
    if f"`{(retry := grid('retry', job.id))}`" in reason:  # a release would not read its script again
        command = retry
    yield Finding(
        reason or "It is held.", "" if code in (HoldCode.CREDENTIAL, HoldCode.DEPENDENCY) else command
    )
    if job.number("ReleaseAt"):
        yield Finding("It will be released by itself after a pause.")
    elif (
        code != HoldCode.DEPENDENCY
        and policy.may_release(job)
        and (when := job.ad.lookup("PeriodicRelease")) is not None
    ):
        yield Finding(f"It will be released by itself when {when} holds.")


def _doubled(key: str, amount: float) -> str:
    return f"{key}={2 * math.ceil(amount)}" if amount > 0 else ""


def _credentials(manager: Manager, job: Job, remote: bool) -> Iterator[Finding]:
    now, uses = manager.queue.clock(), credentials_of(job)
    for credential, _ in manager.credential_monitor.watched() if uses else ():
        if credential.use in uses and (warning := credential.warning(now, WARN_SECONDS)):
            if remote:
                told = warning.removesuffix(f". {credential.mend}")
                yield Finding(f"Note that {told}. Put a new one in the job's spool.")
            else:
                # The mend ends with its command in backquotes, and has no site's words in it.
                command = credential.mend.partition("`")[2].removesuffix("`")
                yield Finding(f"Note that {warning}.", command if credential.trouble(now) else "")


def _idle(manager: Manager, job: Job, remote: bool) -> Iterator[Finding]:
    if message := job.text("GridMessage"):
        yield Finding(f"Its last attempt ended so: {message}")
    if manager.quota.is_full(job):
        text = "Its owner's spools have no room for the outputs of earlier jobs, so no more start."
        yield Finding(text, grid("fetch", "BATCH", "--remove"))
    for allowance in manager.broker.allowances(job):
        if allowance.jobs < 1:
            yield Finding(allowance.why, grid("wait", job.id))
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
            yield Finding(text, grid("edit", job.id, f"concurrency_limits={','.join(less)}") * (most > 0))
        elif used + amount > most + 1e-6:
            taken = "" if remote else f": other jobs have {used:g} of {most:g}, as set under [pool.limits]"
            yield Finding(f"Its concurrency limit {name} is used up{taken}.", grid("wait", job.id))
    if endpoints := job.text("DataEndpoints"):
        text = f"It waits for its turn at {endpoints}; the limits are under [data] in config.toml."
        yield Finding(text, grid("wait", job.id))
    elif not is_inner(job.text("GridSite")):
        yield from places.findings(manager, job, remote)


def _placed(manager: Manager, job: Job, remote: bool) -> Iterator[Finding]:
    assert job.attempt
    attempt, wait = job.attempt, grid("wait", job.id)
    site, said = attempt.place.site, job.text("GridJobStatus") or job.text("GridMessage")
    driver = next((driver for driver in manager.sites if driver.name == site), None)
    if driver and site != LOCAL and driver.condition[0] in places.TROUBLED:
        trouble = places.condition(driver, remote)
        yield Finding(f"{trouble.text}. So what follows may be out of date.", trouble.command)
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
        yield Finding(f"It runs at {where}{f': {said}' if said else '.'}", grid("logs", job.id, "--follow"))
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
    return Finding(text, grid("wait", job.id))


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
    site, wait = job.attempt.place.site, grid("wait", job.id)
    if job.parked:
        return Finding(f"It is parked at {site}, where a glide-in with room starts it with no manager.", wait)
    if job.attempt.in_pool:
        return Finding(
            f"It is in line for a slot at {site}, and starts once that has room and its inputs.", wait
        )
    text = f"It waits in the queue of {site}" + f" as {job.attempt.batch_id}" * (not job.is_in_backlog)
    if job.is_in_backlog and (not said or said.startswith(IN_BACKLOG)):
        text, said = f"It waits in the backlog of {site}, as {_backlog_limits(manager, job, site)}", ""
    elsewhere = any(
        match.driver.name != site and match.driver.condition[0] == "ready"
        for match in manager.broker.matches(job)
    )
    command = grid("reschedule", job.id) if elsewhere else wait
    return Finding(f"{text}, and the site says: {said}" if said else f"{text}.", command)
