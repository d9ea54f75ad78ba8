"""Which of its ancestors' outputs a job takes at the site, when it runs before they have come home.

Files are matched by their paths at home, as they would be there: see `sandbox/destinations.py`.
"""

from __future__ import annotations

import functools
import itertools
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath

from glidein.terms import Heritage
from gridmanager.client.paths import split_remaps
from gridmanager.jobs import launch
from gridmanager.jobs.job import Job, JobId
from gridmanager.jobs.project import ProjectLayout, from_top

_STREAMS = {"Out": ".grid-stdout", "Err": ".grid-stderr"}
"""Their names among the outputs, in runner/backlog.sh."""

Moves = tuple[tuple[str, str], ...]


class NeedsHome(Exception):
    """Says why only the manager can give the job its files."""


class Inheritance:
    """It remembers what it has worked out, so it is for one occasion."""

    def __init__(self, ancestors_of: Callable[[Job], Mapping[JobId, Job]]) -> None:
        """`ancestors_of` gives a job's ancestors, near and far."""
        self._ancestors_of = ancestors_of
        self._real = functools.cache(os.path.realpath)
        self._moves: dict[JobId, Moves] = {}

    def of(self, job: Job, ancestors: Mapping[JobId, Job]) -> tuple[Heritage, list[Job]]:
        """Also returns those of the ancestors that it draws on. Raises NeedsHome."""
        inputs = [(self._real(item["source"]), item["name"]) for item in launch.inputs_of(job)]
        if any("$$(" in path for path, _ in inputs):
            raise NeedsHome("its inputs are named by $$(…)")

        @functools.cache
        def is_wanted(path: str) -> bool:
            return any(os.path.commonpath([path, own]) in (path, own) for own, _ in inputs)

        useful: dict[JobId, Moves] = {}
        for id, ancestor in sorted(ancestors.items()):
            moves = self._moves[id] = self._moves.get(id) or tuple(_outputs(ancestor, self._real))
            if wanted := [name for name, path in moves if is_wanted(path)]:
                if ancestor.text("OpenMode").upper() == "APPEND" and set(wanted) & set(_STREAMS.values()):
                    raise NeedsHome(f"{id} adds its output to one of its inputs")
                useful[id] = moves
        layers = []
        for layer in self._layers([ancestors[id] for id in useful]):
            alike: dict[Moves, list[str]] = {}
            for ancestor in layer:
                assert ancestor.attempt
                alike.setdefault(useful[ancestor.id], []).append(ancestor.attempt.tag)
            layers.append([(tags, moves) for moves, tags in alike.items()])
        return Heritage(layers=layers, inputs=inputs, joined=[]), [ancestors[id] for id in useful]

    def _layers(self, jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
        """Cut them, in the order of their ids, wherever all the later ones descend from all the earlier."""
        cuts = [len(jobs)]
        reach = len(jobs)  # the earliest that is no ancestor of some later one
        for place in range(len(jobs) - 1, 0, -1):
            theirs = self._ancestors_of(jobs[place])
            reach = next((n for n in range(min(reach, place)) if jobs[n].id not in theirs), min(reach, place))
            if reach >= place:
                cuts.insert(0, place)
        return (jobs[start:end] for start, end in itertools.pairwise([0, *cuts]) if start < end)


def draws_on(job: Job, tag: str) -> bool:
    """Whether it went ahead, to take inputs from that attempt."""
    heritage = (job.attempt.terms or {}).get("heritage") if job.attempt else None
    return bool(heritage and any(tag in tags for layer in heritage["layers"] for tags, _ in layer))


def check_order(jobs: Iterable[Job], unfinished: Iterable[Job], at_home: Mapping[str, int]) -> None:
    """The later batch has the last word on a file, but a site lays what it has over all that came home.

    `at_home` has the batch that made each file that did. Raises NeedsHome if an earlier one may yet make it.
    """
    real, latest = functools.cache(os.path.realpath), max(at_home.values(), default=0)
    earlier = sorted((each for each in unfinished if each.id.cluster < latest), key=lambda each: each.id)
    makers = {path: each.id for each in reversed(earlier) for _, path in _outputs(each, real)}
    inputs = {real(item["source"]) for job in jobs for item in launch.inputs_of(job)} if makers else set()
    for path, cluster in at_home.items() if makers else ():
        line = [path, *map(str, PurePath(path).parents)]
        rival = min((makers[each] for each in line if each in makers), default=None)
        if rival and rival.cluster < cluster and not inputs.isdisjoint(line):
            raise NeedsHome(f"{rival} may make a file that they are to have from {cluster}")


def _outputs(job: Job, real: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Names in its sandbox with their paths at home, each before any folder that holds it."""
    project, folder = ProjectLayout.of(job), job.text("OutputDirectory")
    top = os.path.join(job.text("Iwd"), folder)
    own_top = project.folder if project and not folder else top
    paths = {}
    for name in (declared := launch.wanted_outputs(job)) or ():
        keeps = project or job.flag("PreserveRelativePaths")
        below = name if keeps else "" if name.endswith("/") else posixpath.basename(name)
        paths[posixpath.normpath(name)] = os.path.join(own_top, below)
    if declared is None:
        changed = () if folder else launch.inputs_of(job)  # such an input goes back to its own path
        paths = {".": own_top} | {item["name"]: item["source"] for item in changed if item["name"] != "."}
        if not folder and not project and any(item["name"] == "." for item in changed):
            raise NeedsHome(f"{job.id} may change the files of a folder that was spilled into its sandbox")
    for name, target in split_remaps(job.text("TransferOutputRemaps")).items():
        name = from_top(job, posixpath.normpath(name))
        paths[name] = os.path.join(top, target, posixpath.basename(name) * target.endswith("/"))
    for stream, name in _STREAMS.items():
        path = (
            None if stream == "Err" and launch.joins_streams(job) else launch.stream_destination(job, stream)
        )
        paths[name] = path or os.devnull
    for name in sorted(paths, key=lambda name: (name == ".", -name.count("/"))):
        yield (
            "" if name == "." else name,
            real(paths[name]) if paths[name] != os.devnull else f"/dev/{name}",
        )
