"""Writes the outputs of one run where they belong.

Everything is first written in its destination's folder, under a name of our own, and made durable. Only then
does anything take its real name: a file as `installer` decides, and a new folder with all that is in it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gahp.messages import STAGING_PREFIX
from gahp.store import Store
from gridmanager.attributes import SCRIPT
from gridmanager.client import umask
from gridmanager.client.othernames import BAD_NAME, portable
from gridmanager.jobs import intermediates, launch, policy
from gridmanager.jobs.job import SNAPSHOT_TIME, Job
from gridmanager.sandbox import aside, streams
from gridmanager.sandbox.delivery import Output
from gridmanager.sandbox.destinations import UNFINISHED, Destination, Destinations, RunOutcome
from gridmanager.sandbox.drafts import FULL, OWN_UMASK, file_mode, set_time, write_draft
from gridmanager.sandbox.folders import OutputFolders
from gridmanager.sandbox.installer import DraftFile, Installer
from gridmanager.sandbox.joining import Joiner
from gridmanager.sandbox.newfolders import NewFolders
from gridmanager.sandbox.placements import Placements
from gridmanager.sandbox.provenance import STREAMS
from gridmanager.sandbox.provisional import ProvisionalMark, ProvisionalOutputs
from gridmanager.sandbox.syncing import Steps, durable

_PERMITTED = 0o775
"""A site never makes a file that is setuid or that anybody can write."""


@dataclass
class StageOutReport:
    destinations: Destinations
    written: dict[str, Path] = field(default_factory=dict)
    """Where each file, link and folder is now, by its name in the sandbox."""
    renamed: dict[Path, Path] = field(default_factory=dict)
    """The path that was wanted, by that of each file or folder which has its other name."""
    unfinished: Path | None = None
    """The folder that has files of a run that did not succeed."""
    has_written: bool = False
    """Anything at all, a stream included."""
    skipped: list[str] = field(default_factory=list)
    """The names that were left behind."""
    delivered: int = 0
    """How many files, links and folders came."""
    streams: dict[str, str | None] = field(default_factory=dict)
    """The attributes by which `streams.find` knows them, and the last line of its errors."""
    hint: str = ""
    """What the job missed, or could not write, in its project's copy."""


class OutputWriter:
    def __init__(self, job: Job, outcome: RunOutcome, store: Store, changed: set[Path]) -> None:
        self.destinations = Destinations(job, outcome, store)
        self._job = job
        self._outcome = outcome
        self._changed = changed
        self._failed = outcome is not RunOutcome.SUCCEEDED
        self._is_repeat = job.flag(intermediates.REMAKING)
        """Only its intermediate files are taken, and it keeps its earlier place in the logs."""
        self._label = f"job-{job.id}"
        self._permitted = _PERMITTED & ~int(job.number(umask.ATTRIBUTE, OWN_UMASK))
        self._report = StageOutReport(self.destinations)
        self._folders = OutputFolders(self.destinations, self._label, self._permitted)
        self._placed = Placements(job, store)
        since = job.number(SNAPSHOT_TIME) or job.number("QDate")
        self._installer = Installer(
            store, str(job.id), since, self._placed.is_inherited, self._placed.is_spared
        )
        self._spool = store.folder.parent / "spool"
        self._provisional = ProvisionalOutputs(store.folder.parent)
        self._is_provisional = self._failed or policy.runs_again_after_success(job)
        self._joins = not self._is_provisional or (outcome is RunOutcome.FAILED and bool(job.text(SCRIPT)))
        self._joiner = Joiner(job, self.destinations.sent, store, 0o666 & self._permitted | 0o600)
        # A draft's name is the same at each try, so what a manager left when it was killed is replaced.
        self._prefix = f"{STAGING_PREFIX}{job.attempt.tag if job.attempt else job.id}"
        self._numbers = Counter[Path]()
        self._links: dict[str, list[Destination]] = {}
        self._new: NewFolders | None = None
        self._new_folders: set[Path] = set()
        self._drafts: dict[DraftFile, tuple[str, str, Destination]] = {}
        """The name in the sandbox of each, the one that it wants here, and its destination."""
        self._errors: list[OSError] = []

    def run(
        self, items: Mapping[str, Output], given: Mapping[str, Path | bytes], kept: aside.Sizes
    ) -> Steps[StageOutReport]:
        """An output that cannot be written costs no other. Its error is raised at the end."""
        report, whole = self._report, set[str]()
        try:
            for name in sorted(items):
                if not (self._new and self._new.take(name, items[name])):
                    self._take(name, items[name], may_be_new=not (self._is_provisional or self._is_repeat))
            if self._new:
                whole = self._install_new(self._new, items)
            own = {stream: self._add_stream(stream, source) for stream, source in given.items()}
            yield from durable(file.draft for file in self._drafts if not file.error)
            self._install()
            self._add_links(items, self._links)
        finally:
            if self._new:
                self._new.discard()
            for file in self._drafts:
                with contextlib.suppress(OSError):
                    file.draft.unlink()
        if self._errors:
            raise self._errors[0]
        if not self._is_repeat:
            self._placed.log(aside.intermediates(self._job, self.destinations, kept), self._changed)
        elif self._outcome is not RunOutcome.STOPPED:
            self._placed.log_fetched(report.written)
        for stream, (usual, draft) in own.items():
            if usual:
                path = draft.path if draft and draft.path != usual else None
                report.streams[streams.RECORDS[stream]] = streams.record(given[stream], path)
                self._placed.note(STREAMS[stream], draft.path if draft else None)
        singly = {name: path for name, path in report.written.items() if name not in whole}
        self._placed.index(singly, not self._failed, self._changed)
        for name, path in singly.items():
            if path in self._folders.made or path in self._new_folders:
                set_time(path, items[name].mtime)
        report.renamed |= self._folders.renamed
        return report

    def _take(self, name: str, item: Output, may_be_new: bool = False) -> None:
        destinations = self.destinations.of(name, item)
        if self._is_repeat and not self.destinations.is_wanted_again(name, item):
            return
        if destinations is None or (item.link is not None and self._job.cluster.remote_user):
            self._report.skipped.append(name)  # a spool never holds a link
        elif item.link is not None:
            self._links[name] = destinations
        elif not destinations:
            self._placed.note_as_sent(name, item, self.destinations.sent)
        elif not (may_be_new and item.source is None and self._begin_new(name, item, destinations[0])):
            for destination in destinations:
                self._add(name, item, destination)

    def _begin_new(self, name: str, item: Output, destination: Destination) -> bool:
        with contextlib.suppress(OSError):  # the usual way meets it again
            if self.destinations.is_whole(name, destination):
                folder, leaf, reserved = self._place_of(destination, is_folder=True)
                self._new = self._new or NewFolders(self._prefix, self.destinations.reserved, self._permitted)
                return not reserved and self._new.begin(name, item, folder, leaf)
        return False

    def _install_new(self, new: NewFolders, items: Mapping[str, Output]) -> set[str]:
        """Returns the names of the files that came with their folders."""
        self._folders.sync()
        placed, others = new.install()
        for top in placed:
            self._placed.note_new(top.files)
            self._placed.for_dependents |= {path: path for path in top.folders.values()}
            self._new_folders.update(top.folders.values())
            self._report.written |= top.folders | {file.name: Path(file.path) for file in top.files}
            self._report.has_written |= bool(top.files)
        for name in others:
            self._take(name, items[name])
        return {file.name for top in placed for file in top.files}

    def _place_of(self, destination: Destination, is_folder: bool) -> tuple[Path, str, bool]:
        """The folder that it goes in, its name there, and whether it may not have that."""
        if not (below := destination.below):
            return self._folders.reach(Destination(destination.base.parent)), destination.base.name, False
        folder, leaf = self._folders.reach(destination._replace(below=below[:-1])), below[-1]
        aside = destination.aside and len(below) == 1
        return folder, leaf, aside or self.destinations.reserved.covers(folder, leaf, is_folder)

    def _add(self, name: str, item: Output, destination: Destination) -> DraftFile | None:
        try:
            try:
                return self._prepare(name, item, destination)
            except OSError as error:
                if error.errno not in BAD_NAME:
                    raise
            # The path as a whole is too long.
            flat = Destination(self.destinations.home, (portable(name),), aside=True)
            return self._prepare(name, item, flat) if item.source is not None else None
        except OSError as error:
            if error.errno in FULL:
                raise
            self._errors.append(error)
        return None

    def _prepare(self, name: str, item: Output, destination: Destination) -> DraftFile | None:
        base, below = destination.base, destination.below
        if unfinished := below[:2] == self.destinations.unfinished and self._failed:
            self._report.unfinished = self._folders.reach(Destination(base, below[:2]))
        if item.source is None:
            self._report.written[name] = self._folders.reach(destination, item.mode)
            self._placed.for_dependents[destination.instead_of or destination.path] = self._report.written[
                name
            ]
            return None
        folder, leaf, reserved = self._place_of(destination, is_folder=False)
        if name and not reserved and self._join(name, item, folder / leaf):
            self._report.written[name] = self._placed.files[base.joinpath(*below)] = folder / leaf
            self._report.has_written = True
            return None
        draft = folder / f"{self._prefix}.{self._numbers[folder]}"
        self._numbers[folder] += 1
        label = f"{UNFINISHED}-{self._job.id}" if self._failed and name else self._label
        file = DraftFile(draft, leaf, label, reserved, self._failed, destination.is_input)
        self._drafts[file] = (name, leaf, destination)
        try:
            write_draft(item, draft, file_mode(item.mode, self._permitted))
        except OSError as error:
            file.error, error.filename = error, error.filename or draft  # a failed write names no file
            raise
        if self._is_provisional and not unfinished:
            self._provisional.add(draft, ProvisionalMark(str(self._job.id), self._failed))
        return file

    def _join(self, name: str, item: Output, path: Path) -> bool:
        """Whether it is an input that goes back to its own file, and that has now gained the job's lines."""
        if not self._joins or item.link is not None:
            return False
        sent = self.destinations.sent
        if not (member := sent.member(name)) or not (origin := sent.source_of(name)):
            return False
        if origin[0] / origin[1] != path or not isinstance(source := item.extracted().source, Path | bytes):
            return False
        if piece := self._joiner.add_lines(name, source, member, path):
            self._placed.pieces[path] = piece
        return path in self._placed.pieces

    def _add_stream(self, stream: str, source: Path | bytes) -> tuple[Path | None, DraftFile | None]:
        """Returns its usual path, if that remains to be noted, and its file if one is to be written."""
        wanted, joined = launch.stream_destination(self._job, stream), launch.joins_streams(self._job)
        if wanted is None or (joined and stream == "Err"):
            return None, None
        usual, path = Path(os.path.realpath(wanted)), self.destinations.chosen(wanted)
        if self._outcome is RunOutcome.STOPPED:
            empty = not (source.stat().st_size if isinstance(source, Path) else source)
            abandoned = path.parent.parent == self._spool and not path.parent.exists()  # by `grid run`
            if empty or abandoned:
                return usual, None
        if str(path) == os.devnull:
            return None, None
        if launch.appends(self._job):
            self._folders.reach(Destination(path.parent))
            if piece := self._joiner.add_stream(stream, source, path, self._outcome is RunOutcome.STOPPED):
                record = streams.record_piece(streams.StoredStream(path, *piece), path == usual)
                self._report.streams[streams.RECORDS[stream]] = record
                self._placed.files[path], self._report.has_written = path, True
                self._placed.note(STREAMS[stream], path, *piece)
                return None, None
        if file := self._add("", Output(source), Destination(path)):
            # Standard output may be the job's result. Its errors are only ever a log.
            file.is_stream, file.failed = True, self._failed and stream == "Out" and not joined
        return usual, file

    def _add_links(self, items: Mapping[str, Output], links: dict[str, list[Destination]]) -> None:
        """A link is made only to another output, and leads to wherever that has gone."""
        while ready := {name: to for name in links if (to := self._target(name, items[name]))}:
            for name, target in ready.items():
                for destination in links.pop(name):
                    self._add(name, Output(b"", link=str(target)), destination)
            self._install()
        self._report.skipped += links

    def _target(self, name: str, item: Output) -> Path | None:
        assert item.link is not None
        # `a/../b` can go anywhere if `a` is a link, so it may climb only before it descends.
        if ".." in itertools.dropwhile(lambda part: part in (".", ".."), item.link.split("/")):
            return None
        path = self._report.written.get(
            posixpath.normpath(posixpath.join(posixpath.dirname(name), item.link))
        )
        return None if path == self.destinations.home else path

    def _install(self) -> None:
        """Give the new drafts their names. They must be durable, as the site's copies are deleted next."""
        files = [file for file in self._drafts if not file.error]
        self._folders.sync()
        self._installer.install(files)
        for file in files:
            name, leaf, destination = self._drafts[file]
            wanted = file.draft.with_name(leaf)
            self._changed.add(wanted.parent)
            if file.error:
                self._errors.append(file.error)
            elif file.path:
                self._report.has_written = True
                if not file.reserved:  # or a DAG's later nodes would take it for the user's own
                    placed = self._placed.for_dependents if destination.instead_of else self._placed.files
                    placed[destination.instead_of or destination.path] = file.path
                self._report.written |= {name: file.path} if name else {}
                self._report.renamed |= {file.path: wanted} if file.path != wanted else {}
            file.draft.unlink(missing_ok=True)
            del self._drafts[file]
