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
from glidein.hookrunner import Errands
from glidein.policy import Policy
from glidein.starter import Attempt, CannotStart, Needs

VACATE_SECONDS = 20
"""Between asking a program that saves checkpoints to end, and killing it."""
_PASSED_OVER = 32
"""How many waiting attempts a smaller one may overtake."""
_SMALL_INPUTS = 4 << 20
_WARNING_SECONDS = 5
"""Slurm sends SIGCONT to all of a job's processes before it sends SIGTERM to any."""

Outputs = list[tuple[str, str, bool]]


class Witness(Protocol):
    """Is told what becomes of an attempt."""

    def started(self, attempt: Attempt) -> None: ...

    def saved(self, attempt: Attempt, outputs: Outputs) -> None: ...

    def finished(self, attempt: Attempt, result: dict[str, Any]) -> None: ...

    def gone(self, attempt: Attempt, cause: str, detail: str) -> None: ...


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
        self.waiting: dict[str, Attempt] = {}
        self.running: dict[str, Attempt] = {}
        self.free = Needs(allocation.cpus, allocation.memory, allocation.disk, len(allocation.gpus))
        self.closed = False
        self.busy_at = time.time()
        self.on_room: Callable[[], None] = lambda: None
        self.errands = Errands(watchdog)
        self._witnesses: dict[str, Witness] = {}
        self._coreless: list[Attempt] = []
        """Waiting attempts that need no core, and so have no turn to wait for."""
        self._by_pid: dict[int, Attempt] = {}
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

    def add(self, attempt: Attempt, witness: Witness) -> None:
        self._witnesses[attempt.tag] = witness
        self.waiting[attempt.tag] = attempt
        if not attempt.needs.cpus:
            self._coreless.append(attempt)
        if self.policy.watchful:
            attempt.rank = self.policy.rank(attempt.ad)
            self.waiting = dict(sorted(self.waiting.items(), key=lambda item: -item[1].rank))

    def start_waiting(self) -> None:
        self._coreless = [attempt for attempt in self._coreless if attempt.tag in self.waiting]
        for attempt in self._coreless:
            self._try_to_start(attempt)
        if not self.free.cpus and not self.policy.watchful and not self.closed:
            return
        for attempt in list(itertools.islice(self.waiting.values(), None if self.closed else _PASSED_OVER)):
            if self._try_to_start(attempt) and not self.free.cpus:
                return

    def stop(self, tag: str, cause: str, detail: str = "") -> None:
        """End an attempt with no result. A program gets SIGTERM, and some time to save its state."""
        if attempt := self.waiting.pop(tag, None):
            self._witnesses.pop(tag).gone(attempt, cause, detail)
        elif attempt := self.running.get(tag):
            self._vacate(attempt, cause, detail)
            self._kill_soon(attempt, patient=cause == "evicted")

    def close(self, detail: str) -> None:
        """Give back what has not started, and evict the rest."""
        self.closed = True
        self.start_waiting()
        for tag in list(self.running):
            self.stop(tag, "evicted", detail)

    def inspect(self) -> None:
        """Measure each job, and apply its limits and the owner's policy. Called every second."""
        active = (attempt for attempt in self.running.values() if attempt.activity != "Suspended")
        self.policy.measure(sum(attempt.needs.cpus for attempt in active))
        strays = self._strays()
        now = time.time()
        for attempt in [attempt for attempt in self.running.values() if attempt.pid]:
            age = now - attempt.started
            if age > attempt.memory_due:
                own = [attempt.pid, *(pid for pid, mark in strays.items() if mark == attempt.mark)]
                attempt.note_memory(processes.memory_of(processes.family(own)))
                attempt.memory_due = age + (0.5 if age < 30 else 5)
            if age > attempt.disk_due:
                attempt.note_disk()
                attempt.disk_due = age + (0.5 if age < 30 else 60)
            before, attempt.counted = attempt.counted, time.monotonic()
            attempt.active += 0 if attempt.activity == "Suspended" else attempt.counted - before
            if attempt.limit and attempt.active > attempt.limit:
                self.stop(attempt.tag, "time-limit", f"{attempt.limit} s")
            elif 0 < attempt.needs.memory < attempt.usage["memory_mb"]:
                self.stop(attempt.tag, "memory-limit", f"it used {attempt.usage['memory_mb']} MiB")
            elif 0 < attempt.needs.disk < attempt.usage["disk_kb"]:
                self.stop(attempt.tag, "disk-limit", f"it used {attempt.usage['disk_kb']} KiB")
            if self.policy.watchful:
                self._obey_owner(attempt)
            if attempt.hooks:
                attempt.hooks.update(age)
        self.start_waiting()

    def _try_to_start(self, attempt: Attempt) -> bool:
        if self.closed or not self.has_time(attempt.order.get("expected", 0)):
            self.stop(attempt.tag, "unsent", "the glide-in has too little time left")
        elif self.policy.watchful and not self.policy.says("Start", attempt.ad):
            self.stop(attempt.tag, "unsent", "the owner's START is false")
        elif attempt.unconfirmed or not all(key in self.inputs for key in attempt.sets):
            return False
        elif self.fits(attempt.needs):
            self._start(attempt)
            return True
        elif self.policy.watchful:
            self._make_way(attempt)
        return False

    def _signal(self, attempt: Attempt, number: int) -> None:
        attempt.signal(number, (pid for pid, mark in self._strays().items() if mark == attempt.mark))

    def _vacate(self, attempt: Attempt, cause: str, detail: str) -> None:
        if not attempt.stop:
            attempt.stop = (cause, detail)
            attempt.activity, attempt.since = "Vacating", time.time()
            if attempt.hooks:
                attempt.hooks.interrupt()
            self._signal(attempt, signal.SIGTERM if cause != "memory-limit" else signal.SIGKILL)
            self._signal(attempt, signal.SIGCONT)

    def _kill_soon(self, attempt: Attempt, patient: bool) -> None:
        seconds = VACATE_SECONDS if patient and attempt.checkpoint else 3
        self._loop.call_later(seconds, self._signal, attempt, signal.SIGKILL)

    def _preempt(self, attempt: Attempt, detail: str) -> None:
        """KILL sets the pace only of the owner's own evictions. A lease or a time limit cannot wait."""
        self._vacate(attempt, "evicted", detail)
        if self.policy.ad.lookup("Kill") is None:
            self._kill_soon(attempt, patient=True)

    def _obey_owner(self, attempt: Attempt) -> None:
        def says(name: str) -> bool:
            return self.policy.says(name, attempt.ad, attempt.activity, attempt.since)

        if attempt.stop:
            if says("Kill"):
                self._signal(attempt, signal.SIGKILL)
        elif attempt.activity == "Busy" and says("Suspend"):
            self._signal(attempt, signal.SIGSTOP)
            attempt.activity, attempt.since = "Suspended", time.time()
        elif says("Preempt"):
            self._preempt(attempt, "the owner's PREEMPT is true")
        elif attempt.activity == "Suspended" and says("Continue") and not says("Suspend"):
            self._signal(attempt, signal.SIGCONT)
            attempt.activity, attempt.since = "Busy", time.time()

    def _make_way(self, preferred: Attempt) -> None:
        """Evict one job that the owner's RANK puts lower, if evicting all such would make room."""
        lower = [attempt for attempt in self.running.values() if attempt.rank < preferred.rank]
        room = map(sum, zip(self.free, *(attempt.needs for attempt in lower)))
        if all(need <= most for need, most in zip(preferred.needs, room)) and not any(a.stop for a in lower):
            victim = min(lower, key=lambda attempt: (attempt.rank, -attempt.started))
            self._preempt(victim, "the owner's RANK prefers another job")

    def _start(self, attempt: Attempt) -> None:
        self.running[attempt.tag] = self.waiting.pop(attempt.tag)
        attempt.mark = self._watchdog.new_mark()
        self.free = Needs(*(have - need for have, need in zip(self.free, attempt.needs)))
        attempt.gpus, self._gpus = self._gpus[: attempt.needs.gpus], self._gpus[attempt.needs.gpus :]
        attempt.cores, self._cores = self._cores[: attempt.needs.cpus], self._cores[attempt.needs.cpus :]
        if sum(self.inputs[key] for key in attempt.sets) < _SMALL_INPUTS:
            self._spawn(attempt, lambda: attempt.prepare(self.cache))
        else:
            preparing = self._loop.run_in_executor(None, attempt.prepare, self.cache)
            preparing.add_done_callback(lambda done: self._spawn(attempt, done.result))

    def _spawn(self, attempt: Attempt, prepared: Callable[[], None]) -> None:
        first = not attempt.started
        try:
            prepared()
            if not attempt.stop:
                if (
                    (hooks := attempt.hooks)
                    and not attempt.fetching
                    and hooks.prepare(lambda: self._spawn(attempt, lambda: None))
                ):
                    return
                with self._watchdog.bequeathing(attempt.mark, attempt.cores):
                    attempt.spawn(self._env, self._null)
        except CannotStart as error:
            attempt.stop = (error.cause, str(error))
        if not attempt.pid:
            assert attempt.stop
            if not self._awaits_hook(attempt, {}):
                self._release(attempt).gone(attempt, *attempt.stop)
                self._loop.call_soon(self._refill)
            return
        self._by_pid[attempt.pid] = attempt
        self._watchdog.toggle(attempt.pid)
        if first and attempt.program_started:
            self._witnesses[attempt.tag].started(attempt)

    def _reap(self) -> None:
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                if attempt := self._by_pid.pop(reaped[0], None):
                    self._watchdog.toggle(attempt.pid)
                    ended.append((attempt, attempt.exited(*reaped[1:])))
                else:
                    self.errands.reaped(*reaped[:2])
        if strays := self._strays():
            living = {attempt.mark for attempt in self._by_pid.values()}.union(self.errands.marks.values())
            # A stray with no mark is known to be nobody's only when no job runs.
            doomed = [pid for pid, mark in strays.items() if mark not in living and (mark or not living)]
            processes.send(processes.family(doomed), signal.SIGKILL)
        for attempt, result in ended:
            killed = result.get("signal") in (signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1, signal.SIGUSR2)
            killed = killed or result.get("exit_code") in (128 + signal.SIGTERM, 128 + signal.SIGKILL)
            self._await_signal(attempt, result, max(self._warned + _WARNING_SECONDS, time.time() + killed))

    def _warn(self) -> None:
        self._warned = time.time()

    def _await_signal(self, attempt: Attempt, result: dict[str, Any], until: float) -> None:
        """A scheduler signals one process at a time. If we are next, this ending is no result."""
        if attempt.stop or time.time() >= until:
            self._judge(attempt, result)
        else:
            self._loop.call_later(0.05, self._await_signal, attempt, result, until)

    def _judge(self, attempt: Attempt, result: dict[str, Any]) -> None:
        code = result.get("exit_code")
        if attempt.fetching and not attempt.stop:
            self._spawn(attempt, lambda: attempt.fetched(code))
            return
        if not attempt.stop and (said := attempt.setup_failure()):
            attempt.stop = ("cannot-run", said)
        evicted = attempt.stop is not None and attempt.stop[0] == "evicted"
        asked = code is not None and code == attempt.launch.get("restart_code")
        if asked or (
            evicted and attempt.checkpoint.get("on_evict") and result.get("signal") != signal.SIGKILL
        ):
            saving = self._loop.run_in_executor(None, attempt.snapshot, next(self._numbers))
            saving.add_done_callback(lambda done: self._go_on(attempt, done))
        elif not self._awaits_hook(attempt, result):
            self._end(attempt, attempt.stop, result)

    def _awaits_hook(self, attempt: Attempt, result: dict[str, Any]) -> bool:
        """An eviction that comes while JOB_EXIT runs does not undo the result."""
        if attempt.hooks is None:
            return False
        stop = attempt.stop
        return attempt.hooks.exit(result, lambda: self._end(attempt, stop, result))

    def _end(self, attempt: Attempt, stop: tuple[str, str] | None, result: dict[str, Any]) -> None:
        witness = self._release(attempt)
        self._refill()
        if stop:
            witness.gone(attempt, *stop)
        else:
            witness.finished(attempt, result)

    def _go_on(self, attempt: Attempt, saving: asyncio.Future[Outputs]) -> None:
        try:
            self._witnesses[attempt.tag].saved(attempt, saving.result())
        except OSError as error:
            attempt.stop = attempt.stop or (
                "cannot-run",
                f"its checkpoint could not be saved: {error.strerror}",
            )
        self._spawn(attempt, lambda: None)

    def _refill(self) -> None:
        self.start_waiting()
        self.on_room()

    def _release(self, attempt: Attempt) -> Witness:
        del self.running[attempt.tag]
        self.free = Needs(*(have + need for have, need in zip(self.free, attempt.needs)))
        self._gpus += attempt.gpus
        self._cores += attempt.cores
        self.busy_at = time.time()
        return self._witnesses.pop(attempt.tag)

    def _strays(self) -> dict[int, int | None]:
        """Orphans that were handed to us, each with the mark of its job."""
        ours = processes.children(pid := os.getpid(), threads=[pid])  # Linux hands them to the first thread
        orphans = set(ours) - self._by_pid.keys() - {self._watchdog.pid, *self.errands.marks}
        return {orphan: self._watchdog.mark_of(orphan) for orphan in orphans}
