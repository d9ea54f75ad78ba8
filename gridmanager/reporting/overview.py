"""The queue in a few lines: its batches, and what they are waiting for."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec

from gridmanager.intake.callers import Caller
from gridmanager.jobs.dependency import ATTRIBUTE as DEPENDENCY
from gridmanager.jobs.dependency import WAITING
from gridmanager.jobs.job import FINISHED, State
from gridmanager.manager import Manager
from gridmanager.queue.selection import Selection
from gridmanager.queue.store import Tally
from gridmanager.reporting import output
from gridmanager.reporting.why import obstacle

_MOST_KEPT = 10
_MOST_WAITING = 5


def counts(manager: Manager, tally: Tally) -> Counter[State]:
    finished = Counter({state: getattr(tally, state.value) for state in FINISHED})
    return finished + manager.queue.counters.clusters.get(tally.cluster, Counter())


def batch(manager: Manager, tally: Tally) -> dict[str, Any]:
    size, states = manager.places.breakdown(tally.cluster) or (tally.size, counts(manager, tally))
    return {
        "cluster": tally.cluster,
        "name": tally.name,
        "submitted": tally.submitted,
        "size": size,
        "counts": states,
    }


def notes(manager: Manager, clusters: Collection[int] = (), caller: Caller | None = None) -> list[str]:
    """What is keeping jobs from moving: those of these clusters, or all of the caller's."""
    if caller and caller.remote:
        return _obstacles(manager, clusters, caller)
    queue = manager.queue
    found = [f"{queue.failure}; work goes on when that is mended"] if queue.failure else []
    found += (note for source in (manager.credential_monitor.notes, *manager.notes) for note in source())
    for driver in manager.sites:
        if (why := driver.condition[1]) and (queue.placed[driver.name] or queue.counters.total[State.IDLE]):
            found.append(f"{driver.name}: {driver.condition[0]}: {why}")
    found += _obstacles(manager, clusters, Caller.operator())
    if queue.counters.total[State.IDLE]:
        found += manager.pool.notes()
    return list(dict.fromkeys(found))[:20]


def kept(manager: Manager, chosen: Selection) -> list[dict[str, Any]]:
    """For each batch that has outputs kept at sites: which jobs, what, and the command that fetches it."""
    found = []
    for cluster, group in itertools.groupby(manager.kept.among(chosen).items(), lambda item: item[0].cluster):
        jobs = dict(group)
        what = output.kept(msgspec.to_builtins([record for theirs in jobs.values() for record in theirs]))
        command = f"grid fetch {cluster if len(jobs) > 1 else min(jobs)}"
        found.append(
            {"batch": cluster, "jobs": output.some_jobs(list(jobs)), "what": what, "command": command}
        )
    return found


def kept_notes(manager: Manager, chosen: Selection) -> list[str]:
    """The same in words, for the latest batches."""
    found = ["{jobs}: {what}; `{command}` brings them home".format(**row) for row in kept(manager, chosen)]
    more = len(found) - _MOST_KEPT
    return [f"{more:,} older batches have outputs kept at sites"] * (more > 0) + found[-_MOST_KEPT:]


def _obstacles(manager: Manager, clusters: Collection[int], caller: Caller) -> list[str]:
    queue, blocked = manager.queue, dict[int, str]()
    latest = list(itertools.islice(reversed(queue.counters.autoclusters), 20))
    for autocluster in () if queue.failure else latest:
        job = queue.first_in_line(autocluster)
        if not job or not caller.owns(job):
            continue
        if clusters and job.id.cluster not in clusters and job.number("DAGManJobId") not in clusters:
            continue
        if job.id.cluster not in blocked and (text := obstacle(manager, job)):
            blocked[job.id.cluster] = text
    waiting = (id for id in queue.counters.waiting if not clusters or id in clusters)
    for cluster in itertools.islice(waiting, 0 if queue.failure else _MOST_WAITING):
        job = next(manager.dependencies.ancestors.jobs(cluster, [State.IDLE], 1), None)
        if job and job.flag(WAITING) and caller.owns(job):
            blocked.setdefault(cluster, f"{cluster} waits for {job.text(DEPENDENCY)[:200]}")
    return list(blocked.values())
