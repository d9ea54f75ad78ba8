"""One copy, of a file or a folder: its tries, its sources, and the checks before each file gets its name."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace

from glidein.backoff import backoff
from gridmanager.data.endpoints.base import FileEntry, Hasher, InTheWay, PartialFile, TransferError, changed
from gridmanager.data.progress import CopyProgress, Unfinished
from gridmanager.data.replacing import Writer
from gridmanager.data.work import NeedsLogin, Stopped, Work
from gridmanager.jobs.locations import Checksum, Location
from gridmanager.submit.transfers import limited_endpoints

RESUMABLE = 1 << 20
"""A smaller file simply starts again."""
LONGEST_PAUSE = 300


@dataclass
class Copy:
    sources: Sequence[Location]
    destination: Location
    work: Work
    retries: int
    checksum: Checksum | None = None
    again: bool = False
    """An earlier run may have put some of a folder's files in place."""
    progress: CopyProgress = field(default_factory=CopyProgress)
    overwrite: bool = True
    """Otherwise a file that is in the way must have the checksum that is wanted, or the `outdated` one."""
    outdated: Checksum | None = None
    writer: Writer | None = None
    """Decides which files it may replace. With none, it replaces any."""
    charge: Callable[[int, int], None] = lambda now, in_all: None
    """Counts the bytes that are about to be written. It raises unless there is room for all that is left."""

    def __post_init__(self) -> None:
        self._draft: PartialFile | None = None
        self._furthest = self._reported = 0
        self._done: set[str] = set()
        self._done_bytes = 0
        self._advanced = False

    def run(self) -> CopyProgress:
        """It blocks. If it is stopped or runs out of tries, a large draft may be kept for the next run."""
        with self.work.alone_at(self.destination):
            self._recall()
            try:
                self._persist()
            except BaseException as error:
                unlucky = isinstance(error, TransferError) and error.passing and self._furthest
                if not (
                    self.work.keep_drafts
                    and self.progress.unfinished
                    and (unlucky or isinstance(error, Stopped))
                ):
                    self._discard()
                raise
        return self.progress

    def abandon(self) -> None:
        """Remove what an earlier run left."""
        with self.work.alone_at(self.destination):
            self._recall()
            self._discard()

    def _recall(self) -> None:
        if left := self.progress.unfinished:
            self._draft = PartialFile(self.destination.child(left.name), left.key, handle=left.handle)

    def _persist(self) -> None:
        """Try the sources in order, round after round. A round that made progress uses up no retry."""
        errors: dict[Location, TransferError] = {}
        hopeful, pauses = list(dict.fromkeys(self.sources)), 0
        while True:
            self._advanced = False
            for source in list(hopeful):
                try:
                    with self.work.turn(limited_endpoints(source, self.destination)):
                        return self._try(source)
                except TransferError as error:
                    errors[source] = error
                    self.progress.failures += 1
                    if not error.passing:
                        hopeful.remove(source)
            trouble = "; ".join(dict.fromkeys(map(str, errors.values())))
            pauses = 0 if self._advanced else pauses
            patient = any(isinstance(errors[source], NeedsLogin) for source in hopeful)
            if not hopeful or (pauses >= self.retries and not patient):
                raise TransferError(trouble, passing=bool(hopeful))
            self.progress.trouble = trouble
            self.work.report(self.progress, at_once=True)
            self.work.pause(backoff(pauses, 1, 10 if patient else LONGEST_PAUSE))
            pauses = min(pauses + 1, 20) if patient else pauses + 1

    def _try(self, source: Location) -> None:
        self.progress.source = source
        entry = self.work.endpoint(source).existing(source)
        self.progress.trouble = ""
        if entry.folder:
            return self._folder(source, entry)
        self.progress.total = entry.size
        name = source.name if self.destination.path.endswith("/") else ""
        self.progress.checksum = self._file(source, entry, name, entry.size)
        return None

    def _folder(self, folder: Location, top: FileEntry) -> None:
        if self.checksum:
            raise TransferError(f"{folder} is a folder, and a checksum is for one file")
        origin, target = self.work.endpoint(folder), self.work.endpoint(self.destination)
        entries = [entry for entry in origin.tree(folder) if entry.name not in self._done]
        self.progress.total = self._done_bytes + (needed := sum(entry.size or 0 for entry in entries))
        there = target.stat(self.destination)
        if there and not there.folder and there.size is not None:
            raise TransferError(f"{self.destination} is a file, and {folder} is a folder")
        target.make_folder(self.destination, self._umask_for(top))
        for entry in entries:
            self.work.check()
            source = folder.child(entry.name)
            if entry.folder:
                self.charge(0, 0)
                target.make_folder(self.destination.child(entry.name), self._umask_for(entry))
            elif self.again and there and self._is_there(source, entry):
                self._count(entry.size or 0)
            else:
                entry = entry if entry.version else replace(origin.existing(source), name=entry.name)
                # Files that are replaced give their room back, so only a new folder needs it all at once.
                self._file(source, entry, entry.name, entry.size if there else needed)
                needed -= entry.size or 0
            self._done.add(entry.name)

    def _umask_for(self, folder: FileEntry) -> int:
        return self.work.access.umask | (0 if folder.mode is None else 0o777 & ~folder.mode)

    def _is_there(self, source: Location, entry: FileEntry) -> bool:
        target = self.destination.child(entry.name)
        endpoint = self.work.endpoint(target)
        if not (there := endpoint.stat(target)) or there.folder or there.size != entry.size:
            return False
        had = endpoint.own_checksum(target, "sha256") or there.checksum
        return had is not None and had == self.work.endpoint(source).own_checksum(source, had.algorithm)

    def _file(self, source: Location, entry: FileEntry, name: str, needed: int | None) -> Checksum:
        """Copy it to its place or, if the writer allows, to the first of its other names that is free."""
        wanted, refusals = self.destination.child(name), []
        for place, writer in self.writer.places(wanted) if self.writer else [(wanted, None)]:
            try:
                checksum = self._send(source, entry, name, needed, place, writer)
            except InTheWay as error:
                refusals.append(error)
                self._discard()
                continue
            if place != wanted:
                self.progress.renamed[wanted] = place
            return checksum
        raise refusals[0]

    def _send(
        self,
        source: Location,
        entry: FileEntry,
        name: str,
        needed: int | None,
        place: Location,
        writer: Writer | None,
    ) -> Checksum:
        origin, target = self.work.endpoint(source), self.work.endpoint(place)
        wanted = self.checksum or entry.checksum
        algorithm = wanted.algorithm if wanted else "sha256"
        self._check_vacant(place, wanted)
        if writer and (entry.size or 0) > RESUMABLE:
            writer.check_early(target, self.work.writes, place, entry.size)
        draft, hasher = self._begin(source, entry, name, place, algorithm)
        if needed and draft.free is not None and needed - draft.offset > draft.free:
            raise TransferError(
                f"{self.destination} has {draft.free:,} bytes free, and needs {needed - draft.offset:,}"
            )
        self.charge(0, (needed or 0) - (position := draft.offset))

        def chunks() -> Generator[bytes]:
            nonlocal position
            for chunk in origin.read(source, entry, draft.offset):
                self.work.check()
                self.charge(len(chunk), len(chunk))
                if hasher:
                    hasher.update(chunk)
                position += len(chunk)
                if entry.size is not None and position > entry.size:
                    raise changed(source)
                yield chunk
                self._mark(position, hasher)
            if entry.size is not None and position < entry.size:
                raise TransferError(
                    f"{source} ended after {position:,} of {entry.size:,} bytes", passing=True
                )

        if source.endpoint == place.endpoint and (steps := target.copy_inside(source, draft)):
            hasher = None
            for position in steps:
                self.work.check()
                self._mark(position, None)
        else:
            with contextlib.closing(stream := chunks()):
                target.write(draft, stream)
        sent = hasher.checksum() if hasher else None
        got = sent if target.faithful else target.checksum(draft.location, algorithm)
        if got is None or sent not in (None, got):
            raise self._damaged(f"{draft.target} did not store what it was sent", passing=True)
        doubt = sent is None
        # Nothing here has seen the part that was kept, so a source with no checksum is read once more.
        wanted = wanted or (origin.checksum(source, algorithm) if doubt else None)
        if wanted and got != wanted:
            # If what was kept from before is at fault, a fresh start will show it.
            once_more = bool(draft.offset) or (doubt and not self.checksum)
            raise self._damaged(f"{source} has the wrong checksum: {got}, not {wanted}", once_more)
        self._check_vacant(draft.target, wanted)  # a file may have come there meanwhile
        naming = writer and writer.naming(target, self.work.writes, place, position, got)
        with naming or contextlib.nullcontext(False) as draft.only_if_absent:
            self.work.check()
            target.publish(draft)
        self._draft = self.progress.unfinished = None
        self._count(position)
        self._advanced, self._furthest = True, 0
        return got

    def _check_vacant(self, place: Location, wanted: Checksum | None) -> None:
        endpoint, allowed = self.work.endpoint(place), {wanted, self.outdated or wanted}
        if not self.overwrite and all(endpoint.holds_other(place, checksum) for checksum in allowed):
            raise TransferError(f"{place} already holds something else; move that away, and try again")

    def _begin(
        self, source: Location, entry: FileEntry, name: str, target: Location, algorithm: str
    ) -> tuple[PartialFile, Hasher | None]:
        """Start a draft, or resume one whose key shows that it was made from the same content.

        The hasher has seen all that the draft holds. It is None if reading that back would be slow.
        """
        identity = self.checksum or (entry.version and (str(source), entry.version))
        resumable = bool(identity) and (entry.size or 0) > RESUMABLE
        # Copies take turns only if their destinations are the same, so no others may share a draft.
        facts = self.work.salt, str(self.destination), name, resumable and identity
        key = hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
        if self._draft and self._draft.key != key:
            self._discard()
        draft = self._draft = PartialFile(target, key, entry, self._draft.handle if self._draft else "")
        draft.umask = self.work.access.umask
        self.work.endpoint(target).begin(draft, resumable)
        if draft.offset > (entry.size or 0):
            raise self._damaged(f"what was kept of {target} is longer than {source}", passing=True)
        hasher = self._hash_kept(draft, algorithm) if draft.offset else Hasher(algorithm)
        self.progress.resumed += (kept := draft.offset + draft.spared)
        self._advanced |= kept > self._furthest
        self._furthest = max(self._furthest, kept)
        if entry.size is None or entry.size > RESUMABLE:
            self.progress.unfinished = Unfinished(key, draft.handle, name)
            self._reported = 0
            self._mark(draft.offset, hasher)
        return draft, hasher

    def _hash_kept(self, draft: PartialFile, algorithm: str) -> Hasher | None:
        """A power cut can leave anything in a draft, so it counts only if it matches the last mark."""
        if (kept := self.work.endpoint(draft.target).kept(draft)) is None:
            return None
        mark = self.progress.unfinished or Unfinished("", "", "")
        hasher, left = Hasher(algorithm), mark.size
        for chunk in kept:
            self.work.check()
            hasher.update(chunk[:left])
            if (left := left - len(chunk)) <= 0:
                break
        draft.offset = mark.size if str(hasher.checksum()) == mark.checksum else 0
        return hasher if draft.offset else Hasher(algorithm)

    def _mark(self, position: int, hasher: Hasher | None) -> None:
        """Note the position. It is reported now and then, and whenever it has doubled."""
        self.progress.bytes, doubled = self._done_bytes + position, False
        if left := self.progress.unfinished:
            self.progress.unfinished = left._replace(
                size=position, checksum=str(hasher.checksum()) if hasher else ""
            )
            if doubled := position >= 2 * self._reported:
                self._reported = max(position, RESUMABLE // 2)
        self.work.report(self.progress, at_once=doubled)

    def _count(self, size: int) -> None:
        self.progress.files += 1
        self.progress.bytes = self._done_bytes = self._done_bytes + size

    def _damaged(self, message: str, passing: bool) -> TransferError:
        self._discard()
        return TransferError(message, passing)

    def _discard(self) -> None:
        if draft := self._draft:
            with contextlib.suppress(TransferError, Stopped):  # it is out of reach, and has no final name
                self.work.endpoint(draft.target).discard(draft)
                self.progress.unfinished = None
            self._draft = None
