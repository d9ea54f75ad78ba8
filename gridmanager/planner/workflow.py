"""An abstract workflow: jobs that name programs and logical files, and nothing of where they are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gridmanager.catalog.names import Value


class Profile(NamedTuple):
    environment: Mapping[str, str] = {}
    commands: Mapping[str, str] = {}
    """Submit commands, by name."""
    node: Mapping[str, Any] = {}
    """Options of its DAG node, and the `site` that it must run at."""

    def over(self, base: Profile) -> Profile:
        if not any(self) or not any(base):
            return self if any(self) else base
        return Profile(*({**under, **own} for under, own in zip(base, self, strict=True)))


class Executable(NamedTuple):
    path: str
    installed_at: str | None
    """None if it is on this computer, and travels with the job."""
    profile: Profile


@dataclass(frozen=True, eq=False)
class Transformation:
    name: str
    programs: tuple[Executable, ...]

    def at(self, site: str) -> Executable | None:
        usable = [program for program in self.programs if program.installed_at in (site, None)]
        return min(usable, key=lambda program: program.installed_at is None, default=None)


class Output(NamedTuple):
    stage_out: bool
    register: bool
    metadata: Mapping[str, Value]


@dataclass(eq=False, slots=True)
class AbstractJob:
    id: str
    transformation: Transformation
    arguments: list[str]
    inputs: list[str]
    outputs: dict[str, Output]
    streams: Mapping[str, str]
    """The files that are its `stdin`, `stdout` and `stderr`."""
    profile: Profile


@dataclass
class Workflow:
    name: str
    jobs: list[AbstractJob]
    dependencies: list[tuple[AbstractJob, AbstractJob]]
    """Parent and child, beyond what follows from the files."""
    replicas: dict[str, list[dict[str, Any]]]
    """The replicas of each logical file, in the form in which the catalog registers them."""
