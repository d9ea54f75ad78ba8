"""Work that is handed to real Slurm at once. `python -m benchmarks.offline` counts calls while it waits."""

import contextlib
import itertools
import time
from collections import Counter

from tests.researcher import Researcher, until
from tests.testbeds import Cluster, Slurm
from tests.testbeds.machine import account, make_folder, write_file

SLURMS_OWN_PACE = "SchedulerParameters=batch_sched_delay=3"
"""Slurm's default, in place of the testbed's eager scheduler."""
LINKS, JOB_SECONDS = 4, 2
CORES, WAVES = {"north": 6, "south": 2}, 6
WINDOWS = (20, 40)
AWAY_SECONDS = 15


class _Round:
    """A folder at the site, and a program that waits there for `go` and notes when it starts and ends."""

    _numbers = itertools.count()

    def __init__(self, cluster):
        self.folder = make_folder(cluster.sshd.workdir / f"round{next(self._numbers)}", account())
        self._notes = write_file(self.folder / "times", "", 0o666)
        note = f"date +%s.%N >>{self._notes}"
        self.text = f"until [ -e {self.folder}/go ]; do sleep 0.05; done\n{note}; sleep {JOB_SECONDS}; {note}"
        self.program = write_file(self.folder / "job.sh", f"#!/bin/sh\n{self.text}\n", 0o755)

    def go(self):
        write_file(self.folder / "go", "")

    def times(self):
        return list(map(float, self._notes.read_text().split()))

    def span(self, jobs):
        """Wait for so many jobs, and return the seconds from the first start to the last end."""
        while len(times := self.times()) < 2 * jobs:
            assert time.time() < self._notes.stat().st_mtime + 120, "the jobs have stopped"
            time.sleep(0.05)
        return max(times) - min(times)


def _sbatch(cluster, round, *options):
    command = ("sbatch", "--parsable", *options, round.program)
    return cluster.batch.run(*command, user=True, cwd=round.folder).stdout.strip()


@contextlib.contextmanager
def chain():
    """A chain of four 2 s jobs on Slurm, with no manager"""
    with Cluster(Slurm(SLURMS_OWN_PACE)) as cluster, Researcher() as grid:
        grid.add_site("north", cluster)

        def link(submit):
            options = []
            for _ in range(LINKS):
                options = [f"--dependency=afterok:{submit(*options)}"]

        def ours():
            round = _Round(cluster)
            grid.write("job.sh", round.program.read_text())
            link(lambda *options: grid("sbatch", "--parsable", *options, "job.sh").stdout.strip())
            grid("wait", "--safe")
            grid.kill_manager()
            until(lambda: not grid.processes(), what="the helper to end")
            round.go()
            seconds = round.span(LINKS)
            grid("wait")
            assert len(round.times()) == 2 * LINKS
            return seconds

        def by_hand():
            round = _Round(cluster)
            link(lambda *options: _sbatch(cluster, round, *options))
            until(lambda: cluster.batch.run("squeue", "-h", "-t", "running").stdout)
            round.go()
            return round.span(LINKS)

        yield {"gridmanager": ours, "sbatch --dependency": by_hand}


@contextlib.contextmanager
def two_sites():
    """48 jobs of 2 s on sites of 6 and 2 cores"""
    count = WAVES * sum(CORES.values())
    with contextlib.ExitStack() as stack:
        clusters = {name: stack.enter_context(Cluster(Slurm(cpus=cpus))) for name, cpus in CORES.items()}
        grid = stack.enter_context(Researcher())
        for name, cluster in clusters.items():
            grid.add_site(name, cluster)
            grid("run", "--site", name, "true")  # the site is connected before the clock starts

        def ours():
            (round := _Round(clusters["north"])).go()
            id = grid.submit(round.text, "", "--wait", count=count)
            assert len(round.times()) == 2 * count
            return lambda: print("  our split:", dict(Counter(job["AssignedSite"] for job in grid.jobs(id))))

        def by_hand():
            (round := _Round(clusters["north"])).go()
            for name, cluster in clusters.items():
                _sbatch(cluster, round, f"--array=1-{WAVES * CORES[name]}")
            round.span(count)

        yield {"gridmanager": ours, "the ideal split, by hand": by_hand}


def count_calls():
    """Of all Slurm's commands, from the login node or a job, while no job starts or ends."""
    with Cluster(Slurm(cpus=2)) as cluster, Researcher() as grid:
        grid.add_site("north", cluster)
        grid.configure("north", "max_idle = 10")
        grid.submit("sleep 1000", count=200)
        grid("wait", "--safe")
        until(lambda: sum(job["GridState"] == "running" for job in grid.jobs()) == 2)
        pending = len(cluster.batch.run("squeue", "-h", "-r", "-t", "pending").stdout.splitlines())
        print(f"2 jobs run, {pending} are pending, and {198 - pending} are in the backlog", flush=True)

        def watch(when, seconds):
            before = {name: cluster.calls(name) for name in cluster.batch.programs}
            time.sleep(seconds)
            calls = {name: more for name, old in before.items() if (more := cluster.calls(name) - old)}
            print(f"  {when:24} {sum(calls.values()) / seconds * 60:5.1f} calls a minute {calls}", flush=True)

        for start, seconds in zip(itertools.accumulate(WINDOWS, initial=0), WINDOWS, strict=False):
            watch(f"from {start} to {start + seconds} s", seconds)
        grid.kill_manager()
        until(lambda: not grid.processes(), what="the helper to end")
        watch(f"{AWAY_SECONDS} s with no manager", AWAY_SECONDS)


if __name__ == "__main__":
    count_calls()
