"""What to ask for next, after a job has run out of memory or time. No I/O.

`retry_amount` follows the job's own `retry_*` commands, and `advice` is for jobs that are held.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from glidein.status import Cause
from gridmanager.jobs import runs
from gridmanager.jobs.events import Gone
from gridmanager.jobs.job import Attributes, Job

_ADVISED_RETRIES = 3
_MOST_STEPS = 1000


class Ceilings(NamedTuple):
    """The most that a job can be given where it may run. What is not known is infinite."""

    memory: float = math.inf
    """In MiB."""
    time: float = math.inf


class Resource(NamedTuple):
    name: str
    """Its field of `Ceilings`."""
    command: str
    request: str
    """The command's attribute."""
    used: str
    """The attribute for what the last run used."""
    units: tuple[tuple[str, int], ...]
    """The largest first."""

    @property
    def listed(self) -> str:
        return f"Retry{self.request}"

    @property
    def step(self) -> str:
        return f"Next{self.request}"

    @property
    def most(self) -> str:
        return f"Max{self.request}"

    @property
    def raises(self) -> str:
        """The attribute that counts how often the request has been raised."""
        return f"Num{self.request}Raises"

    def written(self, amount: float) -> str:
        """As its command takes it: `4GB`, `90m`."""
        whole = math.ceil(amount)
        return next(f"{whole // size}{unit}" for unit, size in self.units if not whole % size)

    def too_little(self, job: Job) -> float:
        """The most that is known not to do for a job that ran out of it."""
        return max(job.number(self.request), job.number(self.used))


MEMORY = Resource("memory", "request_memory", "RequestMemory", "MemoryUsage", (("GB", 1024), ("MB", 1)))
TIME = Resource("time", "batch_runtime", "BatchRuntime", runs.LAST, (("h", 3600), ("m", 60), ("s", 1)))
BY_CAUSE = {Cause.MEMORY_LIMIT: MEMORY, Cause.TIME_LIMIT: TIME}


def decided(job: Job, gone: Gone, ceilings: Callable[[Job], Ceilings], now: float) -> Gone:
    """The end of an attempt, with what follows if it ran out of memory or time."""
    if not (gone.runs and (resource := BY_CAUSE.get(gone.cause))):
        return gone
    started = gone.started or job.number("JobCurrentStartDate", now)
    seconds = max((gone.ended or now) - started, 0)
    shown = {TIME.used: min(seconds, job.number(TIME.request) or seconds), **shown_by(job, gone)}
    # A request may be an expression of what was used, and must stay what this run had.
    had = {resource.request: job.value(resource.request)} if job.number(resource.request) else {}
    job, most = job.overlaid({**shown, **had}), ceilings(job)
    raised = retry_amount(job, resource, most) or 0
    return replace(gone, raised=raised, is_at_ceiling=is_at_ceiling(job, resource, most))


def shown_by(job: Job, gone: Gone) -> Attributes:
    """What is known of the memory of a run that was stopped. Left to run, it might have used more."""
    exceeded = int(job.number(MEMORY.request)) if gone.cause is Cause.MEMORY_LIMIT else 0
    used = max(gone.memory_mb, exceeded)
    return {MEMORY.used: used, "MemoryUsageIsLowerBound": True} if used else {}


def retry_amount(job: Job, resource: Resource, ceilings: Ceilings) -> int | None:
    """What the job runs again with, by its own commands. None if they, or its sites, allow no more.

    Amounts that its last run has already outgrown are passed over, but the last is always tried.
    """
    asked = job.number(resource.request)
    amounts = _listed(job, resource) or _stepped(job, resource)
    if not amounts or (resource is MEMORY and job.value(resource.request) == 0):  # it had a whole node
        return None
    enough = (amount for amount in amounts if amount > resource.too_little(job))
    amount = math.ceil(min(next(enough, amounts[-1]), getattr(ceilings, resource.name)))
    return amount if amount > asked and not is_at_ceiling(job, resource, ceilings) else None


def is_at_ceiling(job: Job, resource: Resource, ceilings: Ceilings) -> bool:
    """Whether it has had all that its sites give. With no request, only what it used can tell."""
    had = job.number(resource.request) or job.number(resource.used)
    return bool(had >= getattr(ceilings, resource.name))


def advice(jobs: Iterable[Job], resource: Resource, ceilings: Ceilings) -> list[str]:
    """The KEY=VALUE words for `grid edit` with which all these jobs, which ran out of it, should get through.

    A job that was stopped has shown only that it needs more than it had. So the words ask for twice the most
    that any of them had or used, and for larger retries. There are none if the sites give no more.
    """
    jobs = [job for job in jobs if not is_at_ceiling(job, resource, ceilings)]
    if not (known := max(map(resource.too_little, jobs), default=0)):
        return []
    first = _rounded(2 * known, resource)
    doubled = (min(first << n, getattr(ceilings, resource.name)) for n in range(_ADVISED_RETRIES + 1))
    request, *retries = map(resource.written, dict.fromkeys(doubled))
    words = [f"{resource.command}={request}", f"retry_{resource.command}={','.join(retries)}"]
    return words if retries else words[:1]


def longer_duration(jobs: Iterable[Job]) -> list[str]:
    """The same, for jobs that were held at their allowed_execute_duration. No site limits that."""
    most = max(job.number("AllowedExecuteDuration") for job in jobs)
    return [f"allowed_execute_duration={TIME.written(_rounded(2 * most, TIME))}"] if most else []


def _rounded(amount: float, resource: Resource) -> int:
    """Up, to the largest unit of which it has at least two."""
    size = next((size for _, size in resource.units if amount >= 2 * size), 1)
    return math.ceil(amount / size) * size


def _listed(job: Job, resource: Resource) -> list[float]:
    """A lone amount may also be given as the maximum."""
    given = job.value(resource.listed)
    if not isinstance(given, list):
        is_stepped = bool(job.overlaid({resource.request: 1}).number(resource.step))
        given = [job.number(resource.listed) or (0 if is_stepped else job.number(resource.most))]
    return [amount for amount in given if type(amount) in (int, float) and 0 < amount < 1e15]


def _stepped(job: Job, resource: Resource) -> list[float]:
    """With no maximum there is one step, as in HTCondor."""
    most, amounts = job.number(resource.most), list[float]()
    if not most and job.number(resource.raises):
        return amounts
    last = job.number(resource.request) or math.ceil(job.number(resource.used))
    for _ in range(_MOST_STEPS if most else 1):
        amount = min(job.overlaid({resource.request: last}).number(resource.step), most or 1e15)
        if amount <= last:
            break
        amounts.append(last := amount)
        if amount > resource.too_little(job):
            break
    return amounts
