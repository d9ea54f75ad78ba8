"""Puts a job's outputs in their places, all or none. What a site delivers is untrusted until it passes here.

Everything is first unpacked under names of our own, checked, and brought to the file system of its
destination. Only then does anything take its real name, by a rename.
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
from pathlib import Path

from gahp.messages import STAGING_PREFIX
from glidein.durable import sync, sync_folders
from gridmanager.client.paths import split_remaps
from gridmanager.jobs import launch
from gridmanager.jobs.job import Job
from gridmanager.sandbox import protected
from gridmanager.sandbox.delivery import Output, OutputSandbox, unpack

_LONGEST_CHAIN = 40
_PERMITTED = 0o775
"""A site never makes a file that is setuid or that anybody can write."""


class StageOutError(Exception):
    def __init__(self, reason: str, missing: str = "", passing: bool = False) -> None:
        super().__init__(reason)
        self.missing = missing
        self.passing = passing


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


def stage_out(job: Job, sandbox: OutputSandbox, strict: bool, changed: set[Path] | None = None) -> list[str]:
    """Put the outputs in place, and return the names left behind. With `strict`, none may be missing.

    If `changed` is given, it comes from `staged`, which syncs the folders later.
    """
    if changed is None:
        with staged() as changed:
            return stage_out(job, sandbox, strict, changed)
    folder, streams = sandbox.folder, sandbox.streams
    try:
        there = {name: folder / name for name in os.listdir(folder)} if folder else {}
        plan = _Plan(job, unpack(sandbox))
        if strict and plan.missing:
            raise StageOutError(f"The job did not make its output {plan.missing}", missing=plan.missing)
        left = os.fsdecode(there["left"].read_bytes()).split("\0") if "left" in there else []
        for stream, name in (("Out", "stdout"), ("Err", "stderr")):
            destination = launch.stream_destination(job, stream)
            if destination and not (stream == "Err" and launch.joins_streams(job)):
                source = there.get(name) or streams.get(name, b"")
                plan.moves[Path(os.path.realpath(destination))] = Output(source)
        changed |= _install(plan.moves)
    except OSError as error:
        raise _trouble(error, error.filename2 or error.filename or folder) from None
    except (tarfile.TarError, ValueError) as error:
        raise StageOutError(f"The job's outputs cannot be used: {error}") from None
    return sorted({*plan.refused, *(name.removeprefix("./") for name in left)})


def _trouble(error: OSError, path: object) -> StageOutError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    place = str(path).partition(f"/{STAGING_PREFIX}")[0]
    return StageOutError(f"Cannot write the job's outputs to {place}: {error.strerror}", passing=full)


class _Plan:
    """Where each delivered item goes, if anywhere."""

    def __init__(self, job: Job, items: Mapping[str, Output]) -> None:
        self.moves: dict[Path, Output] = {}
        self.refused: list[str] = []
        self._items = items
        self._names: dict[Path, str] = {}
        self._home = Path(job.text("Iwd"))
        self._remaps = {
            posixpath.normpath(k): v for k, v in split_remaps(job.text("TransferOutputRemaps")).items()
        }
        own = [job.text(name) for name in ("Cmd", "JobSubmitFile", "UserLog", "Out", "Err")]
        self._own = {_identity(self._home / path) for path in own if path and items}
        self._protected = job.text(protected.ATTRIBUTE)
        self._program = posixpath.basename(job.text("Cmd"))
        declared = launch.declared_outputs(job)
        self._keep_paths = job.flag("PreserveRelativePaths")
        self._roots = {posixpath.normpath(name): name.endswith("/") for name in declared or ()}
        self.missing = ", ".join(root for root in self._roots if root not in items)
        for name in sorted(items):
            inside = not name.startswith("/") and ".." not in name.split("/")
            unsafe = not inside or (items[name].link is not None and job.cluster.remote_user)  # for a spool
            if unsafe or not (self._undeclared(name) if declared is None else self._declared(name)):
                self.refused.append(name)
        for destination in self._stray_links():
            del self.moves[destination]
            self.refused.append(self._names[destination])

    def _undeclared(self, name: str) -> bool:
        if "/" in name or name == self._program or self._items[name].source is None:
            return False
        return self._place(name, self._home, name)

    def _declared(self, name: str) -> bool:
        lineage = [name, *map(str, Path(name).parents)]
        placed = False
        for root in (root for root in lineage if root in self._roots):
            below = posixpath.relpath(name, root)
            if root in self._remaps:
                base = self._remapped(root)
            elif self._keep_paths or root == ".":
                base = self._home / root
            elif self._roots[root]:  # `folder/` means its contents
                base = self._home
            else:
                base = self._remapped(posixpath.basename(root))
            placed |= self._place(name, base, below)
        return placed

    def _remapped(self, name: str) -> Path:
        target = self._remaps.get(name, name)
        return self._home / target / (posixpath.basename(name) if target.endswith("/") else "")

    def _place(self, name: str, base: Path, below: str) -> bool:
        """The user chose `base`. The site chose `below`, so that part gets no trust."""
        item = self._items[name]
        destination = Path(os.path.realpath(base))
        if below != ".":
            if base == self._home and below.startswith("."):
                return False
            for part in below.split("/"):
                above = self.moves.get(destination)
                if destination.is_symlink() or (above and above.source):
                    return False
                destination /= part
            if destination.is_symlink() and item.source is None:
                return False
            if name in self._remaps:
                destination = Path(os.path.realpath(self._remapped(name)))
            elif _identity(destination) in self._own or protected.covers(self._protected, destination):
                return False
        if destination in (Path(os.devnull), Path(os.path.realpath(self._home))):
            return True
        other = self._names.setdefault(destination, name)
        if other != name and (item.source or self.moves[destination].source):
            raise StageOutError(
                f"The outputs {other} and {name} would both become {destination}, unless "
                "preserve_relative_paths or transfer_output_remaps keeps them apart"
            )
        self.moves[destination] = item
        return True

    def _stray_links(self) -> list[Path]:
        """Those that would lead to anything but a file or folder of this delivery, once in place."""
        return [path for path, item in self.moves.items() if item.link and not self._leads_inside(path)]

    def _leads_inside(self, path: Path) -> bool:
        for _ in range(_LONGEST_CHAIN):
            if (item := self.moves.get(path)) is None or item.link is None:
                return item is not None
            # `a/../b` can go anywhere if `a` is a link, so it may climb only before it descends.
            parts = itertools.dropwhile(lambda part: part in (".", ".."), item.link.split("/"))
            if item.link.startswith("/") or ".." in parts:
                return False
            path = Path(os.path.normpath(path.parent / item.link))
        return False


def _identity(path: Path) -> object:
    """The same for every name of one file, even where letter case is ignored."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _install(moves: Mapping[Path, Output]) -> set[Path]:
    """Returns the folders that it changed."""
    files = {destination: item for destination, item in moves.items() if item.source is not None}
    folders = {destination.parent if destination in files else destination for destination in moves}
    above = folders.union(*(folder.parents for folder in folders))
    for destination in files:
        replaceable = not os.path.lexists(destination) or destination.is_symlink() or destination.is_file()
        if destination in above or not replaceable:
            raise OSError(errno.EEXIST, "something that is not a file has that name", str(destination))
    made: list[Path] = []
    ready: dict[Path, Path] = {}
    try:
        for folder in sorted(folders):
            absent = itertools.takewhile(
                lambda path: not path.is_dir(), itertools.chain([folder], folder.parents)
            )
            for new in reversed(list(absent)):
                new.mkdir(exist_ok=True)
                made.append(new)
            if not os.access(folder, os.W_OK | os.X_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(folder))
        for destination, item in files.items():
            ready[destination] = destination.with_name(f"{STAGING_PREFIX}{secrets.token_hex(6)}")
            _prepare(item, ready[destination])
    except OSError:
        for path in ready.values():
            with contextlib.suppress(OSError):
                path.unlink()
        for path in reversed(made):
            with contextlib.suppress(OSError):
                path.rmdir()
        raise
    for destination, path in ready.items():
        path.replace(destination)
    for folder in made:
        if (item := moves.get(folder, Output(None))).mode is not None:
            folder.chmod(item.mode & _PERMITTED | 0o700)
    sync_folders({new.parent for new in made})  # at once, since another thread may now stage out to them
    return folders


def _prepare(item: Output, beside: Path) -> None:
    """Bring it to its destination's folder, durably. The site's copy is deleted once the job is recorded."""
    assert item.source is not None
    if item.link is not None:
        beside.symlink_to(item.link)
        return
    if isinstance(item.source, bytes):
        with open(beside, "xb") as file:
            file.write(item.source)
            file.flush()
            os.fsync(file.fileno())
        return
    try:
        os.link(item.source, beside)
    except OSError:  # another file system, or one with no hard links
        shutil.copyfile(item.source, beside)
    sync(beside)
    if item.mode is not None:
        beside.chmod(item.mode & _PERMITTED | 0o400)
