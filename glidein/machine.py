"""Shares the allocation among attempts: starts what fits, enforces limits and policy, and reaps."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import signal
import time
from collections.abc import Callable
from typing import Any, Protocol

from glidein import processes
from glidein.allocation import Allocation
from glidein.hookrunner import HookRunner
from glidein.policy import Policy
from glidein.starter import CannotStart, Needs, Starter

VACATE_SECONDS = 20
"""Between asking a program that saves checkpoints to end, and killing it."""
_PASSED_OVER = 32
"""How many waiting attempts a smaller one may overtake."""
_SMALL_INPUTS = 4 << 20
_WARNING_SECONDS = 5
"""Slurm sends SIGCONT to all of a job's processes before it sends SIGTERM to any."""

Outputs = list[tuple[str, str, bool]]


class Observer(Protocol):
    """Is told what becomes of an attempt."""

    def started(self, starter: Starter) -> None: ...

    def saved(self, starter: Starter, outputs: Outputs) -> None: ...

    def finished(self, starter: Starter, result: dict[str, Any]) -> None: ...

    def gone(self, starter: Starter, cause: str, detail: str) -> None: ...


class Machine:
    def __init__(
        self, allocation: Allocation, policy: Policy, scratch: str, watchdog: processes.Watchdog
    ) -> None:
        self.allocation = allocation
        self.policy = policy
        self.scratch = scratch
        self.cache = f"{scratch}/inputs"
        self.inputs: dict[str, int] = {}
        """The sets that are whole in the cache, with their sizes."""
        self.waiting: dict[str, Starter] = {}
        self.running: dict[str, Starter] = {}
        self.free = Needs(allocation.cpus, allocation.memory, allocation.disk, len(allocation.gpus))
        self.closed = False
        self.busy_at = time.time()
        self.on_room: Callable[[], None] = lambda: None
        self.hook_runner = HookRunner(watchdog)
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
        os.mkdir(self.cache)

    def fits(self, needs: Needs) -> bool:
        free = self.free
        return (
            needs.cpus <= free.cpus
            and needs.memory <= free.memory
            and needs.disk <= free.disk
            and needs.gpus <= free.gpus
        )

    def has_time(self, seconds: float) -> bool:
        return self.allocation.ends is None or time.time() + seconds < self.allocation.ends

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

    def stop(self, tag: str, cause: str, detail: str = "") -> None:
        """End an attempt with no result. A program gets SIGTERM, and some time to save its state."""
        if starter := self.waiting.pop(tag, None):
            self._observers.pop(tag).gone(starter, cause, detail)
        elif starter := self.running.get(tag):
            self._vacate(starter, cause, detail)
            self._kill_soon(starter, patient=cause == "evicted")

    def close(self, detail: str) -> None:
        """Give back what has not started, and evict the rest."""
        self.closed = True
        self.start_waiting()
        for tag in list(self.running):
            self.stop(tag, "evicted", detail)

    def inspect(self) -> None:
        """Measure each job, and apply its limits and the owner's policy. Called every second."""
        active = (starter for starter in self.running.values() if starter.activity != "Suspended")
        self.policy.measure(sum(starter.needs.cpus for starter in active))
        strays = self._strays()
        now = time.time()
        for starter in [starter for starter in self.running.values() if starter.pid]:
            age = now - starter.started
            if age > starter.memory_due:
                own = [starter.pid, *(pid for pid, mark in strays.items() if mark == starter.mark)]
                starter.note_memory(processes.memory_of(processes.family(own)))
                starter.memory_due = age + (0.5 if age < 30 else 5)
            if age > starter.disk_due:
                starter.note_disk()
                starter.disk_due = age + (0.5 if age < 30 else 60)
            before, starter.counted = starter.counted, time.monotonic()
            starter.active += 0 if starter.activity == "Suspended" else starter.counted - before
            if starter.limit and starter.active > starter.limit:
                self.stop(starter.tag, "time-limit", f"{starter.limit} s")
            elif 0 < starter.needs.memory < starter.usage["memory_mb"]:
                self.stop(starter.tag, "memory-limit", f"it used {starter.usage['memory_mb']} MiB")
            elif 0 < starter.needs.disk < starter.usage["disk_kb"]:
                self.stop(starter.tag, "disk-limit", f"it used {starter.usage['disk_kb']} KiB")
            if self.policy.watchful:
                self._obey_owner(starter)
            if starter.hooks:
                starter.hooks.update(age)
        self.start_waiting()

    def _try_to_start(self, starter: Starter) -> bool:
        if self.closed or not self.has_time(starter.order.get("expected", 0)):
            self.stop(starter.tag, "unsent", "the glide-in has too little time left")
        elif self.policy.watchful and not self.policy.says("Start", starter.ad):
            self.stop(starter.tag, "unsent", "the owner's START is false")
        elif starter.unconfirmed or not all(key in self.inputs for key in starter.sets):
            return False
        elif self.fits(starter.needs):
            self._start(starter)
            return True
        elif self.policy.watchful:
            self._make_way(starter)
        return False

    def _signal(self, starter: Starter, number: int) -> None:
        starter.signal(number, (pid for pid, mark in self._strays().items() if mark == starter.mark))

    def _vacate(self, starter: Starter, cause: str, detail: str) -> None:
        if not starter.stop:
            starter.stop = (cause, detail)
            starter.activity, starter.since = "Vacating", time.time()
            if starter.hooks:
                starter.hooks.interrupt()
            self._signal(starter, signal.SIGTERM if cause != "memory-limit" else signal.SIGKILL)
            self._signal(starter, signal.SIGCONT)

    def _kill_soon(self, starter: Starter, patient: bool) -> None:
        seconds = VACATE_SECONDS if patient and starter.checkpoint else 3
        self._loop.call_later(seconds, self._signal, starter, signal.SIGKILL)

    def _preempt(self, starter: Starter, detail: str) -> None:
        """KILL sets the pace only of the owner's own evictions. A lease or a time limit cannot wait."""
        self._vacate(starter, "evicted", detail)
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
        room = map(sum, zip(self.free, *(starter.needs for starter in lower)))
        if all(need <= most for need, most in zip(preferred.needs, room)) and not any(a.stop for a in lower):
            victim = min(lower, key=lambda starter: (starter.rank, -starter.started))
            self._preempt(victim, "the owner's RANK prefers another job")

    def _start(self, starter: Starter) -> None:
        self.running[starter.tag] = self.waiting.pop(starter.tag)
        starter.mark = self._watchdog.new_mark()
        self.free = Needs(*(have - need for have, need in zip(self.free, starter.needs)))
        starter.gpus, self._gpus = self._gpus[: starter.needs.gpus], self._gpus[starter.needs.gpus :]
        starter.cores, self._cores = self._cores[: starter.needs.cpus], self._cores[starter.needs.cpus :]
        if sum(self.inputs[key] for key in starter.sets) < _SMALL_INPUTS:
            self._spawn(starter, lambda: starter.prepare(self.cache))
        else:
            preparing = self._loop.run_in_executor(None, starter.prepare, self.cache)
            preparing.add_done_callback(lambda done: self._spawn(starter, done.result))

    def _spawn(self, starter: Starter, prepared: Callable[[], None]) -> None:
        first = not starter.started
        try:
            prepared()
            if not starter.stop:
                if (
                    (hooks := starter.hooks)
                    and not starter.fetching
                    and hooks.prepare(lambda: self._spawn(starter, lambda: None))
                ):
                    return
                with self._watchdog.bequeathing(starter.mark, starter.cores):
                    starter.spawn(self._env, self._null)
        except CannotStart as error:
            starter.stop = (error.cause, str(error))
        if not starter.pid:
            assert starter.stop
            if not self._awaits_hook(starter, {}):
                self._release(starter).gone(starter, *starter.stop)
                self._loop.call_soon(self._refill)
            return
        self._by_pid[starter.pid] = starter
        self._watchdog.toggle(starter.pid)
        if first and starter.program_started:
            self._observers[starter.tag].started(starter)

    def _reap(self) -> None:
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                if starter := self._by_pid.pop(reaped[0], None):
                    self._watchdog.toggle(starter.pid)
                    ended.append((starter, starter.exited(*reaped[1:])))
                else:
                    self.hook_runner.reaped(*reaped[:2])
        if strays := self._strays():
            living = {starter.mark for starter in self._by_pid.values()}.union(
                self.hook_runner.marks.values()
            )
            # A stray with no mark is known to be nobody's only when no job runs.
            doomed = [pid for pid, mark in strays.items() if mark not in living and (mark or not living)]
            processes.send(processes.family(doomed), signal.SIGKILL)
        for starter, result in ended:
            killed = result.get("signal") in (signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1, signal.SIGUSR2)
            killed = killed or result.get("exit_code") in (128 + signal.SIGTERM, 128 + signal.SIGKILL)
            self._await_signal(starter, result, max(self._warned + _WARNING_SECONDS, time.time() + killed))

    def _warn(self) -> None:
        self._warned = time.time()

    def _await_signal(self, starter: Starter, result: dict[str, Any], until: float) -> None:
        """A scheduler signals one process at a time. If we are next, this ending is no result."""
        if starter.stop or time.time() >= until:
            self._judge(starter, result)
        else:
            self._loop.call_later(0.05, self._await_signal, starter, result, until)

    def _judge(self, starter: Starter, result: dict[str, Any]) -> None:
        code = result.get("exit_code")
        if starter.fetching and not starter.stop:
            self._spawn(starter, lambda: starter.fetched(code))
            return
        if not starter.stop and (said := starter.setup_failure()):
            starter.stop = ("cannot-run", said)
        evicted = starter.stop is not None and starter.stop[0] == "evicted"
        asked = code is not None and code == starter.launch.get("restart_code")
        if asked or (
            evicted and starter.checkpoint.get("on_evict") and result.get("signal") != signal.SIGKILL
        ):
            saving = self._loop.run_in_executor(None, starter.snapshot, next(self._numbers))
            saving.add_done_callback(lambda done: self._go_on(starter, done))
        elif not self._awaits_hook(starter, result):
            self._end(starter, starter.stop, result)

    def _awaits_hook(self, starter: Starter, result: dict[str, Any]) -> bool:
        """An eviction that comes while JOB_EXIT runs does not undo the result."""
        if starter.hooks is None:
            return False
        stop = starter.stop
        return starter.hooks.exit(result, lambda: self._end(starter, stop, result))

    def _end(self, starter: Starter, stop: tuple[str, str] | None, result: dict[str, Any]) -> None:
        observer = self._release(starter)
        self._refill()
        if stop:
            observer.gone(starter, *stop)
        else:
            observer.finished(starter, result)

    def _go_on(self, starter: Starter, saving: asyncio.Future[Outputs]) -> None:
        try:
            self._observers[starter.tag].saved(starter, saving.result())
        except OSError as error:
            starter.stop = starter.stop or (
                "cannot-run",
                f"its checkpoint could not be saved: {error.strerror}",
            )
        self._spawn(starter, lambda: None)

    def _refill(self) -> None:
        self.start_waiting()
        self.on_room()

    def _release(self, starter: Starter) -> Observer:
        del self.running[starter.tag]
        self.free = Needs(*(have + need for have, need in zip(self.free, starter.needs)))
        self._gpus += starter.gpus
        self._cores += starter.cores
        self.busy_at = time.time()
        return self._observers.pop(starter.tag)

    def _strays(self) -> dict[int, int | None]:
        """Orphans that were handed to us, each with the mark of its job."""
        ours = processes.children(pid := os.getpid(), threads=[pid])  # Linux hands them to the first thread
        orphans = set(ours) - self._by_pid.keys() - {self._watchdog.pid, *self.hook_runner.marks}
        return {orphan: self._watchdog.mark_of(orphan) for orphan in orphans}
