"""The git commit that a job's code came from."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from gahp.store import Store
from gahp.trees import Tree
from gridmanager.jobs import project
from gridmanager.jobs.job import Attributes, Job
from gridmanager.jobs.study import COMMIT
from gridmanager.sandbox.abridged import LARGEST, is_stored

_SECONDS = 5


def folder_of(job: Job) -> str:
    """Where its repository is looked for. Never in a remote user's spool, whose settings git would obey."""
    if job.cluster.remote_user:
        return ""
    program = job.text("Cmd") if job.flag("TransferExecutable", True) else ""
    return os.path.join(job.text("Iwd"), job.text(project.ATTRIBUTE) or os.path.dirname(program))


def repository_of(folder: str) -> Path | None:
    """The top of the working tree that holds it."""
    above = (Path(folder), *Path(folder).parents) if folder else ()
    return next((each for each in above if os.path.exists(each / ".git")), None)


def _head(folder: str) -> str | None:
    said = _git(top, "rev-parse", "--verify", "HEAD") if (top := repository_of(folder)) else None
    return said.decode().strip() if said else None


def uncommitted(store: Store, trees: Mapping[str, Tree], top: Path, commit: str) -> list[str] | None:
    """The snapshot's small files that the commit has with other content. None if git cannot tell."""
    if (
        not re.fullmatch("[0-9a-f]{40,64}", commit)
        or (listing := _git(top, "ls-tree", "-rz", commit)) is None
    ):
        return None
    entries = (entry.partition(b"\t") for entry in listing.split(b"\0") if entry.startswith(b"100"))
    blobs = {os.path.join(top, os.fsdecode(name)): about.split()[2].decode() for about, _, name in entries}
    differing = set()
    for source, tree in trees.items():
        for member in (member for member in tree if is_stored(member) and (member.size or 0) <= LARGEST):
            if blob := blobs.get(path := os.path.normpath(source + member.name)):
                content = b"blob %d\0%s" % (member.size or 0, Path(store.path(member.content)).read_bytes())
                if hashlib.new("sha1" if len(blob) == 40 else "sha256", content).hexdigest() != blob:
                    differing.add(os.path.relpath(path, top))
    return sorted(differing)


def _git(top: Path, *words: str) -> bytes | None:
    """The manager may have been started by another repository's hook, whose variables would mislead git."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", *words],
            cwd=top,
            env=environment,
            input=b"",
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        ).stdout
    return None


async def attributes_of(job: Job) -> Attributes:
    """For a job whose snapshot is being taken."""
    commit = await asyncio.to_thread(_head, folder) if (folder := folder_of(job)) else None
    return {COMMIT: commit} if commit else {}
