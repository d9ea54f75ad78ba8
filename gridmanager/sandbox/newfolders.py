"""Brings home a folder whose name is free: it is filled under a temporary name, and then renamed once.

Nothing in it can meet a file of the user's, so its files need no drafts and no judgement of their own.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from gahp.trees import id_of
from glidein.durable import sync_all, sync_folders
from gridmanager.sandbox.delivery import Output, PackedFile
from gridmanager.sandbox.drafts import FULL, file_mode, write_content, write_draft
from gridmanager.sandbox.folders import folder_mode, make_folder
from gridmanager.sandbox.names import ReservedNames
from gridmanager.sandbox.placements import NewFile

_LONGEST_PATH = 1000
"""Characters. With more, a draft might be within the system's limit while its real path is not."""


class _Folder(NamedTuple):
    draft: str
    path: Path
    top: NewFolder


class NewFolder:
    def __init__(self, draft: Path, path: Path) -> None:
        self.draft, self.path = draft, path
        self.folders: dict[str, Path] = {}
        """Where each will be, by its name in the sandbox."""
        self.files: list[NewFile] = []
        self.drafts: list[str] = []
        """Of those files that have content."""
        self.others: list[str] = []
        """The names in it that must go the usual way: links, and those that are reserved or were refused."""


class NewFolders:
    def __init__(self, prefix: str, reserved: ReservedNames, permitted: int) -> None:
        """`prefix` begins the names of the drafts."""
        self._prefix = prefix
        self._reserved = reserved
        self._permitted = permitted
        self._tops: list[NewFolder] = []
        self._folders: dict[str, _Folder] = {}

    def begin(self, name: str, item: Output, parent: Path, leaf: str) -> bool:
        """Whether this folder of the sandbox can be `leaf` in `parent`, and has been taken."""
        draft = parent / f"{self._prefix}.{id_of(os.fsencode(name))[:12]}"
        if os.path.lexists(draft):  # left by a manager that was killed
            shutil.rmtree(draft, ignore_errors=True)
        try:
            (parent / leaf).lstat()
        except FileNotFoundError:
            with contextlib.suppress(OSError):
                make_folder(draft, folder_mode(item.mode, self._permitted))
                self._tops.append(top := NewFolder(draft, parent / leaf))
                self._folders[name], top.folders[name] = _Folder(str(draft), top.path, top), top.path
        except OSError:
            return False
        return name in self._folders

    def take(self, name: str, item: Output) -> bool:
        """Whether it lies in one of those folders, and so has been taken."""
        above, _, leaf = name.rpartition("/")
        while (folder := self._folders.get(above)) is None:
            if not above:
                return False
            above, leaf = above.rpartition("/")[0], ""
        if not (leaf and self._write(folder, name, leaf, item)):
            folder.top.others.append(name)
        return True

    def install(self) -> tuple[list[NewFolder], list[str]]:
        """Returns the folders that are durably in place, and the names that remain to be put in theirs."""
        by_device: dict[int, tuple[list[str], list[str]]] = {}
        devices = {top: top.draft.stat().st_dev for top in self._tops}
        for top, device in devices.items():
            by_device.setdefault(device, ([], []))[0].extend(top.drafts)
        for folder in self._folders.values():
            by_device[devices[folder.top]][1].append(folder.draft)
        for files, folders in by_device.values():
            sync_all(files, folders)
        placed, others = [], []
        for top in self._tops:
            others += top.others
            try:
                top.draft.rename(top.path)  # it fails if anything but an empty folder has taken the name
                placed.append(top)
            except OSError:
                others += [*top.folders, *(file.name for file in top.files)]
        sync_folders({top.path.parent for top in placed})  # another thread may now stage out to them
        return placed, sorted(others)

    def discard(self) -> None:
        for top in self._tops:
            shutil.rmtree(top.draft, ignore_errors=True)

    def _write(self, folder: _Folder, name: str, leaf: str, item: Output) -> bool:
        draft, place, top = f"{folder.draft}/{leaf}", f"{folder.path}/{leaf}", folder.top
        source = item.source
        if item.link is not None or "\0" in leaf or len(place) > _LONGEST_PATH:
            return False
        if self._reserved.covers(folder.path, leaf, is_folder=source is None):
            return False
        try:
            if source is None:
                make_folder(Path(draft), folder_mode(item.mode, self._permitted))
                self._folders[name] = _Folder(draft, path := Path(place), top)
                top.folders[name] = path
                return True
            mode = file_mode(item.mode, self._permitted)
            if isinstance(source, PackedFile):
                status = write_content(draft, content := source.read_bytes(), mode, item.mtime)
                top.files.append(NewFile.of(name, place, status, content))
            elif os.path.lexists(draft):
                return False
            else:
                write_draft(item, Path(draft), mode)
                top.files.append(NewFile.of(name, place, status := os.stat(draft), Path(draft)))
        except FileExistsError:  # a disk that ignores case
            return False
        except OSError as error:  # which the usual way will meet again, and get around or report
            if error.errno in FULL:
                error.filename = place
                raise
            with contextlib.suppress(OSError):
                os.unlink(draft)
            return False
        if status.st_size:
            top.drafts.append(draft)
        return True
