"""`grid` on a pseudo-terminal, as a person would use it."""

import contextlib
import os
import re
import select
import subprocess
import termios
import time

from tests.patience import slack
from tests.researcher import GRID


class Terminal:
    def __init__(self, grid, *arguments):
        self._master, self._slave = os.openpty()
        self.resize(30, 100)
        self._settings = termios.tcgetattr(self._slave)
        self._seen, self._read = "", 0
        self.process = subprocess.Popen(
            ["setsid", "--ctty", GRID, *map(str, arguments)],
            cwd=grid.folder,
            env=grid.env | {"TERM": "xterm-256color"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    def type(self, text):
        os.write(self._master, text.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def expect(self, pattern, seconds=90):
        """Wait for this text after what was last expected, and return its match."""
        deadline = time.monotonic() + slack(seconds)
        while not (found := re.compile(pattern).search(self._seen, self._read)):
            has_ended = self.process.poll() is not None
            is_hopeless = not self._take() and has_ended
            assert time.monotonic() < deadline and not is_hopeless, f"no {pattern!r} in {self._seen[-3000:]}"
        self._read = found.end()
        return found

    def prompt(self):
        """Returns the job's id."""
        return self.expect(r"(\d+\.\d+)( [\w.-]+:\S+)?[$#] $")[1]

    def ask(self, line):
        """What a shell's line prints, as one line."""
        self.type(f'echo "<""$({line})>"\r')
        return self.expect(r'<(?!")([^\r\n]*)>\r')[1]

    def exit_code(self, seconds=90):
        """Once `grid` has ended, and has left the terminal as it found it."""
        deadline = time.monotonic() + slack(seconds)
        while self._take() or self.process.poll() is None:
            assert time.monotonic() < deadline, self._seen[-3000:]
        assert "Traceback" not in self._seen, self._seen[-3000:]
        assert termios.tcgetattr(self._master) == self._settings
        return self.process.returncode

    def _take(self):
        with contextlib.suppress(OSError):
            if select.select([self._master], [], [], 0.1)[0]:
                self._seen += os.read(self._master, 1 << 16).decode(errors="replace")
                return True
        return False
