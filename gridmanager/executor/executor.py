"""Each task is a job, so one whose worker is lost simply runs again elsewhere."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import functools
import itertools
import os
import re
import secrets
import shutil
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from gridmanager.attributes import GLIDEIN_PLAN
from gridmanager.client import Client
from gridmanager.client.quoting import unexpanded
from gridmanager.errors import UserError
from gridmanager.executor.context import RESULTS, Context, Contexts
from gridmanager.executor.future import TaskFuture, TaskLost
from gridmanager.executor.pickling import Pickled, Pieces, digest_of
from gridmanager.executor.places import Places
from gridmanager.executor.records import Records
from gridmanager.executor.tracker import EXECUTOR, Task, Tracker
from gridmanager.executor.watchdog import Watchdog
from gridmanager.submit import command_ad

T = TypeVar("T")

MAP_AHEAD = 10_000
"""The tasks that `map` has queued beyond the result that was last taken."""
LOGS_SECONDS = 30 * 86400
"""For how long the folder of an executor with no name stays."""
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
_UNNAMED = "_"


class PoolExecutor(concurrent.futures.Executor):
    """Runs calls in lasting Python processes, at your trusted sites or on this computer.

    `commands` are submit commands for every task, such as `request_memory=2GB`. `site` keeps them there.
    With a `name`, the tasks go on when the program ends, and a later one gets their results. `software` is a
    file as for `grid run`; by default it is this Python's packages, and with False the site's own. Up to
    `glideins` are started at once, for `core_hours` in all.
    """

    def __init__(
        self,
        commands: Sequence[str] = (),
        *,
        site: str | None = None,
        home: str | os.PathLike[str] | None = None,
        name: str | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[object] = (),
        software: str | os.PathLike[str] | Literal[False] | None = None,
        project_dir: str | os.PathLike[str] | None = None,
        glideins: int = 10,
        core_hours: float = 100,
    ) -> None:
        if name is not None and not _NAME.fullmatch(name):
            raise UserError(
                "an executor's name has letters, digits and the marks . _ -, and starts with no mark"
            )
        self._client = client = Client(home, url="")  # it shares files with the manager
        ad = _ad(commands, software=software or None, project_dir=project_dir)
        places = Places(client, site, ad)
        self._folder = _make_folder(client.home.state / "tasks", name)
        self._plan = f"tasks {self._folder.name}"
        ad |= {EXECUTOR: self._folder.name, GLIDEIN_PLAN: self._plan, "PauseAfterFailures": 0}
        ad |= {"JobBatchName": ad.get("JobBatchName", name or "tasks")}
        start = functools.partial(initializer or int, *initargs)
        self._contexts = Contexts(client, self._folder, ad, places, software is None, start, bool(name))
        self._contexts.current()
        self._has_plan = places.provide(self._plan, glideins, core_hours)
        self._pieces = Pieces(self._folder / "arguments", outlive_us=bool(name))
        self._records = Records(self._folder / "tasks.sqlite") if name else None
        self._tracker = Tracker(client, self._folder, places.pin, self._records)
        self._watchdog = None if name else Watchdog(home, self._tracker.constraint, self._plan)
        self._numbers = itertools.count()
        self._maps: list[Callable[[], None]] = []
        """Each queues all that is left of a `map`."""
        self._lock = threading.RLock()
        self._closed = False
        self._done = threading.Event()
        atexit.register(self._leave)

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> TaskFuture[T]:
        return self._call(self._prepared(function), arguments, keywords)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Until shutdown, it reads the iterables only `buffersize` ahead of the results that are taken."""
        deadline, function = timeout and time.monotonic() + timeout, self._prepared(fn)
        calls = (self._call(function, arguments, {}) for arguments in zip(*iterables, strict=False))
        futures = deque(itertools.islice(calls, buffersize or MAP_AHEAD))

        def queue_more(most: int | None = None) -> None:
            with self._lock:
                futures.extend(itertools.islice(calls, most))

        def results() -> Iterator[T]:
            try:
                while futures:
                    value = futures[0].result(deadline and max(deadline - time.monotonic(), 0))
                    futures.popleft()
                    queue_more(1)
                    yield value
            finally:
                with self._lock:
                    calls.close()
                    with contextlib.suppress(ValueError):
                        self._maps.remove(queue_more)
                if not self._records:
                    self._tracker.cancel(futures)

        if len(futures) == (buffersize or MAP_AHEAD):
            self._maps.append(queue_more)
        return results()

    def futures(self) -> Iterator[TaskFuture[Any]]:
        """Of a named executor: those of all its tasks that have not failed, in the order of their submits."""
        keys = (record.key for record in self._records.all()) if self._records else ()
        return filter(None, map(self._tracker.recall, keys))

    def forget(self) -> None:
        """Shut down, remove the tasks that have not ended, and delete all that is kept under its name."""
        self._tracker.cancel(list(self.futures()))
        self.shutdown(cancel_futures=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            while self._maps and not cancel_futures:
                self._maps.pop()()
            first, self._closed = not self._closed, True
        if cancel_futures:
            self._tracker.cancel(self._tracker.unfinished())
        if first:
            threading.Thread(target=self._finish, daemon=True).start()
        if wait:
            self._done.wait()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and self._records:  # its tasks go on, for the next run of the program
            self._maps.clear()
            self.shutdown(wait=False)
        else:
            self.shutdown(cancel_futures=kind is not None)

    def _prepared(self, function: Callable[..., object]) -> tuple[Context, Pickled, str]:
        pickled = self._pieces.of(function)
        return self._contexts.current(), pickled, digest_of(function) if self._records else ""

    def _call(self, prepared: tuple[Context, Pickled, str], *call: Any) -> TaskFuture[Any]:
        (context, function, digest), arguments = prepared, self._pieces.of_arguments(*call)
        parents = list(dict.fromkeys([*function.futures, *arguments.futures]))
        if any(parent.owner is not self._tracker for parent in parents):
            raise TypeError("a future of another executor cannot be passed to a task; pass its result()")
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._records:
                key = self._records.key_for(digest_of([context.digest, digest, call]))
                if earlier := self._tracker.recall(key):
                    return earlier
            future = self._tracker.future_for(key if self._records else str(next(self._numbers)))
        task = Task(future, context, function.text, arguments.text, [*function.parts, *arguments.parts])
        self._send_after(task, parents)
        return future

    def _send_after(self, task: Task, parents: Sequence[TaskFuture[Any]]) -> None:
        """It fails as the first of them does that fails."""
        ended = itertools.count(1)

        def follow(parent: concurrent.futures.Future[Any]) -> None:
            if parent.cancelled():
                task.future.fail(TaskLost("a task whose result it needs was cancelled"))
            elif error := parent.exception():
                task.future.fail(error)
            elif next(ended) == len(parents):
                pieces = {each.key: each.piece for each in parents if each.piece}
                results = self._pieces.of({key: piece.text for key, piece in pieces.items()})
                parts = [
                    *task.parts,
                    *results.parts,
                    *(piece.part for piece in pieces.values() if piece.part),
                ]
                near = next((each.glidein for each in parents if each.piece and each.piece.part), "")
                arguments = f"{task.arguments} {results.text}"
                self._tracker.send(task._replace(arguments=arguments, parts=parts, near=near))

        for parent in parents:
            parent.add_done_callback(follow)
        if not parents:
            self._tracker.send(task)

    def _finish(self) -> None:
        concurrent.futures.wait(self._tracker.unfinished())
        self._leave()
        atexit.unregister(self._leave)
        self._done.set()

    def _leave(self) -> None:
        """The program is ending, or has all its results. Only a name lets anybody use later ones."""
        self._tracker.stop(removing=not self._records)
        if self._has_plan and not (self._records and self._tracker.unfinished()):
            with contextlib.suppress(UserError):
                self._client.provision(None, self._plan)
        if self._watchdog:
            self._watchdog.dismiss()


def as_list(commands: Sequence[str]) -> list[str]:
    """One string is one command."""
    return [commands] if isinstance(commands, str) else list(commands)


def _ad(commands: Sequence[str], **paths: str | os.PathLike[str] | None) -> dict[str, Any]:
    words = [f"{name}={unexpanded(os.fspath(path))}" for name, path in paths.items() if path]
    ad = command_ad(["python3"], [*words, *as_list(commands)], notes := list[str]())
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return {name: value for name, value in ad.items() if name != "TransferOutput"}


def _make_folder(parent: Path, name: str | None) -> Path:
    for old in parent.glob(f"{_UNNAMED}*/arguments"):
        with contextlib.suppress(OSError):
            if max(each.stat().st_mtime for each in old.parent.iterdir()) < time.time() - LOGS_SECONDS:
                shutil.rmtree(old.parent)
    folder = parent / (name or f"{_UNNAMED}{secrets.token_hex(4)}")
    for inside in (parent, folder, *(folder / each for each in ("arguments", RESULTS, "logs"))):
        inside.mkdir(mode=0o700, exist_ok=True)
    return folder
