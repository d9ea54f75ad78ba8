"""The limits of a job's queues at one site, and the time to ask for within them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from classads import ClassAd
from glidein.plan import Launch
from gridmanager.config.sites import SiteConfig
from gridmanager.jobs.growth import Ceilings
from gridmanager.jobs.job import Job
from gridmanager.sandbox.salvage import may_resume


def ceiling_at(queues: str, config: SiteConfig, ad: ClassAd, facts: Mapping[str, Any]) -> Ceilings:
    """Those of the most generous of these queues, within the site's attributes `Memory` and `MaxRuntime`."""
    names = config.names.queues(queues)
    names = names or (config.queue or facts.get("DefaultQueue", "")).split(",")
    known = {queue["Name"]: queue for queue in facts.get("QueueLimits", ())}

    def most(name: str) -> float:
        of_site = ad.evaluate(name)
        of_queues: float = max(known.get(queue, {}).get(name, math.inf) for queue in names)
        return min(of_queues, of_site) if isinstance(of_site, int | float) and of_site > 0 else of_queues

    return Ceilings(most("Memory"), most("MaxRuntime"))


def time_to_ask(job: Job, launch: Launch, ceiling: Callable[[str], Ceilings]) -> int | None:
    """A job that goes on from its checkpoints takes its time in as many parts as its queue needs.

    Any other with no limit of its own asks for a little more than its allowed_execute_duration.
    """
    seconds: int | None = launch["request"]["seconds"]
    queues = job.text("BatchQueue")
    if "checkpoint" in launch and may_resume(job):
        return seconds and int(min(seconds, ceiling(queues).time))
    if not seconds and not job.parked and (allowed := launch.get("allowed_seconds")):
        return int(min(allowed + allowed // 20 + 60, ceiling(queues).time))
    return seconds
