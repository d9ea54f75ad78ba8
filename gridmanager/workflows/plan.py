"""A request to run a DAG, and the DAG that it comes to once rescue files and options are applied."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gridmanager.errors import shown
from gridmanager.workflows import rescue
from gridmanager.workflows.graph import DagGraph
from gridmanager.workflows.parser import DagParser


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Nearly all that reading makes is kept, and searching it for garbage would add half to the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@dataclass(frozen=True)
class DagRequest:
    file: str
    directory: str
    """The submitter's folder, from which every relative path starts."""
    environment: Mapping[str, str] = field(default_factory=dict)
    name: str | None = None
    site: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings that override those of the CONFIG file."""
    force: bool = False
    """Start afresh, whatever rescue files there are."""
    rescue: str | None = None
    """A rescue or save file to start from, in place of the latest."""
    outer: tuple[int, ...] = ()
    """For a sub-DAG, the ids of the DAGs around it, the outermost first."""
    umask: int | None = None
    """The submitter's."""

    @property
    def path(self) -> str:
        return os.path.join(self.directory, self.file)


@dataclass(frozen=True)
class DagPlan:
    request: DagRequest
    dag: DagGraph
    resumed_from: str | None

    @classmethod
    @_no_collection()
    def read(cls, request: DagRequest, locate: Callable[[str], str] = str) -> DagPlan:
        """Read the DAG's files, and its rescue file. It blocks, and changes nothing on disk."""
        parser = DagParser(DagGraph(request.file, request.directory), locate=locate)
        dag, start = parser.read(), request.rescue
        if start is None and dag.settings.auto_rescue and not request.force:
            start = rescue.latest(dag)
        return cls._finish(request, parser, start)

    @classmethod
    @_no_collection()
    def unpack(cls, packed: bytes, environment: Mapping[str, str]) -> DagPlan:
        """The DAG as it was submitted, whatever has become of its files."""
        fields, texts, start = json.loads(zlib.decompress(packed))
        request = DagRequest(**fields | {"outer": tuple(fields["outer"]), "environment": environment})
        parser = DagParser(DagGraph(request.file, request.directory), texts)
        parser.read()
        return cls._finish(request, parser, start)

    def warn_of_missing_files(self) -> None:
        """An earlier step may write one; but if it is a typing error, the user wants to know now."""
        dag, seen = self.dag, set()
        path = {**self.request.environment, **dag.environment}.get("PATH")
        for node in (node for node in dag.nodes if not node.done):
            scripts = [script.words[0] for script in (node.pre, node.post, node.hold) if script]
            needed = not (node.noop or node.pre)
            own = [node.description] if needed and isinstance(node.description, str) else []
            for name in (name for name in (*own, *scripts) if (node.directory, name) not in seen):
                seen.add((node.directory, name))
                found = os.path.exists(os.path.join(dag.directory, node.directory, name))
                if not found and not (name in scripts and "/" not in name and shutil.which(name, path=path)):
                    dag.warn(node.place, f"{node.name} needs {shown(name)}, which is not there yet")

    def pack(self) -> bytes:
        """All but the environment, which may hold secrets."""
        whole = [
            dataclasses.asdict(dataclasses.replace(self.request, environment={})),
            self.dag.texts,
            self.resumed_from,
        ]
        return zlib.compress(json.dumps(whole).encode(), 1)

    @classmethod
    def _finish(cls, request: DagRequest, parser: DagParser, start: str | None) -> DagPlan:
        if start is not None:
            parser.read_rescue(start)
        parser.dag.settings = dataclasses.replace(parser.dag.settings, **request.settings)
        return cls(request, parser.dag, start)
