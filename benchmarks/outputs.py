"""Outputs that come home from a plain host over SSH. We are timed for a whole job.

They are written at the site beforehand, and the job only moves them into its sandbox, so no time that both
would spend hides a difference. Each round has new content, and what arrives is checked off the clock.
"""

import contextlib
import itertools
import os
import subprocess

from benchmarks.staging import FILES, SIZE, plain_host
from tests.researcher import GRID, until

MANY_FILES = 50_000
LOG_SIZE = 500 * 10**6


def large_file():
    """A job with one output of 1 GB"""
    return _fetching("scp", "scp {options} {host}:{source}/{name} .", lambda path: _write(path, SIZE))


def small_files():
    """A job with 10,000 outputs of 1 kB"""
    return _fetching_folder(FILES)


def many_files():
    """A job with 50,000 outputs of 1 kB"""
    return _fetching_folder(MANY_FILES)


@contextlib.contextmanager
def logs():
    """Printing 500 MB of a job's stdout"""
    with plain_host() as (grid, sshd, options):
        _write(log := sshd.workdir / "log", LOG_SIZE)
        expected = _shell(grid, f"cksum <{log}")
        ended = grid.submit(f"cat {log}", "", "--site", "north", "--wait")
        running = grid.submit(f"cat {log}; sleep 3600", "", "--site", "north")
        until(lambda: grid.client.output(str(running), "stdout", LOG_SIZE - 1)["data"])

        def printing(command):
            def contender():
                assert _shell(grid, f"{command} | cksum") == expected

            return contender

        yield {
            "gridmanager": printing(f"{GRID} logs {ended}"),
            "gridmanager, at the site": printing(f"{GRID} logs {running}"),
            "ssh cat": printing(f"ssh {options} {sshd.alias} cat {log}"),
        }
        grid("rm", running)


def _fetching_folder(count):
    def write(folder):
        for number in range(count):
            if number % 100 == 0:
                (inner := folder / str(number // 100)).mkdir(parents=True)
            (inner / str(number)).write_text(os.urandom(500).hex())

    return _fetching("ssh tar", "ssh {options} {host} tar -cf - -C {source} {name} | tar -xf -", write)


@contextlib.contextmanager
def _fetching(peer, command, write):
    with plain_host() as (grid, sshd, options):
        source, names, ready = sshd.workdir, (f"data{n}" for n in itertools.count()), {}
        grid.write("job.sh", f'#!/bin/sh\nexec mv {source}/"$1" .\n', 0o755)
        grid.write(
            "job.sub", "executable = job.sh\narguments = $(out)\ntransfer_output_files = $(out)\nqueue\n"
        )

        def prepare():
            write(source / (name := next(names)))
            _shell(grid, f"chown -R --reference={source} {source / name}")
            ready.update(name=name, sum=_checksum(grid, source / name))

        def check():
            path = grid.folder / ready["name"]
            assert _checksum(grid, path) == ready["sum"]
            if path.is_file():  # deleting many files would slow the next round's, on ext4
                path.unlink()
                (source / path.name).unlink(missing_ok=True)
                grid("site", "clean", "north")
            prepare()

        def ours():
            grid("submit", "job.sub", f"out={ready['name']}", "--site", "north", "--wait")
            return check

        def theirs():
            _shell(grid, command.format(options=options, host=sshd.alias, source=source, name=ready["name"]))
            return check

        prepare()
        yield {"gridmanager": ours, peer: theirs}


def _write(path, size):
    with path.open("wb") as file:
        text = os.urandom(500_000).hex("\n", 40).encode()[: 10**6 - 10]
        file.writelines(b"%9d\n%b" % (number, text) for number in range(size // 10**6))


def _checksum(grid, path):
    return _shell(grid, f"cd {path.parent} && find {path.name} -type f -exec cksum {{}} + | sort | cksum")


def _shell(grid, command):
    return subprocess.check_output(command, shell=True, cwd=grid.folder, env=grid.env)
