"""Which of a DAG's writers a node comes after."""

from __future__ import annotations

from gridmanager.sandbox.written import ANYONE
from gridmanager.workflows.graph import DagNode, NodeKind


class Precedence:
    def __init__(self, node: DagNode) -> None:
        self._node = node
        self._writers = {ANYONE, node.name}
        self._unvisited = [node]

    def __call__(self, name: str) -> bool:
        """It climbs only as far as it must, since a writer is mostly a parent."""
        while name not in self._writers and self._unvisited:
            for parent in self._unvisited.pop().parents():
                if parent.name not in self._writers:
                    self._writers.add(parent.name)
                    self._unvisited.append(parent)
        return name in self._writers or self._node.kind is NodeKind.FINAL
