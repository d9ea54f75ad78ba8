"""When a job's own commands let it be placed: `deferral_time`, `max_idle` and `max_materialize`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gridmanager.jobs import limits, policy
from gridmanager.jobs.job import Job

_WORDS = {
    "i": "Its batch has as many jobs waiting to start as max_idle = {:g} allows.",
    "b": "Its batch has as many jobs under way as max_materialize = {:g} allows.",
    "d": "Its DAG has as many nodes under way as a limit of {:g} allows.",
}
ATTRIBUTES = ("DeferralTime", *limits.ATTRIBUTES)


class Allowance(NamedTuple):
    jobs: float
    """How many more like it may be placed now."""
    why: str
    """What to tell its user if that is none."""
    until: float = math.inf
    """When that changes with time alone."""


def allowances(job: Job, held: Callable[[str], Mapping[str, int]], now: float) -> Iterator[Allowance]:
    """`held` tells how much of a throttle each place has."""
    yield from filter(None, [deferral(job, now)])
    for name, _, most in limits.throttles(job):
        if most:
            yield Allowance(
                max(most - sum(held(name).values()) // limits.UNIT, 0), _WORDS[name[0]].format(most)
            )


def deferral(job: Job, now: float) -> Allowance | None:
    if now < (start := job.number("DeferralTime")):
        when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(min(start, 1e11)))
        return Allowance(0, f"It waits for its deferral_time, {when}.", start)
    if start and policy.missed_deferral(job, now):
        return Allowance(0, "It has missed its deferral_window, and is about to be held.")
    return None
