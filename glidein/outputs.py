"""Finds what a job under the startd has made."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Container, Iterable

from glidein import files

Stamp = tuple[int, int, int]
Outputs = list[tuple[str, str, bool]]
"""The path and name of each thing to send home, and whether to follow it if it is a link."""


class OutputFinder:
    def __init__(self, work: str, directory: str, beside: Container[str]) -> None:
        self.work, self.directory, self._beside = work, directory, beside
        self.left: list[str] = []
        """What it made and `find` leaves behind."""
        self._given: dict[str, Stamp] = {}

    def note_restored(self, names: Iterable[str]) -> None:
        """These came from a checkpoint, and stay part of the job's state."""
        for name in names:
            self._given.pop(name, None)

    def find(self, declared: list[str] | None) -> Outputs:
        names = [os.path.normpath(name) for name in declared or ()]
        there = [name for name in names if os.path.exists(f"{self.directory}/{name}")]
        found = [(f"{self.directory}/{name}", f"work/{name}", True) for name in there]
        # If a declared name is wrong, all that the job made goes home, where the name can be mended.
        if declared is None or len(there) < len(names):
            made = [name for name in self._made(everything=declared is not None) if name not in there]
            found += [(f"{self.work}/{name}", f"work/{name}", False) for name in made]
        streams = ((f"{self.work}.{name}", name) for name in ("stdout", "stderr"))
        return found + [
            (path, name, False) for path, name in streams if path in self._beside and os.path.getsize(path)
        ]

    def snapshot(self, folder: str, wanted: list[str] | None, started: float) -> Outputs:
        """Copy the checkpoint's files, so that the program can go on while they travel."""
        if wanted is not None and not all(os.path.exists(f"{self.directory}/{name}") for name in wanted):
            raise OSError(errno.ENOENT, "a file in transfer_checkpoint_files was not made")
        found = self.find(self._checkpoint_files(started) if wanted is None else wanted)
        for path, name, _ in found:
            os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
            (shutil.copytree if os.path.isdir(path) else shutil.copy)(path, f"{folder}/{name}")
        return [(f"{folder}/{name}", name, False) for _, name, _ in found]

    def note_inputs(self) -> None:
        self._given = {entry.name: _stamp(entry) for entry in os.scandir(self.work)}

    def _made(self, everything: bool) -> list[str]:
        """The new and changed names at the top of the sandbox. Folders and dotfiles may stay behind."""
        with os.scandir(self.work) as entries:
            changed = [entry for entry in entries if self._given.get(entry.name) != _stamp(entry)]
        going = {e.name for e in changed if everything or (e.is_file() and not e.name.startswith("."))}
        self.left = [e.name + "/" * e.is_dir() for e in changed if e.name not in going][:100]
        return sorted(going)

    def _checkpoint_files(self, started: float) -> list[str]:
        """All that it has made or changed, and every input folder in which it has changed something."""
        made = self._made(everything=True)
        inputs = (name for name in self._given if name not in made and os.path.isdir(f"{self.work}/{name}"))
        touched = [name for name in inputs if files.last_change(f"{self.work}/{name}") >= started - 0.02]
        return [] if self.directory != self.work else made + touched


def _stamp(entry: os.DirEntry[str]) -> Stamp:
    status = entry.stat(follow_symlinks=False)
    return status.st_ino, status.st_size, status.st_mtime_ns
