"""Makes the lock of a software file: the conda packages, with Python, and then those from Python indexes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from packaging.utils import canonicalize_name

from gridmanager.errors import UserError
from gridmanager.software import conda, pypi
from gridmanager.software.model import Environment, Lock, LockRequest, Platform, PypiPackage
from gridmanager.software.passwords import Passwords, expanded, hidden
from gridmanager.software.spec import Spec, build_requirements, toml_of

_ON_PYPI = {"pytorch": "torch", "matplotlib-base": "matplotlib", "dask-core": "dask", "pytables": "tables"}
"""Well-known conda packages that PyPI calls otherwise."""


def lock(request: LockRequest) -> Lock:
    spec = Spec.of(request.file)
    specs = list(spec.conda)
    if "python" not in map(conda.name_of, specs):
        specs.append(f"python {spec.python}".strip())
    if has_pypi := bool(spec.file or spec.requirements):
        specs.append("uv")
    channels = conda.channel_urls(spec.channels, specs)
    solutions = conda.Solver(channels, Passwords(spec.read)).agree(specs, _oldest(request.platforms))
    environment = Environment(channels, specs, solutions, [], [], spec.variables)
    platforms, folders = [solution.platform for solution in solutions], list(spec.packages)
    if has_pypi:
        installed: dict[str, str] = {
            canonicalize_name(_ON_PYPI.get(each.name, each.name)): each.version
            for each in solutions[0].packages
            if each.is_pinned and each.name != "python"
        }
        resolver = pypi.Resolver(spec.folder, environment.python, list(map(expanded, spec.index_options)))
        found = resolver.lock(spec, platforms, [f"{name}=={version}" for name, version in installed.items()])
        environment.pypi.extend(each for each in found.packages if installed.get(each.name) != each.version)
        _check(environment.pypi, environment.python, platforms)
        folders = list(dict.fromkeys([*folders, *found.folders]))
    for project in (f"{folder}/pyproject.toml" for folder in folders):
        environment.build_requirements.append(
            build_requirements(toml_of(project) if os.path.isfile(project) else {})
        )
    local = (file.url for each in environment.pypi for file in (*each.wheels, each.source) if file)
    read = [*spec.read, *(url for url in local if url.startswith("/"))]
    return Lock(environment, folders, read, [hidden(expanded(option)) for option in spec.index_options])


def _oldest(platforms: Sequence[Platform]) -> list[Platform]:
    """One for each system and processor, since what suits an old glibc suits a newer one. Linux is first."""
    oldest = {platform.subdir: platform for platform in sorted(platforms, reverse=True)}
    return sorted(
        oldest.values(), key=lambda platform: (platform.system != "Linux", platform.machine != "x86_64")
    )


def _check(packages: Sequence[PypiPackage], python: str, platforms: Sequence[Platform]) -> None:
    """Raises UserError unless some platform can have them all."""
    failures = []
    for platform in platforms:
        try:
            pypi.files_for(packages, python, platform)
            return
        except UserError as error:
            failures.append(error)
    raise failures[0]
