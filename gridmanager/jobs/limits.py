"""The limits that a job shares with others: `concurrency_limits`, its batch's throttles, and its DAG's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from gridmanager.jobs.job import ACTIVE, STOPPING, WAITING_AT_SITE, Job, State

OF_A_DAG = "DAGThrottles"
"""`NAME:MOST,...` for a node that may start with no word from its DAG."""
UNIT = 1000
"""Amounts are in thousandths."""
USING = ACTIVE | STOPPING
_UNDER_WAY = USING | {State.COLLECTING}
ATTRIBUTES = ("ConcurrencyLimits", "JobMaterializeMaxIdle", "JobMaterializeLimit", OF_A_DAG)
_FOLDED = frozenset(map(str.lower, ATTRIBUTES))


class Throttle(NamedTuple):
    name: str
    """It starts with `i` if only jobs that have not started count, and with `c.` for a concurrency limit."""
    amount: int
    most: float | None
    """None for a concurrency limit, which the configuration gives."""

    def __str__(self) -> str:
        if self.most is None:
            return f"the concurrency limit {self.name[2:]}"
        command = {"i": "max_idle", "b": "max_materialize"}.get(self.name[0], "its DAG's MAXJOBS")
        return f"{command} = {self.most:g}"

    def counts(self, state: State) -> bool:
        return state in {"i": WAITING_AT_SITE, "b": _UNDER_WAY}.get(self.name[0], USING)


def uses(job: Job) -> Mapping[str, float]:
    """How much of each named thing, such as a licence, it uses while it is under way."""
    given = "ConcurrencyLimits" in job.own or "concurrencylimits" in job.cluster.spellings
    return _parse(job.text("ConcurrencyLimits")) if given else {}


def throttles(job: Job) -> Sequence[Throttle]:
    if _FOLDED.isdisjoint(job.cluster.spellings) and not any(name in job.own for name in ATTRIBUTES):
        return ()
    found = [Throttle(f"c.{name}", round(amount * UNIT) or 1, None) for name, amount in uses(job).items()]
    of_its_batch = {"i": job.number("JobMaterializeMaxIdle"), "b": job.number("JobMaterializeLimit")}
    counted = {f"{kind}.{job.id.cluster}": most for kind, most in of_its_batch.items() if most >= 1}
    counted |= _parse(job.text(OF_A_DAG))
    return [*found, *(Throttle(name, UNIT, most // 1) for name, most in counted.items())]


@lru_cache(maxsize=256)
def _parse(text: str) -> Mapping[str, float]:
    found = re.findall(r"([^\s,:]+)(?:\s*:\s*(\d*\.?\d+))?", text.lower())
    return {name: amount for name, given in found if (amount := float(given or 1))}
