"""`SITE:path`, through the site's helper and so over its one login. Each piece passes through a carrier."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from gridmanager.data.endpoints import base
from gridmanager.data.endpoints.base import Endpoint, FileEntry, PartialFile, regrouped
from gridmanager.data.endpoints.local import doing
from gridmanager.jobs.locations import Checksum, Location


class AtSite(Endpoint):
    def __init__(self, call: Callable[..., Any], scratch: Path) -> None:
        """`call` takes an operation of `backends.files.userfiles` and its arguments."""
        self._call = call
        self._scratch = scratch
        self._piece = 1 << 18

    def stat(self, location: Location) -> FileEntry | None:
        found = self._call("stat", path=location.path)
        return FileEntry(**found) if found else None

    def occupant(self, location: Location) -> FileEntry | None:
        probe = location.parent.child(base.DRAFT_PREFIX + secrets.token_hex(12))
        found = self._call("occupant", path=location.path, probe=probe.path)
        return FileEntry(**found) if found else None

    def walk(self, folder: Location) -> Iterator[FileEntry]:
        return (FileEntry(**found) for found in self._call("walk", path=folder.path, deep=True))

    def children(self, folder: Location) -> Iterator[FileEntry]:
        return (FileEntry(**found) for found in self._call("walk", path=folder.path, deep=False))

    def read(self, location: Location, entry: FileEntry, offset: int = 0) -> Iterator[bytes]:
        with self._carrier() as carrier:
            while True:
                last = self._call("read", path=location.path, offset=offset, carrier=carrier)
                yield (piece := Path(carrier).read_bytes())
                offset += len(piece)
                if last:
                    break
        if entry.version not in ("", last["version"]):
            raise base.changed(location)

    def own_checksum(self, location: Location, algorithm: str) -> Checksum | None:
        digits = self._call("checksum", path=location.path, algorithm=algorithm)
        return Checksum(algorithm, digits) if digits else None

    def make_folder(self, location: Location, umask: int = 0) -> None:
        self._call("make_folder", path=location.path, umask=umask)

    def begin(self, draft: PartialFile, resume: bool) -> None:
        paths = {"folder": draft.target.parent.path, "target": draft.target.path}
        draft.offset, draft.free = self._call(
            "begin", draft=draft.location.path, resume=resume, umask=draft.umask, **paths
        )

    def write(self, draft: PartialFile, chunks: Iterable[bytes]) -> None:
        offset = draft.offset
        with self._carrier() as carrier:
            for piece in regrouped(chunks, (self._piece for _ in itertools.count())):
                Path(carrier).write_bytes(piece)
                self._piece = self._call("write", path=draft.location.path, offset=offset, carrier=carrier)
                offset += len(piece)

    def copy_inside(self, source: Location, draft: PartialFile) -> Iterator[int]:
        offset, size = draft.offset, draft.source.size or 0
        while offset < size:
            offset += self._call("copy", source=source.path, draft=draft.location.path, offset=offset)
            yield min(offset, size)

    def publish(self, draft: PartialFile) -> None:
        paths = {"draft": draft.location.path, "target": draft.target.path}
        self._call("publish", mode=draft.final_mode(None), mtime_ns=draft.source.mtime_ns, **paths)

    def delete(self, location: Location, folder: bool = False) -> None:
        self._call("delete", path=location.path, tree=folder)

    def delete_tree(self, folder: Location) -> None:
        self.delete(folder, folder=True)

    @contextlib.contextmanager
    def _carrier(self) -> Iterator[str]:
        """A file that the helper can open too. On Linux it is in memory, and so spares the disk."""
        with doing("use", self._scratch):
            if sys.platform == "linux":
                with open(os.memfd_create("carrier"), "rb") as memory:
                    yield f"/proc/{os.getpid()}/fd/{memory.fileno()}"
            else:
                with tempfile.NamedTemporaryFile(dir=self._scratch) as file:
                    yield file.name
