"""`grid why` for a DAG, and for a node whether or not it has a job yet."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator

from gridmanager.api.why import most_troubled
from gridmanager.errors import UserError
from gridmanager.intake.callers import Caller
from gridmanager.jobs.job import FINISHED, Job, State
from gridmanager.manager import Manager
from gridmanager.reporting.why import Finding, Kind, explain
from gridmanager.reporting.why.endings import of_ending
from gridmanager.workflows.graph import DagNode, NodeKind
from gridmanager.workflows.progress import NodeState
from gridmanager.workflows.views import MOST_NAMED, DagView

_MOST_TOLD = 3
"""How many nodes are explained of each kind: held, failed and at work."""
_SCRIPTS = {NodeState.PRE: "PRE", NodeState.POST: "POST"}


def of_dag(manager: Manager, view: DagView) -> tuple[Job, list[Finding]]:
    job, progress = view.job, view.progress
    counts = ", ".join(f"{progress.counts[state]:,} {state}" for state in NodeState if progress.counts[state])
    found = [Finding(f"Its nodes: {counts or 'none'}.")]
    if job.state in (State.HELD, State.HOLDING, State.REMOVING, State.REMOVED):
        found += explain(manager, job, Caller.operator())
    held = (node for node, (_, activity, _) in view.steps.items() if activity == "held")
    failed = (node for node in view.plan.dag.nodes if progress[node].state is NodeState.FAILED)
    at_work = (node for node, (_, activity, _) in view.steps.items() if activity != "held")
    for nodes in (held, failed, at_work):
        for node in itertools.islice(nodes, _MOST_TOLD):
            first, *rest = of_node(manager, view, node.name)[1]
            found += [first, *(one._replace(text=f"{node.name}: {one.text}") for one in rest)]
    if job.state is State.FAILED:
        found += explain(manager, job, Caller.operator())
    elif job.state not in FINISHED and not view.steps:
        found.append(
            Finding("None of its nodes has a job just now.", Kind.LOOK.words("dag", "status", job.id.cluster))
        )
    return job, found


def of_node(manager: Manager, view: DagView, name: str) -> tuple[Job, list[Finding]]:
    dag, id = view.plan.dag, view.job.id.cluster
    if (node := dag.named.get(name)) is None:
        close = difflib.get_close_matches(name[:200], list(itertools.islice(dag.named, 2000)), 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise UserError(f"DAG {id} has no node {name[:80]!r}{hint}")
    record = view.progress[node]
    cluster = view.steps.get(node, (record.telling,))[0]
    job = most_troubled(manager.queue, cluster) if cluster else None
    if node in view.steps and job:
        what = f"runs its {_SCRIPTS[record.state]} script as" if record.state in _SCRIPTS else "has the job"
        own = explain(manager, job, Caller.operator())
        if node.kind is NodeKind.SUBDAG and record.state is NodeState.SUBMITTED:
            own = [Finding("It is a DAG of its own.", Kind.WHY.words(cluster))]
        return job, [Finding(f"Node {name} {what} {job.id}, which is {job.state}."), *own]
    if record.state is NodeState.FAILED:
        said = [Finding(f"Node {name} failed: {record.reason}")]
        said += (Finding(f"  | {line}") for line in record.stderr.splitlines())
        if job and node.kind is NodeKind.SUBDAG and not job.text("DAGScript"):
            said[0] = said[0]._replace(advice=Kind.WHY.words(cluster))
        else:
            ending = of_ending(manager, job or view.job) if (job or view.job).state in FINISHED else said[0]
            said[0] = ending._replace(text=said[0].text)
        return job or view.job, said
    if record.state is NodeState.DONE:
        return job or view.job, [Finding(f"Node {name} is done.")]
    return view.job, list(_not_begun(manager, view, node))


def _not_begun(manager: Manager, view: DagView, node: DagNode) -> Iterator[Finding]:
    progress, id, record = view.progress, view.job.id.cluster, view.progress[node]
    if parents := progress.obstacles(node, MOST_NAMED):
        futile, cause = record.state is NodeState.FUTILE, parents[0]
        # Follow the first of them up to the node at which something is happening, or went wrong.
        while above := progress.obstacles(cause, 1):
            cause = above[0]
        names = ", ".join(f"{parent.name} ({progress[parent].state})" for parent in parents)
        verb = "will not run, because of" if futile else "waits for"
        text = f"Node {node.name} {verb} its parent{'s' * (len(parents) > 1)} {names}."
        yield Finding(text, Kind.WHY.words(id, cause.name))
    elif view.job.state in FINISHED or progress.is_stopped(node):
        yield Finding(f"Node {node.name} does not run, as its DAG has stopped.", Kind.WHY.words(id))
    elif view.job.state in (State.HELD, State.HOLDING):
        yield Finding(f"Node {node.name} waits, as its DAG is held.", Kind.RELEASE.on_batch(id))
    elif (left := record.not_before - manager.queue.clock()) > 0:
        yield Finding(f"Node {node.name} goes on after a pause, in {left:,.0f} s.", Kind.WAIT.words(id))
    elif record.state is NodeState.WAITING:
        yield Finding(f"Node {node.name} waits for the rest of its DAG.", Kind.WHY.words(id))
    else:
        limits = " and ".join(_limits(view, node))
        text = f"Node {node.name} waits for its turn" + f", under {limits}" * bool(limits)
        yield Finding(f"{text}.", Kind.WAIT.words(id))


def _limits(view: DagView, node: DagNode) -> Iterator[str]:
    dag, state = view.plan.dag, view.progress[node].state
    for name in [f"max_{_SCRIPTS[state].lower()}"] if state in _SCRIPTS else ["max_jobs", "max_idle"]:
        if 0 < (most := getattr(dag.settings, name)) <= len(dag.nodes):
            yield f"the DAG's {name} of {most:,}"
    if state is NodeState.READY and (most := dag.max_jobs.get(node.category, 0)):
        yield f"the MAXJOBS of {most:,} for its category {node.category}"
