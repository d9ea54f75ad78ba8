"""Reads a software file as far as is needed to hand it to the resolvers."""

from __future__ import annotations

import codecs
import os
import re
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gridmanager.errors import UserError, shown
from gridmanager.jobs.software import PYTHON

_INCLUDE = re.compile(r"^\s*(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(\S+)", re.M)
_INDEX = re.compile(
    r"^\s*(-i|-f|--index-url|--extra-index-url|--find-links)[\s=]+(\S+)|^\s*(--no-index)", re.M
)
_OWN_FOLDER = re.compile(r"^[\s-]*(?:(?:e|editable)[\s=]+)?\./?(?:\[.*\])?\s*(?:#.*)?$", re.M)
_SETUPTOOLS = ["setuptools>=40.8", "wheel"]
_TOOLS_OF_BACKENDS = {
    "mesonpy": ["ninja", "patchelf; sys_platform == 'linux'"],
    "scikit_build_core.build": ["cmake", "ninja"],
}
"""What these ask for only once they run, when a node may have no index."""


@dataclass
class Spec:
    folder: str
    python: str = ""
    """The versions that will do, in conda's syntax."""
    channels: list[str] = field(default_factory=list)
    conda: list[str] = field(default_factory=list)
    requirements: str = ""
    """The lines of a requirements file."""
    file: str = ""
    """Or else a file that uv reads."""
    packages: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    read: list[str] = field(default_factory=list)
    index_options: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, file: str) -> Spec:
        """Raises UserError or OSError."""
        if file == PYTHON:
            return cls("/", python=_usual_python(""))
        spec = cls(_base_of(file))
        spec.read += (f"{spec.folder}/{name}" for name in (".python-version", "uv.toml"))
        spec.read.append(file)
        if file.endswith((".yml", ".yaml")):
            spec._add_environment(file)
        elif file.endswith((".toml", ".lock")):
            spec._add_project(file)
        else:
            spec.file = file
            spec._follow(text_of(file), os.path.dirname(file))
        if not spec.conda:
            spec.python = _chosen_python(spec.folder) or _usual_python(spec._required_python(file))
        return spec

    def _add_project(self, file: str) -> None:
        self.file, settings = file, toml_of(file)
        if file.endswith("/uv.lock"):
            self.read.append(f"{self.folder}/pyproject.toml")
        elif file.endswith("/pyproject.toml") and uv_settings(settings).get(
            "package", "build-system" in settings
        ):
            self.packages.append(self.folder)

    def _required_python(self, file: str) -> str:
        if file.endswith((".toml", ".lock")) and (required := toml_of(file).get("requires-python")):
            return str(required)
        self.read.append(project := f"{self.folder}/pyproject.toml")
        table = toml_of(project).get("project", {}) if os.path.isfile(project) else {}
        return str(table.get("requires-python", ""))

    def _add_environment(self, file: str) -> None:
        import yaml  # the manager needs only this module's functions

        try:  # as text throughout, so that 3.10 stays what it is
            document = yaml.load(text_of(file), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise UserError(f"it is not YAML: {' '.join(str(error).split())}") from None
        if not isinstance(document, dict) or not isinstance(document.get("dependencies"), list):
            raise UserError("it has no list of `dependencies`")
        self.channels = [
            name for name in _texts(document.get("channels") or [], "channels") if name != "nodefaults"
        ]
        for item in document["dependencies"]:
            if isinstance(item, dict) and list(item) == ["pip"]:
                self.requirements += "".join(f"{line}\n" for line in _texts(item["pip"] or [], "pip"))
            else:
                self.conda += _texts([item], "dependencies")
        self.conda = self.conda or ["python"]
        self._follow(self.requirements, self.folder)
        variables = document.get("variables") or {}
        if not isinstance(variables, dict) or not all(
            re.fullmatch(r"[A-Za-z_]\w*", n, re.A) for n in variables
        ):
            raise UserError("`variables` must give a value for each of some variables' names")
        self.variables = dict(zip(variables, _texts(list(variables.values()), "variables"), strict=True))

    def _follow(self, requirements: str, folder: str) -> None:
        """Note the indexes of a requirements file, and the files that it includes."""
        for option, value, alone in _INDEX.findall(requirements):
            self.index_options.append(alone or f"{option} {value}")
        for name in _INCLUDE.findall(requirements):
            path = os.path.normpath(os.path.join(folder, name))
            if path not in self.read and "://" not in name:
                self.read.append(path)
                if os.path.isfile(path):  # or else uv says so
                    self._follow(text_of(path), os.path.dirname(path))


def text_of(path: str) -> str:
    data = Path(path).read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes it
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def toml_of(path: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text_of(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not TOML: {error}") from None
    for name in ("build-system", "project", "tool"):
        if not isinstance(document.get(name, {}), dict):
            raise UserError(f"in {path}, `{name}` must be a table")
    return document


def uv_settings(pyproject: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = pyproject.get("tool", {}).get("uv", {})
    return settings


def build_requirements(pyproject: dict[str, Any]) -> list[str]:
    system = pyproject.get("build-system", {})
    if "build-backend" not in system:
        return [*system.get("requires", ()), *_SETUPTOOLS]
    tools = _SETUPTOOLS[1:] if system["build-backend"].startswith("setuptools") else []
    return [*system.get("requires", ()), *_TOOLS_OF_BACKENDS.get(system["build-backend"], tools)]


def _base_of(file: str) -> str:
    """Where its relative paths start. In a file such as requirements/base.txt, `-e .` means the project."""
    above = Path(file).parents if _OWN_FOLDER.search(text_of(file)) else ()
    projects = (path for path in above if (path / "pyproject.toml").exists() or (path / "setup.py").exists())
    return str(next(projects, os.path.dirname(file)))


def _texts(items: object, key: str) -> list[str]:
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise UserError(f"under `{key}`, {shown(str(items))} is not a list of plain text")
    return items


def _chosen_python(folder: str) -> str | None:
    if not os.path.isfile(path := f"{folder}/.python-version"):
        return None
    found = re.search(r"^\s*(?:c?python[-@]?)?(3(\.\d+){0,2})\b", text_of(path), re.M)
    return found and f"{found[1]}.*"  # it may also name one of pyenv's environments


def _usual_python(required: str) -> str:
    """The manager's own, if that will do. The very newest often has no wheels yet."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        allowed = SpecifierSet(required)
    except InvalidSpecifier:
        raise UserError(f"requires-python is {shown(required)}, which names no versions") from None
    own = sys.version_info.minor
    for minor in sorted(range(6, 40), key=lambda minor: (abs(minor - own), -minor)):
        if any(allowed.contains(f"3.{minor}.{patch}") for patch in range(40)):
            return ",".join([f"3.{minor}.*", *sorted(map(str, allowed))])
    raise UserError(f"requires-python is {shown(required)}, which allows no Python 3")
