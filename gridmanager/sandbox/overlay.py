"""The files that a job sees when it comes after others: a snapshot, overlaid with what its ancestors wrote.

It serves both a DAG's nodes and jobs with a `dependency`. It all blocks, and so belongs in a thread.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from gahp.projects import members_of
from gahp.store import Store, StoreWriter
from gahp.trees import Member, Tree, whole
from gridmanager.jobs.intermediates import STAND_IN
from gridmanager.sandbox import replaced
from gridmanager.sandbox.provisional import fingerprint
from gridmanager.sandbox.snapshots import Snapshots
from gridmanager.sandbox.written import ANYONE, Writes, Written

_LARGEST_JOINED = 1 << 30


class LinkIndex(dict[tuple[str, str], list[tuple[str, str]]]):
    """For a source and the id of its tree: the real path and the name of its top, and of each link in it."""


class Overlay:
    def __init__(
        self,
        store: Store,
        snapshots: Snapshots,
        snapshot: str,
        writes: Writes,
        precedes: Callable[[str], bool] = lambda writer: True,
        taken: float = 0,
        links: LinkIndex | None = None,
    ) -> None:
        """Only the writers count that `precedes` accepts.

        If the snapshot is the job's own, `taken` is its time. What it lacks did not exist then, and what the
        user did to an output before then stands.
        """
        self._store = store
        self._trees = snapshots.trees(snapshot)
        self._writes = writes
        self._precedes = precedes
        self._taken = taken
        self._links = LinkIndex() if links is None else links
        self._recorder = snapshots.record
        self._real = functools.cache(os.path.realpath)
        self._replaced: tuple[float, dict[str, list[replaced.ReplacedFile]]] = (0, {})

    def locate(self, path: str) -> str:
        """Where to read a file, or look at a folder, as the job is to see it."""
        if (tree := self._recorded(path)) is None or self._written_in_place(path):
            return self._output_for(path) or path
        if tree[0].size is None:
            return path if os.path.isdir(path) else str(self._store.folder)
        own = STAND_IN if tree[0].is_kept else path if tree[0].pinned else self._store.path(tree[0].content)
        return self._output_for(path) or own

    @property
    def has_intermediates(self) -> bool:
        return self._writes.has_kept

    def kept_in(self, path: str) -> list[str]:
        """The references of the intermediate files that are, or lie below, this path."""
        if not self.has_intermediates:
            return []
        paths = (real := self._real(path), *self._writes.below.get(real, ()))
        return [one.kept for one in map(self._latest, paths) if one and one.kept and one.size is not None]

    def record(self, writer: StoreWriter, source: str) -> Tree:
        """The Recorder for the job's own snapshot."""
        tree = self._recorded(source)
        if tree is None and not self._taken:
            if (located := self.locate(source)) != str(self._store.folder) and not self.kept_in(source):
                return self._recorder(writer, located)
            tree = self._recorder(writer, source) if os.path.isdir(source) else ()
        elif tree is not None and not os.path.isabs(source):  # such as the lock of its software
            return tree
        members = {member.name: member for member in tree or ()}
        outputs = sorted(self._outputs(source, members))
        if tree is None and not outputs:
            return self._recorder(writer, source)
        in_place = self._add_written_in_place(writer, source, members) if self._writes.periods else set()
        for name, meant, output in outputs:
            if name not in in_place and not self._is_outdated(output, members.get(name)):
                members.pop(name, None)
                self._add(members, name, self._content(writer, meant, output))
        if "" not in members:
            raise FileNotFoundError(errno.ENOENT, "it was deleted", source)
        return whole(members)

    def _recorded(self, source: str) -> Tree | None:
        mended = any(writer == ANYONE for writer, _ in self._writes.outputs.get(source, ()))
        return None if source not in self._trees or mended else self._store.tree(self._trees[source])

    def _outputs(self, source: str, members: Mapping[str, Member]) -> Iterator[tuple[str, str, Written]]:
        """Each output that belongs in the source: its name there, and the path that it was meant for."""
        if not self._writes.outputs:
            return
        if (key := (source, self._trees.get(source, ""))) not in self._links:
            names = (name for name in {"": None, **members} if not name or os.path.islink(source + name))
            self._links[key] = [(os.path.realpath(source + name), name) for name in names]
        for top, name in self._links[key]:
            for meant in (top, *self._writes.below.get(top, ())):
                if output := self._latest(meant):
                    yield name + meant[len(top) :], meant, output

    def _preceding(self, meant: str) -> Iterator[Written]:
        """The latest first."""
        writers = reversed(self._writes.outputs.get(meant, ()))
        return (output for writer, output in writers if self._precedes(writer))

    def _latest(self, meant: str) -> Written | None:
        return next(self._preceding(meant), None)

    def _is_outdated(self, output: Written, member: Member | None) -> bool:
        """Whether the snapshot has a later version, or a folder that needs no making."""
        if member is None:
            return False
        is_later = output.time < self._taken and member.mtime_ns > output.latest_ns
        return is_later or (member.size is None and output.size is None and not os.path.islink(output.path))

    def _content(self, writer: StoreWriter, meant: str, output: Written) -> Tree:
        """As it came home if other jobs have replaced it or added to it, and else as it is now, if at all."""
        if output.size is None and not os.path.islink(output.path):
            return (Member("", 0o755, output.mtime_ns, None),)
        if output.kept:
            return (Member("", 0o644, output.mtime_ns, output.size, output.kept, pinned=True),)
        tree: Tree = ()
        try:
            # Only what lies under its own name can be pinned.
            tree = (self._recorder if output.path == meant else StoreWriter.record)(writer, output.path)
            status = os.stat(output.path)
            if output.size is None or (output.is_still(status) and not output.piece):
                return tree
            changed = output.time - 1 if output.is_still(status) else status.st_ctime
        except FileNotFoundError:
            changed = output.time
            with contextlib.suppress(FileNotFoundError):  # the user may have given it its name
                if output.path != meant and os.stat(meant).st_ctime > output.time:
                    return self._recorder(writer, meant)
        kept = self._first_replaced(output, changed)
        if not (tree := kept or tree):
            return ()
        path = self._store.path(kept[0].content) if kept else output.path
        if (own := self._without_additions(path, meant, output)) is None:
            return tree
        return (Member("", tree[0].mode, output.mtime_ns, len(own), writer.put(own)),)

    def _without_additions(self, path: str, meant: str, output: Written) -> bytes | None:
        """The file less what strangers have added. None if it needs no such care, or was edited."""
        pieces = [each.piece for each in itertools.takewhile(lambda each: each.piece, self._preceding(meant))]
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if not pieces:
                has_grown = (output.size or 0) < os.fstat(file.fileno()).st_size < _LARGEST_JOINED
                start = file.read(output.size) if has_grown else None
                return start if start is not None and fingerprint(start) == output.fingerprint else None
            parts = list[bytes]()
            for piece in filter(None, reversed(pieces)):
                parts += [] if parts else [Path(self._store.path(piece.base)).read_bytes()]
                parts.append(os.pread(file.fileno(), piece.size, piece.offset))
                if fingerprint(parts[-1]) != piece.fingerprint:
                    return None
            return b"".join(parts)
        return None

    def _first_replaced(self, output: Written, changed: float) -> Tree:
        if self._replaced[0] <= changed + 1:
            self._replaced = time.time(), {}
            for file in replaced.versions(self._store):
                self._replaced[1].setdefault(file.path, []).append(file)
        later = [
            file.member for file in self._replaced[1].get(output.path, ()) if file.replaced > output.time
        ]
        return (later[-1],) if later and not stat.S_ISLNK(later[-1].mode) else ()

    @staticmethod
    def _add(members: dict[str, Member], name: str, tree: Tree) -> None:
        members |= {name + member.name: member._replace(name=name + member.name) for member in tree}
        while tree and name:
            name = name.rpartition("/")[0]
            if name not in members or members[name].size is not None:
                members[name] = Member(name, 0o755, tree[0].mtime_ns, None)

    def _add_written_in_place(self, writer: StoreWriter, source: str, members: dict[str, Member]) -> set[str]:
        """Follow what was done by those that run in the user's folders. Returns the names that they wrote."""
        now = {member.name: member for member in members_of(source)} if os.path.exists(source) else {}
        absent = [name for name, member in members.items() if name and name not in now and not member.is_kept]
        for name in [name for name in absent if self._deleted(source + name)]:
            del members[name]
        names: set[str] = set()
        for name in now:
            if (name and name.rpartition("/")[0] in names) or self._written_in_place(source + name):
                names.add(name)
        if names:
            for member in self._recorder(writer, source, [now[name] for name in now if name in names]):
                self._add(members, member.name, (member._replace(name=""),))
        return names

    def _deleted(self, path: str) -> bool:
        """Whether it was a script, rather than the user, that last changed the nearest folder above it."""
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        return self._in_period(os.stat(path).st_mtime)

    def _output_for(self, path: str) -> str | None:
        folder, name = os.path.split(path)
        real = (
            self._real(path) if not name or os.path.islink(path) else os.path.join(self._real(folder), name)
        )
        if (output := self._latest(real)) and output.kept and output.size is not None:
            return STAND_IN
        if output and os.path.exists(output.path):
            return path if output.path == real else output.path
        is_kept_folder = (output and output.kept) or (not os.path.exists(path) and self.kept_in(path))
        return str(self._store.folder) if is_kept_folder else None

    def _written_in_place(self, path: str) -> bool:
        """Whether a step that runs in the user's folder wrote this file, or put this folder or link here."""
        try:
            own = [os.lstat(path.rstrip("/")), os.stat(path)] if self._writes.periods else []
        except OSError:
            return False
        # A folder whose two times agree has only gained or lost a member.
        changes = (s.st_ctime for s in own if not stat.S_ISDIR(s.st_mode) or s.st_mtime_ns != s.st_ctime_ns)
        return any(map(self._in_period, changes))

    def _in_period(self, moment: float) -> bool:
        periods = self._writes.periods
        return any(start <= moment <= end and self._precedes(writer) for writer, start, end in periods)
