"""Finds the files that a DAG's nodes will read, so that its snapshot can hold them. It blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from gahp.projects import is_project
from gridmanager.errors import UserError
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.sandbox.snapshots import names_sources, sources_of
from gridmanager.submit import projects
from gridmanager.workflows.graph import DagNode, NodeKind
from gridmanager.workflows.plan import DagPlan
from gridmanager.workflows.progress import DagProgress
from gridmanager.workflows.steps import Steps

MANY = 200
"""So many nodes of one description are read as one, if their variables play no part in their files."""
_ANY_VALUE = "1928374"
_DEEPEST = 20


def survey(plan: DagPlan, locate: Callable[[str], str] = str, depth: int = 0) -> set[str]:
    """The submit files, what they include, and the programs and inputs; also those of sub-DAGs.

    A description that cannot be read yet, or that runs a command, gives as much as was found by then.
    """
    found: set[str] = set()
    steps = Steps(0, plan, DagProgress(plan.dag), Path())

    def reading(path: str) -> str:
        found.add(path)
        return locate(path)

    alike: defaultdict[object, list[DagNode]] = defaultdict(list)
    for node in (node for node in plan.dag.nodes if not node.noop):
        if node.kind is not NodeKind.SUBDAG:
            names = tuple((variable.name, variable.append) for variable in node.variables)
            alike[node.description, node.directory, node.kind, names].append(node)
        elif depth < _DEEPEST and os.path.normpath(steps.subdag(node).path) != os.path.normpath(
            plan.request.path
        ):
            with contextlib.suppress(UserError):
                found |= survey(DagPlan.read(steps.subdag(node), reading), locate, depth + 1)
    for nodes in alike.values():
        for node in nodes[:1] if len(nodes) >= MANY and _is_uniform(steps, nodes[0], locate) else nodes:
            with contextlib.suppress(UserError):
                found.update(_sources(steps.preview(node, reading)))
    return found


def project_notes(sources: Iterable[str]) -> list[str]:
    """What the nodes' projects hold, if they are there yet. Raises Invalid if one cannot be sent."""
    folders = sorted(os.path.normpath(source) for source in sources if is_project(source))
    return [projects.examine(folder)[1] for folder in folders if os.path.exists(folder)][
        : projects.MOST_NOTES
    ]


def _is_uniform(steps: Steps, node: DagNode, locate: Callable[[str], str]) -> bool:
    """Whether it names the same files when it is given another name and other values."""
    variables = [variable._replace(value=_ANY_VALUE) for variable in node.variables]
    other = dataclasses.replace(node, name=_ANY_VALUE, variables=variables)
    try:
        return _files(steps, node, locate) == _files(steps, other, locate)
    except UserError:
        return False


def _files(steps: Steps, node: DagNode, locate: Callable[[str], str]) -> list[str]:
    texts = []

    def reading(path: str) -> str:
        texts.append(path)
        return locate(path)

    return _sources(steps.preview(node, reading)) + texts


def _sources(ads: Iterable[dict[str, object]]) -> list[str]:
    sources: list[str] = []
    cluster: Cluster | None = None
    for ad in ads:
        if cluster is None or names_sources(ad):
            cluster = cluster or Cluster(0, ad)
            sources += sources_of(Job(JobId(0, 0), cluster, State.IDLE, ad))
    return sources
