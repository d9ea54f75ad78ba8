"""A startd's store: the entries that the manager has sent, from which sandboxes are filled."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from glidein import files, packs, sharing
from glidein.durable import replacing

log = logging.getLogger(__name__)


class NodeStore:
    """The manager decides what it keeps, and is trusted."""

    def __init__(self, folder: str) -> None:
        self.sizes: dict[str, int] = {}
        """Of the entries that are whole."""
        self._folder = folder
        self._versions: dict[str, object] = {}
        self._arriving: dict[str, bool] = {}
        """Whether each is good so far."""
        self._shared: set[str] = set()
        """Those of which jobs may share copies. To look for those reads the whole folder."""

    def append(self, key: str, data: bytes) -> None:
        try:
            if key not in self._arriving:
                self.drop(key)
                os.makedirs(self._folder, exist_ok=True)  # a node may purge its scratch space
            if self._arriving.setdefault(key, True):
                with open(f"{self._folder}/{key}", "ab") as file:
                    file.write(data)
        except OSError as error:
            self._arriving[key] = False
            log.warning("cannot store an input: %s", error)

    def seal(self, key: str) -> bool:
        """All of it has been sent. False if it could not be stored."""
        if self._arriving.pop(key, False):
            with contextlib.suppress(OSError):
                self.sizes[key] = os.path.getsize(path := f"{self._folder}/{key}")
                self._versions[key] = files.version(path)
        return key in self.sizes

    def adopt(self, key: str, path: str) -> bool:
        """Keep a copy of a file as an entry, if it is new and there is room. It may run in a thread."""
        if key in self.sizes or key in self._arriving:
            return False
        try:
            os.makedirs(self._folder, exist_ok=True)
            with replacing(entry := Path(self._folder, key)) as draft:
                shutil.copyfile(path, draft)
            self._versions[key], self.sizes[key] = files.version(entry), entry.stat().st_size
        except OSError:
            return False
        return True

    def drop(self, key: str) -> None:
        for table in (self.sizes, self._versions, self._arriving):
            table.pop(key, None)
        with contextlib.suppress(OSError):
            os.unlink(f"{self._folder}/{key}")
        if key in self._shared:
            self._shared.remove(key)
            sharing.drop_copies(f"{self._folder}/{key}")

    def drop_unfinished(self) -> None:
        for key in list(self._arriving):
            self.drop(key)

    def damaged(self, keys: Iterable[str]) -> list[str]:
        """Those that something else has removed or written to."""
        return [key for key in keys if files.version(f"{self._folder}/{key}") != self._versions[key]]

    def fill(self, sandbox: str, recipe: packs.Recipe, shared: sharing.SharedFiles | None = None) -> None:
        """Raises OSError. It may run in a thread."""
        for pack in recipe["packs"]:
            packs.unpack(f"{self._folder}/{pack}", sandbox)
        for path in (f"{sandbox}/{name}" for name in recipe["removed"]):
            with _keeping_time(os.path.dirname(path)):
                (files.remove if os.path.isdir(path) else os.unlink)(path)
        for key, name, mode in recipe["large"]:
            source, target = f"{self._folder}/{key}", f"{sandbox}/{name}"
            with _keeping_time(os.path.dirname(target)):
                if shared and sharing.is_shared(shared.launch, name, os.path.getsize(source)):
                    self._shared.add(key)
                    shared.place(source, name, target, mode, functools.partial(_copy, source, target))
                else:
                    _copy(source, target, mode)


def _copy(source: str, target: str, mode: int) -> None:
    with _keeping_time(target):
        os.unlink(target)
        if not files.clone(source, target):
            shutil.copyfile(source, target)
        os.chmod(target, mode)


@contextlib.contextmanager
def _keeping_time(path: str) -> Iterator[None]:
    mtime = os.stat(path).st_mtime_ns
    yield
    os.utime(path, ns=(mtime, mtime))
