"""Fakes of the batch systems that cannot be installed, written from their manuals. They really run jobs."""

import json
import shutil
from pathlib import Path

from ..batch import Batch
from ..machine import as_user, find_program, make_folder, wait_until, write_file
from . import lsf, pbs


class Fake(Batch):
    """One host with `cpus` cores, and the queues `queue` and `long`.

    `max_jobs` limits the unfinished jobs, and `max_array` the tasks of an array. An ended job stays listed
    for `history` seconds. `minute` is the length in seconds of a minute of time limit, so that a test need
    not wait for a real one.
    """

    real = False

    def __init__(self, scheduler, *, cpus=16, max_jobs=None, max_array=1000, history=300, minute=60):
        # The test account may be unable to read this checkout or the Python that runs it.
        self._python = find_program("/usr/bin/python3", "The system's Python")
        super().__init__()
        self.queue = scheduler.queues[0]
        self.kind = scheduler.__name__
        self._state = make_folder(self.folder / "state", self.account)
        self._arguments = [
            f"fakes.{scheduler.__module__.rpartition('.')[2]}:{scheduler.__name__}",
            json.dumps([cpus, max_jobs, max_array, history, minute]),
        ]
        package = make_folder(self.folder / "fakes")
        for source in Path(__file__).parent.glob("[a-z]*.py"):
            shutil.copy(source, package)
            (package / source.name).chmod(0o644)
        client = (
            f'#!/bin/sh\nexec {self._python} -IS {package}/client.py {self._state}/socket "${{0##*/}}" "$@"\n'
        )
        commands = make_folder(self.folder / "bin")
        self.programs = {name: str(write_file(commands / name, client, 0o755)) for name in scheduler.commands}

    def start(self):
        command = [self._python, "-B", "-m", "fakes.server", self._state, *self._arguments]
        self.spawn("server", command, **as_user(self.account))
        wait_until((self._state / "ready").exists, "the fake scheduler")

    def kill_controller(self):
        (self._state / "down").touch()

    def start_controller(self):
        (self._state / "down").unlink(missing_ok=True)

    def close_queue(self, name):
        (self._state / f"{name}.closed").touch()

    def open_queue(self, name):
        (self._state / f"{name}.closed").unlink()


class FakePbs(Fake):
    """`flavour` is "pro" (also OpenPBS) or "torque"."""

    dialect = "pbs"

    def __init__(self, flavour="pro", **options):
        super().__init__({"pro": pbs.Professional, "torque": pbs.Torque}[flavour], **options)


class FakeLsf(Fake):
    dialect = "lsf"

    def __init__(self, **options):
        super().__init__(lsf.Lsf, **options)
