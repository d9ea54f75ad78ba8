"""What an executor's tasks share: their job's ad, and a snapshot of their modules, inputs and software."""

from __future__ import annotations

import os
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

import classads
from classads.arguments import join_arguments
from gahp.projects import is_project
from glidein import files
from glidein.plan import TASK_FOLDER
from gridmanager.attributes import MODULES, SOFTWARE, SOFTWARE_VARIABLES, TASK_WORKER
from gridmanager.client import Client
from gridmanager.client.paths import join_remaps, split_list, split_remaps
from gridmanager.client.quoting import unexpanded
from gridmanager.executor import modules, packages, project, runner
from gridmanager.executor.pickling import digest_of, dumps
from gridmanager.executor.places import Places
from gridmanager.submit import command_ad

RESULTS = "results"
"""In the executor's folder."""
_BEARING_ON_RESULTS = ("Environment", "ContainerImage", MODULES)
_CHECKING_SHARE = 0.05
"""Of the time, the most that goes on looking for edits of the modules."""
_CHECKING_BURST = 1.0
"""Seconds of idleness whose share can be saved up, so that a few submits in a row all look."""


class Context(NamedTuple):
    ad: Mapping[str, Any]
    snapshot: str
    digest: str
    """Of all in it that a task's result may depend on."""

    def with_inputs(self, paths: list[Path]) -> dict[str, Any]:
        """The attributes of a task that also has these files, beside the runner."""
        listed, remaps = (_text(self.ad, name) for name in ("TransferInput", "TransferInputRemaps"))
        own = join_remaps({str(path): f"{TASK_FOLDER}/{path.name}" for path in paths})
        inputs = ",".join([listed, *map(str, paths)])
        return {"TransferInput": inputs, "TransferInputRemaps": f"{remaps};{own}"}


class Contexts:
    """Makes a context, and another whenever the caller's modules have changed."""

    def __init__(
        self,
        client: Client,
        folder: Path,
        ad: Mapping[str, Any],
        places: Places,
        finds_software: bool,
        initializer: Callable[[], object],
        is_named: bool,
    ) -> None:
        """With `finds_software`, tasks at sites get the caller's own packages, unless the ad gives others."""
        self._client, self._folder, self._ad = client, folder, dict(ad)
        self._initializer, self._initializer_digest = dumps(initializer), digest_of(initializer)
        self._inputs = [Path(_text(ad, "Iwd"), path) for path in split_list(_text(ad, "TransferInput"))]
        self._is_named = is_named
        self._loaded = set[str]()
        self._imports = 0
        self._looking = threading.Lock()
        has_own = any(map(ad.get, (SOFTWARE, MODULES, "ContainerImage")))
        self._finds_software = finds_software and not has_own and not places.is_here
        has_python = has_own or self._finds_software
        if not (has_python or places.is_here):
            places.require_python()
        self._ad["Cmd"] = "python3" if has_python else sys.executable if places.is_here else "$$(Python)"
        self._ad["Requirements"] = classads.to_json(places.requirements(has_python or places.is_here))
        self._installed = None if has_python or not places.is_here else packages.versions()
        self._home = modules.folder()
        self._elsewhere: list[Path] = []
        self._seen: object = None
        self._due = 0.0
        self._context: Context | None = None

    def current(self) -> Context:
        with self._looking:
            if self._context is None:
                self._context = self._make()
            elif (start := time.monotonic()) >= self._due:
                seen = self._look()
                cost = (time.monotonic() - start) / _CHECKING_SHARE
                self._due = max(self._due, start - _CHECKING_BURST) + cost
                if seen != self._seen:
                    self._context = self._make()
            return self._context

    def _modules(self) -> dict[str, Path]:
        return modules.files_of([*self._elsewhere, *modules.beside(self._home)])

    def _look(self) -> object:
        if self._imports != (count := len(sys.modules)):  # as by a later cell of a notebook
            new = {name for name in list(sys.modules) if "." not in name} - self._loaded
            self._imports, self._loaded = count, self._loaded | new
            self._elsewhere += modules.located(new)
        paths = [*self._modules().values(), *self._inputs]
        return {path: files.version(path) for path in paths}

    def _make(self) -> Context:
        self._elsewhere = [*modules.located([*modules.imported_by(self._modules().values()), *self._loaded])]
        self._seen, own = self._look(), self._modules()
        code = {name: path.read_bytes() for name, path in sorted(own.items())}
        ad = self._ad | self._software(modules.imported_by(own.values())) | self._program(own, code)
        taken = self._client.connection.safe_call("POST", "snapshots", {"ad": ad, "project": self._is_named})
        named = (
            its
            for source, its in taken["contents"].items()
            if not (is_project(source) or source.startswith(str(self._folder)))
        )
        settings = [self._installed, *map(ad.get, _BEARING_ON_RESULTS)]
        if taken["project"]:
            apart = {os.path.realpath(path) for path in (*own.values(), modules.script()) if path}
            data = {
                path: its for path, its in taken["project"].items() if os.path.realpath(path) not in apart
            }
            settings.append(project.version(self._folder / "project.json", data, self._is_result))
        digest = digest_of([modules.PYTHON, code, sorted(named), settings, self._initializer_digest])
        return Context(ad | taken["attributes"] | {TASK_WORKER: secrets.token_hex(8)}, taken["id"], digest)

    def _is_result(self, path: str) -> bool:
        """Whether the file is as one of this executor's tasks has left it."""
        origin = self._client.origin(path) or {}
        return origin.get("name") == self._ad["JobBatchName"] and origin["now"] in ("same", "touched")

    def _software(self, imported: set[str]) -> dict[str, Any]:
        if not self._finds_software:
            return {}
        path = str(own_software(self._folder.parent, imported))
        made = command_ad(["python3"], [f"software={unexpanded(path)}"])
        return {name: made[name] for name in (SOFTWARE, SOFTWARE_VARIABLES)}

    def _program(self, own: Mapping[str, Path], code: Mapping[str, bytes]) -> dict[str, Any]:
        """A module in the job's project stays in its place there, beside any files that it reads."""
        start, project = Path(_text(self._ad, "Iwd")), _text(self._ad, "ProjectDir")
        inside = {
            name: path
            for name, path in own.items()
            if project and path.is_relative_to((start / project).resolve())
        }
        roots = sorted(
            {os.path.relpath(str(path).removesuffix(name), start) for name, path in inside.items()}
        )
        library = Path(cloudpickle.__path__[0])
        contents = {f"cloudpickle/{path.name}": path.read_bytes() for path in library.glob("*.py")}
        contents |= {f"modules/{name}": data for name, data in code.items() if name not in inside}
        contents |= {"runner.py": Path(runner.__file__).read_bytes(), runner.INITIALIZER: self._initializer}
        program = str(_written(self._folder, contents))
        words = [f"{TASK_FOLDER}/runner.py", modules.PYTHON, f"{TASK_FOLDER}/modules", *roots, "."]

        def remapped(name: str, more: Mapping[str, str]) -> str:
            return join_remaps({**split_remaps(_text(self._ad, name)), **more})

        return {
            "Arguments": join_arguments(words),
            "TransferInput": ",".join([*split_list(_text(self._ad, "TransferInput")), program]),
            "TransferInputRemaps": remapped("TransferInputRemaps", {program: TASK_FOLDER}),
            "TransferOutputRemaps": remapped(
                "TransferOutputRemaps", {runner.RESULTS: str(self._folder / RESULTS)}
            ),
        }


def own_software(parent: Path, imported: set[str]) -> Path:
    """A requirements file for this Python and its packages. Equal lists have one path, and so one lock."""
    wanted, constraints = packages.requirements(imported)
    texts = {"requirements.txt": f"-c constraints.txt\n{wanted}", "constraints.txt": constraints}
    texts[".python-version"] = modules.PYTHON
    folder = _written(parent / ".software", {name: text.encode() for name, text in texts.items()})
    return folder / "requirements.txt"


def _text(ad: Mapping[str, Any], name: str) -> str:
    return str(classads.from_json(ad.get(name) or ""))


def _written(parent: Path, contents: Mapping[str, bytes]) -> Path:
    """A folder with these files, which is named after them."""
    if not (folder := parent / f"files-{digest_of(sorted(contents.items()))}").exists():
        draft = parent / f"draft-{secrets.token_hex(8)}"
        for name, data in contents.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        try:
            draft.rename(folder)
        except OSError:  # another program was first
            shutil.rmtree(draft)
    return folder
