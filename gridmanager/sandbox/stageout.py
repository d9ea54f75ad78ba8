"""Puts a job's outputs in their places. What a site delivers is untrusted until it passes here.

Everything is first unpacked under names of our own, brought to its destination's folder and made durable.
Only then does anything take its real name, as `installer` decides.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import posixpath
import secrets
import shutil
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gahp.messages import STAGING_PREFIX
from gahp.store import Store
from glidein.durable import sync_folders
from gridmanager.attributes import ERROR_LINE, SCRIPT
from gridmanager.client import umask
from gridmanager.client.othernames import BAD_NAME, portable
from gridmanager.errors import OverQuota
from gridmanager.jobs import intermediates, launch, policy
from gridmanager.jobs.job import SNAPSHOT_TIME, Job
from gridmanager.sandbox import aside, streams
from gridmanager.sandbox.delivery import Output, OutputSandbox, unpack
from gridmanager.sandbox.destinations import UNFINISHED, Destination, Destinations, RunOutcome
from gridmanager.sandbox.drafts import OWN_UMASK, set_time, sync_drafts, write_draft
from gridmanager.sandbox.folders import OutputFolders
from gridmanager.sandbox.hints import hint_for
from gridmanager.sandbox.installer import DraftFile, Installer
from gridmanager.sandbox.joining import Joiner
from gridmanager.sandbox.placements import Placements
from gridmanager.sandbox.provenance import STREAMS
from gridmanager.sandbox.provisional import ProvisionalMark, ProvisionalOutputs
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sandbox.whereabouts import note_origins

_PERMITTED = 0o775
"""A site never makes a file that is setuid or that anybody can write."""
_FULL = (errno.ENOSPC, errno.EDQUOT)


class StageOutError(Exception):
    def __init__(self, reason: str, missing: str = "", passing: bool = False) -> None:
        super().__init__(reason)
        self.missing = missing
        self.passing = passing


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


@contextlib.contextmanager
def staging_folder(job: Job, tag: str, spare: Path) -> Iterator[Path]:
    """An empty folder for a delivery, beside the job's results if that can be written."""
    home = Path(job.text("Iwd"))
    # A remote user could name what lies in their spool, and what is unpacked here has not been checked.
    beside = not job.cluster.remote_user and os.access(home, os.W_OK | os.X_OK)
    outer = (home if beside else spare) / f"{STAGING_PREFIX}{tag}"
    shutil.rmtree(outer, ignore_errors=True)  # left by a manager that was killed
    try:
        folder = outer / secrets.token_hex(4)
        try:
            outer.mkdir(mode=0o700, exist_ok=True)
            folder.mkdir()
        except OSError as error:
            raise _trouble(error, outer.parent) from None
        yield folder
    finally:
        shutil.rmtree(outer, ignore_errors=True)


@contextlib.contextmanager
def staged() -> Iterator[set[Path]]:
    """Makes a block's stage-outs durable at its end, with one sync for each folder that they changed."""
    changed: set[Path] = set()
    yield changed
    sync_folders(changed)


def stage_out(
    job: Job,
    sandbox: OutputSandbox,
    outcome: RunOutcome,
    store: Store,
    quota: SpoolQuota,
    changed: set[Path] | None = None,
    *,
    with_files: bool = True,
    with_streams: bool = True,
) -> StageOutReport:
    """Put the streams and files in place. If the job succeeded and lacks a declared output, nothing is.

    If `changed` is given, it comes from `staged`, which syncs the folders later.
    """
    if changed is None:
        with staged() as changed:
            return stage_out(
                job, sandbox, outcome, store, quota, changed, with_files=with_files, with_streams=with_streams
            )
    folder = sandbox.folder
    try:
        there = {name: folder / name for name in os.listdir(folder)} if folder else {}
        items, work = unpack(sandbox) if with_files else {}, _StageOut(job, outcome, store, changed)
        kept = sandbox.delivery.get("intermediates", {}) if with_files else {}
        bound = sandbox.delivery.get("bound", {}) if with_files and "bound_in" in sandbox.delivery else {}
        missing = ", ".join(work.destinations.lacking({*items, *kept, *bound}))
        if missing and with_files and outcome is RunOutcome.SUCCEEDED:
            raise StageOutError(f"The job did not make its output {missing}", missing=missing)
        given = {name: there.get(name) or sandbox.streams.get(name, b"") for name in ("stdout", "stderr")}
        sources = (*(item.source for item in items.values()), *given.values())
        quota.take_outputs(
            job, (one.lstat().st_size if isinstance(one, Path) else len(one or b"") for one in sources)
        )
        hint = hint_for(job, (given["stderr"], given["stdout"]), work.destinations.sent)
        line = streams.error_line(job, *given.values()) if outcome is RunOutcome.FAILED else ""
        report = work.run(
            items, {"Out": given["stdout"], "Err": given["stderr"]} if with_streams else {}, kept
        )
        note_origins(job, store, items, report.written)
        if bound and outcome is not RunOutcome.STOPPED and not job.flag(intermediates.REMAKING):
            aside.list_bound(job, work.destinations, bound, sandbox.delivery["bound_in"])
        report.delivered, report.hint = len(items), hint
        report.streams |= {ERROR_LINE: line or None} if line or job.text(ERROR_LINE) else {}
        left = os.fsdecode(there["left"].read_bytes()).split("\0") if "left" in there and with_files else []
    except OSError as error:
        raise _trouble(error, error.filename2 or error.filename or folder) from None
    except OverQuota as error:
        raise StageOutError(f"There is no room for the job's outputs: {error}", passing=True) from None
    except (tarfile.TarError, ValueError) as error:
        raise StageOutError(f"The job's outputs cannot be used: {error}") from None
    report.skipped = sorted({*report.skipped, *(name.removeprefix("./") for name in left)})
    return report


def _trouble(error: OSError, path: object) -> StageOutError:
    place = str(path).partition(f"/{STAGING_PREFIX}")[0]
    passing = error.errno in (*_FULL, errno.ENOENT)  # as when its folder is renamed meanwhile
    return StageOutError(f"Cannot write the job's outputs to {place}: {error.strerror}", passing=passing)


class _StageOut:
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
        self._numbers = itertools.count()
        self._drafts: dict[DraftFile, tuple[str, str, Destination]] = {}
        """The name in the sandbox of each, the one that it wants here, and its destination."""
        self._errors: list[OSError] = []

    def run(
        self, items: Mapping[str, Output], given: Mapping[str, Path | bytes], kept: aside.Sizes
    ) -> StageOutReport:
        """An output that cannot be written costs no other. Its error is raised at the end."""
        report, links = self._report, {}
        try:
            for name, item in sorted(items.items()):
                destinations = self.destinations.of(name, item)
                if self._is_repeat and not self.destinations.is_wanted_again(name, item):
                    continue
                if destinations is None or (item.link is not None and self._job.cluster.remote_user):
                    report.skipped.append(name)  # a spool never holds a link
                elif item.link is not None:
                    links[name] = destinations
                elif not destinations:
                    self._placed.note_as_sent(name, item, self.destinations.sent)
                else:
                    for destination in destinations:
                        self._add(name, item, destination)
            own = {stream: self._add_stream(stream, source) for stream, source in given.items()}
            self._install()
            self._add_links(items, links)
        finally:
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
        self._placed.index(report.written, not self._failed, self._changed)
        for name, path in report.written.items():
            if path in self._folders.made:
                set_time(path, items[name].mtime)
        report.renamed |= self._folders.renamed
        return report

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
            if error.errno in _FULL:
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
        if below:
            folder, leaf = self._folders.reach(destination._replace(below=below[:-1])), below[-1]
            reserved = destination.aside and len(below) == 1
            reserved = reserved or self.destinations.reserved.covers(folder, leaf, is_folder=False)
        else:
            folder, leaf, reserved = self._folders.reach(Destination(base.parent)), base.name, False
        if name and not reserved and self._join(name, item, folder / leaf):
            self._report.written[name] = self._placed.files[base.joinpath(*below)] = folder / leaf
            self._report.has_written = True
            return None
        # The name is the same at each try, so what a manager left when it was killed is replaced.
        key = self._job.attempt.tag if self._job.attempt else self._job.id
        draft = folder / f"{STAGING_PREFIX}{key}.{next(self._numbers)}"
        label = f"{UNFINISHED}-{self._job.id}" if self._failed and name else self._label
        file = DraftFile(draft, leaf, label, reserved, self._failed, destination.is_input)
        self._drafts[file] = (name, leaf, destination)
        try:
            write_draft(item, draft, (0o666 if item.mode is None else item.mode) & self._permitted | 0o400)
        except OSError as error:
            file.error, error.filename = error, error.filename or draft  # a failed write names no file
            raise
        if self._is_provisional and not unfinished:
            self._provisional.add(draft, ProvisionalMark(str(self._job.id), self._failed))
        return file

    def _join(self, name: str, item: Output, path: Path) -> bool:
        """Whether it is an input that goes back to its own file, and that has now gained the job's lines."""
        if not self._joins or item.link is not None or not isinstance(item.source, Path):
            return False
        sent = self.destinations.sent
        if not (member := sent.member(name)) or not (origin := sent.source_of(name)):
            return False
        if origin[0] / origin[1] == path and (
            piece := self._joiner.add_lines(name, item.source, member, path)
        ):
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
        """Make the new drafts durable, as the site's copies are deleted next, and give them their names."""
        files = [file for file in self._drafts if not file.error]
        sync_drafts(file.draft for file in files)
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
