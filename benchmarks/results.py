"""`grid results` on a large study whose jobs have really run: `python -m benchmarks.results [SIZE]`."""

import argparse
import os
import time

import psutil

from benchmarks.scale import peak_megabytes
from tests.researcher import Researcher

STUDY = """
    executable = /bin/echo
    transfer_executable = false
    arguments = "'{""loss"": $(alpha), ""steps"": $(Process)}'"
    output = results/$(Process).json
    queue from points.csv
"""


def write_points(grid, numbers):
    grid.write("points.csv", "alpha,beta\n" + "".join(f"{n / 8},set {n % 7}\n" for n in numbers))


def report(grid, manager, *arguments):
    """Run a command, and print its time and lines, and its own and the manager's CPU time and peak memory."""
    start, before = time.perf_counter(), sum(manager.cpu_times()[:2])
    with grid.start(*arguments) as process:
        lines, errors = sum(1 for _ in process.stdout), process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, errors
    seconds, own = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6
    used, theirs = usage.ru_utime + usage.ru_stime, sum(manager.cpu_times()[:2]) - before
    print(f"grid {' '.join(arguments)}: {seconds:.1f} s, {lines:,} lines. {errors.strip()}")
    print(f"  own {used:.1f} s, {own:.0f} MB; manager {theirs:.1f} s, {peak_megabytes(manager):.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", type=int, default=100_000)
    size = parser.parse_args().size
    with Researcher() as grid:
        grid.write("study.sub", STUDY)
        (grid.folder / "results").mkdir()
        write_points(grid, range(size))
        grid("submit", "study.sub", "--wait", timeout=7200)
        grid.stop()
        grid("daemon", "start")
        manager = psutil.Process(grid.manager()["pid"])
        print(f"A manager that has just started has {peak_megabytes(manager):.0f} MB.")
        report(grid, manager, "results", "1", "--csv")
        report(grid, manager, "results", "1", "--from", "stdout", "--csv")
        report(grid, manager, "why", "results/7.json")
        write_points(grid, [*range(size // 2), *range(-100, 0), *range(size // 2, size)])
        report(grid, manager, "submit", "study.sub", "--extend", "1")


if __name__ == "__main__":
    main()
