"""One attempt on this node: its sandbox, its program, and what it leaves."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import classads
from glidein import files, processes
from glidein.wire import Message

if TYPE_CHECKING:
    from glidein.jobhooks import JobHooks

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_AFTER_SETUP = (
    'gm_line=$1 gm_log=$2; shift 2; gm_setup() { eval "$gm_line"; }; '
    'gm_setup >"$gm_log" 2>&1 && echo ready >"$gm_log" && exec "$@"'
)
_FETCH_SCRIPT = ".grid-fetch/run"
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024

Stamp = tuple[int, int, int]


class Needs(NamedTuple):
    cpus: int
    memory: int
    disk: int
    gpus: int


class CannotStart(Exception):
    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class Starter:
    """Made from a `run` message, which has:

    launch       as a helper gets it, but with no inputs listed
    inputs       the sets to copy into the sandbox
    restore      a set that holds a checkpoint: `work/`, `stdout` and `stderr`
    checkpoint   `files` and `on_evict`
    credentials  the content of each, by the variable that names its file
    disk, expected, lease   KiB that it may use; seconds that it will take; seconds that it may run unheard
    ad           those attributes of the job that the owner's policy reads
    fate         added by a `cancel`: `hold`, `remove` or `evict`
    """

    def __init__(self, order: Message, scratch: str) -> None:
        self.order = order
        self.launch = order["launch"]
        self.tag: str = self.launch["tag"]
        request = self.launch["request"]
        self.needs = Needs(request["cpus"], request["memory_mb"] or 0, order.get("disk", 0), request["gpus"])
        self.limit: float | None = request["seconds"]
        self.checkpoint: dict[str, Any] = order.get("checkpoint", {})
        self.sets: list[str] = [*order.get("inputs", ()), *filter(None, [order.get("restore")])]
        self.ad = classads.ClassAd.from_json(order.get("ad", {}))
        self.rank = 0.0
        self.work = f"{scratch}/{self.tag}"
        self.directory = _from_home(self.launch["directory"]) if self.launch["directory"] else self.work
        self.gpus: list[str] = []
        self.cores: list[int] = []
        self.unconfirmed = 0.0
        """When it came, for as long as it must wait for its lease to be renewed."""
        self.mark = 0
        self.pid = 0
        """Of the program, while it runs."""
        self.started = 0.0
        self.activity, self.since = "Idle", 0.0
        self.active = 0.0
        """Seconds that count towards its time limit: none while it is suspended, or the computer sleeps."""
        self.counted = 0.0
        self.stop: tuple[str, str] | None = None
        """The cause and detail for which we are ending it."""
        self.usage = {"user_cpu": 0.0, "system_cpu": 0.0, "memory_mb": 0, "disk_kb": 0}
        self.memory_due = self.disk_due = 0.5
        """The ages at which to measure it next."""
        self.left: list[str] = []
        """What it made and `outputs` leaves behind."""
        self.fetching = bool(self.launch.get("fetches"))
        """Its first process is the script that fetches its URLs."""
        self.hooks: JobHooks | None = None
        self.warning = ""
        """How a hook failed that has no say in the job's fate."""
        self._has_folder = False
        self._given: dict[str, Stamp] = {}
        self._beside: set[str] = set()
        """Its streams, credentials and snapshots lie beside the sandbox, where the job does not list them."""

    @property
    def program_started(self) -> bool:
        return bool(self.started) and not self.fetching

    def beside(self, name: str) -> str:
        self._beside.add(path := f"{self.work}.{name}")
        return path

    def anticipate(self) -> None:
        """While it waits, make its empty folder and streams. It runs in a thread, and may be overtaken."""
        with contextlib.suppress(OSError):  # which shows again when it starts
            self._make_folder()
            for name in ("stdout", "stderr"):
                if self.launch[name] is True:
                    os.close(os.open(self.beside(name), os.O_WRONLY | os.O_CREAT, 0o666))

    def prepare(self, cache: str) -> None:
        """Make the sandbox. It may run in a thread."""
        try:
            self._make_folder()
            for key in self.order.get("inputs", ()):
                files.copy_into(f"{cache}/{key}", self.work)
            if self.sets:
                self._given = {entry.name: _stamp(entry) for entry in os.scandir(self.work)}
            if restore := self.order.get("restore"):
                files.copy_into(f"{cache}/{restore}/work", self.work)
                for name in os.listdir(f"{cache}/{restore}/work"):  # they stay part of its state
                    self._given.pop(name, None)
                for stream in set(os.listdir(f"{cache}/{restore}")) - {"work"}:
                    shutil.copyfile(f"{cache}/{restore}/{stream}", self.beside(stream))
            for variable, content in self.order.get("credentials", {}).items():
                self.put_credential(variable, content.encode())
        except OSError as error:
            raise CannotStart("node-fault", f"{error.filename}: {error.strerror}") from None
        if self.launch["directory"]:
            program = self.launch["program"] if self.launch["program_is_input"] else None
            with _starting():
                os.listdir(self.directory)
                files.copy_named(self.work, self.directory, set(os.listdir(self.work)) - {program})

    def put_credential(self, variable: str, content: bytes) -> None:
        path = self.beside(variable)
        with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
        os.replace(f"{path}.new", path)

    def spawn(self, inherited: dict[str, str], null: int) -> None:
        """Start the program, or start it again after a checkpoint."""
        launch, again = self.launch, bool(self.started)
        if self.fetching:
            launch = {**launch, "stdin": None, "stdout": self.beside("fetch"), "stderr": None}
        env = {**inherited, **dict.fromkeys(_THREAD_VARIABLES, str(self.needs.cpus or 1)), **launch["env"]}
        env.update({name: self.beside(name) for name in self.order.get("credentials", ())})
        env.update({"_CONDOR_SCRATCH_DIR": self.work, "PWD": self.directory})
        if launch.get("wrapper"):
            env["_CONDOR_WRAPPER_ERROR_FILE"] = self.beside("wrapper")
        if self.gpus or "CUDA_VISIBLE_DEVICES" in inherited:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        with _starting(), contextlib.ExitStack() as opened:

            def descriptor(name: str, target: str | bool | None, flags: int) -> int:
                if not target:
                    return null
                path = self.beside(name) if target is True else target
                path = os.path.join(self.directory, os.path.expanduser(path) if path[:2] == "~/" else path)
                flags |= 0 if not flags else os.O_APPEND if again or target is True else os.O_TRUNC
                opened.callback(os.close, number := os.open(path, flags, 0o666))
                return number

            stdin = descriptor("stdin", launch["stdin"], os.O_RDONLY)
            stdout = descriptor("stdout", launch["stdout"], os.O_WRONLY | os.O_CREAT)
            joined = launch["stderr"] is None
            stderr = stdout if joined else descriptor("stderr", launch["stderr"], os.O_WRONLY | os.O_CREAT)
            options: dict[str, Any] = {"cwd": self.directory, "env": env, "start_new_session": True}
            options.update(stdin=stdin, stdout=stdout, stderr=stderr)
            argv = ["/bin/sh", _FETCH_SCRIPT] if self.fetching else self._argv()
            try:
                process = subprocess.Popen(argv, **options)
            except OSError as error:
                if error.errno != errno.ENOEXEC or not _is_script(argv[0]):
                    raise
                process = subprocess.Popen(["/bin/sh", *argv], **options)  # as a shell would
        process.returncode = 0  # the startd reaps it, not Popen
        self.pid, self.started = process.pid, self.started or time.time()
        self.activity, self.since, self.counted = "Busy", time.time(), time.monotonic()

    def signal(self, number: int, strays: Iterable[int]) -> None:
        if self.pid:
            members = processes.family([self.pid, *strays])
            processes.send([-self.pid, *(p for p in members if _group(p) not in (self.pid, None))], number)

    def exited(self, status: int, usage: Any) -> dict[str, Any]:
        """The result, as in a helper's report."""
        processes.send([-self.pid], signal.SIGKILL)
        self.pid = 0
        self.usage["user_cpu"] += usage.ru_utime
        self.usage["system_cpu"] += usage.ru_stime
        now = time.time()
        if now > self.started + 1:  # before that, the peak is the startd's own, from before the exec
            self.note_memory(usage.ru_maxrss * _MAXRSS_UNIT)
        how = (
            {"signal": os.WTERMSIG(status)}
            if os.WIFSIGNALED(status)
            else {"exit_code": os.WEXITSTATUS(status)}
        )
        measured = {name: round(value, 4) for name, value in self.usage.items() if value or "cpu" in name}
        return {**how, **measured, "ended": int(now), "wall": round(now - self.started, 4)}

    def fetched(self, code: int | None) -> None:
        """After that script: what it brought is an input."""
        if code != 0:
            raise CannotStart(
                "not-fetched", " ".join(self.read("fetch", 0)[-400:].decode(errors="replace").split())
            )
        self.fetching, self.started = False, 0.0
        try:
            self._given = {entry.name: _stamp(entry) for entry in os.scandir(self.work)}
        except OSError as error:
            raise CannotStart("node-fault", f"{error.filename}: {error.strerror}") from None

    def setup_failure(self) -> str | None:
        """After an exit: what the wrapper or the `setup` line said, if it kept the program from starting."""
        if (wrapper := self.launch.get("wrapper")) and (said := self.read("wrapper", 0)):
            return f"the job wrapper {wrapper[0]} failed: " + " ".join(
                said[:200].decode(errors="replace").split()
            )
        if not self.launch["setup"] or (said := self.read("setup", 0)) == b"ready\n":
            return None
        return " ".join(said[-400:].decode(errors="replace").split()) or "its setup line failed"

    def note_memory(self, used: int) -> None:
        self.usage["memory_mb"] = max(self.usage["memory_mb"], -(-used >> 20))

    def note_disk(self) -> None:
        streams = 0
        for name in ("stdout", "stderr"):
            with contextlib.suppress(OSError):
                streams += os.path.getsize(f"{self.work}.{name}")
        self.usage["disk_kb"] = max(self.usage["disk_kb"], (files.size_of(self.work) + streams) >> 10)

    def _made(self, everything: bool) -> list[str]:
        """The new and changed names at the top of the sandbox. Folders and dotfiles may stay behind."""
        with os.scandir(self.work) as entries:
            changed = [entry for entry in entries if self._given.get(entry.name) != _stamp(entry)]
        going = {e.name for e in changed if everything or (e.is_file() and not e.name.startswith("."))}
        self.left = [e.name + "/" * e.is_dir() for e in changed if e.name not in going][:100]
        return sorted(going)

    def outputs(self, declared: list[str] | None) -> list[tuple[str, str, bool]]:
        """The path and name of all to send home, and whether to follow it if it is a link."""
        names = [os.path.normpath(name) for name in declared or ()]
        there = [name for name in names if os.path.exists(f"{self.directory}/{name}")]
        found = [(f"{self.directory}/{name}", f"work/{name}", True) for name in there]
        # If a declared name is wrong, all that the job made goes home, where the name can be mended.
        if declared is None or len(there) < len(names):
            made = [name for name in self._made(everything=declared is not None) if name not in there]
            found += [(f"{self.work}/{name}", f"work/{name}", False) for name in made]
        streams = ((f"{self.work}.{name}", name) for name in ("stdout", "stderr"))
        return found + [
            (path, name, False) for path, name in streams if path in self._beside and os.path.getsize(path)
        ]

    def snapshot(self, number: int) -> list[tuple[str, str, bool]]:
        """Copy the checkpoint's files, so that the program can go on while they travel."""
        folder = self.beside(f"checkpoint{number}")
        wanted = self.checkpoint.get("files")
        if wanted is not None and not all(os.path.exists(f"{self.directory}/{name}") for name in wanted):
            raise OSError(errno.ENOENT, "a file in transfer_checkpoint_files was not made")
        found = self.outputs(self._state() if wanted is None else wanted)
        for path, name, _ in found:
            os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
            (shutil.copytree if os.path.isdir(path) else shutil.copy)(path, f"{folder}/{name}")
        return [(f"{folder}/{name}", name, False) for _, name, _ in found]

    def _state(self) -> list[str]:
        """All that it has made or changed, and every input folder in which it has changed something."""
        made = self._made(everything=True)
        inputs = (name for name in self._given if name not in made and os.path.isdir(f"{self.work}/{name}"))
        touched = [name for name in inputs if files.last_change(f"{self.work}/{name}") >= self.started - 0.02]
        return [] if self.launch["directory"] else made + touched

    def read(self, stream: str, offset: int) -> bytes:
        with contextlib.suppress(OSError), open(f"{self.work}.{stream}", "rb") as file:
            file.seek(offset)
            return file.read(1 << 20)
        return b""

    def clean(self) -> None:
        for path in (self.work, *self._beside):
            try:
                (os.rmdir if path == self.work else os.unlink)(path)
            except FileNotFoundError:
                pass
            except OSError:
                files.remove(path)

    def _make_folder(self) -> None:
        if not self._has_folder:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.work, 0o700)
            self._has_folder = True

    def _argv(self) -> list[str]:
        launch = self.launch
        program = launch["program"]
        if launch["program_is_input"]:
            program = f"{self.work}/{program}"
            os.chmod(program, os.stat(program).st_mode | 0o100)
        elif program.startswith("~/"):
            program = os.path.expanduser(program)
        elif "/" not in program and os.path.isfile(f"{self.directory}/{program}"):
            program = f"{self.directory}/{program}"
        argv = [program, *launch["argv"]]
        if launch["image"]:
            runner = shutil.which("apptainer") or shutil.which("singularity") or "apptainer"
            binds = ["--bind", os.path.dirname(self.work), "--bind", self.directory, "--pwd", self.directory]
            argv = [runner, "exec", *binds, launch["image"], *argv]
        if wrapper := launch.get("wrapper"):
            argv = [os.path.expanduser(wrapper[0]), *wrapper[1:], *argv]
            if "/" in argv[0] and not os.access(argv[0], os.X_OK):
                raise CannotStart("cannot-run", f"the job wrapper {wrapper[0]} is missing or not executable")
        if launch["setup"]:  # `module` and its kin exist only in a login shell
            shell = [shutil.which("bash") or "sh", "-l", "-c", _AFTER_SETUP, "setup"]
            argv = [*shell, launch["setup"], self.beside("setup"), *argv]
        return argv


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "not found" if error.errno == errno.ENOENT else error.strerror
        detail = f"{os.path.basename(error.filename or '')}: {cause}"
        if error.errno == errno.ENOENT and _is_script(error.filename or ""):
            detail = f"{os.path.basename(error.filename)}: the interpreter on its #! line was not found"
        passing = error.errno in (errno.EAGAIN, errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ETXTBSY)
        raise CannotStart("node-fault" if passing else "cannot-run", detail) from None
    except ValueError as error:  # such as a NUL in an argument
        raise CannotStart("cannot-run", str(error)) from None


def _is_script(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return b"\0" not in file.read(80)
    except OSError:
        return False


def _from_home(path: str) -> str:
    return os.path.join(os.path.expanduser("~"), path.removeprefix("~/"))


def _stamp(entry: os.DirEntry[str]) -> Stamp:
    status = entry.stat(follow_symlinks=False)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _group(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None
