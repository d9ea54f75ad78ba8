"""When a job's own commands let it be placed: `deferral_time`, `max_idle` and `max_materialize`."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gridmanager.jobs import policy
from gridmanager.jobs.job import WAITING_AT_SITE, Job, State

_PLACED = frozenset(State) - {State.IDLE, State.HELD}
_THROTTLES = (
    ("JobMaterializeMaxIdle", "max_idle", WAITING_AT_SITE, "waiting to start"),
    ("JobMaterializeLimit", "max_materialize", _PLACED, "under way"),
)
ATTRIBUTES = ("DeferralTime", *(attribute for attribute, *_ in _THROTTLES))


class Allowance(NamedTuple):
    jobs: float
    """How many more like it may be placed now."""
    why: str
    """What to tell its user if that is none."""
    until: float = math.inf
    """When that changes with time alone."""


def allowances(job: Job, batch: Counter[State], now: float) -> Iterator[Allowance]:
    """`batch` counts the jobs of its cluster that are not finished."""
    if now < (start := job.number("DeferralTime")):
        when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(min(start, 1e11)))
        yield Allowance(0, f"It waits for its deferral_time, {when}.", start)
    elif start and policy.missed_deferral(job, now):
        yield Allowance(0, "It has missed its deferral_window, and is about to be held.")
    for attribute, command, states, words in _THROTTLES:
        if (most := job.number(attribute)) >= 1:
            left = max(most // 1 - sum(batch[state] for state in states), 0)
            yield Allowance(left, f"Its batch has as many jobs {words} as {command} = {most:g} allows.")
