"""Shares the allocation among attempts: starts what fits, enforces limits and policy, and reaps."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from glidein import packs, processes
from glidein.activity import Meter
from glidein.allocation import Allocation
from glidein.hookrunner import HookRunner
from glidein.messages import Run
from glidein.outputs import Outputs
from glidein.policy import Policy
from glidein.starter import CannotStart, Needs, Starter
from glidein.status import Cause
from glidein.store import NodeStore
from glidein.workers import TaskStarter, Workers

VACATE_SECONDS = 20
"""Between asking a program that saves checkpoints to end, and killing it."""
_TIDY_SECONDS = 10
"""The same for one whose files so far go home."""
_TIMED = (Cause.TIME_LIMIT, Cause.DURATION_LIMIT)
_SAVING = (Cause.EVICTED, *_TIMED)
_PASSED_OVER = 32
"""How many waiting attempts a smaller one may overtake."""
_SMALL_INPUTS = 32 << 10
"""Bytes, as they are packed, with which a sandbox is filled sooner than a thread could be started."""
_WARNING_SECONDS = 5
"""Slurm sends SIGCONT to all of a job's processes before it sends SIGTERM to any."""


class Observer(Protocol):
    """Is told what becomes of an attempt. It may ignore the start and the checkpoints."""

    def started(self, starter: Starter) -> None:
        return

    def saved(self, starter: Starter, outputs: Outputs) -> None:
        return

    def finished(self, starter: Starter) -> None: ...
    def gone(self, starter: Starter, cause: Cause, detail: str) -> None: ...


class Machine:
    def __init__(
        self, allocation: Allocation, policy: Policy, scratch: str, watchdog: processes.Watchdog
    ) -> None:
        self.allocation = allocation
        self.policy = policy
        self.scratch = scratch
        self.store = NodeStore(f"{scratch}/store")
        self.on_lost: Callable[[str], None] = lambda key: None
        self.waiting: dict[str, Starter] = {}
        self.running: dict[str, Starter] = {}
        self.meters: dict[str, Meter] = {}
        self.free = Needs(allocation.cpus, allocation.memory, allocation.disk, len(allocation.gpus))
        self.closed = False
        self.busy_at = time.time()
        self.on_room: Callable[[], None] = lambda: None
        self.hook_runner = HookRunner(watchdog)
        self.workers = Workers(self.store, self._returned)
        self._observers: dict[str, Observer] = {}
        self._coreless: list[Starter] = []
        """Waiting attempts that need no core, and so have no turn to wait for."""
        self._by_pid: dict[int, Starter] = {}
        self._gpus, self._cores = list(allocation.gpus), list(allocation.cores)
        self._watchdog = watchdog
        self._numbers = itertools.count()
        self._null = os.open(os.devnull, os.O_RDWR)
        self._env = dict(os.environ)
        if allocation.gpus:
            self._env["CUDA_VISIBLE_DEVICES"] = ""
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        self._warned = 0.0
        self._loop.add_signal_handler(signal.SIGCONT, self._warn)

    def has_time(self, seconds: float) -> bool:
        return self.allocation.ends is None or time.time() + seconds < self.allocation.ends

    def starter_for(self, order: Run, images: str | None) -> Starter:
        if "worker" in order["launch"]:
            return TaskStarter(order, self.scratch, images, self.workers)
        return Starter(order, self.scratch, images)

    def add(self, starter: Starter, observer: Observer) -> None:
        self._observers[starter.tag] = observer
        self.waiting[starter.tag] = starter
        if not starter.needs.cpus:
            self._coreless.append(starter)
        if self.policy.watchful:
            starter.rank = self.policy.rank(starter.ad)
            self.waiting = dict(sorted(self.waiting.items(), key=lambda item: -item[1].rank))

    def start_waiting(self) -> None:
        self._coreless = [starter for starter in self._coreless if starter.tag in self.waiting]
        for starter in self._coreless:
            self._try_to_start(starter)
        if not self.free.cpus and not self.policy.watchful and not self.closed:
            return
        for starter in list(itertools.islice(self.waiting.values(), None if self.closed else _PASSED_OVER)):
            if self._try_to_start(starter) and not self.free.cpus:
                return

    def has_inputs(self, starter: Starter) -> bool:
        return all(key in self.store.sizes for key in starter.entries)

    def lose(self, key: str, cause: Cause, detail: str) -> None:
        self.on_lost(key)
        self.drop(key, cause, detail)

    def drop(self, key: str, cause: Cause, detail: str) -> None:
        """Drop an entry of the store, and give back the attempts that wait for it."""
        self.store.drop(key)
        for starter in [starter for starter in self.waiting.values() if key in starter.entries]:
            self.stop(starter.tag, cause, detail)

    def stop(self, tag: str, cause: Cause, detail: str = "") -> None:
        """End an attempt with no result. A program gets SIGTERM, and some time to save its state."""
        if starter := self.waiting.pop(tag, None):
            self._observers.pop(tag).gone(starter, cause, detail)
        elif starter := self.running.get(tag):
            self._vacate(starter, cause, detail)
            self._kill_soon(starter, patient=cause in _SAVING)

    def close(self, detail: str) -> None:
        """Give back what has not started, and evict the rest."""
        self.closed = True
        self.start_waiting()
        for tag in list(self.running):
            self.stop(tag, Cause.EVICTED, detail)

    @contextlib.contextmanager
    def as_part_of(self, starter: Starter) -> Iterator[dict[str, str]]:
        """A process that the block starts is one of this job's. It is given the environment for that."""
        with self._watchdog.passing_on(starter.mark, starter.cores):
            inherited, node = starter.variables(self._env)
            yield {**inherited, **node}

    def inspect(self) -> None:
        """Measure each job, and apply its limits and the owner's policy. Called every second."""
        active = (starter for starter in self.running.values() if starter.activity != "Suspended")
        self.policy.measure(sum(starter.needs.cpus for starter in active))
        strays = self._strays()
        for starter in [starter for starter in self.running.values() if starter.pid]:
            if starter.step == "start":
                self._enforce_limits(starter, [pid for pid, mark in strays.items() if mark == starter.mark])
            if self.policy.watchful:
                self._obey_owner(starter)
        self.start_waiting()
        self.workers.keep_within(self.free, self._cores, self._gpus)

    def _enforce_limits(self, starter: Starter, strays: list[int]) -> None:
        age = time.time() - starter.started
        if age > starter.memory_due:
            starter.note_memory(processes.memory_of(processes.family([starter.pid, *strays])))
            starter.memory_due = age + (0.5 if age < 30 else 5)
        if age > starter.disk_due:
            starter.note_disk()
            starter.disk_due = age + (0.5 if age < 30 else 60)
        before, starter.counted = starter.counted, time.monotonic()
        starter.active += 0 if starter.activity == "Suspended" else starter.counted - before
        if starter.active >= (meter := self.meters.setdefault(starter.tag, Meter())).due:
            family = processes.family([starter.pid, *strays])
            meter.measure(starter.active, family, starter.sandbox.beside, starter.usage["memory_mb"])
        if 0 < starter.launch.get("allowed_seconds", 0) < starter.active - starter.restarted:
            self.stop(starter.tag, Cause.DURATION_LIMIT)
        elif starter.limit and starter.active > starter.limit:
            self.stop(starter.tag, Cause.TIME_LIMIT, f"{starter.limit} s")
        elif 0 < starter.needs.memory < starter.usage["memory_mb"]:
            self.stop(starter.tag, Cause.MEMORY_LIMIT, f"it used at least {starter.usage['memory_mb']} MiB")
        elif 0 < starter.needs.disk < starter.usage["disk_kb"]:
            self.stop(starter.tag, Cause.DISK_LIMIT, f"it used {starter.usage['disk_kb']} KiB")

    def _try_to_start(self, starter: Starter) -> bool:
        if starter.tag not in self.waiting:  # it needed an entry that another found damaged
            return False
        if self.closed or not self.has_time(starter.order.get("expected", 0)):
            self.stop(starter.tag, Cause.UNSENT, "the glide-in has too little time left")
        elif self.policy.watchful and not self.policy.says("Start", starter.ad):
            self.stop(starter.tag, Cause.UNSENT, "the owner's START is false")
        elif starter.unconfirmed or not self.has_inputs(starter):
            return False
        elif starter.needs.within(self.free):
            if damaged := self.store.damaged(starter.entries):
                for key in damaged:
                    self.lose(key, Cause.UNSENT, "the node removed or damaged an input")
                return False
            self._start(starter)
            return True
        elif self.policy.watchful:
            self._make_way(starter)
        return False

    def _signal(self, starter: Starter, number: int) -> None:
        starter.signal(number, (pid for pid, mark in self._strays().items() if mark == starter.mark))

    def _vacate(self, starter: Starter, cause: Cause, detail: str) -> None:
        if not starter.stop and starter.step != "finish":  # by then, its result stands
            starter.stop = (cause, detail)
            starter.activity, starter.since = "Vacating", time.time()
            self._signal(starter, signal.SIGTERM if cause != Cause.MEMORY_LIMIT else signal.SIGKILL)
            self._signal(starter, signal.SIGCONT)

    def _kill_soon(self, starter: Starter, patient: bool) -> None:
        cause = starter.stop and starter.stop[0]
        seconds = _TIDY_SECONDS if cause in _TIMED or starter.fate == "hold" else 3
        if starter.is_batch_script or (patient and starter.checkpoint):
            seconds = VACATE_SECONDS
        self._loop.call_later(seconds, self._signal, starter, signal.SIGKILL)

    def _preempt(self, starter: Starter, detail: str) -> None:
        """KILL sets the pace only of the owner's own evictions. A lease or a time limit cannot wait."""
        self._vacate(starter, Cause.EVICTED, detail)
        if self.policy.ad.lookup("Kill") is None:
            self._kill_soon(starter, patient=True)

    def _obey_owner(self, starter: Starter) -> None:
        def says(name: str) -> bool:
            return self.policy.says(name, starter.ad, starter.activity, starter.since)

        if starter.stop:
            if says("Kill"):
                self._signal(starter, signal.SIGKILL)
        elif starter.activity == "Busy" and says("Suspend"):
            self._signal(starter, signal.SIGSTOP)
            starter.activity, starter.since = "Suspended", time.time()
        elif says("Preempt"):
            self._preempt(starter, "the owner's PREEMPT is true")
        elif starter.activity == "Suspended" and says("Continue") and not says("Suspend"):
            self._signal(starter, signal.SIGCONT)
            starter.activity, starter.since = "Busy", time.time()

    def _make_way(self, preferred: Starter) -> None:
        """Evict one job that the owner's RANK puts lower, if evicting all such would make room."""
        lower = [starter for starter in self.running.values() if starter.rank < preferred.rank]
        room = functools.reduce(Needs.plus, (starter.needs for starter in lower), self.free)
        if preferred.needs.within(room) and not any(starter.stop for starter in lower):
            victim = min(lower, key=lambda starter: (starter.rank, -starter.started))
            self._preempt(victim, "the owner's RANK prefers another job")

    def _start(self, starter: Starter) -> None:
        self.running[starter.tag] = self.waiting.pop(starter.tag)
        self.free = self.free.minus(starter.needs)
        if not (is_lent := self.workers.lend(starter)):
            starter.mark = self._watchdog.new_mark()
            starter.gpus, starter.cores = self._gpus[: starter.needs.gpus], self._cores[: starter.needs.cpus]
        for gpu in starter.gpus:
            self._gpus.remove(gpu)
        for core in starter.cores:
            self._cores.remove(core)
        if not is_lent:
            self.workers.keep_within(self.free, self._cores, self._gpus)
        lacking = (key for recipe in starter.lacking() for key in packs.entries_of(recipe))
        if sum(map(self.store.sizes.__getitem__, lacking)) < _SMALL_INPUTS:
            self._advance(starter, lambda: starter.make_sandbox(self.store))
        else:
            preparing = self._loop.run_in_executor(None, starter.make_sandbox, self.store)
            preparing.add_done_callback(lambda done: self._advance(starter, done.result))

    def _advance(self, starter: Starter, before: Callable[[], None] = lambda: None) -> None:
        """Start the next step of its plan, or report its end if none is left."""
        first = not starter.started
        try:
            before()
            if step := starter.next_step():
                starter.spawn(step, self._env, self._null, self._watchdog)
        except CannotStart as error:
            starter.stop = starter.stop or (None if starter.result else error.args)
        if not starter.pid:
            return self._end(starter)
        self._by_pid[starter.pid] = starter
        self._watchdog.toggle(starter.pid)
        if first and starter.started:
            self._observers[starter.tag].started(starter)
        return None

    def _reap(self) -> None:
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                self.workers.retire(reaped[0])
                if (starter := self._by_pid.pop(reaped[0], None)) and starter.pid:
                    self._watchdog.toggle(starter.pid)
                    starter.exited(*reaped[1:])
                    ended.append(starter)
                else:
                    self.hook_runner.reaped(*reaped[:2])
        self._kill_strays()
        for starter in ended:
            number = starter.result.get("signal") or starter.result.get("exit_code", 0) - 128
            killed = number in (signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1, signal.SIGUSR2)
            self._await_signal(starter, max(self._warned + _WARNING_SECONDS, time.time() + killed))

    def _returned(self, task: Starter, pid: int) -> None:
        self._by_pid.pop(pid, None)
        self._watchdog.toggle(pid)
        self._end(task)

    def _kill_strays(self) -> None:
        if strays := self._strays():
            living = {starter.mark for starter in self._by_pid.values()}.union(
                self.hook_runner.marks.values(), (worker.mark for worker in self.workers.by_pid.values())
            )
            # A Chirp proxy may have a file to deliver, for which the `finish` step waits.
            living |= {s.mark for s in self.running.values() if "chirp" in s.launch and s.step == "start"}
            # A stray with no mark is known to be nobody's only when no job runs.
            doomed = [pid for pid, mark in strays.items() if mark not in living and (mark or not living)]
            processes.send(processes.family(doomed), signal.SIGKILL)

    def _warn(self) -> None:
        self._warned = time.time()

    def _await_signal(self, starter: Starter, until: float) -> None:
        """Wait before accepting an exit: if the scheduler signals the startd next, it was an eviction."""
        if starter.stop or starter.step == "finish" or time.time() >= until:
            self._judge(starter)
        else:
            self._loop.call_later(0.05, self._await_signal, starter, until)

    def _judge(self, starter: Starter) -> None:
        """After a step: save a checkpoint if the program has made one, and go on."""
        result, cause = starter.result, starter.stop and starter.stop[0]
        asked = result.get("exit_code", -1) == starter.launch.get("restart_code")
        evicted = (
            cause in _SAVING and starter.checkpoint.get("on_evict") and result.get("signal") != signal.SIGKILL
        )
        if starter.step == "start" and (asked or evicted):
            saving = self._loop.run_in_executor(
                None, starter.sandbox.checkpoint, next(self._numbers), starter.checkpoint.get("files")
            )
            saving.add_done_callback(lambda done: self._restart(starter, done))
        else:
            self._advance(starter)

    def _restart(self, starter: Starter, saving: asyncio.Future[Outputs]) -> None:
        try:
            self._observers[starter.tag].saved(starter, saving.result())
        except OSError as error:
            detail = f"its checkpoint could not be saved: {error.strerror}"
            starter.stop = starter.stop or (Cause.CANNOT_RUN, detail)
        starter.result, starter.restarted = {}, starter.active
        self._advance(starter)

    def _end(self, starter: Starter) -> None:
        observer = self._release(starter)
        starter.confirm_result()
        if starter.stop:
            self._loop.call_soon(self._refill)  # it may be `start_waiting` that called us
            observer.gone(starter, *starter.stop)
        else:
            self._refill()
            observer.finished(starter)

    def _refill(self) -> None:
        self.start_waiting()
        self.on_room()

    def _release(self, starter: Starter) -> Observer:
        del self.running[starter.tag]
        self.meters.pop(starter.tag, None)
        self.workers.release(starter)
        self.free = self.free.plus(starter.needs)
        self._gpus += starter.gpus
        self._cores += starter.cores
        self.busy_at = time.time()
        return self._observers.pop(starter.tag)

    def _strays(self) -> dict[int, int | None]:
        """Orphans that were handed to us, each with the mark of its job."""
        ours = processes.children(pid := os.getpid(), threads=[pid])  # Linux hands them to the first thread
        orphans = (
            set(ours)
            - self._by_pid.keys()
            - {self._watchdog.pid, *self.hook_runner.marks, *self.workers.by_pid}
        )
        return {orphan: self._watchdog.mark_of(orphan) for orphan in orphans}
