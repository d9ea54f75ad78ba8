"""The future of a task, and the files that hold large arguments and results."""

from __future__ import annotations

import base64
import concurrent.futures
import io
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gridmanager.executor.classes import Unpickler

T = TypeVar("T")


class TaskLost(Exception):
    """The task's job was held or removed, or its process died, so it has no result or exception."""


class RemoteTraceback(Exception):
    pass


class Part:
    """A file with a pickle. Unless it is `lasting`, it is deleted once nothing here refers to it."""

    def __init__(self, path: Path, lasting: bool = False, outlives_us: bool = False) -> None:
        self.path = path
        if not lasting:
            weakref.finalize(self, path.unlink, missing_ok=True).atexit = not outlives_us


class Piece(NamedTuple):
    """A pickle, as `runner` is given it."""

    text: str
    part: Part | None = None

    def load(self) -> Any:
        if self.part is None:
            return Unpickler(io.BytesIO(base64.b64decode(self.text))).load()
        with self.part.path.open("rb") as file:
            return Unpickler(file).load()


class TaskFuture(concurrent.futures.Future[T]):
    """It can be an argument of a later task of the same executor, which then gets its result."""

    def __init__(self, key: str, owner: object) -> None:
        super().__init__()
        self.key, self.owner = key, owner
        self.piece: Piece | None = None
        """Its result. A large one is loaded only when it is asked for."""
        self.glidein = ""
        """Where it ran."""
        self._job: str | None = None
        self._loaded: list[T] = []
        self._loading, self._concluding = threading.Lock(), threading.Lock()

    @property
    def job(self) -> str | None:
        """The id of its job, such as "12.3". It waits until that is queued. None if it ended before then."""
        while self._job is None and not self.done():
            concurrent.futures.wait([self], 0.005)
        return self._job

    @property
    def queued_as(self) -> str | None:
        return self._job

    def note_job(self, id: str) -> None:
        self._job = id

    def result(self, timeout: float | None = None) -> T:
        value = super().result(timeout)
        if self.piece is None or self.piece.part is None:
            return value
        with self._loading:
            self._loaded = self._loaded or [self.piece.load()]
        return self._loaded[0]

    def conclude(self, piece: Piece, succeeded: bool) -> None:
        try:
            if not succeeded:
                error, trace = piece.load()
                raise error from RemoteTraceback(f"\n{trace}")
            value, self.piece = None if piece.part else piece.load(), piece
        except BaseException as error:
            self.fail(error)
            return
        if self._may_conclude():
            self.set_result(value)  # type: ignore[arg-type]

    def fail(self, error: BaseException) -> None:
        """For one that was cancelled, this only tells those who wait for it."""
        if self._may_conclude():
            self.set_exception(error)

    def _may_conclude(self) -> bool:
        return self._concluding.acquire(blocking=False) and self.set_running_or_notify_cancel()
