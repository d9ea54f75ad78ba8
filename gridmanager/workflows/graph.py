"""A DAG as its files describe it: nodes, the links between them, and settings. Running it changes none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from gridmanager.submit.errors import SourceLine
from gridmanager.workflows.settings import Settings

MOST_WARNINGS = 100


class NodeKind(StrEnum):
    JOB = "job"
    DATA = "data"
    SUBDAG = "subdag"
    FINAL = "final"
    SERVICE = "service"


class Inline(NamedTuple):
    """A submit description inside a DAG file. `place` is the line that opens it."""

    text: str
    place: SourceLine


class Script(NamedTuple):
    words: tuple[str, ...]
    defer: tuple[int, int] | None = None
    """The exit code that means "ask again", and the seconds to wait."""
    debug: tuple[str, str] | None = None
    """A file, and which of STDOUT, STDERR and ALL is added to it."""


class Variable(NamedTuple):
    name: str
    value: str
    append: bool | None


class Tolerance(NamedTuple):
    failures: int
    percent: bool
    fail_fast: bool | None


@dataclass(slots=True, eq=False)
class DagNode:
    index: int
    name: str
    kind: NodeKind
    description: str | Inline
    """A submit file, or for a sub-DAG its DAG file. A file's name starts at `directory`."""
    directory: str
    """The node's folder, relative to the DAG's."""
    place: SourceLine
    noop: bool = False
    done: bool = False
    pre: Script | None = None
    post: Script | None = None
    hold: Script | None = None
    pre_skip: int | None = None
    retries: int = 0
    unless_exit: int | None = None
    abort: tuple[int, int | None] | None = None
    """The node's exit code that ends the DAG, and the DAG's own."""
    tolerance: Tolerance | None = None
    priority: int = 0
    category: str = ""
    save_point: str = ""
    variables: list[Variable] = field(default_factory=list)
    above: list[Dependency] = field(default_factory=list)
    below: list[Dependency] = field(default_factory=list)

    @property
    def ordinary(self) -> bool:
        return self.kind not in (NodeKind.FINAL, NodeKind.SERVICE)

    def parents(self) -> Iterator[DagNode]:
        """The node's parents. One that is named on several lines comes more than once."""
        return (parent for link in self.above for parent in link.parents)


@dataclass(slots=True, eq=False)
class Dependency:
    """One PARENT line. Kept whole, it costs parents + children, where edges would cost their product."""

    parents: list[DagNode]
    children: list[DagNode]
    weak: bool
    place: SourceLine


class ProgressFile(NamedTuple):
    """A file that shows the DAG's progress. `seconds` lie between updates; None means only at the start."""

    path: str
    seconds: int | None


@dataclass(eq=False)
class DagGraph:
    file: str
    directory: str
    settings: Settings = field(default_factory=Settings)
    nodes: list[DagNode] = field(default_factory=list)
    named: dict[str, DagNode] = field(default_factory=dict)
    links: list[Dependency] = field(default_factory=list)
    final: DagNode | None = None
    max_jobs: dict[str, int] = field(default_factory=dict)
    """The MAXJOBS limit of each category."""
    attributes: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    dot_file: ProgressFile | None = None
    status_file: ProgressFile | None = None
    texts: dict[str, str] = field(default_factory=dict)
    """Every file that was read, by path. Reading these again gives the same DAG."""
    warnings: list[str] = field(default_factory=list)

    def warn(self, place: SourceLine, message: str) -> None:
        if len(self.warnings) < MOST_WARNINGS and place.say(message) not in self.warnings:
            self.warnings.append(place.say(message))

    def refuse_cycles(self) -> None:
        waits = [len(node.above) for node in self.nodes]
        unmet = {link: len(link.parents) for link in self.links}
        free = [node for node in self.nodes if not node.above]
        while free:
            for link in free.pop().below:
                unmet[link] -= 1
                for child in () if unmet[link] else link.children:
                    waits[child.index] -= 1
                    if not waits[child.index]:
                        free.append(child)
        if not any(waits):
            return
        # Each node that is left has a parent that is left, so going up must come round.
        node, trail = next(node for node in self.nodes if waits[node.index]), {}
        while node not in trail:
            trail[node] = link = next(link for link in node.above if unmet[link])
            node = next(parent for parent in link.parents if waits[parent.index])
        upwards = list(trail)
        cycle = upwards[upwards.index(node) :]
        names = [node.name, *(member.name for member in reversed(cycle))]
        if len(names) > 40:
            names[20:-20] = [f"({len(names) - 40:,} more)"]
        raise max(trail[member].place for member in cycle).error(
            f"this closes a cycle: {' -> '.join(names)}; take one of its dependencies away"
        )
