"""Each task is a job, so one whose worker is lost simply runs again elsewhere."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import itertools
import os
import pickle
import queue
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import cloudpickle

import classads
from gridmanager.client import Client
from gridmanager.client.paths import split_list
from gridmanager.errors import UserError
from gridmanager.submit import command_ad

P = ParamSpec("P")
T = TypeVar("T")

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_Task = tuple[int, Future[Any]]


class TaskLost(Exception):
    """The task's job was held or removed, or its process died, so it has no result or exception."""


class _RemoteTraceback(Exception):
    pass


class PoolExecutor(concurrent.futures.Executor):
    """`commands` are submit commands for every task, such as `request_memory=2GB`.

    Loading a pickle runs whatever it says, so tasks go only to sites that are marked `trusted`, and only
    where Python has the same minor version as here. With `site`, they go to that one alone.
    """

    def __init__(
        self,
        commands: Sequence[str] = (),
        *,
        site: str | None = None,
        home: str | os.PathLike[str] | None = None,
    ) -> None:
        self._client = Client(home, url="")  # it shares files with the manager
        self._check(site)
        self._pin = site if site == "local" else None
        self._folder = Path(tempfile.mkdtemp(prefix="tasks-", dir=self._client.home.spool))
        shutil.copy(Path(__file__).with_name("runner.py"), self._folder)
        shutil.copytree(cloudpickle.__path__[0], self._folder / "cloudpickle")
        self._ad = command_ad(["python"], commands)
        inputs = split_list(self._ad.get("TransferInput", ""))
        self._inputs = [os.path.abspath(name) + "/" * name.endswith("/") for name in inputs]
        wanted = [f'TARGET.Trusted =?= true && TARGET.PythonVersion == "{_PYTHON}"']
        wanted += [f"TARGET.Site == {classads.quote(site)}"] if site else []
        wanted += [f"({own})" for own in [classads.ClassAd.from_json(self._ad).lookup("Requirements")] if own]
        self._ad |= {
            "Cmd": "$$(Python)",
            "Iwd": classads.to_json(str(self._folder)),
            "Requirements": classads.to_json(classads.parse(" && ".join(wanted))),
            "JobBatchName": self._ad.get("JobBatchName", "tasks"),
            "PauseAfterFailures": 0,
        }
        self._numbers = itertools.count()
        self._unsent: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._jobs: dict[str, _Task] = {}
        self._futures: set[Future[Any]] = set()
        self._lock = threading.Lock()
        self._closed = False
        self._done = threading.Event()
        after = self._client.feed(None)["last"]
        self._sender = threading.Thread(target=self._guarded, args=[self._send], daemon=True)
        self._sender.start()
        threading.Thread(target=self._guarded, args=[lambda: self._watch(after)], daemon=True).start()
        atexit.register(self._abandon)

    def submit(self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        number, task = next(self._numbers), cloudpickle.dumps((function, arguments, keywords))
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            (self._folder / f"{number}.task").write_bytes(task)
            self._futures.add(future)
            self._unsent.put((number, future))
        future.add_done_callback(self._futures.discard)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            first, self._closed = not self._closed, True
        if cancel_futures:
            for future in list(self._futures):
                future.cancel()
        if first:
            threading.Thread(target=self._finish, daemon=True).start()
        if wait:
            self._done.wait()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(cancel_futures=kind is not None)

    def _check(self, site: str | None) -> None:
        sites = self._client.sites()
        usual = [ad for ad in sites if ad["Name"] != "local"] or sites
        places = {ad["Name"]: ad for ad in (sites if site else usual)}
        places |= {
            one["site"]: {"Trusted": one["trusted"]}
            for one in self._client.glideins()["glideins"]
            if one["site"] not in places
        }
        if site and site not in places:
            raise UserError(f"there is no site {site!r}")
        trusted = {name: ad for name, ad in places.items() if ad["Trusted"] and site in (None, name)}
        if not trusted:
            raise UserError(
                f"results are pickles, which can run code here, and {site or 'none of your sites'} is "
                f"{'not ' * bool(site)}trusted; set `trusted = true` for a site in {self._client.home.config}"
                ', or give site="local" to use this computer'
            )
        probed = self._client.connection.call("GET", "pythons")
        versions = {name: probed.get(name) or _PYTHON for name in trusted if name != "local"}
        if "local" not in trusted and _PYTHON not in versions.values():
            found = ", ".join(f"{name} has {version}" for name, version in versions.items())
            raise UserError(
                f"tasks need Python {_PYTHON}, as here, but {found}; name another with its `python` setting"
            )

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            with self._lock:
                self._closed = True
            for future in list(self._futures):
                _settle(future, TaskLost(f"the executor lost its manager: {error}"), failed=True)

    def _send(self) -> None:
        """Tasks that gather while one submit is under way share the next."""
        while task := self._unsent.get():
            tasks = [task]
            while not self._unsent.empty() and (task := self._unsent.get()):
                tasks.append(task)
            cluster = self._client.submit(partial(self._ads, tasks), self._pin)["cluster"]
            for proc, (_, future) in enumerate(tasks):
                future.add_done_callback(partial(self._withdraw, f"{cluster}.{proc}"))
            if task is None:
                return

    def _ads(self, tasks: Sequence[_Task], cluster: int) -> Iterator[dict[str, Any]]:
        numbers = {number for number, _ in tasks}
        for id in [id for id, (number, _) in list(self._jobs.items()) if number in numbers]:
            del self._jobs[id]  # from a transaction that the manager lost
        for proc, (number, future) in enumerate(tasks):
            self._jobs[f"{cluster}.{proc}"] = (number, future)
            yield ({} if proc else self._ad) | {
                "Arguments": f"runner.py {number}.task {number}.result",
                "TransferInput": ",".join(["runner.py", "cloudpickle", f"{number}.task", *self._inputs]),
                "TransferOutput": f"{number}.result",
            }

    def _withdraw(self, id: str, future: Future[Any]) -> None:
        if future.cancelled():
            self._jobs.pop(id, None)
            _settle(future, None, failed=False)  # tells those who wait for it
            self._remove([id], "its task was cancelled")

    def _remove(self, ids: Sequence[str], reason: str) -> None:
        """Remove jobs. A refusal is ignored, because a job may have ended by itself meanwhile."""
        with contextlib.suppress(UserError):
            self._client.act("remove", ids, reason=reason)

    def _watch(self, after: int) -> None:
        while not self._done.is_set():
            feed = self._client.feed(after, timeout=2)
            after = feed["last"]
            for event in feed["events"]:
                kind = event["kind"]
                over = kind in ("held", "removed") or (kind == "exited" and not event["again"])
                if over and (task := self._jobs.pop(event["job"], None)):
                    self._conclude(event, *task)

    def _conclude(self, event: dict[str, Any], number: int, future: Future[Any]) -> None:
        result = self._folder / f"{number}.result"
        try:
            if event["kind"] == "held":
                self._remove([event["job"]], event["reason"])
            if event["kind"] != "exited":
                raise TaskLost(f"job {event['job']} was {event['kind']}: {event['reason']}")
            if event.get("exit_code") != 0:
                how = f"signal {event['signal']}" if "signal" in event else f"exit code {event['exit_code']}"
                raise TaskLost(f"the process of job {event['job']} ended with {how}")
            value, trace = pickle.loads(result.read_bytes())
            if trace:
                raise value from _RemoteTraceback(f"\n{trace}")
            _settle(future, value, failed=False)
        except BaseException as error:
            _settle(future, error, failed=True)
        result.unlink(missing_ok=True)
        (self._folder / f"{number}.task").unlink(missing_ok=True)

    def _finish(self) -> None:
        self._unsent.put(None)
        self._sender.join()
        for future in list(self._futures):
            with contextlib.suppress(concurrent.futures.CancelledError):
                future.exception()
        shutil.rmtree(self._folder, ignore_errors=True)
        atexit.unregister(self._abandon)
        self._done.set()

    def _abandon(self) -> None:
        """The program is ending, and nobody could use the results."""
        if ids := list(self._jobs):
            self._remove(ids, "its executor ended")
        shutil.rmtree(self._folder, ignore_errors=True)


def _settle(future: Future[Any], value: Any, failed: bool) -> None:
    with contextlib.suppress(RuntimeError, concurrent.futures.InvalidStateError):
        if future.set_running_or_notify_cancel():
            (future.set_exception if failed else future.set_result)(value)
