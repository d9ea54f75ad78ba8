"""Each job's last whole checkpoint, from whatever place: one tree with `work/`, `stdout` and `stderr`."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import posixpath
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from gahp.store import Store, StoreWriter
from gahp.trees import Member, id_of
from glidein.plan import Input
from gridmanager.jobs import launch
from gridmanager.jobs.events import Progress, Record
from gridmanager.jobs.job import Job, JobId
from gridmanager.queue.queue import Change
from gridmanager.sandbox.delivery import MAX_FILES, Output, OutputSandbox, unpack

CHECKPOINTS = "checkpoints"
"""Their kind of root in the store."""


class Checkpoints:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._folders = store.folder.parent / "spool/checkpoints"
        """Where release 0.1 kept them, each as ID/VERSION."""

    def as_input(self, id: JobId, name: str) -> Input | None:
        """The input that puts the job's checkpoint under this name."""
        for label in self._root(id):
            return Input(source=label, name=name, root=f"{CHECKPOINTS}/{id}")
        folders = sorted(self._folders.glob(f"{id}/[!.]*"), key=lambda path: path.stat().st_mtime_ns)
        return Input(source=str(folders[-1]), name=name) if folders else None

    def progress(self, id: JobId, tag: str) -> Progress:
        """What the job's checkpoint shows of this attempt."""
        labels = (label for label in self._root(id) if label.startswith(_label(id, tag)))
        return next((_noted(label)[1] for label in labels), Progress.NONE)

    def version(self, id: JobId) -> str:
        """It changes whenever the job gets further, as far as that can be told."""
        return next((_noted(label)[0] or label for label in self._root(id)), "")

    def stream_size(self, id: JobId, stream: str) -> int:
        """How much of `Out` or `Err` the job's checkpoint holds."""
        members = (member for tree in self._root(id).values() for member in self._store.tree(tree))
        return next((member.size or 0 for member in members if member.name == f"/std{stream.lower()}"), 0)

    def put(self, job: Job, tag: str, taken: float, sandbox: OutputSandbox) -> None:
        """Keep it, unless this attempt has a later one. It blocks.

        Raises OSError, or ValueError if it is not whole, and then the last one stays.
        """
        id = job.id
        attempt, old = _label(id, tag), self._root(id)
        label = f"{attempt}{taken:020.6f}"
        if any(other.startswith(attempt) and other >= label for other in old):
            return
        items = {posixpath.normpath(f"/work/{name}"): item for name, item in unpack(sandbox).items()}
        items = {name: item for name, item in items.items() if name.startswith("/work/") and "\0" not in name}
        for stream in ("stdout", "stderr"):
            path = sandbox.folder and sandbox.folder / stream
            if source := path if path and path.exists() else sandbox.small.get(stream):
                items[f"/{stream}"] = Output(source)
        digest = _digest(items)
        progress = Progress.MADE if digest else Progress.UNSEEN
        if digest == next((_noted(other)[0] for other in old), ""):
            if not saves_on_request(job):  # its streams may have run ahead of its files
                return
            if digest and self.progress(id, tag) is not Progress.MADE:
                progress = Progress.SAME
        label += f",{digest},{progress.name}"
        with self._store.writing() as writer:
            tree = _tree(writer, items)
            writer.keep(f"{CHECKPOINTS}/{id}", {label: writer.put_tree(tree)})
        self._free(id, old)

    def follow(self, changes: list[Change]) -> None:
        """A job may end anywhere, or nowhere, after it has left a checkpoint."""
        for _, job, effects in changes:
            ended = any(isinstance(each, Record) and each.kind in ("exited", "removed") for each in effects)
            if ended and launch.checkpointing(job):
                old = self._root(job.id)
                self._store.root_path(f"{CHECKPOINTS}/{job.id}").unlink(missing_ok=True)
                self._free(job.id, old)

    def _root(self, id: JobId) -> Mapping[str, str]:
        with contextlib.suppress(OSError):
            return self._store.root(f"{CHECKPOINTS}/{id}")
        return {}

    def _free(self, id: JobId, old: Mapping[str, str]) -> None:
        """At once, because a job may save many large ones between two collections."""
        shutil.rmtree(self._folders / str(id), ignore_errors=True)
        for tree in old.values():
            self._store.drop_taken(tree)


def saves_on_request(job: Job) -> bool:
    return type(job.value("SuccessCheckpointExitCode")) is int


def _label(id: JobId, tag: str) -> str:
    return f"checkpoint of {id} from {tag}-"


def _noted(label: str) -> tuple[str, Progress]:
    """What a label ends in: the digest of the checkpoint's files, and what they show of its attempt."""
    _, digest, progress, *_ = [*label.split(","), "", ""]
    return digest, Progress.__members__.get(progress, Progress.MADE)


def _digest(items: Mapping[str, Output]) -> str:
    """Of the names and contents of the job's own files. Nothing if it has none."""
    parts = []
    for name, item in sorted(items.items()):
        if name.startswith("/work/") and isinstance(item.source, Path | bytes):
            with (
                io.BytesIO(item.source) if isinstance(item.source, bytes) else item.source.open("rb") as file
            ):
                parts += [os.fsencode(name), hashlib.file_digest(file, "sha256").digest()]
    return id_of(b"\0".join(parts)) if parts else ""


def _tree(writer: StoreWriter, items: Mapping[str, Output]) -> tuple[Member, ...]:
    """A tree has no links, so one that leads within it becomes a copy."""
    now = time.time_ns()
    members = {name: Member(name, 0o700, now, None) for name in ("", "/work")}
    for name, item in items.items():
        if item.link is None:
            mtime = int(item.mtime * 1e9) if item.mtime else now
            members[name] = _member(writer, item)._replace(name=name, mtime_ns=mtime)
    for name, item in items.items():
        target = posixpath.normpath(posixpath.join(posixpath.dirname(name), item.link or "."))
        if item.link and target in members and not f"{name}/".startswith(f"{target}/"):
            is_folder = members[target].size is None
            below = [other for other in members if other.startswith(f"{target}/")] if is_folder else []
            for other in (target, *below):
                copy = name + other[len(target) :]
                members[copy] = members[other]._replace(name=copy)
            if len(members) > MAX_FILES:
                raise ValueError("it has too many files")
    for name in list(members):
        while name := name.rpartition("/")[0]:
            if members.setdefault(name, Member(name, 0o700, now, None)).size is not None:
                raise ValueError(f"it has {name!r} as a file and as a folder")
    return tuple(members[name] for name in sorted(members, key=lambda name: name.split("/")))


def _member(writer: StoreWriter, item: Output) -> Member:
    mode = (0o600 if item.mode is None else item.mode) & 0o777
    if item.source is None:
        return Member("", mode | 0o700, 0, None)
    if isinstance(item.source, Path):
        return writer.take(os.fspath(item.source))[0]._replace(mode=mode | 0o400)
    assert isinstance(item.source, bytes)
    return Member("", mode, 0, len(item.source), writer.put(item.source))
