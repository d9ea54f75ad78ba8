"""Runs an executor's tasks in processes that last from one task to the next.

A task is an attempt like any other. While it runs it has the worker's process and sandbox, so limits, signals
and a crash concern it alone. When it returns, what it made is moved to a sandbox of its own, and the worker
is idle. If it has changed an input, it keeps the sandbox instead, and the worker is ended.

The worker inherits a socket, whose number is in SOCKET. It sends a line when it is ready. Then it is sent
each task's CALL as a line, and answers with a line of JSON: see `gridmanager/executor/runner.py`.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import stat
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from glidein import plan, processes
from glidein.messages import Run
from glidein.outputs import Outputs
from glidein.packs import Recipe
from glidein.sandbox import Sandbox
from glidein.spares import SpareFolders
from glidein.starter import CannotStart, Needs, Starter
from glidein.status import Cause, Result
from glidein.store import NodeStore

SOCKET = "GRID_WORKER"
IDLE_SECONDS = 600
_FIRST_DESCRIPTOR = 20
"""The plan's script uses low ones."""
_LONGEST_REPLY = 1 << 17


class Worker:
    def __init__(self, first: TaskStarter, link: socket.socket) -> None:
        self.kind, self.needs, self.sandbox = first.kind, first.needs, first.sandbox
        self.pid, self.mark, self.cores, self.gpus = first.pid, first.mark, first.cores, first.gpus
        self.link = link
        self.task: TaskStarter | None = first
        self.unread = b""
        self.used = self.measured = time.monotonic()
        self.memory: int | None = None
        """MiB that it had when it was ready."""

    def memory_now(self) -> int:
        return processes.memory_of(processes.family([self.pid])) >> 20

    def has_grown(self) -> bool:
        """Whether earlier tasks have left so much in its memory that the next one could be blamed."""
        if not self.needs.memory or self.used < self.measured + 0.2:
            return False
        self.measured = self.used
        return 2 * self.memory_now() > self.needs.memory + (self.memory or 0)


class Workers:
    """An idle worker's cores and memory count as free. It is ended when another job is given them."""

    def __init__(self, store: NodeStore, returned: Callable[[Starter, int], None]) -> None:
        """`returned` is given a task that has its result, and the id of the process that it ran in."""
        self.by_pid: dict[int, Worker] = {}
        self._store, self._returned = store, returned
        self._loop = asyncio.get_running_loop()

    def lend(self, task: Starter) -> bool:
        """Give it an idle worker, if it is a task and there is one for it."""
        if not isinstance(task, TaskStarter):
            return False
        worker = next((each for each in self._idle() if each.kind == task.kind), None)
        if worker:
            worker.task, task.worker, task.sandbox = task, worker, worker.sandbox
            task.mark, task.cores, task.gpus = worker.mark, worker.cores, worker.gpus
        return worker is not None

    def add(self, worker: Worker) -> None:
        self.by_pid[worker.pid] = worker
        self._loop.add_reader(worker.link, self._read, worker)

    def keep_within(self, free: Needs, cores: Collection[int], gpus: Collection[str]) -> None:
        for worker in self._idle():
            is_wanted = time.monotonic() < worker.used + IDLE_SECONDS and worker.needs.within(free)
            if is_wanted and set(cores).issuperset(worker.cores) and set(gpus).issuperset(worker.gpus):
                free = free.minus(worker.needs)
            else:
                self.retire(worker.pid)

    def retire(self, pid: int) -> None:
        """End a worker, or take note of its end. A task that it has keeps the sandbox."""
        if worker := self.by_pid.pop(pid, None):
            self._loop.remove_reader(worker.link)
            worker.link.close()
            processes.send([-pid], signal.SIGKILL)
            if worker.task is None:
                self._loop.run_in_executor(None, worker.sandbox.clean)

    def release(self, task: Starter) -> None:
        """A task that has ended in any other way than by returning takes its worker with it."""
        if isinstance(task, TaskStarter) and task.worker and task.worker.task is task:
            self.retire(task.worker.pid)

    def _idle(self) -> list[Worker]:
        return [worker for worker in self.by_pid.values() if worker.task is None]

    def _read(self, worker: Worker) -> None:
        """A worker that breaks the protocol is killed, which its task then reports."""
        try:
            if not (data := worker.link.recv(_LONGEST_REPLY)):
                self._loop.remove_reader(worker.link)
                return
            worker.unread += data
            if len(worker.unread) > _LONGEST_REPLY or worker.task is None:
                raise ValueError
            if data.endswith(b"\n"):
                reply, worker.unread = json.loads(worker.unread), b""
                self._answer(worker, worker.task, dict(reply))
        except (OSError, ValueError, TypeError, KeyError, CannotStart):
            self._loop.remove_reader(worker.link)
            processes.send([-worker.pid], signal.SIGKILL)

    def _answer(self, worker: Worker, task: TaskStarter, reply: dict[str, Any]) -> None:
        if task.stop:
            return
        if worker.memory is None:  # what its initializer has made counts as input
            worker.memory = worker.memory_now()
            worker.sandbox.outputs.note_inputs(for_long=True)
            task.send_call()
            return
        task.note_reply(reply)
        made, left = worker.sandbox.gather(None)
        is_spoilt = left or worker.sandbox.outputs.lacks_inputs or worker.sandbox.shared.altered()
        if reply["leaves"] or is_spoilt:
            self._returned(task, worker.pid)
        elif made:
            moving = self._loop.run_in_executor(None, task.take_outputs, made, worker.pid, self._store)
            moving.add_done_callback(
                lambda done: self._part(worker, task, not done.exception() and done.result())
            )
        else:
            self._part(worker, task, True)

    def _part(self, worker: Worker, task: TaskStarter, has_outputs: bool) -> None:
        if has_outputs:
            task.sandbox, worker.task, worker.used = task.own, None, time.monotonic()
            if worker.pid not in self.by_pid:
                self._loop.run_in_executor(None, worker.sandbox.clean)
            elif task.stop or worker.has_grown():
                self.retire(worker.pid)
        else:
            self._loop.run_in_executor(None, task.own.clean)
        self._returned(task, worker.pid)


class TaskStarter(Starter):
    def __init__(self, order: Run, scratch: str, images: str | None, workers: Workers) -> None:
        super().__init__(order, scratch, images)
        self.own = Sandbox(self.launch, f"{scratch}/{self.tag}.made")
        self.worker: Worker | None = None
        self._workers = workers
        self._call = self.launch["env"].pop(plan.CALL)
        self.kind = (self.launch["worker"], self.needs, self.launch["env"].copy())
        """Tasks of one kind can share a worker."""

    def make_early(self, spares: SpareFolders) -> None:
        """It may need no folder."""

    def lacking(self) -> list[Recipe]:
        recipes = zip(self.launch["inputs"], super().lacking())
        return [recipe for item, recipe in recipes if not self.worker or plan.part_key(item["name"])]

    def make_sandbox(self, store: NodeStore) -> None:
        if self.worker:
            self.fill(store, self.lacking())
        else:
            super().make_sandbox(store)

    def next_step(self) -> str | None:
        if self.worker:
            return None if self.stop or self.result else "start"
        return super().next_step()

    def spawn(self, step: str, inherited: Mapping[str, str], null: int, watchdog: processes.Watchdog) -> None:
        if self.worker:
            self.send_call()
            self.note_start(step, self.worker.pid)
        elif step != "start":
            super().spawn(step, inherited, null, watchdog)
        else:
            self._start_worker(inherited, null, watchdog)

    def send_call(self) -> None:
        assert self.worker
        try:
            self.worker.link.sendall(f"{self._call}\n".encode())
        except OSError:
            self._workers.retire(self.worker.pid)
            raise CannotStart(Cause.UNSENT, "its worker had ended") from None

    def note_reply(self, reply: Mapping[str, Any]) -> None:
        result = Result(exit_code=int(reply["exit_code"]), value=str(reply["value"]))
        self.usage.update(user_cpu=float(reply["user_cpu"]), system_cpu=float(reply["system_cpu"]))
        self.note_result(result)
        self.pid = 0

    def take_outputs(self, made: Outputs, pid: int, store: NodeStore) -> bool:
        """Move them to its own sandbox. False, and they all stay, if it has changed an input. It blocks."""
        lent, held_open = self.sandbox, processes.open_files(pid)
        staying = {one.name for one in made if one.status.st_ino in held_open or "/" not in one.name}
        if any(lent.outputs.is_input(one.name) for one in made if one.name not in staying):
            return False
        self.own.make()
        for path, name, status in made:
            place = f"{self.own.parents[0]}/{name}" if "/" in name else self.own.beside(name)
            os.makedirs(place if stat.S_ISDIR(status.st_mode) else os.path.dirname(place), exist_ok=True)
            if name in staying:
                shutil.copy2(path, place)
            elif not stat.S_ISDIR(status.st_mode):
                os.link(path, place, follow_symlinks=False)
            if (key := plan.part_key(name)) and status.st_size > plan.LARGE_PART and store.adopt(key, path):
                self.stored[key] = status.st_size
        for path, name, status in reversed(made):  # only now, as an error must leave them all in one place
            with contextlib.suppress(OSError):
                if "/" not in name:
                    os.truncate(path, 0)
                elif name not in staying:
                    (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)
        if staying - {"stdout", "stderr"}:
            with contextlib.suppress(OSError):
                lent.outputs.note_inputs(for_long=True)
        return True

    def _start_worker(self, inherited: Mapping[str, str], null: int, watchdog: processes.Watchdog) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.passed = [fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR)]
        try:
            super().spawn("start", {**inherited, SOCKET: str(self.passed[0])}, null, watchdog)
        finally:
            os.close(self.passed.pop())
        ours.settimeout(5)
        self.worker = Worker(self, ours)
        self._workers.add(self.worker)
