"""Reads what a site or a startd delivered for one job. Its files wait under names of our own."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from gahp import archives
from gahp.inputs import LARGE
from gahp.messages import Delivery

MAX_FILES = 1_000_000


class PackedFile(NamedTuple):
    """A small file that is still in the delivery's open archive."""

    archive: IO[bytes]
    start: int
    size: int

    def read_bytes(self) -> bytes:
        return os.pread(self.archive.fileno(), self.size, self.start)

    def extract(self) -> Path:
        with (path := _spare_name(self.archive)).open("xb") as file:
            for done in range(0, self.size, LARGE):
                file.write(os.pread(self.archive.fileno(), min(self.size - done, LARGE), self.start + done))
        return path


class Output(NamedTuple):
    """A file or link that waits at `source`, or a file with that content, or with no source a folder."""

    source: Path | PackedFile | bytes | None
    mode: int | None = None
    link: str | None = None
    mtime: float | None = None
    """When it was last modified, if the site said."""
    key: str | None = None
    """Its hash, if it has been left in its site's store."""

    def extracted(self) -> Output:
        return self._replace(source=self.source.extract()) if isinstance(self.source, PackedFile) else self


class OutputSandbox(NamedTuple):
    """What came from a site for one job."""

    folder: Path | None
    delivery: Delivery
    small: Mapping[str, bytes] = {}
    """If so little came that there is no folder: the files that would be in that."""


@contextlib.contextmanager
def opened(sandbox: OutputSandbox) -> Iterator[dict[str, Output]]:
    """What was delivered, by its name in the sandbox. No name is used as a path here. Raises ValueError."""
    folder, delivery = sandbox.folder, sandbox.delivery
    mtimes, keys, pack = delivery.get("mtimes", {}), delivery.get("keys", {}), folder and folder / "pack.tar"
    with pack.open("rb", 1 << 18) if pack and pack.exists() else contextlib.nullcontext() as archive:
        items = _packed(archive, mtimes) if archive else {}
        for number, (name, mode) in enumerate(delivery["large"]):
            own, mtime = f"large.{number}", _time(mtimes.get(name, 0))
            source = folder / own if folder else sandbox.small[own]
            items[posixpath.normpath(name)] = Output(source, mode, mtime=mtime, key=keys.get(own))
        yield items


def unpack(sandbox: OutputSandbox) -> dict[str, Output]:
    """The same, with each file in one of its own."""
    with opened(sandbox) as items:
        return {name: item.extracted() for name, item in items.items()}


def size_of(source: Path | PackedFile | bytes | None) -> int:
    if isinstance(source, Path):
        return source.lstat().st_size
    return source.size if isinstance(source, PackedFile) else len(source or b"")


def _packed(archive: IO[bytes], mtimes: Mapping[str, float]) -> dict[str, Output]:
    items: dict[str, Output] = {}
    for number, (name, kind, mode, seconds, link, start, size) in enumerate(archives.members(archive)):
        if number >= MAX_FILES:
            raise ValueError(f"there are more than {MAX_FILES:,} files; put them in an archive")
        name = posixpath.normpath(name)
        mtime = _time(mtimes.get(name, seconds))
        if kind == archives.FILE:
            file = PackedFile(archive, start, size)
            items[name] = Output(file if size <= LARGE else file.extract(), mode, None, mtime)
        elif kind == archives.FOLDER:
            items[name] = Output(None, mode, mtime=mtime)
        elif kind == archives.LINK:
            (path := _spare_name(archive)).symlink_to(link)
            items[name] = Output(path, link=link)
        elif kind == archives.HARD_LINK and (twin := items.get(posixpath.normpath(link))) and not twin.link:
            if isinstance(twin.source, PackedFile):
                items[name] = Output(twin.source, mode, mtime=mtime)
            elif isinstance(twin.source, Path):
                os.link(twin.source, path := _spare_name(archive))
                items[name] = Output(path, mode, mtime=mtime)
    return items


def _spare_name(archive: IO[bytes]) -> Path:
    return Path(archive.name).with_name(f"small.{os.urandom(8).hex()}")


def _time(seconds: float) -> float | None:
    """None for what a file system could not hold, and for 0, which stands for no word."""
    return seconds if seconds and -(2**31) < seconds < 2**33 else None
