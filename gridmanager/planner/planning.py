"""Which jobs must run, where, and which files must move. It takes a few passes over the workflow."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gridmanager.catalog.model import is_under
from gridmanager.errors import UserError, listed
from gridmanager.jobs.locations import Location
from gridmanager.planner.graph import Graph
from gridmanager.planner.survey import Known
from gridmanager.planner.workflow import AbstractJob, Executable, Transformation


class Layout(NamedTuple):
    collection: str
    folder: Path
    output: Location

    def scratch(self, site: str | None = None) -> str:
        if site is None:
            return str(self.folder / "scratch")
        return f"{site}:.gridmanager-scratch/{self.collection}-{_digest(str(self.folder))[:8]}"

    @property
    def dag(self) -> Path:
        return self.folder / f"{self.collection}.dag"

    def check(self) -> None:
        """Jobs overwrite what is in the scratch folder, and the clean-up erases it."""
        scratch = self.scratch()
        if Path(scratch).exists() and not self.dag.exists():
            raise UserError(
                f"{scratch} exists, and is not from a plan of {self.collection}; give another --dir"
            )
        if is_under(str(self.output), Location.parse(scratch)):
            raise UserError(f"what is in {scratch} is erased at the end; give another --output")


class PlannedStep(NamedTuple):
    site: str
    program: Executable
    why: str
    recipe: str


@dataclass
class WorkflowPlan:
    graph: Graph
    files: Mapping[str, Known]
    steps: dict[AbstractJob, PlannedStep] = field(default_factory=dict)
    """The jobs that run, parents first."""
    reused: dict[str, Known] = field(default_factory=dict)
    stage_in: dict[tuple[str, str], str] = field(default_factory=dict)
    """Where each copy goes, by the file's name and the site."""
    stage_out: dict[str, str] = field(default_factory=dict)
    passed_over: dict[str, str] = field(default_factory=dict)
    """The inputs that have a good replica, by the location of another that has changed."""

    @property
    def empty(self) -> bool:
        return not self.steps and not self.stage_out

    def report(self) -> dict[str, Any]:
        return {
            "jobs": [
                {"id": job.id, "name": job.transformation.name, "site": step.site, "why": step.why}
                for job, step in self.steps.items()
            ],
            "pruned": len(self.graph.jobs) - len(self.steps),
            "reused": [{"name": name, "location": file.replicas[0]} for name, file in self.reused.items()],
            "stage_in": [{"name": name, "to": to} for (name, _), to in self.stage_in.items()],
            "stage_out": [{"name": name, "to": to} for name, to in self.stage_out.items()],
        }


def make_plan(
    graph: Graph, files: Mapping[str, Known], sites: Mapping[str, bool], layout: Layout, force: bool = False
) -> WorkflowPlan:
    """`sites` says of each whether it can hold files."""
    plan, recipes = WorkflowPlan(graph, files), _recipes(graph, files)
    given = [file for name, file in files.items() if file.changed and name not in graph.producers]
    if stale := [at for file in given if not file.replicas for at in file.changed]:
        raise UserError(
            f"{listed(stale)} changed after being registered, so what was made from that may be stale; "
            "accept the new content with `grid data register --replace`, or put the old back"
        )
    plan.passed_over = {at: file.path for file in given for at in file.changed}

    def lack(name: str) -> str | None:
        if (file := files.get(name)) is None or not file.replicas:
            return "is missing"
        if force and name in graph.producers:
            return "is to be made afresh"
        recipe = recipes[graph.producers[name]] if name in graph.producers else ""
        if file.recipe and recipe and recipe != file.recipe:
            return "was made from other inputs, arguments or programs"
        return None

    reasons, needed = _prune(graph, lack)
    if missing := [name for name in needed if name not in graph.producers and lack(name)]:
        raise UserError(f"no job makes {listed(missing)}, and no replica of it can be found")
    made = (name for name in needed if name in graph.producers)
    plan.reused = {name: files[name] for name in made if graph.producers[name] not in reasons}
    _place(plan, reasons, recipes, sites)
    readers = Counter((name, step.site) for job, step in plan.steps.items() for name in job.inputs)
    for (name, site), count in readers.items():
        made_now = graph.producers.get(name) in plan.steps
        if count > 1 and sites.get(site) and (made_now or site not in _holders(files[name])):
            plan.stage_in[name, site] = f"{layout.scratch(site)}/{name}"
    for name in graph.wanted:
        target = str(layout.output.child(name))
        if graph.producers[name] in plan.steps or target not in files[name].replicas:
            plan.stage_out[name] = target
    return plan


def _prune(graph: Graph, lack: Callable[[str], str | None]) -> tuple[dict[AbstractJob, str], dict[str, None]]:
    """From the results backwards: why each job that must run does, and the files that are then needed."""
    needed, awaited = dict(graph.wanted), set(graph.jobs) if graph.whole else set()
    reasons: dict[AbstractJob, str] = {}
    for job in reversed(graph.jobs):
        lacking = (f"{name} {lacks}" for name in job.outputs if name in needed and (lacks := lack(name)))
        why = next(lacking, None)
        if why or (job in awaited and job in graph.for_effect):
            reasons[job] = why or "it keeps no output"
            needed.update(dict.fromkeys(job.inputs))
            awaited.update(graph.parents[job])
    return reasons, needed


def _recipes(graph: Graph, files: Mapping[str, Known]) -> dict[AbstractJob, str]:
    """A digest of all that goes into each job, back to the checksums of the files that were given to us.

    It is empty if one of those is unknown, and the job's outputs are then taken on trust.
    """
    recipes: dict[AbstractJob, str] = {}

    @functools.cache
    def programs(transformation: Transformation) -> str:
        parts = [
            (program.path if program.installed_at else _content(program.path), program.profile.environment)
            for program in transformation.programs
        ]
        return _digest(transformation.name, sorted(set(map(ascii, parts))))

    def identity(name: str) -> str | None:
        file, producer = files.get(name), graph.producers.get(name)
        if producer and (file is None or file.recipe or not file.replicas):
            return recipes[producer] or (file.recipe if file else None)
        return file.checksum if file else None

    for job in graph.jobs:
        inputs = [(name, identity(name)) for name in sorted(job.inputs)]
        settings = sorted(job.profile.environment.items()), sorted(job.streams.items())
        recipe = _digest(programs(job.transformation), job.arguments, settings, inputs)
        recipes[job] = recipe if all(known for _, known in inputs) else ""
    return recipes


def _place(
    plan: WorkflowPlan,
    reasons: Mapping[AbstractJob, str],
    recipes: Mapping[AbstractJob, str],
    sites: Mapping[str, bool],
) -> None:
    """Each job goes where most of its input already is, and among equals where the fewest have gone."""
    load: Counter[str] = Counter()
    holders = functools.cache(lambda name: _holders(plan.files[name]))
    for job in (job for job in plan.graph.jobs if job in reasons):
        pinned, transformation = job.profile.node.get("site"), job.transformation
        able = {
            site: program for site in sites if pinned in (None, site) and (program := transformation.at(site))
        }
        if not able:
            installed = listed(program.installed_at or "any site" for program in transformation.programs)
            raise UserError(
                f"job {job.id} has no site: {transformation.name} runs at {installed}, "
                f"{f'the job asks for {pinned}, ' * bool(pinned)}and the sites are {listed(sites)}"
            )
        held: Counter[str] = Counter()
        for name in job.inputs:
            if plan.graph.producers.get(name) not in reasons:
                held.update(dict.fromkeys(holders(name), plan.files[name].size))
        site = min(able, key=lambda site: (-held[site], load[site]))
        load[site] += 1
        plan.steps[job] = PlannedStep(site, able[site], reasons[job], recipes[job])


def _holders(file: Known) -> set[str]:
    return {place.host for place in map(Location.parse, file.replicas) if not place.scheme}


def _content(program: str) -> str:
    try:
        with open(program, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"cannot read the program {program}: {error.strerror}") from None


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=10).hexdigest()
