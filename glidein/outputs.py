"""Finds what a job under the startd has made, as `backends/runner/outputs.sh` does for the wrapper."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from glidein import files
from glidein.durable import sync_all
from glidein.messages import FilePart, KeptOutputs, Message
from glidein.plan import TASK_FOLDER, Launch
from glidein.wire import PIECE

CACHES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", TASK_FOLDER)
"""Folders that come home only if `transfer_output_files` names them, or a folder above them."""
MOST_NAMES = 100
"""That are reported of what was left or kept."""
SHARED_FILE, SHARED_OUTPUTS = 1 << 10, 1 << 20
"""The least bytes of a file, and of all a job's outputs, for which we ask whether they went home before."""
_REMEMBERED_BYTES = 256 << 10


class FoundOutput(NamedTuple):
    """A file, a link, or a folder without what it holds."""

    path: str
    name: str
    """`stdout`, `stderr`, or `work/` and its path in the sandbox."""
    status: os.stat_result


Outputs = list[FoundOutput]


class OutputFinder:
    def __init__(
        self, launch: Launch, work: str, directory: str, beside: Mapping[str, str], shared: Mapping[str, int]
    ) -> None:
        """`beside` has the streams' paths, and `shared` the inode of each file that other jobs have too."""
        self.left: list[str] = []
        """What the job made and cannot be sent."""
        self.lacks_inputs = False
        """The last search for changes found that some were gone."""
        self._launch, self._work, self._directory, self._beside = launch, work, directory, beside
        self._shared = shared
        self._given: dict[str, object] = {}
        self._contents: dict[str, bytes] = {}
        """Of the inputs that were written last: a change in the same tick of the clock leaves no trace."""
        self._restored: set[str] = set()

    def is_input(self, name: str) -> bool:
        return name in self._given

    def note_inputs(self, for_long: bool = False) -> None:
        """Called once the sandbox is filled. `for_long` is for one that will be searched many times."""
        if self._launch["program_is_input"]:
            with contextlib.suppress(OSError):  # which shows when it is started
                files.make_executable(f"{self._work}/{self._launch['program']}")
        inputs = [found for found in self._walk(self._work, "work") if found.name not in self._restored]
        self._given = {found.name: _stamp(found.status) for found in inputs}
        regular = [found for found in inputs if stat.S_ISREG(found.status.st_mode)]
        tick = max((found.status.st_ctime_ns for found in regular), default=0)
        latest = [found for found in regular if found.status.st_ctime_ns == tick]
        if sum(found.status.st_size + 4096 for found in latest) <= (0 if for_long else _REMEMBERED_BYTES):
            self._contents = {found.name: _content(found) for found in latest}
        else:
            self._contents = {}
            _await_tick(self._work, tick)

    def note_restored(self) -> None:
        """Called once a checkpoint is laid over the inputs. Its files stay part of what the job made."""
        self._restored = {found.name for found in self._changes()}

    def find(self, declared: list[str] | None) -> Outputs:
        """The streams, and what is declared or else all that is new or changed."""
        self.left, lacking = [], declared is None
        found: dict[str, FoundOutput] = {}
        for name in map(os.path.normpath, declared or ()):
            try:
                top = FoundOutput(path := f"{self._directory}/{name}", f"work/{name}", os.stat(path))
            except OSError:
                lacking = True
                continue
            below = self._walk(path, top.name, unwanted=()) if stat.S_ISDIR(top.status.st_mode) else ()
            found.update((each.name, each) for each in (top, *below))
        # If a declared name is wrong, all that the job made goes home, where the name can be mended.
        if lacking:
            found = {each.name: each for each in self._changes()} | found
        for name in ("stdout", "stderr"):
            with contextlib.suppress(OSError):
                if (path := self._beside.get(name, "")) and (status := os.stat(path)).st_size:
                    found[name] = FoundOutput(path, name, status)
        return list(found.values())

    def snapshot(self, folder: str, wanted: list[str] | None) -> Outputs:
        """Copy a checkpoint's files to the folder: those `wanted`, or else all that the job has made."""
        if wanted is not None and not all(os.path.exists(f"{self._directory}/{name}") for name in wanted):
            raise OSError(errno.ENOENT, "a file in transfer_checkpoint_files was not made")
        copies = []
        for path, name, status in self.find([] if wanted is None and self._launch["directory"] else wanted):
            if stat.S_ISLNK(status.st_mode) and os.path.isfile(path):  # it may lead out of the sandbox
                status = os.stat(path)
            if _copy(FoundOutput(path, name, status), f"{folder}/{name}"):
                copies.append(FoundOutput(f"{folder}/{name}", name, status))
        return copies

    def _changes(self) -> Iterator[FoundOutput]:
        unseen = len(self._given)
        for found in self._walk(self._work, "work"):
            unseen -= found.name in self._given
            if self._shared.get(found.name.removeprefix("work/")) == found.status.st_ino:
                continue
            if self._given.get(found.name) != _stamp(found.status) or (
                found.name in self._contents and self._contents[found.name] != _content(found)
            ):
                yield found
        self.lacks_inputs = unseen > 0

    def _walk(self, path: str, name: str, unwanted: Collection[str] = CACHES) -> Iterator[FoundOutput]:
        """All below a folder, each folder before what it holds. No link is followed."""
        folders = [(path, name)]
        while folders:
            path, name = folders.pop()
            try:
                if not os.access(path, os.R_OK | os.X_OK):
                    _permit(path, 0o500)
                children = sorted(os.listdir(path))
            except OSError:
                self.left.append(name.partition("/")[2] or ".")
                continue
            for child in children:
                try:
                    found = FoundOutput(f"{path}/{child}", f"{name}/{child}", os.lstat(f"{path}/{child}"))
                except OSError:
                    self.left.append(f"{name}/{child}".removeprefix("work/"))
                    continue
                if stat.S_ISDIR(found.status.st_mode):
                    if child in unwanted:
                        continue
                    folders.append((found.path, found.name))
                yield found


def messages(
    set_name: str, found: FoundOutput, hash: str | None = None, sent: set[str] | None = None
) -> Iterator[tuple[Message, bytes]]:
    """Raises OSError if it cannot be sent, perhaps after some of its pieces.

    `sent` has the hashes of what has crossed this link, and so need only be named.
    """
    path, name, status = found
    head = FilePart(op="file", set=set_name, name=name, mode=status.st_mode & 0o777, mtime=status.st_mtime)
    if stat.S_ISLNK(status.st_mode):
        yield {**head, "link": os.readlink(path)}, b""
    elif stat.S_ISDIR(status.st_mode):
        yield {**head, "folder": True}, b""
    elif hash and sent and hash in sent:
        yield {**head, "same": hash}, b""
    elif stat.S_ISREG(status.st_mode):
        _make_readable(found)
        if hash:
            head["size"] = status.st_size
        with open(path, "rb") as file:
            for start in range(0, max(status.st_size, 1), PIECE):
                yield {**head, "start": start}, file.read(min(PIECE, status.st_size - start))
        if hash and sent is not None:
            sent.add(hash)
    else:
        raise OSError(errno.EINVAL, "it is not a file, a folder or a link", path)


def is_worth_hashing(outputs: Outputs) -> bool:
    return (
        SHARED_OUTPUTS
        <= sum(found.status.st_size for found in outputs if found.name.startswith("work/"))
        <= 2 << 30
    )


def hashes(outputs: Outputs) -> dict[str, str]:
    """The SHA-256 of each sizeable file that can be read, by its name. It blocks."""
    found = {}
    for path, name, status in outputs:
        if name.startswith("work/") and stat.S_ISREG(status.st_mode) and status.st_size >= SHARED_FILE:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                digest = hashlib.sha256()
                while piece := file.read(PIECE):
                    digest.update(piece)
                found[name] = digest.hexdigest()
    return found


def excess(outputs: Outputs, budget: Iterable[int]) -> tuple[Outputs, KeptOutputs] | None:
    """The entries at the top of the sandbox that do not fit when the smallest are taken first."""
    room, places = budget
    entries: dict[str, Outputs] = {}
    for found in outputs:
        if found.name.startswith("work/"):
            entries.setdefault(found.name.split("/")[1], []).append(found)
    sizes = {
        name: sum(found.status.st_size for found in members if stat.S_ISREG(found.status.st_mode))
        for name, members in entries.items()
    }
    shares = {name: max(sizes[name] / room, len(members) / places) for name, members in entries.items()}
    over = []
    for name in sorted(entries, key=lambda name: (shares[name], name)):
        if sizes[name] <= room and len(entries[name]) <= places:
            room, places = room - sizes[name], places - len(entries[name])
        else:
            over.append(name)
    if not over:
        return None
    members = [found for name in over for found in entries[name]]
    names = over[::-1][:MOST_NAMES]
    return members, KeptOutputs(bytes=sum(map(sizes.__getitem__, over)), files=len(members), names=names)


def keep(outputs: Outputs, folder: str) -> None:
    """Make the folder, with these in it, durably. It blocks. Raises OSError, and then leaves nothing."""
    places = [(found, f"{folder}/{found.name.removeprefix('work/')}") for found in outputs]
    try:
        os.makedirs(folder, 0o700)
        for found, place in places:
            _copy(found, place, may_link=True)
        sync_all([place for found, place in places if stat.S_ISREG(found.status.st_mode)])
        for found, place in places:
            if stat.S_ISDIR(found.status.st_mode):
                os.chmod(place, found.status.st_mode & 0o777 | 0o700)
                os.utime(place, ns=(found.status.st_atime_ns, found.status.st_mtime_ns))
    except OSError:
        files.remove(folder)
        raise


def _copy(found: FoundOutput, place: str, may_link: bool = False) -> bool:
    """False if it is not a file, a folder or a link."""
    mode = found.status.st_mode
    os.makedirs(place if stat.S_ISDIR(mode) else os.path.dirname(place), exist_ok=True)
    if stat.S_ISLNK(mode):
        os.symlink(os.readlink(found.path), place)
    elif stat.S_ISREG(mode):
        _make_readable(found)
        if may_link:
            with contextlib.suppress(OSError):  # as on another file system
                os.link(found.path, place)
                return True
        shutil.copy2(found.path, place)
    return stat.S_ISDIR(mode) or stat.S_ISLNK(mode) or stat.S_ISREG(mode)


def _stamp(status: os.stat_result) -> object:
    """No program can set the status-change time back. A folder's changes with what it holds."""
    if stat.S_ISDIR(status.st_mode):
        return status.st_ino
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _content(found: FoundOutput) -> bytes:
    with contextlib.suppress(OSError), open(found.path, "rb", buffering=0) as file:
        return file.read(found.status.st_size)
    return b""


def _await_tick(folder: str, tick: int) -> None:
    """Until the file system's clock is past that time. It may tick as seldom as every two seconds."""
    for pause in (0.001, 0.001, 0.002, 0.006, *[0.05] * 50):
        os.utime(folder)
        if os.stat(folder).st_ctime_ns > tick:
            return
        time.sleep(pause)


def _make_readable(found: FoundOutput) -> None:
    if not found.status.st_mode & stat.S_IRUSR:
        _permit(found.path, stat.S_IRUSR)


def _permit(path: str, bits: int) -> None:
    os.chmod(path, os.stat(path).st_mode | bits)
