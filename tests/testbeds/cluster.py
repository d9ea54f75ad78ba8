"""A batch system behind an SSH server: what a user sees as a site."""

import contextlib
import shlex

from .machine import make_folder, write_file
from .sshd import Sshd


class Cluster:
    """Starts and stops `batch` along with its own `sshd`. With no batch system it is a plain host.

    Sessions reach each batch command through a shim, which counts the call and can inject a fault.
    Further arguments go to `Sshd`.
    """

    def __init__(self, batch=None, *, sshd_config="", environment=None, shell=None, without=()):
        self.batch = batch
        self.dialect = batch.dialect if batch else "fork"
        self.real = batch.real if batch else True
        self.sshd = None
        self._sshd_options = {"config": sshd_config, "shell": shell, "without": without}
        self._environment = environment or {}
        self._running = contextlib.ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with contextlib.ExitStack() as stack:
            environment, enter = self._environment, ()
            if self.batch:
                stack.enter_context(self.batch)
                environment = {**self.batch.environment, **self.batch.marker, **environment}
                enter = self.batch.enter
            self.sshd = stack.enter_context(Sshd(environment=environment, enter=enter, **self._sshd_options))
            self._calls = make_folder(self.sshd.folder / "calls", self.sshd.account)
            for program in self.batch.programs if self.batch else ():
                self.restore(program)
            self._running = stack.pop_all()

    def stop(self):
        self._running.close()

    def calls(self, program):
        """How often sessions have run this command, replaced or not."""
        return len(self.arguments(program))

    def arguments(self, program):
        """The arguments of each call so far, joined by spaces."""
        if program not in self.batch.programs:
            raise KeyError(f"{program} is not a command of {self.dialect}")
        record = self._calls / program
        return record.read_text(errors="replace").split("\0")[:-1] if record.exists() else []

    def replace(self, program, script):
        """Run this `sh` text in place of the command, until `restore` or the end of a `with` block.

        In it, "$real" is the true command and "$@" its arguments.
        """
        lines = [
            "#!/bin/sh",
            f"printf '%s\\0' \"$*\" >>{self._calls / program}",
            f"real={shlex.quote(str(self.batch.programs[program]))}",
            script,
        ]
        write_file(self.sshd.bin / program, "\n".join(lines) + "\n", 0o755)
        undo = contextlib.ExitStack()
        undo.callback(self.restore, program)
        return undo

    def restore(self, program):
        self.replace(program, 'exec "$real" "$@"')
