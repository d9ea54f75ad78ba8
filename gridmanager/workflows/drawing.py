"""A DAG as a picture, coloured by state: DOT for Graphviz, or SVG that needs nothing."""

from __future__ import annotations

import graphlib
import html
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from gridmanager.errors import UserError
from gridmanager.reporting.output import plain
from gridmanager.workflows.graph import DagGraph, DagNode, NodeKind
from gridmanager.workflows.progress import DagProgress, NodeState

COLOURS = {
    NodeState.WAITING: "#ffffff",
    NodeState.READY: "#fff3bf",
    NodeState.PRE: "#d0ebff",
    NodeState.SUBMITTED: "#74c0fc",
    NodeState.POST: "#d0ebff",
    NodeState.DONE: "#b2f2bb",
    NodeState.FAILED: "#ff8787",
    NodeState.FUTILE: "#dee2e6",
}
MAX_SVG_NODES, MAX_SVG_EDGES = 5000, 50_000

_SHAPES = {
    NodeKind.DATA: "cylinder",
    NodeKind.SUBDAG: "box3d",
    NodeKind.FINAL: "octagon",
    NodeKind.SERVICE: "component",
}
_INK = "#495057"
_HEIGHT, _GAP, _COLUMN_GAP, _MARGIN, _CHARACTER_WIDTH, _LONGEST_LABEL = 26, 10, 56, 16, 7.3, 40
_MOST_BENDS = 20_000
"""Beyond this, an edge that skips columns is drawn straight across them."""


def _edges(dag: DagGraph) -> Iterator[tuple[int, int, bool]]:
    """Many parents meet many children in a point, numbered after the nodes, to spare their product."""
    points = itertools.count(len(dag.nodes))
    for link in dag.links:
        if len(link.parents) * len(link.children) > len(link.parents) + len(link.children):
            point = next(points)
            yield from ((parent.index, point, link.weak) for parent in link.parents)
            yield from ((point, child.index, link.weak) for child in link.children)
        else:
            yield from ((p.index, c.index, link.weak) for p in link.parents for c in link.children)


def dot(progress: DagProgress) -> str:
    dag = progress.dag
    names = [_dot_text(node.name) for node in dag.nodes]
    lines = [f"digraph {_dot_text(dag.file)} {{", "  node [shape=box, style=filled];"]
    for node, name in zip(dag.nodes, names, strict=True):
        state, shape = progress[node].state, f", shape={_SHAPES[node.kind]}" if node.kind in _SHAPES else ""
        lines.append(f'  {name} [fillcolor="{COLOURS[state]}", tooltip="{state}"{shape}];')
    for start, end, weak in dict.fromkeys(_edges(dag)):
        if end == len(names):
            names.append(f'"join {end}"')  # no node's name has a blank
            lines.append(f"  {names[end]} [shape=point];")
        lines.append(f"  {names[start]} -> {names[end]}{' [style=dashed]' * weak};")
    return "\n".join([*lines, "}\n"])


def _dot_text(text: str) -> str:
    return '"' + plain(text).replace("\\", "\\\\").replace('"', '\\"') + '"'


@dataclass(eq=False)
class _Vertex:
    """A node, a point where edges meet, or a bend that takes an edge through a column."""

    node: DagNode | None = None
    column: int = 0
    y: float = 0
    left: list[_Vertex] = field(default_factory=list)
    right: list[_Vertex] = field(default_factory=list)

    @property
    def height(self) -> int:
        return _HEIGHT if self.node else 2


_Route = tuple[list[_Vertex], bool]


def svg(progress: DagProgress) -> str:
    """Draw from left to right. Each node is a `g` with `data-node` and `data-state`."""
    dag = progress.dag
    edges = list(dict.fromkeys(itertools.islice(_edges(dag), MAX_SVG_EDGES + 1)))
    if len(dag.nodes) > MAX_SVG_NODES or len(edges) > MAX_SVG_EDGES:
        raise UserError(
            f"SVG is for up to {MAX_SVG_NODES:,} nodes and {MAX_SVG_EDGES:,} edges; ask for DOT instead"
        )
    columns, routes = _lay_out(dag, edges)
    widths = [
        max((len(_label(s.node)) * _CHARACTER_WIDTH + 20 for s in vertices if s.node), default=0)
        for vertices in columns
    ]
    lefts = list(itertools.accumulate((width + _COLUMN_GAP for width in widths), initial=float(_MARGIN)))
    bottom = max(vertices[-1].y for vertices in columns) + _HEIGHT
    shown = [state for state in NodeState if progress.counts[state]]
    width, height = max(lefts[-1] - _COLUMN_GAP, 130 * len(shown)) + _MARGIN, bottom + _HEIGHT + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="monospace" font-size="12" role="img">',
        f'<title>{_xml(dag.file)}</title><rect width="100%" height="100%" fill="#ffffff"/>',
        '<defs><marker id="dag-arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" markerHeight="7" '
        f'orient="auto"><path d="M0 0L8 4L0 8z" fill="{_INK}"/></marker></defs>',
        f'<g fill="none" stroke="{_INK}">',
        *(_path(route, lefts, widths) for route in routes),
        "</g>",
    ]
    for vertex in itertools.chain(*columns):
        if vertex.node:
            parts.append(_box(progress, vertex.node, lefts[vertex.column], vertex.y, widths[vertex.column]))
    for place, state in enumerate(shown):
        x = _MARGIN + 130 * place
        parts.append(
            f'<rect x="{x}" y="{bottom + 8:.0f}" width="12" height="12" '
            f'fill="{COLOURS[state]}" stroke="{_INK}"/>'
            f'<text x="{x + 17}" y="{bottom + 18:.0f}">{progress.counts[state]:,} {state}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])


def _lay_out(dag: DagGraph, edges: list[tuple[int, int, bool]]) -> tuple[list[list[_Vertex]], list[_Route]]:
    """Sugiyama's method: columns by the longest path, then sweeps that align neighbours."""
    points = max((end + 1 for _, end, _ in edges), default=0) - len(dag.nodes)
    vertices = [*map(_Vertex, dag.nodes), *(_Vertex() for _ in range(points))]
    _choose_columns(vertices, edges)
    if dag.final:
        vertices[dag.final.index].column = max(vertex.column for vertex in vertices) + (len(vertices) > 1)
    routes: list[_Route] = []
    for start, end, weak in edges:
        skipped = range(vertices[start].column + 1, vertices[end].column)
        bends = [_Vertex(column=column) for column in skipped] if len(vertices) < _MOST_BENDS else []
        vertices += bends
        routes.append((route := [vertices[start], *bends, vertices[end]], weak))
        for one, other in itertools.pairwise(route):
            one.right.append(other)
            other.left.append(one)
    columns: list[list[_Vertex]] = [[] for _ in range(max(vertex.column for vertex in vertices) + 1)]
    for vertex in vertices:
        columns[vertex.column].append(vertex)
    for side in ("left", "right", "left", "right", "left"):
        for column in columns if side == "left" else reversed(columns):
            for vertex in column:
                if neighbours := getattr(vertex, side):
                    vertex.y = statistics.fmean(other.y for other in neighbours)
            _spread(column)
    top = min(column[0].y for column in columns) - _MARGIN - _HEIGHT / 2
    for vertex in vertices:
        vertex.y -= top
    return columns, routes


def _choose_columns(vertices: list[_Vertex], edges: list[tuple[int, int, bool]]) -> None:
    """Put each vertex one column to the right of its rightmost parent."""
    parents: dict[int, list[int]] = {index: [] for index in range(len(vertices))}
    for start, end, _ in edges:
        parents[end].append(start)
    for index in graphlib.TopologicalSorter(parents).static_order():
        vertices[index].column = max((vertices[parent].column + 1 for parent in parents[index]), default=0)


def _spread(column: list[_Vertex]) -> None:
    """Separate vertices that overlap, with the least movement: runs that touch are centred together."""
    column.sort(key=lambda vertex: vertex.y)
    steps = ((one.height + other.height) / 2 + _GAP for one, other in itertools.pairwise(column))
    offsets = list(itertools.accumulate(steps, initial=0.0))
    runs: list[tuple[float, int]] = []
    for vertex, offset in zip(column, offsets, strict=True):
        total, count = vertex.y - offset, 1
        while runs and runs[-1][0] / runs[-1][1] > total / count:
            earlier = runs.pop()
            total, count = total + earlier[0], count + earlier[1]
        runs.append((total, count))
    bases = (total / count for total, count in runs for _ in range(count))
    for vertex, base, offset in zip(column, bases, offsets, strict=True):
        vertex.y = base + offset


def _path(route: _Route, lefts: list[float], widths: list[float]) -> str:
    vertices, weak = route
    moves: list[str] = []
    for one, other in itertools.pairwise(vertices):
        start, end = lefts[one.column] + widths[one.column], lefts[other.column]
        middle = (start + end) / 2
        moves.append(f"{'L' if moves else 'M'}{start:.0f} {one.y:.0f}")
        moves.append(f"C{middle:.0f} {one.y:.0f} {middle:.0f} {other.y:.0f} {end:.0f} {other.y:.0f}")
    last = vertices[-1]
    if not last.node:
        moves.append(f"h{widths[last.column]:.0f}")
    style = ' marker-end="url(#dag-arrow)"' * bool(last.node) + ' stroke-dasharray="4 3"' * weak
    return f'<path d="{"".join(moves)}"{style}/>'


def _box(progress: DagProgress, node: DagNode, x: float, y: float, width: float) -> str:
    record = progress[node]
    said = f"{node.name}: {record.state}" + (f": {record.reason}" if record.reason else "")
    corner = _HEIGHT // 2 if node.kind is NodeKind.DATA else 3
    stroke = 3 if node.kind is NodeKind.SUBDAG else 1
    return (
        f'<g data-node="{_xml(node.name)}" data-state="{record.state}"><title>{_xml(said)}</title>'
        f'<rect x="{x:.0f}" y="{y - _HEIGHT / 2:.0f}" width="{width:.0f}" height="{_HEIGHT}" rx="{corner}" '
        f'fill="{COLOURS[record.state]}" stroke="{_INK}" stroke-width="{stroke}"/>'
        f'<text x="{x + width / 2:.0f}" y="{y + 4:.0f}" text-anchor="middle">{_xml(_label(node))}</text></g>'
    )


def _label(node: DagNode) -> str:
    return node.name if len(node.name) <= _LONGEST_LABEL else f"{node.name[:18]}...{node.name[-19:]}"


def _xml(text: str) -> str:
    return html.escape(plain(text))
