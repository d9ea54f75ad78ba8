"""Tells whether jobs of a study run the same code. Its classes block.

Their snapshots nearly always differ: times change, the table grows, and results come to lie in the project.
So code has changed only if a command that decides what is computed has, or if a file has other content or is
gone from its folder, and that is no job's doing.
"""

from __future__ import annotations

import asyncio
import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gahp.store import Store
from gahp.trees import Member, Tree, whole
from gridmanager import parameters
from gridmanager.attributes import RECIPE
from gridmanager.client.results import HASHED
from gridmanager.errors import UserError, shown
from gridmanager.jobs import dependency
from gridmanager.jobs.job import FINISHED, LIVE, SNAPSHOT, SNAPSHOT_TIME, Job, JobId
from gridmanager.jobs.software import LOCK
from gridmanager.jobs.study import COMMIT, study_of, text_of
from gridmanager.queue.queue import Queue
from gridmanager.queue.selection import Selection
from gridmanager.sandbox import abridged
from gridmanager.sandbox.provenance import STREAMS, OutputFile, Run, index_of

_DIRECTIVE = re.compile(rb"^[ \t]*#(SBATCH|PBS|BSUB|\$[ \t]*-).*\n", re.MULTILINE)
_SPOOL = re.compile(r".*/spool/clusters/[^/]+/[0-9]+/files(?=/|$)")
_WRITERS = 20


def key_of(job: Job) -> tuple[str, str]:
    """Jobs with the same key run the same code."""
    return text_of(job, SNAPSHOT), text_of(job, RECIPE)


@dataclass(frozen=True)
class Changes:
    commands: list[str]
    files: list[str]
    """Their paths, from the job's folder."""
    is_unknown: bool = False
    """One of the snapshots is no longer kept."""

    def __bool__(self) -> bool:
        return bool(self.commands or self.files or self.is_unknown)

    @property
    def names(self) -> list[str]:
        unknown = ["files that can no longer be compared"] * self.is_unknown
        return [*self.files, *(f"`{name}` in the submit file" for name in self.commands), *unknown]


class Code:
    """What one job runs. The later jobs that are found to run the same add their further files to it."""

    def __init__(self, store: Store, job: Job) -> None:
        self.snapshot = job.text(SNAPSHOT)
        self.commit = job.text(COMMIT) or None
        self._store = store
        self._job = job
        recipe = parameters.decode(job.text(RECIPE))
        self._commands = {name: checksum for name, checksum in recipe.items() if name and checksum}
        self._tables = recipe.get("", "").split("/")
        self._log = self._name(os.path.normpath(os.path.join(job.text("Iwd"), job.text("UserLog"))))
        self._added: dict[str, tuple[str, Member]] = {}

    def changes_in(self, later: Code) -> Changes:
        ours, theirs = self._commands, later._commands
        commands = sorted(k for k in ours | theirs if ours.get(k) != theirs.get(k)) if ours and theirs else []
        if self.snapshot == later.snapshot:
            return Changes(commands, [])
        if self._trees is None or later._trees is None:
            return Changes(commands, [], is_unknown=True)
        changed = {
            name
            for name, (path, new) in later._files.items()
            if (old := self._files.get(name) or self._added.get(name))
            and self._has_changed(old[1], new, path, later)
        }
        for source, tree in self._trees.items():
            names = self._names(source, tree) if self._name(source) in later._by_name else ()
            changed.update(
                n for n, path, member in names if n not in later._files and self._is_missed(path, member)
            )
        return Changes(commands, sorted(map(self._shown, changed)))

    def add(self, later: Code) -> None:
        self._added = later._files | self._added

    def restored(self, source: str, now: Tree, later: Job) -> Tree:
        """A source as it is now, but with this code in place of what has changed. Raises UserError."""
        if self._trees is None:
            raise UserError(f"the study's snapshot {self.snapshot} is no longer kept; go on with --new-files")
        members, other = {member.name: member for member in now}, Code(self._store, later)
        for old in self._by_name.get(self._name(source), ()):
            if old.name not in members and (old.size is None or self._is_missed(_path(source, old), old)):
                members[old.name] = old
        for name, path, new in self._names(source, now):
            known = self._files.get(name) or self._added.get(name)
            if known and self._has_changed(known[1], new, path, other):
                members[new.name] = known[1]._replace(name=new.name)
        for member in set(members.values()) - set(now):
            if member.size is not None and member.pinned:
                raise UserError(
                    f"{shown(_path(source, member))} has changed, and the store has no copy of it; "
                    "put it back, or go on with --new-files"
                )
        return whole(members)

    @functools.cached_property
    def _trees(self) -> Mapping[str, Tree] | None:
        """None also for a job that was queued before there were snapshots."""
        if self.snapshot:
            return abridged.trees_of(self._store, self.snapshot)
        return {} if _time(self._job) else None

    @functools.cached_property
    def _by_name(self) -> Mapping[str, Tree]:
        return {self._name(source): tree for source, tree in (self._trees or {}).items()}

    @functools.cached_property
    def _files(self) -> dict[str, tuple[str, Member]]:
        trees = (self._trees or {}).items()
        return {name: (path, member) for each in trees for name, path, member in self._names(*each)}

    def _names(self, source: str, tree: Tree) -> Iterator[tuple[str, str, Member]]:
        """The name, the path and the member of each of its files."""
        for member in tree:
            if member.size is not None and not member.is_kept:
                yield self._name(path := _path(source, member)), path, member

    def _name(self, path: str) -> str:
        """Each batch of a remote user has the same files in a folder of its own."""
        return _SPOOL.sub("", path, 1) if self._job.cluster.remote_user else path

    def _shown(self, name: str) -> str:
        if name.startswith(LOCK):
            return f"the lock of {os.path.basename(name)}"
        return name.removeprefix(f"{self._name(self._job.text('Iwd'))}/")

    def _has_changed(self, old: Member, new: Member, path: str, later: Code) -> bool:
        if (
            old.content == new.content
            or os.path.basename(path) in later._tables
            or self._name(path) in (self._log, later._log)
        ):
            return False
        is_hashed = "x" not in old.content + new.content  # which a pinned file's identity has
        if not is_hashed and (old.size, old.mtime_ns) == (new.size, new.mtime_ns):
            return False
        return not (self._is_result(path, new, later._job) or self._differs_in_directives(old, new))

    def _is_result(self, path: str, member: Member, job: Job) -> bool:
        """Another study's output may be this one's input, unless it is a log."""
        for run, file in self._writers(path, member):
            is_ours = not file.as_sent and (
                run.study == study_of(job.cluster) or job.text(dependency.ATTRIBUTE)
            )
            is_it = file.digest == member.content or (file.size > HASHED and file.mtime_ns == member.mtime_ns)
            if file.name in STREAMS.values() or (is_ours and (is_it or file.start is not None)):
                return True
        return False

    def _is_missed(self, path: str, member: Member) -> bool:
        """Whether a file that is gone was part of the code."""
        is_other = os.path.basename(path) in self._tables or self._name(path) == self._log
        return not is_other and all(file.as_sent for _, file in self._writers(path, member))

    def _writers(self, path: str, member: Member) -> list[tuple[Run, OutputFile]]:
        """A remote user sends back the copies that they have fetched, which only their content tells."""
        index, real = index_of(self._store), os.path.realpath(path)
        if self._job.cluster.remote_user:
            return index.writers_of_content(member.content, _WRITERS)
        return [*index.writers(real, _WRITERS, member.content), *index.writers(real, _WRITERS)]

    def _differs_in_directives(self, *members: Member) -> bool:
        """Whether only those differ, as when a batch script is given a longer array or more memory."""
        if not all(abridged.is_stored(member) and (member.size or 0) <= HASHED for member in members):
            return False
        try:
            old, new = (_DIRECTIVE.sub(b"", Path(self._store.path(m.content)).read_bytes()) for m in members)
        except OSError:  # it has just been freed
            return False
        return old == new


class Versions:
    """Numbers the versions of a study's code from 1, in the order in which its jobs are given."""

    MOST = 20
    """So many of the latest are compared with each further snapshot."""

    def __init__(self, store: Store) -> None:
        self.codes: list[Code] = []
        self.changes: list[Changes] = []
        """For each version after the first, those since the one before it."""
        self.numbers: dict[tuple[str, str], int] = {}
        """By `key_of`."""
        self._latest = 0
        self._store = store

    def number(self, job: Job) -> int:
        if (key := key_of(job)) not in self.numbers:
            self.numbers[key] = self._latest = self._place(Code(self._store, job))
        return self.numbers[key]

    @property
    def current(self) -> Code:
        """The version that was met last."""
        return self.codes[self._latest - 1]

    def _place(self, code: Code) -> int:
        found = []
        for number in range(len(self.codes), 0, -1)[: self.MOST]:
            if not (changes := self.codes[number - 1].changes_in(code)):
                self.codes[number - 1].add(code)
                return number
            found.append(changes)
        self.codes.append(code)
        self.changes += found[:1]
        return len(self.codes)


def _time(job: Job) -> float:
    return job.number(SNAPSHOT_TIME)


def _path(source: str, member: Member) -> str:
    return source if source.startswith(LOCK) else os.path.normpath(source + member.name)


async def versions_in(queue: Queue, store: Store, batches: Collection[int]) -> Versions:
    """Those of all the jobs of these batches, the oldest first."""
    firsts = [job for id in batches if (job := queue.get(JobId(id, 0)))]
    # A job that has been retried has left its batch's snapshot, which the others still have.
    jobs, examples = [replace(job, own={}) for job in firsts], dict[tuple[str, str], Job]()
    own = Selection(frozenset(batches)).pages(queue, LIVE | FINISHED, mentioning=f"{SNAPSHOT} {RECIPE}")
    while jobs:
        for job in jobs:
            examples[key_of(job)] = max(examples.get(key_of(job), job), job, key=_time)
        jobs = await anext(own, [])
    versions = Versions(store)
    for job in sorted(examples.values(), key=_time):
        await asyncio.to_thread(versions.number, job)
    return versions
