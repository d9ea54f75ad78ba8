"""Carries out one launch plan under the startd: makes its sandbox and starts its steps."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

import classads
from glidein import above, files, jobvariables, packs, plan, planscript, processes
from glidein.durable import replacing
from glidein.messages import Run
from glidein.sandbox import Sandbox
from glidein.spares import SpareFolders
from glidein.status import LIMITS, Cause, Result, summary
from glidein.store import NodeStore

_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
_LIBRARY = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_HOLDING = (Cause.CANNOT_RUN, Cause.BUILD_FAILED, *LIMITS)


RESOURCES = ("Cpus", "Memory", "Disk", "GPUs")
"""The names in a slot's ad of the fields of `Needs`."""


class Needs(NamedTuple):
    cpus: int
    memory: int
    disk: int
    gpus: int

    def within(self, room: Needs) -> bool:
        return all(map(operator.le, self, room))

    def plus(self, other: Needs) -> Needs:
        return Needs(*map(operator.add, self, other))

    def minus(self, other: Needs) -> Needs:
        return Needs(*map(operator.sub, self, other))


class CannotStart(Exception):
    """Its arguments are the cause and the detail."""


class Starter:
    """Runs one attempt."""

    def __init__(self, order: Run, scratch: str, images: str | None = None) -> None:
        """`images` is the site's folder for those that are pulled, if it has one."""
        self.order = order
        self.launch = order["launch"]
        self.tag = self.launch["tag"]
        request = self.launch["request"]
        self.needs = Needs(request["cpus"], request["memory_mb"] or 0, order.get("disk", 0), request["gpus"])
        self.limit: float | None = request["seconds"]
        self.checkpoint = order.get("checkpoint", {})
        recipes = [*order.get("inputs", ()), *filter(None, [order.get("restore")])]
        self.entries = [key for recipe in recipes for key in packs.entries_of(recipe)]
        self.ad = classads.ClassAd.from_json(order.get("ad", {}))
        self.rank = 0.0
        self._images = images or f"{scratch}/images"
        self.sandbox = Sandbox(self.launch, f"{scratch}/{self.tag}")
        self.passed: list[int] = []
        """Descriptors that its next step inherits."""
        self.stored: dict[str, int] = {}
        """The sizes of the entries that it has added to the store."""
        self.gpus: list[str] = []
        self.cores: list[int] = []
        self.unconfirmed = 0.0
        """When it came, for as long as it must wait for its lease to be renewed."""
        self.is_batch_script = False
        """Its program is a parked job's wrapper, which needs as long to stop as a scheduler would give it."""
        self.mark = 0
        self.step = ""
        """The step of its plan that runs, or ran last."""
        self.pid = 0
        self.started = 0.0
        """When the program first started."""
        self.activity, self.since = "Idle", 0.0
        self.active = 0.0
        """Seconds that count towards its time limit: none while it is suspended, or the computer sleeps."""
        self.restarted = 0.0
        """What `active` was at its last checkpoint."""
        self.counted = 0.0
        self.stop: tuple[Cause, str] | None = None
        """The cause and detail for which it ends with no result."""
        self.fate = "evict"
        """What the manager does with it after a cancel."""
        self.result = Result()
        self.usage = {"user_cpu": 0.0, "system_cpu": 0.0, "memory_mb": 0, "disk_kb": 0}
        self.memory_due = self.disk_due = 0.5
        """The ages at which to measure it next."""

    @property
    def warning(self) -> str:
        """The error of a hook whose failure does not fail the job."""
        return self._tail("warning") if self.sandbox.run else ""

    def make_early(self, spares: SpareFolders) -> None:
        """Make its folder and streams early. It runs in a thread, and the job may start first."""
        with contextlib.suppress(OSError):  # which shows again when it starts
            self.sandbox.make(spares)
            self._make_streams()

    def clean(self, spares: SpareFolders) -> None:
        """Remove its sandbox. It runs in that thread too."""
        is_simple = not self.sandbox.run and self.result.get("wall", 1) < 1
        self.sandbox.clean(spares if is_simple else None)

    def lacking(self) -> list[packs.Recipe]:
        """What is yet to be put in its sandbox."""
        return [*self.order.get("inputs", ()), *filter(None, [self.order.get("restore")])]

    def make_sandbox(self, store: NodeStore) -> None:
        """Fill the sandbox with inputs and any checkpoint. It may run in a thread. Raises CannotStart."""
        sandbox = self.sandbox
        self.fill(store, self.order.get("inputs", ()))
        with _on_node():
            if self.entries:
                sandbox.outputs.note_inputs()
            if restore := self.order.get("restore"):
                os.mkdir(saved := sandbox.beside("restored"), 0o700)
                store.fill(saved, restore)
                shutil.copytree(f"{saved}/work", sandbox.work, copy_function=os.replace, dirs_exist_ok=True)
                os.chmod(sandbox.work, 0o700)
                above.put_back(sandbox.parents, sandbox.work)
                sandbox.outputs.note_restored()
                for stream in set(os.listdir(saved)) - {"work"}:
                    os.replace(f"{saved}/{stream}", sandbox.beside(stream))

    def fill(self, store: NodeStore, recipes: Iterable[packs.Recipe]) -> None:
        with _on_node():
            self.sandbox.make()
            for recipe in recipes:
                store.fill(self.sandbox.work, recipe, self.sandbox.shared)
            for variable, content in self.order.get("credentials", {}).items():
                self.put_credential(variable, content.encode())

    def put_credential(self, variable: str, content: bytes) -> None:
        os.makedirs(folder := self.sandbox.beside("credentials"), 0o700, exist_ok=True)
        with replacing(Path(folder, variable)) as draft:
            draft.write_bytes(content)

    def next_step(self) -> str | None:
        """None if none is left. `start` repeats after a checkpoint, and a stop skips to `finish`."""
        if not self.sandbox.run and (self.step or self.stop):
            return None if self.stop or self.result else "start"
        steps = plan.steps(self.launch)
        if self.stop or self.result:
            return "finish" if "finish" in steps and self.step != "finish" else None
        return self.step if self.step == "start" else steps[steps.index(self.step) + 1 if self.step else 0]

    def variables(self, inherited: Mapping[str, str]) -> tuple[Mapping[str, str], dict[str, str]]:
        """What its steps inherit, and what the node then sets over the job's own."""
        node = {name: f"{self.sandbox.top}.credentials/{name}" for name in self.order.get("credentials", ())}
        if self.gpus or plan.NODE_VARIABLE in inherited:
            node[plan.NODE_VARIABLE] = ",".join(self.gpus)
        if inherited.get("SLURM_JOB_NUM_NODES") == "1":  # MPI launchers count their slots by it
            node["SLURM_TASKS_PER_NODE"] = str(self.launch["request"]["cpus"])
        cores, memory, _, gpus = self.needs
        name = self.launch.get("name", self.tag)
        inherited = jobvariables.in_glidein(inherited, name, self.sandbox.directory, cores, memory, gpus)
        return inherited, node

    def script(self, launch: plan.Launch) -> str:
        """Of its own plan, or of one that is made from that."""
        text = f"gm_python={quote(sys.executable)} gm_library={quote(_LIBRARY)}\n"
        text += f"gm_images={quote(self._images)}\n"
        text += planscript.script(
            launch, *(f">{quote(self.sandbox.top)}.{name}" for name in ("stdout", "stderr"))
        )
        return text

    def spawn(self, step: str, inherited: Mapping[str, str], null: int, watchdog: processes.Watchdog) -> None:
        """Raises CannotStart."""
        inherited, node = self.variables(inherited)
        self.step, process = step, None
        with _on_node(), watchdog.passing_on(self.mark, self.cores):
            if not self.sandbox.run and plan.is_plain(self.launch):
                with contextlib.suppress(OSError):  # the script knows what a shell would do, and what to say
                    process = self._execute(inherited, node, null)
            process = process or self._run_step({**inherited, **node}, null)
        process.returncode = 0  # the startd reaps it, not Popen
        self.note_start(step, process.pid)

    def note_start(self, step: str, pid: int) -> None:
        self.step, self.pid = step, pid
        if step == "start":
            self.started = self.started or time.time()
            self.activity, self.since, self.counted = "Busy", time.time(), time.monotonic()

    def signal(self, number: int, strays: Iterable[int]) -> None:
        if self.pid and self.step != "finish":
            members = processes.family([self.pid, *strays])
            processes.send([-self.pid, *(p for p in members if _group(p) not in (self.pid, None))], number)

    def exited(self, status: int, usage: resource.struct_rusage) -> None:
        """Take note of how the present step ended."""
        processes.send([-self.pid], signal.SIGKILL)
        self.pid, code = 0, os.waitstatus_to_exitcode(status)
        if self.step == "start":
            self._note_exit(code, usage)
        elif self.step != "finish" and code:
            self.stop = self.stop or plan.start_failure(self.step, code, self._tail("log"))
        elif self.step == "fetch":
            with contextlib.suppress(OSError):  # which shows again in the next step
                self.sandbox.outputs.note_inputs()
        elif self.step == "prepare" and "hooks" in self.launch:
            with contextlib.suppress(OSError, ValueError), open(f"{self.sandbox.run}/ad") as file:
                self.ad.update(classads.ClassAd.from_json(json.load(file)))  # for the owner's policy

    def confirm_result(self) -> None:
        """After the last step, check that the exit code is the program's, and its inputs as they came."""
        if self.sandbox.run and not self.stop and not os.path.exists(f"{self.sandbox.run}/started"):
            self.stop = plan.start_failure("start", None, self._tail("log"))
        elif not self.stop and (name := self.sandbox.shared.altered()):
            self.stop = (Cause.INPUT_ALTERED, name)

    def note_memory(self, used: int) -> None:
        self.usage["memory_mb"] = max(self.usage["memory_mb"], -(-used >> 20))

    def note_disk(self) -> None:
        self.usage["disk_kb"] = max(self.usage["disk_kb"], self.sandbox.size() >> 10, 1)

    def note_result(self, ending: Result) -> None:
        if (now := time.time()) > self.started + 1:
            self.note_disk()
        measured: Any = {
            name: round(value, 4) for name, value in self.usage.items() if value or "cpu" in name
        }
        self.result = ending
        self.result.update(measured | {"ended": int(now), "wall": round(now - self.started, 4)})

    def _execute(
        self, inherited: Mapping[str, str], node: Mapping[str, str], null: int
    ) -> subprocess.Popen[bytes]:
        """Start a plain plan's program with no shell, which halves the cost of a short job."""
        launch, program = self.launch, self.launch["program"]
        env = {**inherited, **launch.get("default_env", {}), **launch["env"], **node}
        env.update(_CONDOR_SCRATCH_DIR=self.sandbox.work, PWD=self.sandbox.directory)
        if launch["program_is_input"]:
            files.make_executable(program := f"{self.sandbox.work}/{program}")
        with contextlib.ExitStack() as opened:

            def descriptor(name: str, target: str | bool | None, flags: int) -> int:
                if not target:
                    return null
                path = (
                    self.sandbox.beside(name)
                    if target is True
                    else os.path.join(self.sandbox.directory, target)
                )
                flags |= os.O_TRUNC if flags and target is not True and not self.started else 0
                opened.callback(os.close, number := os.open(path, flags, 0o666))
                return number

            appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            stdin = descriptor("stdin", launch["stdin"], os.O_RDONLY)
            stdout = descriptor("stdout", launch["stdout"], appending)
            stderr = stdout if launch["stderr"] is None else descriptor("stderr", launch["stderr"], appending)
            options: dict[str, Any] = {"stdin": stdin, "stdout": stdout, "stderr": stderr, "env": env}
            options["pass_fds"] = self.passed
            return subprocess.Popen(
                [program, *launch["argv"]], cwd=self.sandbox.directory, start_new_session=True, **options
            )

    def _run_step(self, env: Mapping[str, str], null: int) -> subprocess.Popen[bytes]:
        if not self.sandbox.run:
            self._write_script()
        argv = ["/bin/sh", f"{self.sandbox.run}/script", self.step, self.sandbox.run, self.sandbox.work]
        if self.step == "finish":
            cause, detail = self.stop or (None, "")
            ending = ",".join(f"{key.partition('_')[0]}={value}" for key, value in self.result.items())
            fate = "hold" if cause in _HOLDING else self.fate if cause else "exit"
            argv += [fate, ending, detail or "it was stopped on request" * bool(cause)]
        with open(f"{self.sandbox.run}/log", "ab") as log:
            return subprocess.Popen(
                argv,
                stdin=null,
                stdout=log,
                stderr=log,
                cwd=self.sandbox.run,
                env=env,
                start_new_session=True,
                pass_fds=self.passed,
            )

    def _write_script(self) -> None:
        run = self.sandbox.private_folder()
        self._make_streams()
        with open(f"{run}/script", "wb") as file:
            file.write(os.fsencode(self.script(self.launch)))
        self.sandbox.run = run

    def _note_exit(self, code: int, usage: resource.struct_rusage) -> None:
        self.usage["user_cpu"] += usage.ru_utime
        self.usage["system_cpu"] += usage.ru_stime
        is_long = time.time() > self.started + 1
        # Up to the startd's own, the peak may be from before the exec.
        if is_long and usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
            self.note_memory(usage.ru_maxrss * _MAXRSS_UNIT)
        self.note_result(Result(signal=-code) if code < 0 else Result(exit_code=code))

    def _tail(self, name: str) -> str:
        with contextlib.suppress(OSError), open(f"{self.sandbox.run}/{name}", "rb") as file:
            file.seek(max(os.path.getsize(file.name) - 2000, 0))
            return summary(file.read().decode(errors="replace"))
        return ""

    def _make_streams(self) -> None:
        self.sandbox.make()
        for name, stream in (("stdout", self.launch["stdout"]), ("stderr", self.launch["stderr"])):
            if stream is True:
                os.close(os.open(self.sandbox.beside(name), os.O_WRONLY | os.O_CREAT, 0o666))


@contextlib.contextmanager
def _on_node() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotStart(Cause.NODE_FAULT, f"{error.filename}: {error.strerror}") from None
    except ValueError as error:  # such as a NUL in an argument
        raise CannotStart(Cause.CANNOT_RUN, str(error)) from None


def _group(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None
