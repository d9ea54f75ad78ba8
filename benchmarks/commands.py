"""Whole commands, from their start to their end. The manager and the schedd are running already."""

import compileall
import contextlib
import sqlite3

import psutil

from tests.researcher import Researcher
from tests.testbeds import HTCondor
from tests.testbeds.machine import account, make_folder, write_file
from tests.upgrade.releases import installed

WAITING = "executable = /bin/true\narguments = $(Process)\noutput = out.$(Process)\nrequirements = false\n"
"""Jobs that stay idle, so that only the command is measured."""
QUIET_SCHEDD = """
MAX_JOBS_PER_OWNER = 10000000
MAX_JOBS_PER_SUBMISSION = 10000000
SCHEDD_INTERVAL = 300
NEGOTIATOR_INTERVAL = 300
PERIODIC_EXPR_INTERVAL = 0
"""


@contextlib.contextmanager
def _submitters(count):
    with Researcher() as grid, HTCondor(QUIET_SCHEDD, cpus=1) as condor:
        text, folder = f"{WAITING}queue {count}\n", make_folder(condor.folder / "work", account())
        grid.write("job.sub", text)
        write_file(folder / "job.sub", text)
        grid("q")

        def condor_submit(*settings):  # checking that each output can be written is optional, and slow
            condor.run("condor_submit", "-disable", *settings, "job.sub", user=True, cwd=folder, timeout=900)

        yield grid, condor, lambda: grid("submit", "job.sub"), condor_submit


@contextlib.contextmanager
def submit():
    """queue 10000"""
    with _submitters(10_000) as (grid, _, ours, theirs):
        late = "max_materialize=100"  # the schedd then makes the other jobs only as these leave
        yield {"gridmanager": ours, "condor_submit": theirs, "condor_submit, 100 now": lambda: theirs(late)}
        assert grid.client.status()["jobs"]["idle"] % 10_000 == 0


@contextlib.contextmanager
def million(count=1_000_000):
    """queue 1000000

    The peer is the least that storing them can take: a new SQLite table, from Python, in one commit.
    """
    with Researcher() as grid:
        grid.write("job.sub", f"{WAITING}queue {count}\n")
        grid("q")

        def bare():
            with contextlib.closing(sqlite3.connect(path := grid.root / "bare")) as database, database:
                database.execute("CREATE TABLE jobs (id INTEGER PRIMARY KEY, arguments TEXT, output TEXT)")
                rows = ((n, str(n), f"out.{n}") for n in range(count))
                database.executemany("INSERT INTO jobs VALUES (?, ?, ?)", rows)
            return path.unlink

        yield {"gridmanager": lambda: grid("submit", "job.sub"), "Bare SQLite rows": bare}
        assert grid.client.status()["jobs"]["idle"] % count == 0


@contextlib.contextmanager
def listing():
    """Summing up 100,000 idle jobs"""
    with _submitters(100_000) as (grid, condor, ours, theirs):
        ours(), theirs()
        assert (
            "100000" in grid("q").stdout.replace(",", "")
            and "100000" in condor.run("condor_q", user=True).stdout
        )
        yield {"gridmanager": lambda: grid("q"), "condor_q": lambda: condor.run("condor_q", user=True)}
        schedds = [process for process in condor.processes() if process.name() == "condor_schedd"]
        for name, process in (
            ("the manager", psutil.Process(grid.manager()["pid"])),
            ("the schedd", min(schedds, key=psutil.Process.create_time)),
        ):
            print(f"  {name} has {process.memory_info().rss / 1e6:.0f} MB")


@contextlib.contextmanager
def empty():
    """Listing an empty queue"""
    with Researcher() as grid, Researcher() as old:
        (folder := old.root / "release").mkdir()
        with installed("0.1.0", folder, old):
            compileall.compile_dir(folder, quiet=1)
            grid("q"), old("q")
            yield {"gridmanager": lambda: grid("q"), "Release 0.1.0": lambda: old("q")}
