"""What a job adds to files at home, rather than replaces: its streams if it asks, and lines of its inputs."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from gahp.store import Store
from gahp.trees import Member
from gridmanager.client.othernames import other_name
from gridmanager.jobs.job import SNAPSHOT_TIME, Job
from gridmanager.sandbox import replaced
from gridmanager.sandbox.appends import AppendJournal, chunks
from gridmanager.sandbox.checkpoints import Checkpoints
from gridmanager.sandbox.delivery import size_of
from gridmanager.sandbox.provisional import fingerprint
from gridmanager.sandbox.redirections import Redirections
from gridmanager.sandbox.sent import SentInputs
from gridmanager.sandbox.written import Piece


class Joiner:
    def __init__(self, job: Job, sent: SentInputs, store: Store, mode: int) -> None:
        """`mode` is for the files that it makes."""
        self._job = job
        self._store = store
        self._mode = mode
        self._redirections = Redirections(job, sent, store)
        self._journal = AppendJournal(store.folder.parent)
        self._attempt = job.attempt.tag if job.attempt else str(job.id)

    def add_stream(
        self, stream: str, source: Path | bytes, path: Path, stopped: bool
    ) -> tuple[int, int] | None:
        """Returns the offset and size of its piece. None if that is no file to add to. Raises OSError.

        A run that resumes from a checkpoint repeats the stream so far, which a stopped run may have brought.
        """
        if not _can_add_to(path):
            return None
        job, journal, key = self._job, self._journal, f"{self._attempt} {stream}"
        run = f"{job.id} {stream} {job.number(SNAPSHOT_TIME)} {job.number('NumJobCompletions')}"
        known, _, digest = (journal.recall(f"{key} repeats") or journal.recall(run) or "0").partition(" ")
        skipped = int(known) if digest and _digest(chunks(source, 0, int(known))) == digest else 0
        offset = journal.append(key, path, chunks(source, skipped), self._mode)
        if stopped and (saved := Checkpoints(self._store).stream_size(job.id, stream)):
            journal.note(f"{key} repeats", f"{skipped} {digest}")  # for this attempt, if it comes again
            journal.note(run, f"{saved} {_digest(chunks(source, 0, saved))}")
        return offset, size_of(source) - skipped

    def add_lines(self, name: str, source: Path | bytes, sent: Member, path: Path) -> Piece | None:
        """If the job added whole lines to the input `sent`, add them to its file. Raises OSError.

        The store keeps them too, under the file's other name, as nothing in the file says whose they are.
        """
        if sent.size is None or sent.pinned:
            return None
        before, key = Path(self._store.path(sent.content)), f"{self._attempt} /{name}"
        if not (_has_further_lines(source, sent.size) and _begins_with(source, before)):
            return None
        if not self._redirections.only_append(name, was_empty=not sent.size):
            return None
        lines = b"".join(chunks(source, sent.size))
        with self._journal.lock:
            if not _can_add_to(path):
                return None
            self._journal.settle(path)
            is_there = path.exists()
            if self._journal.recall(key) is None:
                if is_there and not self._continues(path, before):
                    return None
                own = path.with_name(other_name(path.name, f"job-{self._job.id}"))
                replaced.keep_content(self._store, own, lines, self._mode & sent.mode, str(self._job.id))
            start = self._journal.append(
                key, path, chunks(source, sent.size * is_there), self._mode & sent.mode
            )
        return Piece(sent.content, start if is_there else sent.size, len(lines), fingerprint(lines))

    def _continues(self, path: Path, before: Path) -> bool:
        """Whether the file has only gained whole lines since the submit."""
        return _begins_with(path, before) and _ends_a_line(path, path.stat().st_size)


def _can_add_to(path: Path) -> bool:
    try:
        return stat.S_ISREG(path.lstat().st_mode) and os.access(path, os.R_OK | os.W_OK)
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _has_further_lines(path: Path | bytes, start: int) -> bool:
    size = size_of(path)
    if size <= start or not (_ends_a_line(path, start) and _ends_a_line(path, size)):
        return False
    return not any(b"\0" in data for data in chunks(path, start))


def _ends_a_line(path: Path | bytes, size: int) -> bool:
    return not size or b"".join(chunks(path, size - 1, size)) == b"\n"


def _begins_with(path: Path | bytes, other: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return _digest(chunks(path, 0, size_of(other))) == _digest(chunks(other))
    return False


def _digest(content: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for data in content:
        digest.update(data)
    return digest.hexdigest()[:32]
