"""One step of a running DAG's node: its jobs, or one of its scripts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gridmanager.jobs.job import Job
from gridmanager.workflows.graph import DagNode, NodeKind, Script


@dataclass(eq=False)
class NodeStep:
    node: DagNode
    kind: str
    """JOB, or the script's: PRE, POST or HOLD."""
    script: Script | None
    token: str
    cluster: int = 0
    size: int = 0
    idle: int = 0
    activity: str = "idle"
    """Running if any of its jobs is, else idle if any is, else held."""
    stuck: Job | None = None
    troubled: bool = True
    """One of its jobs may have failed since the failures were last counted."""
    removed: bool = False
    parents: Sequence[int] | None = None
    """The clusters that it is to wait for, if it is queued before its turn."""

    @property
    def is_subdag(self) -> bool:
        return self.kind == "JOB" and self.node.kind is NodeKind.SUBDAG
