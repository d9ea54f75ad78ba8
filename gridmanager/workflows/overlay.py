"""The files that one node sees: its DAG's snapshot, overlaid with what the node and its ancestors wrote.

It all blocks, and so belongs in a thread.
"""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Iterator, Mapping

from gahp.projects import members_of
from gahp.store import Store, StoreWriter
from gahp.trees import Member, Tree
from gridmanager.sandbox.snapshots import Snapshots
from gridmanager.sandbox.written import WriteLog
from gridmanager.workflows.graph import DagNode, NodeKind

ANYONE = ""
"""In the log, the writer of the sources that the user has mended. Later nodes take those as they are."""


class Overlay:
    def __init__(
        self, node: DagNode, store: Store, snapshots: Snapshots, snapshot: str, log: WriteLog
    ) -> None:
        self._node = node
        self._store = store
        self._trees = snapshots.trees(snapshot)
        self._log = log
        self._recorder = snapshots.record
        self._writers = {ANYONE, node.name}
        self._unvisited = [node]
        self._real = functools.cache(os.path.realpath)
        log.update()

    def locate(self, path: str) -> str:
        """Where to read a file, or look at a folder, as the node is to see it."""
        if (tree := self._recorded(path)) is None or self._written_in_place(path):
            return self._output_for(path) or path
        if tree[0].size is None:
            return path if os.path.isdir(path) else str(self._store.folder)
        return self._output_for(path) or (path if tree[0].pinned else self._store.path(tree[0].content))

    def record(self, writer: StoreWriter, source: str) -> Tree:
        """The Recorder for the node's own snapshot."""
        if (tree := self._recorded(source)) is None:
            return self._recorder(writer, self.locate(source))
        if tree[0].size is not None or not os.path.isdir(source):
            changed = self._output_for(source) or (self._written_in_place(source) and source)
            return self._recorder(writer, changed) if changed else tree
        if not self._log.outputs and not self._log.periods:
            return tree
        now = {member.name: member for member in members_of(source)}
        members = {
            member.name: member for member in tree if member.name in now or not self._deleted(source, member)
        }
        written = dict(self._written(source, now))
        in_place = [now[name] for name, path in written.items() if path == source + name]
        members |= {member.name: member for member in self._recorder(writer, source, in_place)}
        for name, path in written.items():
            if path != source + name:  # it was kept under another name
                members |= {name + m.name: m._replace(name=name + m.name) for m in writer.record(path)}
            while name := name.rpartition("/")[0]:
                members[name] = now[name]
        return _whole(members)

    def _recorded(self, source: str) -> Tree | None:
        if source not in self._trees or any(node == ANYONE for node, _ in self._log.outputs.get(source, ())):
            return None
        return self._store.tree(self._trees[source])

    def _written(self, source: str, now: Mapping[str, Member]) -> Iterator[tuple[str, str]]:
        """The name of each member that was written, and the path at which it lies."""
        replaced = set()
        for name in now:
            if (name and name.rpartition("/")[0] in replaced) or self._written_in_place(source + name):
                replaced.add(name)
                yield name, source + name
            elif path := self._output_for(source + name):
                yield name, path

    def _deleted(self, source: str, member: Member) -> bool:
        """Whether it was a script, rather than the user, that last changed the nearest folder above it."""
        folder = source + member.name
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        return self._in_period(os.stat(folder).st_mtime)

    def _output_for(self, path: str) -> str | None:
        folder, name = os.path.split(path)
        real = (
            self._real(path) if not name or os.path.islink(path) else os.path.join(self._real(folder), name)
        )
        for node, got in reversed(self._log.outputs.get(real, ())):
            if self._precedes(node) and os.path.exists(got):
                return path if got == real else got
        return None

    def _written_in_place(self, path: str) -> bool:
        """Whether a step that runs in the user's folder wrote this file, or put this folder or link here."""
        try:
            own = [os.lstat(path.rstrip("/")), os.stat(path)] if self._log.periods else []
        except OSError:
            return False
        # A folder whose two times agree has only gained or lost a member.
        changes = (s.st_ctime for s in own if not stat.S_ISDIR(s.st_mode) or s.st_mtime_ns != s.st_ctime_ns)
        return any(map(self._in_period, changes))

    def _in_period(self, moment: float) -> bool:
        return any(start <= moment <= end and self._precedes(node) for node, start, end in self._log.periods)

    def _precedes(self, name: str) -> bool:
        """It climbs only as far as it must, since a writer is mostly a parent."""
        while name not in self._writers and self._unvisited:
            for parent in self._unvisited.pop().parents():
                if parent.name not in self._writers:
                    self._writers.add(parent.name)
                    self._unvisited.append(parent)
        return name in self._writers or self._node.kind is NodeKind.FINAL


def _whole(members: Mapping[str, Member]) -> Tree:
    """In order, and without those whose folder is gone or has become a file."""
    kept: dict[str, Member] = {}
    for name in sorted(members, key=lambda name: name.split("/")):
        if not name or ((above := kept.get(name.rpartition("/")[0])) and above.size is None):
            kept[name] = members[name]
    return tuple(kept.values())
