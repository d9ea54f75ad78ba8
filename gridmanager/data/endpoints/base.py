"""What a transfer needs of a place that holds data. Each method blocks, and may be called in any thread."""

from __future__ import annotations

import calendar
import email.utils
import hashlib
import re
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar

from glidein.status import printable
from gridmanager.errors import UserError
from gridmanager.jobs.locations import Checksum, Location

CHUNK = 1 << 20
DRAFT_PREFIX = ".grid-part-"
MAX_ENTRIES = 1_000_000
MAX_DEPTH = 100

_QUERY = re.compile(r"\?[^\s'\")]*=[^\s'\")]*")


class TransferError(UserError):
    """`passing` says that the fault may be temporary, so that another try could succeed."""

    def __init__(self, message: str, passing: bool = False) -> None:
        # A redirect can lead to a signed URL, which libraries and servers then quote.
        line = " ".join(_QUERY.sub("?...", message).split())[:1000]
        super().__init__(printable(line))
        self.passing = passing


class InTheWay(TransferError):
    """A file that must be kept has the name."""


OVERWRITE = "add --overwrite, or `data_overwrite = true` in a submit file"


def changed(location: Location) -> TransferError:
    return TransferError(f"{location} changed while it was being read", passing=True)


@dataclass(frozen=True)
class FileEntry:
    name: str = ""
    """Its plain path below the folder that was listed."""
    folder: bool = False
    size: int | None = None
    version: str = ""
    """Changes when its content does; empty if the endpoint has no such thing."""
    checksum: Checksum | None = None
    """The checksum that the endpoint has on record, if any."""
    mode: int | None = None
    """Its permission bits, if the endpoint has any."""
    mtime_ns: int | None = None
    identity: str = ""
    """`INODE SIZE SECONDS`, which is the same through any link and on any host that mounts it; or empty."""
    stamp: str = ""
    """With an `identity`: what no write leaves as it is. Empty so soon after a change that one could."""
    modified_by: float | None = None
    """A time on our clock, no earlier than its last change."""


UNSEEN = FileEntry()
"""Stands for whatever has a name at an endpoint that cannot be asked, if anything does."""


def on_our_clock(modified: float, server_now: float | None) -> float:
    """The latest that a time can be, given in whole seconds by a server that has just told its clock."""
    return modified + 1 + (0 if server_now is None else time.time() - server_now)


def http_time(text: str) -> float | None:
    parts = email.utils.parsedate_tz(text)
    return calendar.timegm(parts[:6]) - (parts[9] or 0) if parts else None


@dataclass
class PartialFile:
    """A file on its way to `target`. One with the same `key` holds the beginning of the same content."""

    target: Location
    key: str
    source: FileEntry = field(default_factory=FileEntry)
    handle: str = ""
    """The endpoint's own name for it, if it needs one."""
    offset: int = 0
    """Where `write` goes on."""
    spared: int = 0
    """Bytes beyond `offset` that `write` expects to find there, and so not to send."""
    free: int | None = None
    """The room that there is for it, if the endpoint can tell."""
    umask: int = 0o077
    """Of whoever asked for the copy."""
    only_if_absent: bool = False
    """An endpoint whose `probe` gave `UNSEEN` must then refuse to replace a file."""

    @property
    def location(self) -> Location:
        return self.target.parent.child(DRAFT_PREFIX + self.key)

    def final_mode(self, replaced: FileEntry | None) -> int:
        """Until it gets its name it is private. Its owner can run a program, whatever that replaces."""
        mode = 0o666 if self.source.mode is None else self.source.mode
        limit = 0o777 if replaced is None or replaced.mode is None else replaced.mode | 0o100
        return mode & limit & ~self.umask


class Hasher:
    def __init__(self, algorithm: str) -> None:
        self._algorithm = algorithm
        self._hash = None if algorithm == "adler32" else hashlib.new(algorithm, usedforsecurity=False)
        self._adler = 1

    def update(self, data: bytes) -> None:
        if self._hash:
            self._hash.update(data)
        else:
            self._adler = zlib.adler32(data, self._adler)

    def checksum(self) -> Checksum:
        return Checksum(self._algorithm, self._hash.hexdigest() if self._hash else f"{self._adler:08x}")


def checksum_of(chunks: Iterable[bytes], algorithm: str) -> Checksum:
    hasher = Hasher(algorithm)
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.checksum()


class Endpoint(ABC):
    """Its methods raise TransferError."""

    faithful: ClassVar[bool] = False
    """Whether a draft is known to hold what `kept` and `write` saw, so that it need not be read back."""

    @abstractmethod
    def stat(self, location: Location) -> FileEntry | None:
        """None if there is nothing of that name."""

    @abstractmethod
    def read(self, location: Location, entry: FileEntry, offset: int = 0) -> Iterator[bytes]: ...

    @abstractmethod
    def write(self, draft: PartialFile, chunks: Iterable[bytes]) -> None: ...

    @abstractmethod
    def publish(self, draft: PartialFile) -> None:
        """Give the draft its mode and its source's time, where there are such; then its name, in one step."""

    @abstractmethod
    def delete(self, location: Location, folder: bool = False) -> None:
        """A file, or a folder that is empty. It is no error if it is not there."""

    def copy_inside(self, source: Location, draft: PartialFile) -> Iterator[int] | None:
        """Fill the draft from a file of the endpoint's, yielding the bytes so far. None if it cannot."""
        return None

    def occupant(self, location: Location) -> FileEntry | None:
        """What a file of this name would replace, with its size and the time of its change; or `UNSEEN`."""
        return self.stat(location)

    def probe(self, location: Location, algorithm: str) -> FileEntry | None:
        """Look harder at an occupant that is `UNSEEN`: None if there is none, or else an entry with its
        checksum. It is `UNSEEN` again if `publish` will heed `only_if_absent`."""
        raise TransferError(f"cannot tell whether {location} exists; to write it anyway, {OVERWRITE}")

    def delete_tree(self, folder: Location) -> None:
        """A folder and all in it. An endpoint that has links must not follow them."""
        for entry in reversed(self.tree(folder, drafts=True)):
            self.delete(folder.child(entry.name), entry.folder)
        self.delete(folder, folder=True)

    def begin(self, draft: PartialFile, resume: bool) -> None:
        """Make the draft's folder, and set its `offset`, `free` and `handle`."""
        self.make_folder(draft.target.parent, draft.umask)
        if (there := self.stat(draft.target)) and there.folder:
            raise TransferError(f"{draft.target} is a folder; to copy into it, end its name with /")
        if resume and (earlier := self.stat(draft.location)):
            draft.offset = earlier.size or 0

    def make_folder(self, location: Location, umask: int = 0) -> None:
        """Make it and its parents. Some endpoints have no folders to make, or no modes."""
        return

    def children(self, folder: Location) -> Iterator[FileEntry]:
        raise TransferError(f"{folder} cannot be listed")

    def walk(self, folder: Location) -> Iterator[FileEntry]:
        waiting = [""]
        while waiting:
            above = waiting.pop()
            if above.count("/") > MAX_DEPTH:
                raise TransferError(f"{folder} is more than {MAX_DEPTH} folders deep; a link may form a loop")
            for entry in self.children(folder.child(above)):
                found = replace(entry, name=f"{above}/{entry.name}" if above else entry.name)
                if entry.folder:
                    waiting.append(found.name)
                yield found

    def own_checksum(self, location: Location, algorithm: str) -> Checksum | None:
        """The checksum as the endpoint itself computes it, or None if it cannot."""
        return None

    def signed_url(self, location: Location, seconds: int) -> str | None:
        """An HTTP URL that lets anybody read this one file for a while, and so is a secret."""
        return None

    def kept(self, draft: PartialFile) -> Iterator[bytes] | None:
        """What a draft holds from before, if reading that is cheap. Its `offset` may then be lowered."""
        return None

    def discard(self, draft: PartialFile) -> None:
        self.delete(draft.location)

    # The same for all.

    def existing(self, location: Location) -> FileEntry:
        if (entry := self.stat(location)) is None:
            raise TransferError(f"{location} does not exist")
        return entry

    def checksum(self, location: Location, algorithm: str = "sha256") -> Checksum:
        """Of the content as it is now. The file is read from here if need be."""
        own = self.own_checksum(location, algorithm)
        return own or checksum_of(self.read(location, FileEntry()), algorithm)

    def holds_other(self, location: Location, wanted: Checksum | None) -> bool:
        """Whether anything is there but a file with this checksum."""
        if (there := self.stat(location)) is None:
            return False
        return there.folder or not wanted or self.checksum(location, wanted.algorithm) != wanted

    def tree(self, folder: Location, recursive: bool = True, drafts: bool = False) -> list[FileEntry]:
        """All below the folder, by name. No name that a server gives can lead out of it."""
        entries = []
        for entry in (self.walk if recursive else self.children)(folder):
            parts = entry.name.split("/")
            if "\0" in entry.name or not {"", ".", ".."}.isdisjoint(parts):
                raise TransferError(f"{folder} lists {entry.name!r}, which is no name of a file in it")
            if drafts or not parts[-1].startswith(DRAFT_PREFIX):
                entries.append(entry)
            if len(entries) > MAX_ENTRIES:
                raise TransferError(f"{folder} holds more than {MAX_ENTRIES:,} files; take it in parts")
        return sorted(entries, key=lambda entry: entry.name)


def regrouped(chunks: Iterable[bytes], sizes: Iterator[int]) -> Iterator[bytes]:
    """The same bytes in pieces of the given sizes. The last may be shorter, and is empty only if alone."""
    waiting, size, some = bytearray(), next(sizes), False
    for chunk in chunks:
        waiting += chunk
        while len(waiting) >= size:
            yield bytes(waiting[:size])
            del waiting[:size]
            size, some = next(sizes), True
    if waiting or not some:
        yield bytes(waiting)
