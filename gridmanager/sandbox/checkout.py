"""Writes a snapshot's files in a folder. It blocks."""

from __future__ import annotations

import os
import shutil
import time
from pathlib import Path

from gahp.store import Store
from gahp.trees import Member
from gridmanager.errors import UserError
from gridmanager.jobs.software import LOCK
from gridmanager.sandbox import abridged

LOCK_ENDING = ".grid-lock.json"


def check_out(store: Store, id: str, folder: Path) -> tuple[int, list[str]]:
    """The files lie as they did below the folder that held them all. Returns their number, and those that
    the store does not have. Raises UserError.
    """
    if (trees := abridged.trees_of(store, id)) is None:
        raise UserError(f"the store has no snapshot {id}; `grid history` shows each job's")
    members: dict[str, Member] = {}
    locks = {
        os.path.basename(s.removeprefix(LOCK)) + LOCK_ENDING: t[0]
        for s, t in trees.items()
        if s.startswith(LOCK)
    }
    for source, tree in trees.items():
        members |= {os.path.normpath(source + m.name): m for m in tree if not source.startswith(LOCK)}
    top = os.path.commonpath(
        [p if m.size is None else os.path.dirname(p) for p, m in members.items()] or ["/"]
    )
    members = {os.path.relpath(path, top): member for path, member in members.items()} | locks
    lacking = [name for name, m in members.items() if m.size is not None and not abridged.is_stored(m)]
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} is not empty; name a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        for name, member in members.items():
            (folder / name if member.size is None else (folder / name).parent).mkdir(
                parents=True, exist_ok=True
            )
            if abridged.is_stored(member):
                _write(store, member, folder / name)
    except OSError as error:
        raise UserError(f"cannot write the snapshot in {folder}: {error.strerror}") from None
    return sum(map(abridged.is_stored, members.values())), lacking


def _write(store: Store, member: Member, path: Path) -> None:
    path.touch(member.mode | 0o600, exist_ok=False)
    shutil.copyfile(store.path(member.content), path)
    os.utime(path, ns=(time.time_ns(), member.mtime_ns or time.time_ns()))
