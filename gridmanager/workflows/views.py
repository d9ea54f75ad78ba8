"""A DAG's progress in JSON form, for the API and for the ad of its own job."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from gridmanager.errors import listed
from gridmanager.jobs.job import ACTIVE, Job, State
from gridmanager.reporting.output import GROUP_OF, grouped
from gridmanager.workflows.graph import DagNode, NodeKind
from gridmanager.workflows.progress import DagProgress, NodeState

if TYPE_CHECKING:
    from gridmanager.workflows.plan import DagPlan

Json = dict[str, Any]

MOST_NAMED = 10
"""How many parents, or failed nodes, a message names."""
MOST_LISTED = 100

_HTCONDOR_NAMES = {
    NodeState.WAITING: "Unready",
    NodeState.PRE: "Prerun",
    NodeState.READY: "Ready",
    NodeState.SUBMITTED: "Queued",
    NodeState.POST: "Postrun",
    NodeState.DONE: "Done",
    NodeState.FAILED: "Failed",
    NodeState.FUTILE: "Futile",
}
_ENDED = {NodeState.DONE: "done", NodeState.FAILED: "failed", NodeState.FUTILE: "removed"}


class DagView(NamedTuple):
    """A DAG's state. For a running DAG, it is valid only until the caller next awaits."""

    job: Job
    plan: DagPlan
    progress: DagProgress
    steps: dict[DagNode, tuple[int, str, str]]
    """For each node that has jobs now: their cluster; idle, running, held or removed; any hold's reason."""

    def node(self, node: DagNode) -> Json:
        record = self.progress[node]
        cluster, activity, held = self.steps.get(node, (record.cluster, "", ""))
        return {
            "name": node.name,
            "kind": node.kind,
            "state": record.state,
            "activity": activity,
            "group": self._group(record.state, activity),
            "cluster": cluster or None,
            "retries": record.retries,
            "reason": held or record.reason,
            "stderr": record.stderr,
            "waits_for": [parent.name for parent in self.progress.obstacles(node, MOST_NAMED)],
        }

    def _group(self, state: NodeState, activity: str) -> str:
        """The column of `grid q` that counts it, as by `as_batch`. One that cannot run is as if removed."""
        if state in _ENDED:
            return _ENDED[state]
        if activity in ("running", "held", "removed"):
            return activity
        own = GROUP_OF[self.job.state]
        return own if own == "held" else "idle" if self.job.state in ACTIVE | {State.IDLE} else "removed"

    def whole(self) -> Json:
        progress, nodes = self.progress, self.plan.dag.nodes
        failed = (node for node in nodes if progress[node].state is NodeState.FAILED)
        held = (node for node, (_, activity, _) in self.steps.items() if activity == "held")
        return brief(self.job) | {
            "resumed_from": self.plan.resumed_from,
            "rescue_file": progress.summary.rescue_file or None,
            "warnings": progress.summary.warnings,
            "failed": [self.node(node) for node in itertools.islice(failed, MOST_LISTED)],
            "held": [self.node(node) for node in itertools.islice(held, MOST_LISTED)],
            "counts": {state: progress.counts[state] for state in NodeState},
        }


def brief(job: Job) -> Json:
    """A summary from the ad of the DAG's own job, whose counts may be a second old."""
    reasons = {"held": "HoldReason", "holding": "HoldReason", "removed": "RemoveReason"}
    return {
        "id": job.id.cluster,
        "name": job.cluster.name,
        "file": job.text("DAGFile"),
        "directory": job.text("Iwd"),
        "part_of": int(job.number("DAGManJobId")) or None,
        "submitted": int(job.number("QDate")),
        "state": job.state.value,
        "group": GROUP_OF[job.state],
        "groups": grouped(as_batch(job)[1]),
        "reason": job.text(reasons.get(job.state.value, "ExitReason")),
        "rescue_file": job.text("DAG_RescueFile") or None,
        "counts": {state: int(job.number(f"DAG_Nodes{name}")) for state, name in _HTCONDOR_NAMES.items()},
    }


def as_batch(job: Job) -> tuple[int, Counter[State]]:
    """The number of a DAG's nodes, and their states as if each were a job. Futile ones have none."""
    total, done, failed, futile, running, held, removed = (
        int(job.number(f"DAG_Nodes{name}"))
        for name in ("Total", "Done", "Failed", "Futile", "Running", "Held", "Removed")
    )
    counts = Counter({State.COMPLETED: done, State.FAILED: failed, State.RUNNING: running, State.HELD: held})
    counts[State.REMOVED] = removed
    if job.state in (State.HOLDING, State.HELD, State.REMOVING, State.REMOVED):
        counts[job.state] += total - futile - counts.total()
    elif job.state not in (State.COMPLETED, State.FAILED):
        counts[State.IDLE] = total - futile - counts.total()
    return total, +counts


def attributes(progress: DagProgress, activities: Counter[str]) -> Json:
    """HTCondor's attributes of a DAG's job, and then some of ours."""
    return {
        **{f"DAG_Nodes{name}": progress.counts[state] for state, name in _HTCONDOR_NAMES.items()},
        "DAG_NodesTotal": progress.counts.total(),
        "DAG_Status": int(progress.status),
        "DAG_NodesRunning": activities["running"],
        "DAG_NodesHeld": activities["held"],
        "DAG_NodesRemoved": activities["removed"],
        "DAG_RescueFile": progress.summary.rescue_file,
        "ExitReason": _reason(progress) if progress.summary.exit_code else "",
    }


def _reason(progress: DagProgress) -> str:
    if progress.summary.stopped:
        return progress.summary.stopped
    counted = (node for node in progress.dag.nodes if node.kind is not NodeKind.SERVICE)
    names = [node.name for node in counted if progress[node].state is NodeState.FAILED]
    return f"node{'s' * (len(names) > 1)} {listed(names, MOST_NAMED)} failed"
