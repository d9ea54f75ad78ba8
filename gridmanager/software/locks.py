"""The locks in the manager's store. A file keeps its lock until something that it was made from changes."""

from __future__ import annotations

import contextlib
import functools
import glob
import logging
import os
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from gahp.projects import project_source
from gahp.store import Store
from gahp.trees import Member, Tree, id_of, identity
from gridmanager.errors import UserError
from gridmanager.jobs.software import PYTHON
from gridmanager.sandbox.store import SOFTWARE
from gridmanager.software.model import KitRequest, Lock, LockRequest, Platform, digest
from gridmanager.software.passwords import hidden
from gridmanager.software.spec import text_of, toml_of
from gridmanager.submit.software import INSTALLER_VARIABLE

log = logging.getLogger(__name__)

Reply = TypeVar("Reply")
_NEEDS = ("dependencies", "optional-dependencies", "requires-python", "dynamic", "name")
_LARGEST_TEXT = 8 << 20


class Resolvers:
    """Runs `resolver.py`, with the variables of whoever last submitted the file. Those stay in memory."""

    def __init__(self) -> None:
        self.variables: dict[str, Mapping[str, str]] = {}
        self._running: set[subprocess.Popen[bytes]] = set()

    def environment(self, file: str) -> dict[str, str]:
        if (given := self.variables.get(file)) is None:
            return dict(os.environ)
        ours = {name: value for name, value in os.environ.items() if not INSTALLER_VARIABLE.fullmatch(name)}
        # A DAG brings all its variables, which must not change what code the resolver is.
        return ours | {name: value for name, value in given.items() if not name.startswith("PYTHON")}

    def ask(self, request: LockRequest | KitRequest, kind: type[Reply]) -> Reply:
        """It blocks. Raises UserError."""
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "gridmanager", "gridmanager.software.resolver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self.environment(request.file),
            start_new_session=True,
        ) as process:
            self._running.add(process)
            reply, errors = process.communicate(msgspec.json.encode(request))
            self._running.discard(process)
        if process.returncode == 0:
            return msgspec.json.decode(reply, type=kind)
        if process.returncode == 2 and reply:
            raise UserError(msgspec.json.decode(reply, type=str))
        log.error("the resolver failed: %s", said := hidden(errors.decode(errors="replace").strip()))
        raise UserError(f"the resolver failed: {said.rpartition(chr(10))[2] or 'it was stopped'}")

    def stop(self) -> None:
        for process in list(self._running):
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


class Locks:
    """The snapshots' Locker. It all blocks."""

    def __init__(self, store: Store, resolvers: Resolvers, platforms: Callable[[], list[Platform]]) -> None:
        """`platforms` gives those that a lock made now must suit."""
        self._platforms = platforms
        self.read = functools.lru_cache(maxsize=16)(self._read)
        self._store = store
        self._resolvers = resolvers
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def use_variables(self, file: str, variables: Mapping[str, str]) -> None:
        self._resolvers.variables[file] = variables

    def lock(self, file: str, platforms: list[Platform] | None = None) -> Tree:
        request = LockRequest(file, platforms or self._platforms())
        root = f"{SOFTWARE}/lock-{digest(request)}"
        if file != PYTHON:
            os.stat(file)
        with self._turns[file], self._store.writing() as writer:
            with contextlib.suppress(OSError):
                ((fingerprint, id),) = self._store.root(root).items()
                if fingerprint == self._fingerprint(file, self.read(tree := self._store.tree(id))):
                    self._store.renew(root)
                    return tree
            try:
                lock = self._resolvers.ask(request, Lock)
            except UserError as error:
                raise UserError(f"software: cannot lock {file}: {error}") from None
            content = msgspec.json.encode(lock)
            tree = (Member("", 0o400, 0, len(content), writer.put(content)),)
            writer.keep(root, {self._fingerprint(file, lock): writer.put_tree(tree)})
        return tree

    def sources(self, lock: Tree) -> Iterator[str]:
        return map(project_source, self.read(lock).packages)

    def _read(self, lock: Tree) -> Lock:
        return msgspec.json.decode(Path(self._store.path(lock[0].content)).read_bytes(), type=Lock)

    def _fingerprint(self, file: str, lock: Lock) -> str:
        paths = list(lock.read)
        for folder in map(glob.escape, lock.packages):
            patterns = ("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt", "requirements/*.txt")
            paths += (path for pattern in patterns for path in sorted(glob.glob(f"{folder}/{pattern}")))
        variables = self._resolvers.environment(file).items()
        settings = {k: hidden(v) for k, v in variables if _chooses_versions(k)}
        return digest([settings, [_essence(path) for path in paths]])


def _chooses_versions(name: str) -> bool:
    prefixes = ("UV_", "PIP_INDEX", "PIP_EXTRA", "CONDA_CHANNEL", "CONDA_OVERRIDE")
    return name.startswith(prefixes) and not name.endswith(("PASSWORD", "USERNAME", "TOKEN"))


def _essence(path: str) -> object:
    """What of a file bears on a lock. A package's version and its tools' settings do not."""
    try:
        if (status := os.stat(path)).st_size > _LARGEST_TEXT:
            return identity(status)
        if not path.endswith("/pyproject.toml"):
            return id_of(hidden(text_of(path)).encode())
        whole = toml_of(path)
        project, tools = whole.get("project", {}), whole.get("tool", {})
        parts = [*map(project.get, _NEEDS), whole.get("build-system"), tools.get("uv")]
        return hidden(repr([*parts, tools.get("poetry") | {"version": ""} if "poetry" in tools else None]))
    except (OSError, UserError, AttributeError, TypeError):  # which locking it again reports
        return None
