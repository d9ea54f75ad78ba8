"""What a job was sent, by its name in the sandbox, so that what it changed can go back where it came from."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from gahp.projects import is_project
from gahp.store import Store
from gahp.trees import ID_DIGITS, Member, id_of
from glidein.plan import Input
from gridmanager.jobs import launch
from gridmanager.jobs.job import Job
from gridmanager.sandbox.delivery import Output, PackedFile, size_of
from gridmanager.sandbox.names import in_real_folder


class SentInputs:
    def __init__(self, job: Job, store: Store) -> None:
        self._store = store
        self._by_top: dict[str, list[tuple[int, Input]]] = {}
        """By the first part of their names. `.` has the folders whose contents lie at the top."""
        self._above: set[str] = set()
        for number, item in enumerate(launch.inputs_of(job)):
            self._by_top.setdefault(item["name"].partition("/")[0], []).append((number, item))
            self._above.update(map(str, Path(item["name"]).parents))

    def source_of(self, name: str) -> tuple[Path, str] | None:
        """The real path of the input that it is or lies in, and its own path below that, if any."""
        if (found := self._find(name)) is None:
            return None
        source = Path(found[0]["source"])
        if is_project(found[0]["source"]):  # whose links were followed, and so are followed back
            folder = found[1]
            while folder and not self._has(found[0], folder, folder=True):
                folder = folder.rpartition("/")[0]
            return Path(os.path.realpath(f"{source}{folder}")), found[1][len(folder) + 1 :]
        is_folder = bool(found[1]) or source.is_dir()
        return Path(os.path.realpath(source)) if is_folder else in_real_folder(source), found[1][1:]

    def member(self, name: str) -> Member | None:
        """What its snapshot has under this name."""
        found = self._find(name)
        return (self._members(found[0]) or {}).get(found[1]) if found else None

    def is_unchanged(self, name: str, output: Output) -> bool:
        """Whether it is a folder that came with the inputs, or a file with the content that it came with."""
        if output.source is None and name in self._above:
            return True
        if (member := self.member(name)) is None:
            return False
        if member.size is None or output.source is None or output.link is not None:
            return member.size is None and output.source is None
        if size_of(output.source) != member.size:
            return False
        if isinstance(output.source, bytes):
            return id_of(output.source) == member.content
        if isinstance(output.source, PackedFile):
            return id_of(output.source.read_bytes()) == member.content
        with output.source.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:ID_DIGITS] == member.content

    def _find(self, name: str) -> tuple[Input, str] | None:
        """The input, and its name as a member of that. A later input was laid over an earlier one."""
        near = sorted([*self._by_top.get(name.partition("/")[0], ()), *self._by_top.get(".", ())])
        best, deepest = None, 0
        for _, item in near:
            if item["name"] == ".":
                below, depth = f"/{name}", 0
            elif f"{name}/".startswith(f"{item['name']}/"):
                below, depth = name[len(item["name"]) :], item["name"].count("/") + 1
            else:
                continue
            if below and not self._has(item, "", folder=True):
                continue
            parts = below.split("/")[1:]
            while parts and not self._has(item, "/" + "/".join(parts)):
                parts.pop()
            if depth + len(parts) >= max(deepest, 1):
                best, deepest = (item, below), depth + len(parts)
        return best

    def _has(self, item: Input, below: str, folder: bool = False) -> bool:
        if (members := self._members(item)) is None:
            return (os.path.isdir if folder else os.path.lexists)(item["source"] + below)
        return below in members and not (folder and members[below].size is not None)

    def _members(self, item: Input) -> Mapping[str, Member] | None:
        """None if no snapshot has it."""
        with contextlib.suppress(OSError, KeyError):
            return _by_name(self._store, self._root(item["root"])[item["source"]])
        return None

    @functools.cached_property
    def _root(self) -> functools._lru_cache_wrapper[Mapping[str, str]]:
        return functools.cache(self._store.root)


@functools.lru_cache(maxsize=32)
def _by_name(store: Store, tree: str) -> Mapping[str, Member]:
    return {member.name: member for member in store.tree(tree)}
