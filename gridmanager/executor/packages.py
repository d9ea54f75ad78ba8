"""Lists the packages that are installed for the calling program, so that a site can be given the same."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
from collections.abc import Collection, Iterable, Iterator
from importlib.metadata import Distribution

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

_TOOLS = ("gridmanager", "pip", "uv", "conda", "ipykernel", "ipython", "jupyter", "jupyterlab", "notebook")
"""They serve the program that submits, and stay here along with what only they need."""


def requirements(imported: Collection[str]) -> tuple[str, str]:
    """The text of a requirements file, and of its constraints. `imported` are names of modules.

    A package that another needs is only a constraint, since it may not be needed on a site's system.
    """
    found = reversed([each for each in importlib.metadata.distributions() if each.metadata["Name"]])
    installed: dict[str, Distribution] = {canonicalize_name(each.name): each for each in found}
    local = {name for name, each in installed.items() if _origin(each).get("url", "").startswith("file:")}
    given = {name: each for name, each in installed.items() if name in _TOOLS or name not in local}
    needed = {need for each in given.values() for need in _needs(each)}
    providers = importlib.metadata.packages_distributions()
    used = {canonicalize_name(name) for module in imported for name in providers.get(module, ())}
    tops = {name for name in given if (name not in needed or name in used) and name not in _TOOLS}

    def lines(names: Iterable[str]) -> str:
        return "".join(f"{_pinned(name, installed[name])}\n" for name in sorted(names))

    return lines(tops), lines(given.keys() - tops - set(_TOOLS))


def versions() -> list[str]:
    return sorted(f"{each.metadata['Name']} {each.version}" for each in importlib.metadata.distributions())


def _needs(package: Distribution) -> Iterator[str]:
    for line in package.requires or ():
        with contextlib.suppress(InvalidRequirement):
            if not (need := Requirement(line)).marker or need.marker.evaluate({"extra": ""}):
                yield canonicalize_name(need.name)


def _origin(package: Distribution) -> dict[str, str]:
    """Where it came from, if that was not an index. conda's builds name a folder that was the builder's."""
    if (package.read_text("INSTALLER") or "").strip() == "conda":
        return {}
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    return {"url": origin.get("url", ""), **origin.get("vcs_info", {})}


def _pinned(name: str, package: Distribution) -> str:
    origin = _origin(package)
    if "vcs" in origin:
        return f"{name} @ {origin['vcs']}+{origin['url']}@{origin['commit_id']}"
    return (
        f"{name} @ {origin['url']}" if origin.get("url") else f"{name}=={package.version.partition('+')[0]}"
    )
