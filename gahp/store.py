"""The store on this computer: files by the hash of their content, and trees by a list of their members.

    objects/ID       a file's bytes, or a tree in JSON. It never changes
    roots/KIND/NAME  trees by label, in JSON. An object is kept for as long as a root leads to it
    seen/ID          the id of each file of one folder, by its identity, which saves reading it again
    origins/         the sites that large outputs came from: see `gahp.origins`
    drafts/          objects that are not yet durable

Only the manager writes here. Every method blocks, and may be called from any thread.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gahp.projects import is_project, members_of
from gahp.trees import ID_DIGITS, Member, Tree, id_of, identity, walk
from glidein import files
from glidein.durable import replacing, sync_all, sync_folders

SMALL = 64 << 10
"""A file of up to this size is never pinned, and is simply read whenever it stands alone."""
_SETTLED_NS = 2_000_000_000
"""A file that changed more lately could change again within one tick of its file system's clock."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tree = functools.lru_cache(maxsize=32)(self._read_tree)
        """The members of the tree with this id. Raises OSError."""
        self._objects = f"{folder}/objects"
        self._parse_root = functools.lru_cache(maxsize=32)(lambda path, version: _read_json(path))
        self._writers: set[StoreWriter] = set()
        self._collecting = threading.Lock()

    def path(self, id: str) -> str:
        return f"{self._objects}/{id}"

    def root(self, name: str) -> Mapping[str, str]:
        """Its trees' ids by label. `name` is KIND/NAME. Raises OSError, also if there is none."""
        path = self.root_path(name)
        trees: Mapping[str, str] = self._parse_root(path, repr(files.version(path)))
        return trees

    def root_path(self, name: str) -> Path:
        """The file's time says when the root was last made or needed. Deleting the file drops the root."""
        return self.folder / "roots" / name

    def roots(self, kind: str = "*") -> dict[str, float]:
        """The names of the roots with their times, the latest first."""
        found = []
        for path in (self.folder / "roots").glob(f"{kind}/[!.]*"):
            with contextlib.suppress(FileNotFoundError):
                found.append((path.stat().st_mtime, f"{path.parent.name}/{path.name}"))
        return {name: when for when, name in sorted(found, reverse=True)}

    def renew(self, name: str) -> None:
        """Give a root the present time, if it exists. A collection under way spares it, or ends first."""
        with self._collecting, contextlib.suppress(FileNotFoundError):
            os.utime(self.root_path(name), ns=(time.time_ns(),) * 2)  # the file system's own clock is coarse

    def size(self) -> int:
        return files.size_of(self._objects)

    @property
    def progress(self) -> list[tuple[str, int, int]]:
        """The source, the bytes so far and the bytes in all, of each tree that is being added."""
        return [writer.progress for writer in list(self._writers) if writer.progress]

    @contextlib.contextmanager
    def writing(self) -> Iterator[StoreWriter]:
        """What the block adds is durable at its end. Nothing is collected meanwhile."""
        with self._collecting:
            self._writers.add(writer := StoreWriter(self))
        try:
            yield writer
            writer.finish()
        finally:
            writer.abandon()
            self._writers.discard(writer)

    def collect(self, expired: Mapping[str, float], expendable: Mapping[str, float], room: int) -> None:
        """Drop some roots, and free what no root leads to. It does nothing while anything is being added.

        The `expired` roots go. The `expendable` ones, the most wanted first, stay for as long as what only
        they need fits in `room` bytes. Each is given with its time, and stays if that has changed since.
        """
        with self._collecting:
            if self._writers or not os.path.isdir(self._objects):
                return
            roots, needed = self.roots(), set[str]()
            doubtful = {
                name: when for name, when in {**expendable, **expired}.items() if roots.get(name) == when
            }
            for name in roots.keys() - doubtful.keys():
                needed.update(self._objects_of(name, needed))
            for name in doubtful:
                more = self._objects_of(name, needed) if room >= 0 and name not in expired else {}
                if (room := room - sum(more.values())) >= 0 and name not in expired:
                    needed.update(more)
                else:
                    self.root_path(name).unlink(missing_ok=True)
            for id in set(os.listdir(self._objects)) - needed:
                os.unlink(self.path(id))
            shutil.rmtree(self.folder / "drafts", ignore_errors=True)
            for memo in self.folder.glob("seen/*"):
                with contextlib.suppress(OSError):
                    if needed.isdisjoint(_read_json(memo).values()):
                        memo.unlink()

    def drop_taken(self, tree: str) -> None:
        """Free at once what `StoreWriter.take` linked for a tree that no root has any more."""
        with contextlib.suppress(OSError):
            for member in self._read_tree(tree):
                if member.size is not None and "x" in member.content:  # an identity, so it is no other's
                    Path(self.path(member.content)).unlink(missing_ok=True)

    def _objects_of(self, root: str, known: set[str]) -> dict[str, int]:
        """The sizes of the objects to which a root leads, but for those that are known."""
        sizes = {}
        with contextlib.suppress(FileNotFoundError):  # it has just been dropped
            for id in set(self.root(root).values()) - known:
                with contextlib.suppress(FileNotFoundError):
                    sizes[id] = os.path.getsize(self.path(id))
                    stored = (
                        member for member in self._read_tree(id) if member.content and not member.pinned
                    )
                    sizes |= {each.content: each.size or 0 for each in stored if each.content not in known}
        return sizes

    def _read_tree(self, id: str) -> Tree:
        return tuple(map(Member._make, _read_json(self.path(id))))


class StoreWriter:
    """Adds objects and roots. An object takes its name only once it is durable, and a root after that."""

    def __init__(self, store: Store) -> None:
        self.progress: tuple[str, int, int] | None = None
        self.copied = 0
        """Bytes that the new objects take."""
        self.pinned: list[str] = []
        """The paths of the files that were not copied."""
        self._store = store
        self._folder = f"{store.folder}/drafts/{os.urandom(8).hex()}"
        self._drafts: set[str] = set()
        self._roots: dict[str, Mapping[str, str]] = {}
        self._has_folder = False

    def put(self, content: bytes) -> str:
        if not self._has(id := id_of(content)):
            with open(os.open(self._draft(id), os.O_WRONLY | os.O_CREAT, 0o400), "wb") as file:
                file.write(content)
            self._drafts.add(id)
            self.copied += len(content)
        return id

    def put_tree(self, tree: Tree) -> str:
        return self.put(json.dumps(tree, separators=(",", ":")).encode())

    def record(
        self,
        source: str,
        largest: float = float("inf"),
        in_all: float = float("inf"),
        only: Iterable[Member] | None = None,
    ) -> Tree:
        """Add the files of a file or folder as it is now, or `only` some from its walk. Raises OSError.

        A file is pinned if it is past `largest` bytes, or if copying it would take this writer past `in_all`;
        but not where the file system can clone it, which costs nothing.
        """
        members = list(members_of(source) if only is None else only)
        total = sum(member.size or 0 for member in members)
        memo = Path(self._store.folder, "seen", id_of(os.fsencode(source)))
        worthwhile = total > SMALL or len(members) > 16
        seen: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            seen = json.loads(memo.read_bytes()) if worthwhile else {}
        settled, known, done, gone = time.time_ns() - _SETTLED_NS, {}, 0, set[str]()
        for number, member in enumerate(members):
            if member.size is None:
                continue
            self.progress, done = (source, done, total), done + member.size
            if (id := seen.get(member.content)) and self._has(id):
                members[number] = Member(*member[:4], id)
            else:
                may_copy = member.size <= max(min(largest, in_all - self.copied), SMALL)
                try:
                    members[number] = self._add_file(source + member.name, member, may_copy)
                except FileNotFoundError:
                    if not is_project(source) or os.path.exists(source + member.name):
                        raise
                    gone.add(member.name)  # a project is in use while it is read
            if not members[number].pinned and int(member.content.rpartition("x")[2], 16) < settled:
                known[member.content] = members[number].content
        self.progress = None
        if worthwhile and known != seen:
            memo.parent.mkdir(parents=True, exist_ok=True)
            with replacing(memo) as draft:
                draft.write_text(json.dumps(known if only is None else seen | known))
        return tuple(member for member in members if member.name not in gone)

    def take(self, path: str, may_link: bool = True) -> Tree:
        """Add a file that is about to be replaced or deleted, without copying it if that can be done."""
        (member,) = walk(path)
        if may_link and os.stat(path).st_nlink == 1 and not self._has(member.content):
            with contextlib.suppress(OSError):  # another file system, or one with no hard links
                os.link(path, self._draft(member.content))
                self._drafts.add(member.content)
                return (member._replace(pinned=False),)
        return (self._add_file(path, member, may_copy=True),)

    def keep(self, root: str, trees: Mapping[str, str]) -> None:
        """Make or replace the root KIND/NAME."""
        self._roots[root] = trees

    def finish(self) -> None:
        store, roots = self._store, dict[Path, Path]()
        for name, trees in self._roots.items():
            text, path = json.dumps(trees, sort_keys=True).encode(), store.root_path(name)
            with contextlib.suppress(FileNotFoundError):
                if path.read_bytes() == text:
                    store.renew(name)
                    continue
            (draft := Path(self._draft(f"root.{len(roots)}"))).write_bytes(text)
            roots[draft] = path
        sync_all([*map(self._draft, self._drafts), *roots])
        if self._drafts:
            _make(store.folder / "objects")
            for id in self._drafts:
                os.replace(self._draft(id), store.path(id))
            sync_folders([store.folder / "objects"])
        for draft, path in roots.items():
            _make(path.parent)
            os.utime(draft, ns=(time.time_ns(),) * 2)
            draft.replace(path)
        sync_folders({path.parent for path in roots.values()})

    def abandon(self) -> None:
        if self._has_folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _add_file(self, path: str, member: Member, may_copy: bool) -> Member:
        """A file that changes while it is read is recorded as it was read, as `cp` would leave it."""
        assert member.size is not None
        if member.size <= SMALL:
            with open(path, "rb", buffering=0) as file:
                content = file.readall()
            return Member(*member[:3], len(content), self.put(content))
        draft = self._draft("large")
        if not files.clone(path, draft):
            if not may_copy:
                os.close(os.open(path, os.O_RDONLY))  # it is better to hear now that it cannot be read
                self.pinned.append(os.path.normpath(path))
                return member
            shutil.copyfile(path, draft)
            self.copied += member.size
        elif not may_copy and identity(os.stat(path)) == member.content:  # hashing it would take too long
            return self._name_draft(draft, member, member.content)
        with open(draft, "rb") as copy:
            return self._name_draft(
                draft, member, hashlib.file_digest(copy, "sha256").hexdigest()[:ID_DIGITS]
            )

    def _name_draft(self, draft: str, member: Member, id: str) -> Member:
        size = os.path.getsize(draft)
        if self._has(id):
            os.unlink(draft)
        else:
            os.chmod(draft, 0o400)
            os.rename(draft, self._draft(id))
            self._drafts.add(id)
        return Member(*member[:3], size, id)

    def _has(self, id: str) -> bool:
        return id in self._drafts or os.access(self._store.path(id), os.F_OK)

    def _draft(self, name: str) -> str:
        if not self._has_folder:
            _make(self._store.folder)
            os.makedirs(self._folder, 0o700)
            self._has_folder = True
        return f"{self._folder}/{name}"


def _make(folder: Path) -> None:
    if not folder.is_dir():
        _make(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folders([folder.parent])


def _read_json(path: str | Path) -> Any:
    with open(path, "rb") as file:
        try:
            return json.load(file)
        except ValueError:
            raise OSError(0, "it is damaged", str(path)) from None
