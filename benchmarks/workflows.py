"""Workflows. `python -m benchmarks.workflows [NODES...]` times the loading of large DAGs."""

import contextlib
import itertools
import statistics
import sys
import time

import psutil

from tests.researcher import Researcher
from tests.testbeds.dagman import DagMan

NODE = "executable = /bin/true\ntransfer_executable = false\nqueue\n"
LENGTH, WIDTH, ROUNDS = 20, 100, 3


@contextlib.contextmanager
def chain():
    """A chain of 20 nodes in the local pool"""
    text = "".join(f"JOB n{n} node.sub\n" for n in range(LENGTH))
    text += "".join(f"PARENT n{n - 1} CHILD n{n}\n" for n in range(1, LENGTH))
    with Researcher() as grid, DagMan() as dagman:
        grid.write("node.sub", NODE)
        grid.write("chain.dag", text)
        folders = (dagman.workspace(str(round)) for round in itertools.count())

        def ours():
            grid("dag", "submit", "chain.dag", "--wait")

        def theirs(universe):
            folder = next(folders)
            (folder / "node.sub").write_text(f"universe = {universe}\n{NODE}")
            (folder / "chain.dag").write_text(text)
            dagman.submit(folder, "chain.dag")
            assert dagman.wait(folder, "chain.dag") == 0

        ours()  # the manager and its pool are up, as HTCondor's are
        yield {
            "gridmanager": ours,
            "DAGMan": lambda: theirs("vanilla"),
            "DAGMan, local universe": lambda: theirs("local"),
        }


def layers(count):
    """Layers of 100 nodes below one root. Each node has variables, retries and two parents."""
    yield 'JOB root node.sub\nVARS root hold="true"\nRETRY ALL_NODES 2\n'
    for n in range(count - 1):
        above = n - n % WIDTH - WIDTH
        parents = "root" if above < 0 else f"n{n - WIDTH} n{above + (n + 1) % WIDTH}"
        yield f'JOB n{n} node.sub\nVARS n{n} item="input.{n}"\nPARENT {parents} CHILD n{n}\n'


def load(count):
    """From the submit until it is acknowledged: read, checked and committed. The root stays on hold."""
    with Researcher() as grid:
        grid.write("node.sub", NODE)
        grid.write("large.dag", "".join(layers(count)))
        grid.write("small.dag", "JOB only node.sub NOOP")
        grid("dag", "submit", "small.dag", "--wait")  # which imports the engine
        manager = psutil.Process(grid.manager()["pid"])
        memory, cpu, start = manager.memory_info().rss, sum(manager.cpu_times()[:2]), time.perf_counter()
        dag = grid.client.dags.submit("large.dag", directory=grid.folder)
        seconds, cpu = time.perf_counter() - start, sum(manager.cpu_times()[:2]) - cpu
        memory = manager.memory_info().rss - memory
        grid.kill_manager()
        start = time.perf_counter()
        assert sum(grid.client.dags.status(dag["id"])["counts"].values()) == count
        return seconds, cpu, memory, time.perf_counter() - start


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (10_000, 100_000)):
        rounds = [load(count) for _ in range(ROUNDS)]
        seconds, cpu, memory, restart = map(statistics.median, zip(*rounds, strict=True))
        cost = f"{seconds:.2f} s ({cpu:.2f} s of CPU) and {memory / 1e6:.0f} MB"
        print(f"{count:,} nodes load in {cost}; a restart of the manager takes {restart:.2f} s")
