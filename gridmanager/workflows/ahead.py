"""Queues a DAG's nodes before their turn, so that a site can run them while the manager is away.

Such a node's jobs have a `dependency` on its parents' jobs, and go ahead as any such jobs do. They are
submitted under the token of the node's next step, so at its turn the DAG finds them. `DagProgress` knows
nothing of this, and decides the DAG's outcome as always.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping

from gridmanager.jobs.dependency import NEVER_MET
from gridmanager.jobs.events import Remove
from gridmanager.jobs.job import LIVE, Job, JobId, State
from gridmanager.places import SENDING
from gridmanager.queue.queue import Queue
from gridmanager.workflows import endings
from gridmanager.workflows.graph import DagNode, NodeKind
from gridmanager.workflows.progress import DagProgress, NodeState

MOST_NODES = 2000
"""Of one DAG, that are queued before their turn."""
_SCRIPTS = "their nodes have scripts that run here"


class NodesAhead:
    def __init__(self, progress: DagProgress, queue: Queue) -> None:
        self.clusters: dict[DagNode, int] = {}
        """Those of the nodes that have been queued, and whose turn has not come."""
        self.reasons: dict[DagNode, str] = {}
        """Why a node that has been looked at waits for the manager."""
        self._unusual: dict[DagNode, str] = {}
        self._nodes: dict[int, DagNode] = {}
        self._why_off = "their DAG has no job at a site that keeps a backlog"
        self._progress, self._queue = progress, queue
        self._frontier: deque[DagNode] = deque()

    @property
    def is_on(self) -> bool:
        return not self._why_off

    def begin(self, allowed: bool) -> None:
        """A job of the DAG has gone to a site that keeps a backlog."""
        progress = self._progress
        self._why_off = "" if allowed else "a site cannot keep their DAG's limits on nodes with several jobs"
        if any(node.abort for node in progress.dag.nodes):
            self._why_off = "their DAG has ABORT-DAG-ON"
        self._frontier += (node for node in progress.dag.nodes if progress[node].state is NodeState.READY)
        for node in (*progress.active, *self.clusters):
            self.follow(node)

    def recover(self, cluster_of: Callable[[DagNode], int | None]) -> None:
        """Find those that were queued before a restart. Each is ready, or is a child of one that has jobs."""
        progress, seen = self._progress, set[DagNode]()
        waiting = [node for node in progress.dag.nodes if progress[node].state is NodeState.READY]
        waiting += (child for node in progress.active for child in _children(node))
        while waiting:
            if (node := waiting.pop()) not in seen and not progress[node].active:
                seen.add(node)
                if cluster := cluster_of(node):
                    self.add(node, cluster)
                    waiting += _children(node)

    def add(self, node: DagNode, cluster: int) -> None:
        self.clusters[node], self._nodes[cluster] = cluster, node
        self.notice(cluster)

    def pop(self, node: DagNode) -> int:
        """Its cluster, if it was queued ahead, which it no longer is."""
        self._unusual.pop(node, None)
        self._nodes.pop(cluster := self.clusters.pop(node, 0), None)
        return cluster

    def notice(self, cluster: int) -> None:
        """Some job of this cluster has changed."""
        if (node := self._nodes.get(cluster)) is None:
            return
        states = self._queue.counters.clusters.get(cluster, Counter())
        first = None if states else self._queue.get(JobId(cluster, 0))
        self._unusual.pop(node, None)
        if states[State.RUNNING]:
            self._unusual[node] = "running"
        elif states and states.total() == states[State.HELD] + states[State.HOLDING]:
            self._unusual[node] = "held"
        elif (first and first.state is State.REMOVED) or set(+states) == {State.REMOVING}:
            self._unusual[node] = "removed"

    @property
    def activities(self) -> Mapping[DagNode, str]:
        """Those of the nodes whose jobs do not simply wait: they are running, held or removed."""
        return self._unusual

    async def remove(self, concerns: Callable[[DagNode], bool], why: str) -> None:
        nodes = [node for node in self.clusters if concerns(node)]
        await endings.act(self._queue, [self.clusters[node] for node in nodes], LIVE, Remove(why))
        for node in nodes:
            self._drop(node)

    def forget_void(self, node: DagNode) -> None:
        """If the node is tried again, those that were removed with its last try can go ahead anew."""
        waiting = [node] if self._progress[node].retries and self.clusters else []
        while waiting:
            for child in _children(waiting.pop()):
                if (cluster := self.clusters.get(child)) and is_void(self._queue.get(JobId(cluster, 0))):
                    self._drop(child)
                    waiting.append(child)

    def follow(self, node: DagNode) -> None:
        """Look at its children again, as it has been queued or has ended."""
        if self.is_on:
            self._frontier += _children(node)

    def take(self, jobs_of: Callable[[DagNode], int | None], most: int) -> dict[DagNode, list[int]]:
        """The next nodes to queue, each with its parents' clusters. `jobs_of` gives an active node's."""
        taken: dict[DagNode, list[int]] = {}
        while self.is_on and self._frontier and len(taken) < min(most, MOST_NODES - len(self.clusters)):
            node = self._frontier.popleft()
            if self._progress[node].state not in (NodeState.WAITING, NodeState.READY) or node in self.reasons:
                continue
            if why := _own_reason(node):
                self.reasons[node] = why
            elif node not in self.clusters and (parents := self._parents(node, jobs_of)) is not None:
                taken[node] = parents
        return taken

    def unqueued(self, is_busy: bool) -> Counter[str]:
        """Why nodes and their scripts wait for the manager. While the DAG `is_busy`, more may go ahead."""
        found, full = Counter[str](), len(self.clusters) >= MOST_NODES
        rest = f"a DAG queues {MOST_NODES:,} nodes ahead" if full else "they follow a node that needs it"
        for node in self._progress.dag.nodes:
            state = self._progress[node].state
            if state in (NodeState.WAITING, NodeState.READY) and node not in self.clusters:
                found[self.reasons.get(node) or (SENDING if is_busy else self._why_off or rest)] += 1
            elif state in (NodeState.WAITING, NodeState.READY, NodeState.SUBMITTED) and node.post:
                found[_SCRIPTS] += 1
        return found

    def _drop(self, node: DagNode) -> None:
        self.pop(node)
        self._progress.pass_over(node)

    def _parents(self, node: DagNode, jobs_of: Callable[[DagNode], int | None]) -> list[int] | None:
        clusters = []
        for link in node.above:
            for parent in reversed(link.parents):
                if self._progress[parent].state is NodeState.DONE:
                    continue
                cluster = self.clusters.get(parent) or jobs_of(parent)
                is_lenient = link.weak or endings.tolerated(parent, self._progress.dag.settings, 100)
                if not cluster or parent.post or is_lenient or parent.kind is not NodeKind.JOB:
                    return None
                clusters.append(cluster)
        return sorted(set(clusters))


def _children(node: DagNode) -> Iterator[DagNode]:
    return (child for link in node.below for child in link.children)


def _own_reason(node: DagNode) -> str:
    reasons = {
        "their nodes are no ordinary jobs": node.kind is not NodeKind.JOB or node.noop,
        _SCRIPTS: node.pre or node.hold,
        "their nodes are save points": node.save_point,
    }
    return next((why for why, holds in reasons.items() if holds), "")


def is_void(first: Job | None) -> bool:
    """Whether these jobs were queued ahead, and then removed because a parent's did not succeed."""
    if not (first and first.state is State.REMOVED and first.flag("DAGWentAhead")):
        return False
    return first.text("RemoveReason").startswith(NEVER_MET)
