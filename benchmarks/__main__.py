"""Runs gridmanager and its peers in turn on this machine: `python -m benchmarks [NAME...]`."""

import argparse
import json
import os
import platform
import random
import statistics
import time
from pathlib import Path

import psutil

from benchmarks import batch, commands, offline, outputs, pool, project, software, staging, tasks, workflows

BENCHMARKS = {
    "one-job": batch.one_job,
    "project": project.launch,
    "array": batch.array,
    "tiny-jobs": batch.tiny_jobs,
    "tiny-jobs-cost": batch.tiny_jobs_cost,
    "array-script": batch.array_script,
    "short-jobs": pool.short_jobs,
    "short-jobs-files": pool.short_jobs_with_files,
    "glidein": pool.glidein,
    "tasks": tasks.rate,
    "task-trip": tasks.round_trip,
    "tasks-far": tasks.far,
    "submit": commands.submit,
    "million": commands.million,
    "listing": commands.listing,
    "empty": commands.empty,
    "chain": workflows.chain,
    "offline-chain": offline.chain,
    "two-sites": offline.two_sites,
    "large-file": staging.large_file,
    "small-files": staging.small_files,
    "edit": staging.edited_project,
    "large-output": outputs.large_file,
    "small-outputs": outputs.small_files,
    "many-outputs": outputs.many_files,
    "logs": outputs.logs,
    "software-start": software.start,
    "software-build": software.first_build,
}
"""Each is a context that gives its contenders, ours first. They all do the same work when called.

One may return a function, which tidies up off the clock, or else the seconds that count.
"""
ROUNDS = {
    "one-job": 31,
    "project": 11,
    "empty": 21,
    "software-start": 7,
    "software-build": 2,
    "offline-chain": 2,
    "two-sites": 3,
    "tiny-jobs-cost": 1,
    "large-output": 3,
    "many-outputs": 3,
    "logs": 3,
    "array-script": 1,
    "million": 3,
}
"""Others get five. Those with more are brief, or hang on where in Slurm's tick they start."""
FIRST_ROUNDS = 3
"""In these, a contender has three times the patience."""


def title(name):
    return BENCHMARKS[name].__doc__.splitlines()[0]


def settle():
    """Let the last contender tidy up, and its writes reach the disk, on nobody's clock."""
    for _ in range(20):
        os.sync()
        if psutil.cpu_percent(0.3) < 25:
            break
    time.sleep(random.random())  # schedulers tick once a second; start at any phase


def measure(contenders, rounds, patience):
    seconds = {name: [] for name in contenders}
    for number in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            if sum(seconds[name]) < patience * (3 if number < FIRST_ROUNDS else 1):
                settle()
                start = time.perf_counter()
                result = contenders[name]()
                seconds[name].append(result if isinstance(result, float) else time.perf_counter() - start)
                if callable(result):
                    result()
    return seconds


def report(seconds):
    ours = statistics.median(next(iter(seconds.values())))
    for contender, times in seconds.items():
        median = statistics.median(times)
        line = (
            f"  {contender:24} {median:8.3f} s  ({min(times):.3f} to {max(times):.3f}, {len(times)} rounds)"
        )
        print(line + f"   ours is {median / ours:.2f} times as fast" * (median != ours), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--patience", type=float, default=20, help="seconds after which a contender rests")
    parser.add_argument("--save", type=Path, help="a JSON file to add the times to, for benchmarks.plot")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"Python {platform.python_version()}, {machine}")
    for name in options.names or BENCHMARKS:
        print("\n" + title(name), flush=True)
        with BENCHMARKS[name]() as contenders:
            report(seconds := measure(contenders, options.rounds or ROUNDS.get(name, 5), options.patience))
        if options.save:
            saved = json.loads(options.save.read_text()) if options.save.exists() else {}
            options.save.write_text(json.dumps(saved | {name: seconds}))


if __name__ == "__main__":
    main()
