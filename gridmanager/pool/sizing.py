"""How large a glide-in is, where its user has not said."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from glidein.starter import Needs
from gridmanager.pool.registry import Spec
from gridmanager.sites.ceilings import of_queues
from gridmanager.sites.driver import Driver

USUAL_CPUS = 8
HOUR = 3600
USUAL_CORE_MEMORY = 1024
"""MiB. For jobs that need no more than this for each core, a glide-in has the site's usual memory."""


class Demand(NamedTuple):
    """What one kind of waiting job asks of a site."""

    autocluster: int
    cores: int
    """That such jobs could keep busy."""
    needs: Needs
    spec: Spec
    """The largest glide-in that would be started for them."""


def completed(spec: Spec, driver: Driver, run_time: float = 0) -> Spec:
    """With its blanks filled for this site. For half an hour or more, it can start jobs of `run_time`."""
    cpus = spec.cpus or min(driver.facts.get("Cpus", 1), USUAL_CPUS)
    hours = math.ceil(run_time / HOUR + 0.5)
    longest = of_queues(spec.queue or "", driver).time
    return replace(spec, cpus=cpus, seconds=spec.seconds or int(min(hours * HOUR, longest)))


def sized(given: Spec, demand: Sequence[Demand], lacking: int, node_memory: int | None) -> Spec:
    """One in which each of these jobs fits, with no more cores than are `lacking`, or have their memory."""
    spec = max((each.spec for each in demand), key=lambda spec: spec.seconds or 0)
    assert spec.cpus
    per_core = max(each.needs.memory / each.needs.cpus for each in demand)
    cpus = spec.cpus
    if not given.cpus:
        memory = given.memory_mb or node_memory
        usable = int(memory / per_core) if memory and per_core else cpus
        cpus = max(min(cpus, usable, math.ceil(lacking / spec.nodes)), *(each.needs.cpus for each in demand))
    if not given.memory_mb and per_core > USUAL_CORE_MEMORY and node_memory:
        spec = replace(spec, memory_mb=min(math.ceil(cpus * per_core), node_memory))
    return replace(spec, cpus=cpus)
