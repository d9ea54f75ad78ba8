"""A DAG's throttles and retries as rules of a node's job, which a site can keep while the manager is away."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import classads
from gridmanager.attributes import RECIPE
from gridmanager.jobs import limits
from gridmanager.jobs.launch import TRIES
from gridmanager.jobs.terms import MOST_RETRIES
from gridmanager.workflows.graph import DagNode
from gridmanager.workflows.progress import DagProgress
from gridmanager.workflows.settings import Settings

Ad = dict[str, Any]

OWN_RETRIES = "DAGNodeRetriesInJob"
"""True of a node's job that makes the node's retries itself."""
_MAY_VARY = {"Arguments", "Environment"}
_EXIT_POLICY = ("OnExitRemove", "OnExitHold", "JobMaxRetries")


def is_throttled(node: DagNode, progress: DagProgress) -> bool:
    return any(throttles(0, node, progress))


def throttles(id: int, node: DagNode, progress: DagProgress) -> Iterator[str]:
    """The DAG's limits on the node, as words for `limits.OF_A_DAG`."""
    dag = progress.dag
    if node.ordinary and dag.settings.max_jobs:
        yield f"d.{id}:{dag.settings.max_jobs}"
    if node.ordinary and 0 < dag.settings.max_idle < Settings.max_idle:
        yield f"i.d{id}:{dag.settings.max_idle}"
    if node.ordinary and (most := dag.max_jobs.get(node.category)):
        yield f"d.{id}.{list(dag.max_jobs).index(node.category)}:{most}"


def left_to_its_job(
    id: int, node: DagNode, progress: DagProgress, tries: Callable[[int], Sequence[Ad]]
) -> Ad:
    """The attributes by which a node's only job keeps to the DAG's limits, and makes its retries.

    `tries` gives the node's ads for a value of $(RETRY).
    """
    done = progress[node].retries
    (ad,), left = tries(done), min(node.retries - done, MOST_RETRIES)
    attributes: Ad = {limits.OF_A_DAG: words} if (words := ",".join(throttles(id, node, progress))) else {}
    if left < 1 or node.pre or node.post or node.abort or any(name in ad for name in _EXIT_POLICY):
        return attributes
    later = [tries(done + number) for number in range(1, left + 1)]
    varying = {name for ads in later for name in ad | ads[0] if ad.get(name) != ads[0].get(name)}
    varying.discard(RECIPE)  # it only describes the others
    if not _MAY_VARY.issuperset(varying) or any(ads[1:] for ads in later):
        return attributes
    if varying:
        each = [{name: own.get(name, "") for name in varying} for own in (ad, *(ads[0] for ads in later))]
        if "$$(" in (text := json.dumps(each)):
            return attributes
        attributes[TRIES] = classads.to_json(text)
    ends = ["NumJobCompletions > JobMaxRetries", "ExitCode =?= 0"]
    ends += [] if node.unless_exit is None else [f"ExitCode =?= {node.unless_exit}"]
    ends += (
        [f"ExitSignal =?= {-node.unless_exit}"] if (node.unless_exit or 0) < 0 and node.unless_exit else []
    )
    policy = {"JobMaxRetries": left, "OnExitRemove": classads.to_json(classads.parse(" || ".join(ends)))}
    return attributes | policy | {OWN_RETRIES: True}
