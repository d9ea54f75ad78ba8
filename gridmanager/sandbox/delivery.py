"""Reads what a site or a startd delivered for one job. Its files wait under names of our own."""

from __future__ import annotations

import os
import posixpath
import shutil
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gahp.messages import Delivery

MAX_FILES = 1_000_000


@dataclass(frozen=True)
class Output:
    """A file or link that waits at `source`, or a file with that content, or with no source a folder."""

    source: Path | bytes | None
    mode: int | None = None
    link: str | None = None
    mtime: float | None = None
    """When it was last modified, if the site said."""
    key: str | None = None
    """Its hash, if it has been left in its site's store."""


class OutputSandbox(NamedTuple):
    """What came from a site for one job."""

    folder: Path | None
    delivery: Delivery
    streams: Mapping[str, bytes] = {}
    """`stdout` and `stderr`, if they are all that came, and so there is no folder."""


def unpack(sandbox: OutputSandbox) -> dict[str, Output]:
    """What was delivered, by its name in the sandbox. No name is used as a path here."""
    items: dict[str, Output] = {}
    folder, delivery = sandbox.folder, sandbox.delivery
    mtimes = delivery.get("mtimes", {})
    if folder is None:
        return items
    if (folder / "pack.tar").exists():
        with tarfile.open(folder / "pack.tar", "r:", ignore_zeros=True) as pack:
            for number, member in enumerate(pack):
                if number >= MAX_FILES:
                    raise ValueError(f"there are more than {MAX_FILES:,} files; put them in an archive")
                name, path = posixpath.normpath(member.name), folder / f"small.{number}"
                twin = items.get(posixpath.normpath(member.linkname))
                mtime = _time(mtimes.get(name, member.mtime))
                if member.isdir():
                    items[name] = Output(None, member.mode, mtime=mtime)
                elif member.issym():
                    path.symlink_to(member.linkname)
                    items[name] = Output(path, link=member.linkname)
                elif member.islnk() and twin and isinstance(twin.source, Path) and twin.link is None:
                    os.link(twin.source, path)
                    items[name] = Output(path, member.mode, mtime=mtime)
                elif member.isreg() and not member.issparse() and (content := pack.extractfile(member)):
                    with path.open("wb") as file:
                        shutil.copyfileobj(content, file)
                    items[name] = Output(path, member.mode, mtime=mtime)
    for number, (name, mode) in enumerate(delivery["large"]):
        source, mtime = folder / f"large.{number}", _time(mtimes.get(name, 0))
        items[posixpath.normpath(name)] = Output(
            source, mode, mtime=mtime, key=delivery.get("keys", {}).get(source.name)
        )
    return items


def _time(seconds: float) -> float | None:
    """None for what a file system could not hold, and for 0, which stands for no word."""
    return seconds if seconds and -(2**31) < seconds < 2**33 else None
