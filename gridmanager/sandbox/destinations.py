"""Where each output of a job belongs. Nothing is written here."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Collection, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from gahp.store import Store
from glidein import above
from glidein.plan import CHECKPOINT
from gridmanager.attributes import SCRIPT
from gridmanager.client.paths import split_remaps
from gridmanager.jobs import intermediates, launch, urls
from gridmanager.jobs.credentials import credentials_of
from gridmanager.jobs.job import Job
from gridmanager.jobs.locations import LOGICAL
from gridmanager.jobs.project import ProjectLayout, from_top
from gridmanager.sandbox import protected
from gridmanager.sandbox.delivery import Output
from gridmanager.sandbox.names import ReservedNames
from gridmanager.sandbox.sent import SentInputs

UNFINISHED = "unfinished"
ABOVE = "above-sandbox"
"""The folder for what a job wrote beside its sandbox. A site may not choose a path above the job's folder."""
POST_SCRIPT = "DAGHasPostScript"
"""True of a DAG's job whose files are read by a script, which then decides whether it has failed."""


class RunOutcome(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    """It exited by itself, with another code than that of success."""
    STOPPED = auto()


class Destination(NamedTuple):
    base: Path
    """A real path that the user chose."""
    below: tuple[str, ...] = ()
    """The rest of the path. The site chose that, so it gets no trust."""
    is_input: bool = False
    aside: bool = False
    """The first of `below` takes its other name."""
    instead_of: Path | None = None
    """For a file of a run that did not succeed: where it would have gone otherwise."""

    @property
    def path(self) -> Path:
        return self.base.joinpath(*self.below)


class Destinations:
    def __init__(self, job: Job, outcome: RunOutcome, store: Store) -> None:
        self.asked = Path(job.text("Iwd"))
        self.project = ProjectLayout.of(job)
        self.home = Path(os.path.realpath(self.project.folder if self.project else self.asked))
        """The job's project or else its folder or, if that is gone, the one that stands for it."""
        self._state = store.folder.parent
        self.is_gone = not self.home.is_dir() and not self.home.is_relative_to(self._state)
        self._former = self.home
        if self.is_gone:
            self.home = self._state / "results" / str(job.id.cluster) / self.home.name
        # A short run's start is recorded only along with its end.
        starts = int(job.number("NumJobStarts")) + bool(job.attempt and not job.attempt.runs)
        self.unfinished = (UNFINISHED, f"{job.id}{f'-{starts}' * (starts > 1)}")
        """The folder, below `home`, for the files of this run if it did not succeed."""
        self._job = job
        self._outcome = outcome
        self._store = store
        declared = launch.declared_outputs(job)
        self.declared = None if declared is None else {posixpath.normpath(n): n[-1] == "/" for n in declared}
        """Each name, and whether it stands for a folder's contents."""
        self.outbox: dict[str, str] = {}
        """The path that stands for each of its URLs."""
        self.intermediates = intermediates.names(job) if launch.transfers(job) else []
        if outcome is not RunOutcome.STOPPED and job.attempt:
            self.outbox = urls.outputs(job)

    @functools.cached_property
    def reserved(self) -> ReservedNames:
        job = self._job
        own = [job.text(name) for name in ("Cmd", "JobSubmitFile", "UserLog")]
        own += [job.text(stream) for stream in ("Out", "Err") if launch.transfers(job, stream)]
        own += [use.path for use in credentials_of(job)]
        paths = (self.asked / path for path in own if path not in ("", os.devnull))
        return ReservedNames(paths, job.text(protected.ATTRIBUTE), self._state)

    def of(self, name: str, output: Output) -> list[Destination] | None:
        """None if it is not to be taken. An output that needs no writing has no destination."""
        if name.startswith("/") or ".." in name.split("/") or "\0" in name:
            return None
        if name == "." and output.source is not None:
            return None
        if name == CHECKPOINT and self._outcome is RunOutcome.STOPPED:  # a gateway packs it with the rest
            return []
        if is_from_above := above.FOLDER.match(name):
            level = is_from_above[1]
            name = ABOVE + f"-{level}" * (level != "1") + name[is_from_above.end() :]
        named = list(self._declared(name) if self.declared is not None else self._remapped(name))
        if intermediates.lies_in(name, self.intermediates):
            if self._job.text("OutputDestination"):
                return self._without_destination.of(name, output)
            named = named or list(self._remapped(name))
        elif self.declared is not None and not named:
            return None if self._outcome is RunOutcome.SUCCEEDED else []
        if name == "." and not named:
            return []
        if not (named or is_from_above) and self.sent.is_unchanged(name, output):
            return []
        # A batch script's exit code is often only that of its last command.
        judged_later = self._job.flag(POST_SCRIPT) or (self.project and self._job.text(SCRIPT))
        found = named or [self._undeclared(name)]
        unfinished = Destination(self.home, (*self.unfinished, *_parts(name)))
        if self._outcome is not RunOutcome.SUCCEEDED:
            unfinished = unfinished._replace(instead_of=found[0].path)
        if self._outcome is RunOutcome.STOPPED or (
            self._outcome is RunOutcome.FAILED and not (named or judged_later)
        ):
            return [unfinished]
        if output.source is not None:  # as when `name/` was declared, and the job made a file
            inside = Destination(self._top, (posixpath.basename(name),))
            found = [inside if each == Destination(self._top) else each for each in found]
        if self._outcome is RunOutcome.FAILED:  # which registers nothing in the catalog
            found = [unfinished if self._is_logical(each.base) else each for each in found]
        return [each for each in dict.fromkeys(found) if str(each.base) != os.devnull]

    def is_whole(self, name: str, destination: Destination) -> bool:
        """Whether all that is in this folder goes below this destination of its, under the same names."""
        if name == "." or destination.aside or self.sent.member(name) or name in self._above_named:
            return False
        inside = self.of(f"{name}/any", Output(b"")) or []
        return [each.path for each in inside if not each.aside] == [destination.path / "any"]

    def lacking(self, made: Collection[str]) -> list[str]:
        """The outputs that it names, and did not make. An intermediate file may be an input as it was."""
        if self._job.attempt is None and self._job.flag(intermediates.REMAKING):  # any few may be fetched
            return []
        unsent = (name for name in self.intermediates if name not in made and not self.sent.member(name))
        return [name for name in dict.fromkeys([*(self.declared or ()), *unsent]) if name not in made]

    def is_wanted_again(self, name: str, output: Output) -> bool:
        """Of what comes after the job had ended: all that was kept for it, or else its intermediate files."""
        if intermediates.lies_in(name, self.intermediates):
            return True
        return self._job.attempt is None and output.source is not None

    def chosen(self, path: str | Path) -> Path:
        """The real path for one that the user wrote."""
        real = Path(os.path.realpath(self.asked / path))
        if not self.is_gone or real.is_relative_to(self._state):
            return real
        if real.is_relative_to(self._former):
            return self.home / real.relative_to(self._former)
        return real if real.parent.is_dir() else self.home / real.name

    def shown(self, path: Path) -> str:
        return str(path.relative_to(self.home) if path.is_relative_to(self.home) else path)

    @functools.cached_property
    def sent(self) -> SentInputs:
        return SentInputs(self._job, self._store)

    @functools.cached_property
    def _without_destination(self) -> Destinations:
        return Destinations(self._job.overlaid({"OutputDestination": None}), self._outcome, self._store)

    @functools.cached_property
    def _remaps(self) -> dict[str, str]:
        remaps = split_remaps(self._job.text("TransferOutputRemaps"))
        return {
            from_top(self._job, posixpath.normpath(name)): self.outbox.get(to, to)
            for name, to in remaps.items()
        }

    @functools.cached_property
    def _above_named(self) -> set[str]:
        """The folders that hold a name for which the job has a rule."""
        named = (*(self.declared or ()), *self._remaps, *self.intermediates)
        return {above for name in named for above in _lineage(posixpath.dirname(name.lstrip("/")))}

    @functools.cached_property
    def _top(self) -> Path:
        """Where an output goes that nothing sends elsewhere."""
        if folder := self._job.text("OutputDirectory"):
            return self.chosen(folder)
        return Path(self.outbox.get(self._job.text("OutputDestination")) or self.home)

    @functools.cached_property
    def _base(self) -> functools._lru_cache_wrapper[Path]:
        def base(name: str, remap: bool) -> Path:
            if self.project and self._top == self.home and name not in self._remaps:
                return self.chosen(Path(self.project.folder, name))
            target = self._remaps.get(name, name) if remap else name
            path = os.path.join(target, posixpath.basename(name)) if target.endswith("/") else target
            return self.chosen(path if self._top == self.home else self._top / path)

        return functools.cache(base)

    def _is_logical(self, path: Path) -> bool:
        boxes = (box for url, box in self.outbox.items() if url.lower().startswith(f"{LOGICAL}://"))
        return any(self.chosen(path).is_relative_to(self.chosen(box)) for box in boxes)

    def _declared(self, name: str) -> Iterator[Destination]:
        assert self.declared is not None
        for root in (root for root in _lineage(name) if root in self.declared):
            below = _below(name, root)
            if name in self._remaps:
                yield Destination(self._base(name, True))
            elif (
                root in self._remaps or root == "." or self.project or self._job.flag("PreserveRelativePaths")
            ):
                yield Destination(self._base(root, True), below)
            elif self.declared[root]:
                yield Destination(self._top, below)
            else:
                yield Destination(self._base(posixpath.basename(root), True), below)

    def _remapped(self, name: str) -> Iterator[Destination]:
        if self._remaps and (root := next((root for root in _lineage(name) if root in self._remaps), None)):
            yield Destination(self._base(root, True), _below(name, root))

    def _undeclared(self, name: str) -> Destination:
        found = self.sent.source_of(name) if self._top == self.home else None
        if found is None:
            return Destination(self._top, _parts(name))
        source, below = found
        if source.is_relative_to(self._former):
            return Destination(self.home, (*source.relative_to(self._former).parts, *_parts(below)), True)
        # Sending a file is no consent to have a site write among the user's settings.
        outside = (path for path in (source, *source.parents) if not self._former.is_relative_to(path))
        reserved = any(self.reserved.covers(path.parent, path.name, True) for path in outside)
        base, parts = (source, _parts(below)) if below else (source.parent, (source.name,))
        if reserved or not os.access(base, os.W_OK | os.X_OK):
            return Destination(self.home, _parts(name), True, aside=True)
        return Destination(base, parts, True)


def _parts(name: str) -> tuple[str, ...]:
    return () if name in ("", ".") else tuple(name.split("/"))


def _below(name: str, root: str) -> tuple[str, ...]:
    """`root` is of its lineage."""
    return _parts(name if root == "." else name[len(root) + 1 :])


def _lineage(name: str) -> Iterator[str]:
    """The name, and then those of the folders that hold it."""
    while name not in ("", "."):
        yield name
        name = posixpath.dirname(name)
    yield "."
