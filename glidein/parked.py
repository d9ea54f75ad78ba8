"""Runs jobs that were parked in the site's folder, with no word from the manager.

They are ordinary batch attempts, for which the glide-ins stand in as the scheduler. A submission's folder
has `request.json` and one file for each job, whose name says where the job is:

    parked.N  ──►  parked.N,by=ID,NODE,running  ──►  gone, or parked.N,ended=WHY

We take one by that rename, and run its batch script, which claims the ticket and records the result.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import time
from typing import Any

from glidein.machine import Machine, Observer
from glidein.plan import bare_launch
from glidein.starter import Needs, Starter
from glidein.status import Cause

_ENDINGS = {Cause.TIME_LIMIT: "time", Cause.MEMORY_LIMIT: "memory", Cause.DISK_LIMIT: "memory"}


class ParkedJobs(Observer):
    def __init__(self, machine: Machine, folder: str, holder: str) -> None:
        self.closed = False
        """Whether it has stopped taking parked jobs, because the startd is draining."""
        self._machine = machine
        self._folder = f"{folder}/submissions"
        self._mark = f",by={holder},running"
        self._taken: dict[str, str] = {}
        """The file of each attempt that we run, by our own tag for it."""
        self._found: list[tuple[str, dict[str, Any], list[str]]] = []
        self._next_look = 0.0

    def give_up_earlier_work(self) -> None:
        """If this batch job was requeued, what it took in an earlier life is not running any more."""
        for folder, _, names in self._submissions():
            for name in (name for name in names if self._mark.removesuffix("running") in name):
                _rename(f"{folder}/{name}", f"{folder}/{name.partition(',')[0]},ended=evicted")

    def take(self) -> None:
        """Fill the room that the manager's own work leaves."""
        machine = self._machine
        if self.closed or machine.closed or machine.waiting or not machine.free.cpus:
            return
        if not any(names and self._fits(request) for _, request, names in self._found):
            self._look()
        for folder, request, names in self._found:
            while names and self._fits(request):
                path = f"{folder}/{names.pop()}"
                if _rename(path, path + self._mark):
                    self._run(path, request)

    def inspect(self) -> None:
        """The manager cancels one by renaming its file to end in `stopping`."""
        for tag, path in list(self._taken.items()):
            if not os.path.exists(path + self._mark):
                self._machine.stop(tag, Cause.REVOKED)
        self.take()

    def finished(self, starter: Starter) -> None:
        if "signal" in starter.result:
            self.gone(starter, Cause.EVICTED, "")
        else:
            self._let_go(starter)

    def gone(self, starter: Starter, cause: Cause, detail: str) -> None:
        path, ending = self._taken[starter.tag], _ENDINGS.get(cause, "evicted")
        _rename(path + self._mark, f"{path},ended={ending},memory={starter.usage['memory_mb']}")
        self._let_go(starter)

    def _let_go(self, starter: Starter) -> None:
        running = self._taken.pop(starter.tag) + self._mark
        for path in (running, running.removesuffix("running") + "stopping"):
            with contextlib.suppress(OSError):
                os.unlink(path)
        starter.sandbox.clean()

    def _fits(self, request: dict[str, Any]) -> bool:
        needs = Needs(request["cpus"], request["memory_mb"] or 0, 0, request["gpus"])
        return needs.within(self._machine.free) and self._machine.has_time(request["seconds"] or 0)

    def _run(self, path: str, request: dict[str, Any]) -> None:
        folder, _, name = path.rpartition("/")
        number = name.partition(".")[2]
        env = {"GRID_PARKED_ID": f"parked.{os.path.basename(folder)}.{number}", "GRID_PARKED_NUMBER": number}
        launch = bare_launch("/bin/sh", request) | {"argv": [f"{folder}/script"], "env": env}
        starter = Starter({"op": "run", "launch": launch}, self._machine.scratch)
        starter.is_batch_script = True
        self._taken[starter.tag] = path
        self._machine.add(starter, self)
        self._machine.start_waiting()

    def _look(self) -> None:
        if time.time() < self._next_look:
            return
        self._found = []
        for folder, request, names in self._submissions():
            waiting = [name for name in names if "," not in name]
            # In order, but stirred, so that glide-ins seldom reach for the same one.
            waiting.sort(key=lambda name: -int(name.partition(".")[2]) - 50 * random.random())
            self._found.append((folder, request, waiting))
        idle = time.time() - self._machine.busy_at
        self._next_look = time.time() + min(max(idle / 10, 1), 15)

    def _submissions(self) -> list[tuple[str, dict[str, Any], list[str]]]:
        found = []
        with contextlib.suppress(OSError):
            for folder in (f"{self._folder}/{name}" for name in os.listdir(self._folder)):
                with contextlib.suppress(OSError, ValueError), open(f"{folder}/request.json") as file:
                    names = [name for name in os.listdir(folder) if name.startswith("parked.")]
                    found.append((os.fstat(file.fileno()).st_mtime, folder, json.load(file), names))
        return [entry[1:] for entry in sorted(found, key=lambda entry: entry[:2])]


def _rename(old: str, new: str) -> bool:
    try:
        os.rename(old, new)
    except OSError:
        return False
    return True
