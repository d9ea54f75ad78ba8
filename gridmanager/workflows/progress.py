"""How far a DAG has got, and what it does next. DAGMan's rules for nodes are here, with no I/O.

A node goes through up to three steps: its PRE script, its jobs and its POST script. `take` gives out the
steps that may begin, and `ended` hears how each went. Only the records in `changed` need storing, because
all else follows from them and from the graph.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import NamedTuple

from gridmanager.workflows.graph import DagGraph, DagNode, Dependency, NodeKind, Script


class NodeState(StrEnum):
    WAITING = "waiting"
    """It waits for a parent."""
    PRE = "pre"
    READY = "ready"
    """A limit, or a hold, keeps its jobs from being submitted."""
    SUBMITTED = "submitted"
    POST = "post"
    DONE = "done"
    FAILED = "failed"
    FUTILE = "futile"
    """It will not run, because a node above it failed."""


class DagStatus(IntEnum):
    """DAGMan's values of DAG_Status."""

    OK = 0
    NODE_FAILED = 2
    ABORTED = 3
    REMOVED = 4


NOT_SUBMITTED, JOB_REMOVED, JOB_SKIPPED = -1001, -1002, -1004
"""DAGMan's values of $RETURN where no job gave one."""

_STEPS = (NodeState.PRE, NodeState.READY, NodeState.POST)
_SCRIPT_NAMES = {NodeState.PRE: "its PRE script", NodeState.POST: "its POST script"}


@dataclass(slots=True)
class NodeRecord:
    state: NodeState = NodeState.WAITING
    active: bool = False
    """Its present step has been given out."""
    steps: int = 0
    """How many have been given out. With the DAG and the node, it names the present one."""
    retries: int = 0
    not_before: float = 0
    pre_result: int = -1
    job_result: int = 0
    cluster: int = 0
    """The cluster of its latest jobs, once they have ended."""
    exit_codes: list[int | None] | None = None
    reason: str = ""
    stderr: str = ""
    failed_script: int = 0
    """The cluster of the script that made it fail, unless its jobs had failed before that."""

    @property
    def telling(self) -> int:
        """The cluster that says most of how it ended."""
        return (self.state is NodeState.FAILED and self.failed_script) or self.cluster


class StepOutcome(NamedTuple):
    code: int
    """0 for success. A signal is negative."""
    reason: str = ""
    stderr: str = ""
    cluster: int = 0
    exit_codes: list[int | None] | None = None
    warning: str = ""
    retries: int = 0
    """Those of the node's retries that its job has made."""


@dataclass
class Summary:
    """What is stored of the DAG as a whole."""

    stopped: str = ""
    """Why it gives out no more steps, other than the FINAL node's."""
    status: int = DagStatus.OK
    """The DAG_Status with which it was stopped."""
    stop_code: int = 1
    rescue_file: str = ""
    exit_code: int | None = None
    """Set when all is over."""
    warnings: list[str] = field(default_factory=list)


_Heap = list[tuple[int, int, DagNode]]


class DagProgress:
    def __init__(
        self, dag: DagGraph, stored: Mapping[int, NodeRecord] | None = None, summary: Summary | None = None
    ) -> None:
        self.dag = dag
        self.summary = summary or Summary()
        self.records = [
            (stored and stored.get(node.index))
            or NodeRecord(NodeState.DONE if node.done else NodeState.WAITING)
            for node in dag.nodes
        ]
        self.counts = Counter(self[node].state for node in dag.nodes if node.kind is not NodeKind.SERVICE)
        """SERVICE nodes are left out, as in DAGMan."""
        self.changed: set[DagNode] = set()
        self.active: dict[DagNode, None] = {}
        self.save_points: list[DagNode] = []
        """Nodes that are about to start. No step is given out until this has been emptied."""
        self._waits = [len(node.above) for node in dag.nodes]
        self._unmet = {link: len(link.parents) for link in dag.links}
        self._searched: dict[Dependency, tuple[tuple[bool, int], list[DagNode]]] = {}
        self._broken: set[Dependency] = set()
        self._heaps: dict[NodeState, _Heap] = {state: [] for state in _STEPS}
        self._unlimited: list[DagNode] = []
        self._over_limit: defaultdict[str, _Heap] = defaultdict(list)
        self._deferred: list[tuple[float, int, DagNode]] = []
        self._running: Counter[NodeState] = Counter()
        self._categories: Counter[str] = Counter()
        self._turns = itertools.count()
        for node, state in [(node, self[node].state) for node in dag.nodes]:
            if self[node].active:
                self._occupy(node, 1)
            elif state in _STEPS:
                self._enqueue(node)
            elif state is not NodeState.WAITING:
                self._tell_children(node)
            elif not node.above and node.kind is not NodeKind.FINAL:
                self._start(node)
        self.changed.clear()

    def __getitem__(self, node: DagNode) -> NodeRecord:
        return self.records[node.index]

    @property
    def status(self) -> int:
        if self.summary.stopped:
            return self.summary.status
        return DagStatus.NODE_FAILED if self.counts[NodeState.FAILED] else DagStatus.OK

    @property
    def next_time(self) -> float | None:
        """When a deferred script is due."""
        return self._deferred[0][0] if self._deferred else None

    @property
    def at_rest(self) -> bool:
        """Nothing is under way or to come, but for SERVICE nodes and a FINAL node that has not started."""
        if any(node.kind is not NodeKind.SERVICE for node in self.active):
            return False
        if self.summary.stopped:
            return not (self.dag.final and self[self.dag.final].state in _STEPS)
        return not any(self.counts[state] for state in _STEPS)

    @property
    def exit_code(self) -> int:
        """The DAG's exit code if it ended now. Once a FINAL node has started, that alone decides."""
        if (final := self.dag.final) and self[final].state is not NodeState.WAITING:
            return int(self[final].state is not NodeState.DONE)
        return self.summary.stop_code if self.summary.stopped else int(self.counts[NodeState.FAILED] > 0)

    def script(self, node: DagNode) -> Script | None:
        """The script of the node's present step, or None if that step is its jobs."""
        state = self[node].state
        return node.pre if state is NodeState.PRE else node.post if state is NodeState.POST else None

    def obstacles(self, node: DagNode, most: int) -> list[DagNode]:
        """The first few parents that a node waits for or, if it is futile, that are to blame."""
        futile = self[node].state is NodeState.FUTILE
        if not futile and self[node].state is not NodeState.WAITING:
            return []
        links = (link for link in node.above if (link in self._broken if futile else self._unmet[link]))
        parents = (parent for link in links for parent in self._obstacles(link, most))
        return list(dict.fromkeys(itertools.islice(parents, most)))

    def is_stopped(self, node: DagNode) -> bool:
        return bool(self.summary.stopped) and node.kind is not NodeKind.FINAL

    def take(self, now: float, idle: int, most: int) -> list[DagNode]:
        """The nodes whose next step is to begin. `idle` of the DAG's jobs are waiting to run."""
        while self._deferred and self._deferred[0][0] <= now:
            self._enqueue(heapq.heappop(self._deferred)[-1], due=True)
        taken: list[DagNode] = []
        for _ in range(most):
            if self.save_points or (node := self._next(idle)) is None:
                break
            record = self[node]
            if record.state is NodeState.READY:
                self._set_state(node, NodeState.SUBMITTED)
            record.active, record.steps, record.not_before = True, record.steps + 1, 0
            self._occupy(node, 1)
            self.changed.add(node)
            if record.state is NodeState.SUBMITTED and node.noop:
                self.ended(node, StepOutcome(0, exit_codes=[0]), now)
            else:
                idle += record.state is NodeState.SUBMITTED
                taken.append(node)
        return taken

    def pass_over(self, node: DagNode) -> None:
        """Give the node's present or next step another number."""
        self[node].steps += 1
        self.changed.add(node)

    def has_more(self, idle: int) -> bool:
        """Whether `take` may have anything to do without waiting."""
        return bool(self._unlimited or self.save_points or self._open_heap(idle))

    def ended(self, node: DagNode, ending: StepOutcome, now: float) -> None:
        record, code, script = self[node], ending.code, self.script(node)
        step, record.active = record.state, False
        self._occupy(node, -1)
        self.changed.add(node)
        if script and script.defer and code == script.defer[0]:
            record.not_before = now + script.defer[1]
            return self._enqueue(node)
        if step is NodeState.PRE and code == node.pre_skip:
            code, step = 0, NodeState.POST
        if code:
            said = f"{_SCRIPT_NAMES[step]} {ending.reason}" if script else ending.reason
            earlier = step is NodeState.POST and record.job_result
            record.reason = f"{record.reason}, and {said}" if earlier else said
            record.stderr = ending.stderr or (record.stderr if earlier else "")
            record.failed_script = ending.cluster if script and not earlier else 0
        if step is NodeState.PRE:
            record.pre_result = code
        elif step is NodeState.SUBMITTED:
            record.retries = min(record.retries + ending.retries, node.retries)
            record.job_result, record.cluster, record.exit_codes = code, ending.cluster, ending.exit_codes
        if node.abort and code == node.abort[0] and not (step is NodeState.SUBMITTED and node.post):
            exit_code = code & 0xFF if node.abort[1] is None else node.abort[1]
            status = DagStatus.OK if node.abort[1] == 0 else DagStatus.ABORTED
            self.stop(f"node {node.name} aborted the DAG, with the code {code}", status, exit_code)
        return self._go_on(node, step, code)

    def stop(self, reason: str, status: DagStatus, exit_code: int = 1) -> None:
        """Give out no more steps. The caller must still report the end of those under way."""
        if not self.summary.stopped:
            self.summary.stopped, self.summary.status, self.summary.stop_code = reason, status, exit_code
            for heap in (*self._heaps.values(), *self._over_limit.values()):
                heap.clear()
            self.save_points.clear()
            self._unlimited = [node for node in self._unlimited if node.kind is NodeKind.FINAL]
            self._deferred = [entry for entry in self._deferred if entry[-1].kind is NodeKind.FINAL]

    def start_final(self) -> bool:
        """False if there is none, or it has started before."""
        final = self.dag.final
        if final is None or self[final].state is not NodeState.WAITING:
            return False
        self._start(final)
        return True

    def again(self) -> DagProgress:
        """A new run of what is not done; or of everything, if all is."""
        unfinished = any(self[node].state is not NodeState.DONE for node in self.dag.nodes if node.ordinary)
        keep = unfinished or self.summary.exit_code != 0
        records = {
            node.index: NodeRecord(steps=self[node].steps, cluster=self[node].cluster)
            for node in self.dag.nodes
            if not (node.done or (keep and node.ordinary and self[node].state is NodeState.DONE))
        }
        fresh = DagProgress(self.dag, dict(enumerate(self.records)) | records)
        fresh.changed = {self.dag.nodes[index] for index, record in records.items() if record.steps}
        return fresh

    def _obstacles(self, link: Dependency, most: int) -> list[DagNode]:
        """The parents that block a link. They are cached, or each of many children would search them all."""
        version = broken, _ = link in self._broken, self._unmet[link]
        if link not in self._searched or self._searched[link][0] != version:
            wanted = {NodeState.FUTILE} if broken else set(NodeState) - {NodeState.DONE, NodeState.FAILED}
            wanted |= set() if link.weak else {NodeState.FAILED}
            found = (parent for parent in link.parents if self[parent].state in wanted)
            self._searched[link] = version, list(itertools.islice(found, most))
        return self._searched[link][1]

    def _go_on(self, node: DagNode, step: NodeState, code: int) -> None:
        record, stopped = self[node], self.is_stopped(node)
        if step is NodeState.PRE and not code:
            self._enter(node, NodeState.READY)
        elif step is NodeState.PRE and node.post and self.dag.settings.always_run_post and not stopped:
            record.job_result = JOB_SKIPPED
            self._enter(node, NodeState.POST)
        elif step is NodeState.SUBMITTED and node.post and not (code and stopped):
            self._enter(node, NodeState.POST)
        elif not code:
            record.reason = record.stderr = ""
            self._finish(node, NodeState.DONE)
        elif (
            record.retries < node.retries
            and code != node.unless_exit
            and record.job_result != NOT_SUBMITTED
            and not stopped
        ):
            record.retries, record.pre_result, record.job_result = record.retries + 1, -1, 0
            record.exit_codes = None
            self._enter(node, NodeState.PRE if node.pre else NodeState.READY)
        else:
            self._finish(node, NodeState.FAILED)

    def _start(self, node: DagNode) -> None:
        if not self.is_stopped(node):
            if node.save_point:
                self.save_points.append(node)
            self._enter(node, NodeState.PRE if node.pre else NodeState.READY)

    def _enter(self, node: DagNode, step: NodeState) -> None:
        self._set_state(node, step)
        self._enqueue(node)

    def _finish(self, node: DagNode, state: NodeState) -> None:
        self._set_state(node, state)
        self._tell_children(node)

    def _tell_children(self, node: DagNode) -> None:
        broken_links: list[Dependency] = []
        for link in node.below:
            if self[node].state is NodeState.FAILED and not link.weak:
                broken_links.append(link)
                continue
            self._unmet[link] -= 1
            for child in () if self._unmet[link] else link.children:
                self._waits[child.index] -= 1
                if not self._waits[child.index] and self[child].state is NodeState.WAITING:
                    self._start(child)
        while broken_links:
            if (link := broken_links.pop()) not in self._broken:
                self._broken.add(link)
                for child in link.children:
                    if self[child].state is NodeState.WAITING:
                        self._set_state(child, NodeState.FUTILE)
                        broken_links += child.below

    def _set_state(self, node: DagNode, state: NodeState) -> None:
        if node.kind is not NodeKind.SERVICE:
            self.counts[self[node].state] -= 1
            self.counts[state] += 1
        self[node].state = state

    def _enqueue(self, node: DagNode, due: bool = False) -> None:
        record, settings, turn = self[node], self.dag.settings, next(self._turns)
        if self.is_stopped(node):
            return
        if record.not_before and not due:
            heapq.heappush(self._deferred, (record.not_before, turn, node))
        elif not node.ordinary:
            self._unlimited.append(node)
        else:
            first = settings.depth_first or (settings.retry_first and record.retries)
            heapq.heappush(self._heaps[record.state], (-node.priority, -turn if first else turn, node))

    def _open_heap(self, idle: int) -> _Heap | None:
        settings, running = self.dag.settings, self._running
        limits = {NodeState.POST: settings.max_post, NodeState.PRE: settings.max_pre}
        for state, limit in limits.items():
            if self._heaps[state] and _below(running[state], limit):
                return self._heaps[state]
        allowed = _below(running[NodeState.SUBMITTED], settings.max_jobs) and _below(idle, settings.max_idle)
        return self._heaps[NodeState.READY] if allowed else None

    def _next(self, idle: int) -> DagNode | None:
        if self._unlimited:
            return self._unlimited.pop(0)
        while heap := self._open_heap(idle):
            node = (entry := heapq.heappop(heap))[-1]
            room = _below(self._categories[node.category], self.dag.max_jobs.get(node.category, 0))
            if room or self[node].state is not NodeState.READY:
                return node
            heapq.heappush(self._over_limit[node.category], entry)
        return None

    def _occupy(self, node: DagNode, number: int) -> None:
        if number > 0:
            self.active[node] = None
        else:
            del self.active[node]
        if node.ordinary:
            self._running[self[node].state] += number
        if node.ordinary and node.category and self[node].state is NodeState.SUBMITTED:
            self._categories[node.category] += number
            if number < 0 and (waiting := self._over_limit.get(node.category)):
                heapq.heappush(self._heaps[NodeState.READY], heapq.heappop(waiting))


def _below(count: int, limit: int) -> bool:
    return not limit or count < limit
