"""Finds each job's own output of some name, wherever that has come to lie. It all blocks."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence

from gahp.store import Store
from gahp.trees import id_of
from gridmanager.attributes import STUDY_SIZE
from gridmanager.client.paths import split_remaps
from gridmanager.client.results import HASHED
from gridmanager.errors import Invalid, UserError, listed
from gridmanager.jobs import kept, launch
from gridmanager.jobs.job import SNAPSHOT_TIME, Job, JobId, State
from gridmanager.jobs.study import parameters_of
from gridmanager.reporting.resultfields import Value, fields_of
from gridmanager.sandbox.provenance import STREAMS, OutputFile, index_of

_MACRO = re.compile(r"\$\(([\w.]+)\)")
_VARIABLE_PART = re.compile(r".*[*?\])]", re.DOTALL)
_CLOCK_SECONDS = 120
"""By so much a file server's clock may differ from ours."""


class ResultFiles:
    def __init__(self, store: Store, pattern: str) -> None:
        """`pattern` is a name in the sandbox, or the end of a path here. It may have wildcards and macros."""
        self._pattern = os.path.normpath(pattern)
        if "\0" in pattern or pattern.startswith("/") or ".." in self._pattern.split("/"):
            raise UserError("name the result file as a job does, such as result.json or 'results/*.csv'")
        self._store = store

    def read(
        self, jobs: Sequence[Job], peers: Mapping[int, Sequence[Job]]
    ) -> dict[JobId, dict[str, Value] | str]:
        """For each that has completed: its fields, or what is wrong.

        `peers` has the first two jobs of each batch, which show whether a path is one job's own.
        """
        found: dict[JobId, dict[str, Value] | str] = {}
        completed, ending = (
            (job for job in jobs if job.state is State.COMPLETED),
            _VARIABLE_PART.sub("", self._pattern),
        )
        for cluster, group in itertools.groupby(completed, lambda job: job.id.cluster):
            own = list(group)
            runs = index_of(self._store).last_runs(cluster, own[0].id.proc, own[-1].id.proc, ending)
            for job in own:
                # A run that brought nothing home is not in the index, and nor is one from before the index.
                is_indexed = runs and SNAPSHOT_TIME in job.cluster.attributes
                try:
                    found[job.id] = self._fields(
                        job, runs.get(job.id.proc, [] if is_indexed else None), peers[cluster]
                    )
                except Invalid as error:
                    found[job.id] = str(error)
        return found

    def _fields(self, job: Job, files: list[OutputFile] | None, peers: Sequence[Job]) -> dict[str, Value]:
        name = self._name(job)
        matching = [file for file in files or () if file.name == name] or [
            file for file in files or () if _matches(file, name)
        ]
        if matching[1:]:
            raise Invalid(f"several of its outputs match: {listed((file.name for file in matching), 3)}")
        if not matching and (
            job.cluster.remote_user or (files is not None and not launch.works_in_place(job))
        ):
            raise Invalid(
                f"it brought home no {name}"
                + "; `grid fetch` may bring it" * bool(job.own.get(kept.ATTRIBUTE))
            )
        path = matching[0].path if matching else self._unrecorded(job, peers)
        try:
            content = self._own(matching[0]) if matching else _written_by(job, path)
            return fields_of(
                content, path if not matching or matching[0].name[0] == "/" else matching[0].name
            )
        except (Invalid, OSError) as error:
            words = str(error) if isinstance(error, Invalid) else f"cannot be read: {error.strerror}"
            words = "is missing" if isinstance(error, FileNotFoundError) else words
            raise Invalid(f"{path.removeprefix(job.text('Iwd') + '/')} {words}") from None

    def _name(self, job: Job) -> str:
        if "$(" not in self._pattern:
            return self._pattern
        process = str(job.id.proc + int(job.number(STUDY_SIZE)))
        macros = dict.fromkeys(("process", "procid"), process) | parameters_of(job)
        macros = dict.fromkeys(("cluster", "clusterid"), str(job.id.cluster)) | macros
        return _MACRO.sub(lambda found: macros.get(found[1].lower(), found[0]), self._pattern)

    def _own(self, file: OutputFile) -> bytes:
        """What the job wrote: at its path, or in the store if another output has replaced it."""
        if file.size > HASHED:
            raise Invalid(f"is larger than {HASHED >> 20} MiB")
        content = _read(file.path, file.start or 0, file.size + (file.start is None))
        if id_of(content) == file.digest:
            return _heading(file, content) + content
        with contextlib.suppress(OSError):
            return _read(self._store.path(file.digest), 0, file.size)
        raise Invalid("has changed since the job wrote it")

    def _unrecorded(self, job: Job, peers: Sequence[Job]) -> str:
        """The path for a job that wrote in the user's folders by itself, or that ran before the index."""
        path = self._usual(job)
        if any(peer.id != job.id and self._usual(peer) == path for peer in peers):
            raise Invalid(
                f"there is no record of which job wrote {self._name(job)}; "
                "give each job's own name, as in 'result-$(Process).json'"
            )
        return path

    def _usual(self, job: Job) -> str:
        name = self._name(job)
        for stream in (stream for stream, own in STREAMS.items() if own == f"/{name}"):
            return launch.stream_destination(job, stream) or os.path.join(job.text("Iwd"), job.text(stream))
        with contextlib.suppress(ValueError):
            name = split_remaps(job.text("TransferOutputRemaps")).get(name, name)
        return os.path.join(job.text("Iwd"), job.text("OutputDirectory"), name)


def _matches(file: OutputFile, pattern: str) -> bool:
    test = _test_for(pattern)
    return bool(test(f"/{file.name}") or test(file.path))


@functools.lru_cache(maxsize=16)
def _test_for(pattern: str) -> Callable[[str], object]:
    """As in a shell, a wildcard stands for no slash, so the pattern is held against as many last parts."""
    ending, parts = f"/{pattern}", pattern.count("/") + 1
    if not _VARIABLE_PART.match(pattern):
        return lambda path: path.endswith(ending)
    match = re.compile(fnmatch.translate(pattern)).match
    return lambda path: path.endswith(ending) or match("/".join(path.split("/")[-parts:]))


def _heading(file: OutputFile, piece: bytes) -> bytes:
    """That of a table to which the job has only added a row."""
    is_row = file.start and piece.count(b"\n") == 1 and piece.lstrip()[:1] not in b"{["
    return (
        b"".join(_read(file.path, 0, min(file.start or 0, 1 << 16)).partition(b"\n")[:2]) if is_row else b""
    )


def _written_by(job: Job, path: str) -> bytes:
    status = os.stat(path)
    if (
        status.st_ctime < job.number("QDate") - 1
        or status.st_mtime > job.number("EnteredCurrentStatus") + _CLOCK_SECONDS
    ):
        raise Invalid("was not written while the job ran")
    if status.st_size > HASHED:
        raise Invalid(f"is larger than {HASHED >> 20} MiB")
    return _read(path, 0, HASHED)


def _read(path: str, start: int, size: int) -> bytes:
    """A named pipe in its place must not make us wait."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.pread(descriptor, size, start)
    finally:
        os.close(descriptor)
