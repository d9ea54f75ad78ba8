"""What the SSH tests share: a user who has an SSH configuration, and types at a terminal."""

import contextlib
import os
import pty
import select
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.researcher import GRID, until

transports = pytest.mark.parametrize("transport", ["asyncssh", "ssh"])

ASKS_FOR_CODE = """UsePAM yes
KbdInteractiveAuthentication yes
AuthenticationMethods publickey,keyboard-interactive
"""
ASKS_FOR_PASSWORD = "UsePAM yes\nPasswordAuthentication yes\nPubkeyAuthentication no\n"


def adding(sshd, transport, config=None):
    """The arguments that add this server as the site `north`."""
    options = ["--ssh-config", config or sshd.ssh_config, "--workdir", sshd.workdir, "--transport", transport]
    return ["site", "add", "north", sshd.alias, *options]


def north(grid):
    return grid.site("north")


def await_site(grid, state):
    return until(lambda: (site := north(grid))["State"] == state and site, what=f"north to be {state}")


def keygen(*arguments):
    subprocess.run(["ssh-keygen", "-q", *arguments], check=True, capture_output=True)


def at_terminal(grid, arguments, *answers, code=0):
    """Run `grid` in a pty, typing each (prompt, answer) in turn. Returns all that the terminal showed."""
    if grid.fork_servers:
        grid("daemon", "start")  # the command at the terminal would start it the slow way
    ours, theirs = pty.openpty()
    adopt = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-Ic", adopt, GRID, *map(str, arguments)]
    process = subprocess.Popen(command, stdin=theirs, cwd=grid.folder, env=grid.env | {"COLUMNS": "500"})
    os.close(theirs)
    shown, start, waiting = "", 0, list(answers)
    try:
        with contextlib.suppress(OSError):  # the end of a pty is an error
            while select.select([ours], [], [], 240)[0] and (data := os.read(ours, 4096)):
                shown += data.decode()
                if waiting and waiting[0][0] in shown[start:]:
                    start = len(shown)
                    os.write(ours, f"{waiting.pop(0)[1]}\n".encode())
        assert not waiting, shown
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(90)
        assert process.returncode == code, shown
    finally:
        process.kill()
        os.close(ours)
    return shown


def assert_kept_secret(grid, secret):
    for path in (Path(folder, name) for folder, _, names in os.walk(grid.root) for name in names):
        with contextlib.suppress(FileNotFoundError):  # the manager is still at work
            assert not (path.is_file() and secret.encode() in path.read_bytes()), path
    for process in grid.processes() + ssh_processes(grid):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert secret not in f"{process.cmdline()} {process.environ()}"


def ssh_processes(grid):
    found = []
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):
            if process.name() == "ssh" and str(grid.home) in " ".join(process.cmdline()):
                found.append(process)
    return found
