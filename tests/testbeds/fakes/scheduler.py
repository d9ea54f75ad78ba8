"""What the fakes share: a list of tasks, which start as cores come free and are signalled to end."""

import contextlib
import getpass
import os
import signal
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path


class Refused(Exception):
    """Ends a command with a message and an exit status."""


@dataclass
class Call:
    """One run of a command, and its reply."""

    arguments: list
    cwd: str
    environment: dict
    stdin: str
    stdout: str = ""
    stderr: str = ""
    status: int = 0

    def print(self, *lines):
        self.stdout += "".join(f"{line}\n" for line in lines)

    def fail(self, message, status):
        self.stderr += f"{message}\n"
        self.status = status

    def parse(self, flags, valued):
        """Return the values of each option, and the operands. Unknown options are refused."""
        options, words = {}, list(self.arguments)
        while words and words[0].startswith("-"):
            option = words.pop(0)
            if option in flags.split():
                options[option] = []
            elif option in valued.split() and words:
                options.setdefault(option, []).append(words.pop(0))
            else:
                raise Refused(f"invalid option -- '{option[1:]}'", 2)
        return options, words


@dataclass
class Job:
    name: str
    queue: str
    script: str
    cores: int
    seconds: float | None
    output: str
    held: bool
    rerunnable: bool
    call: Call
    number: int = 0
    tasks: list = field(default_factory=list)


@dataclass
class Task:
    job: Job = field(repr=False)
    index: int | None
    """None outside an array."""
    state: str = "pending"
    cause: str | None = None
    """Why the scheduler ends it: "time", "cancel" or "requeue"."""
    process: subprocess.Popen | None = None
    since: float = 0
    signals: list = field(default_factory=list)
    spool: Path | None = None

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Scheduler:
    """A subclass has a method for each of its `commands`, and says how a task starts and ends."""

    commands = ()
    queues = ()
    host = "node1"

    def __init__(self, folder, cpus, max_jobs, max_array, history, minute):
        self.folder, self.max_array = folder, max_array
        self.cpus, self.max_jobs, self.history, self.minute = cpus, max_jobs, history, minute
        self.user = getpass.getuser()
        self.jobs = {}
        self.last_number = 100

    @property
    def down(self):
        return (self.folder / "down").exists()

    def is_closed(self, queue):
        return (self.folder / f"{queue}.closed").exists()

    def answer(self, command, call):
        try:
            if self.down:
                self.refuse_while_down(command, call)
            getattr(self, command)(call)
        except Refused as refusal:
            call.fail(*refusal.args)

    def refuse_while_down(self, command, call):
        raise NotImplementedError

    def launch(self, task):
        """The working directory and the environment of a task."""
        raise NotImplementedError

    def signals(self, cause):
        """The signals that end a task, each with its delay in seconds."""
        raise NotImplementedError

    def deliver(self, task, output):
        """Put the output of an ended task where its job asked."""
        raise NotImplementedError

    def tasks(self, *states):
        return [task for job in self.jobs.values() for task in job.tasks if task.state in states]

    def busy_cores(self):
        return sum(task.job.cores for task in self.tasks("running"))

    def has_room(self, count):
        return self.max_jobs is None or len(self.tasks("pending", "running")) + count <= self.max_jobs

    def add(self, job, indices):
        job.number = self.last_number = self.last_number + 1
        job.tasks = [Task(job, index) for index in indices]
        self.jobs[job.number] = job

    def find(self, number, index):
        """The tasks that an id names."""
        job = self.jobs.get(int(number))
        return [task for task in job.tasks if not index or task.index == int(index)] if job else []

    def end(self, task, cause):
        if task.state == "pending" and cause != "requeue":
            task.state, task.cause, task.since = "ended", cause, time.monotonic()
        elif task.state == "running" and task.cause in (None, "requeue"):
            task.cause = cause
            task.signals = [(time.monotonic() + delay, number) for delay, number in self.signals(cause)]

    def tick(self):
        now = time.monotonic()
        for task in self.tasks("running"):
            self._watch(task, now)
        free = 0 if self.down else self.cpus - self.busy_cores()
        for task in self.tasks("pending"):
            if not task.job.held and task.job.cores <= free:
                free -= task.job.cores
                self._start(task)
        for job in list(self.jobs.values()):
            if all(task.state == "ended" and now - task.since >= self.history for task in job.tasks):
                del self.jobs[job.number]

    def _start(self, task):
        script = self.folder / f"{task.job.number}.script"
        if not script.exists():
            script.write_text(task.job.script)
        cwd, environment = self.launch(task)
        marker = {name: value for name, value in os.environ.items() if name.startswith("GRID_TEST_")}
        task.spool = self.folder / f"{task.job.number}.{task.index}.output"
        with task.spool.open("w") as output:
            task.process = subprocess.Popen(
                ["/bin/sh", script],
                cwd=cwd if os.path.isdir(cwd) else "/tmp",
                env={**environment, **marker},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        task.state, task.since = "running", time.monotonic()

    def _watch(self, task, now):
        if task.process.poll() is None:
            if task.job.seconds and now - task.since > task.job.seconds:
                self.end(task, "time")
            while task.signals and task.signals[0][0] <= now:
                task.signal(task.signals.pop(0)[1])
            return
        task.signal(signal.SIGKILL)
        task.signals = []
        if task.cause == "requeue":
            task.state, task.cause = "pending", None
            return
        # Both systems give up on output that they cannot deliver, and mail the user.
        with contextlib.suppress(OSError):
            self.deliver(task, task.spool.read_text(errors="replace"))
        task.spool.unlink()
        task.state, task.since = "ended", now
