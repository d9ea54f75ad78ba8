"""Finds or makes the folders that outputs go in. No link is followed where the site chose the name."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

from glidein.durable import sync_folders
from gridmanager.client.othernames import BAD_NAME, other_name, portable
from gridmanager.sandbox.destinations import Destination, Destinations


def folder_mode(mode: int | None, permitted: int) -> int:
    return (0o777 if mode is None else mode) & permitted | 0o700


def make_folder(path: Path, mode: int) -> None:
    path.mkdir(mode)
    if (now := path.stat().st_mode) & mode != mode:  # the manager's umask is narrower
        path.chmod(stat.S_IMODE(now) | mode)


class OutputFolders:
    def __init__(self, destinations: Destinations, label: str, permitted: int) -> None:
        self.made: set[Path] = set()
        self.renamed: dict[Path, Path] = {}
        """The path that was wanted, by that of each folder which has its other name."""
        self._destinations = destinations
        self._label = label
        self._permitted = permitted
        self._known: dict[tuple[Path, str, bool], Path] = {}
        self._bases: dict[Path, Path] = {}

    def reach(self, destination: Destination, mode: int | None = None) -> Path:
        """The folder itself. If it is new, it gets this mode."""
        folder, last = (
            self._base(destination.base, None if destination.below else mode),
            len(destination.below),
        )
        for depth, name in enumerate(destination.below, 1):
            key = (folder, name, destination.aside and depth == 1)
            if key not in self._known:
                reserved = key[2] or self._destinations.reserved.covers(folder, name, is_folder=True)
                self._known[key] = self._child(folder, name, reserved, mode if depth == last else None)
            folder = self._known[key]
        return folder

    def sync(self) -> None:
        """At once, since another thread may now stage out to them."""
        sync_folders({folder.parent for folder in self.made})

    def _base(self, path: Path, mode: int | None) -> Path:
        if path not in self._bases:
            there = os.path.isdir(path)
            self._bases[path] = (
                path if there else self._child(self._base(path.parent, None), path.name, False, mode)
            )
        return self._bases[path]

    def _child(self, parent: Path, wanted: str, reserved: bool, mode: int | None) -> Path:
        name, number = wanted, int(reserved)
        while True:
            path = parent / (other_name(name, self._label, number, is_folder=True) if number else name)
            try:
                with contextlib.suppress(FileExistsError):
                    make_folder(path, folder_mode(mode, self._permitted))
                    self.made.add(path)
            except OSError as error:
                is_too_deep = len(os.fsencode(path)) >= os.pathconf("/", "PC_PATH_MAX")
                if error.errno not in BAD_NAME or name != wanted or is_too_deep:
                    raise
                name, number = portable(name), 1
                continue
            if stat.S_ISDIR(path.lstat().st_mode) and os.access(path, os.W_OK | os.X_OK):
                if number:
                    self.renamed[path] = parent / wanted
                return path
            number += 1
