"""Python tasks on 2 worker processes. Each of ours is a durable job; the peers record nothing."""

import contextlib
import os
import sys
import time

import psutil

from benchmarks import peers
from benchmarks.batch import ROUND_TRIP
from benchmarks.pool import SLOTS, peer
from gridmanager.executor import PoolExecutor
from tests.researcher import Researcher
from tests.testbeds import Cluster, Relay, Slurm

TASKS, TRIPS = 10_000, 300


@contextlib.contextmanager
def rate():
    """10,000 small Python tasks on 2 workers"""
    with (
        Researcher() as grid,
        _executor(grid) as pool,
        peer("dask", grid.root, TASKS) as dask,
        peer("parsl_tasks", grid.root, TASKS) as parsl,
    ):
        yield {"gridmanager": _mapping(pool), "Dask": dask, "Parsl": parsl}


@contextlib.contextmanager
def round_trip():
    """300 Python tasks, each after the last"""
    with Researcher() as grid, _executor(grid) as pool, peer("dask_in_turn", grid.root, TRIPS) as dask:
        yield {"gridmanager": lambda: peers.in_turn(pool.submit, TRIPS), "Dask": dask}


@contextlib.contextmanager
def far():
    """10,000 small Python tasks in a glide-in"""
    with Cluster(Slurm()) as cluster, contextlib.ExitStack() as stack:
        relay = stack.enter_context(Relay(cluster.sshd, delay=ROUND_TRIP / 2))
        grid, here = (stack.enter_context(Researcher()) for _ in range(2))
        grid.add_site("north", cluster, via=relay)
        grid.configure("north", 'relay_address = "127.0.0.1"\ntrusted = true')
        grid("glidein", "start", "north", "--cpus", SLOTS, "--idle", "1h")
        yield {
            "gridmanager, 50 ms away": _mapping(
                stack.enter_context(_executor(grid, software=False, glideins=0))
            ),
            "gridmanager, on this computer": _mapping(stack.enter_context(_executor(here))),
        }


@contextlib.contextmanager
def _executor(grid, **options):
    grid.configure("local", f"max_jobs = {SLOTS}")
    grid("daemon", "start")
    with contextlib.chdir(grid.folder), PoolExecutor(home=grid.home, **options) as pool:
        pool.submit(os.getpid).result()
        yield pool


def _mapping(pool):
    def work():
        assert sum(pool.map(peers.increment(), range(TASKS))) == sum(range(TASKS + 1))

    return work


def main(count=1_000_000):
    """Print the resident memory of this program, the manager and its startd as `map` goes on."""
    with Researcher() as grid, _executor(grid) as pool:
        began, processes = time.monotonic(), [psutil.Process(), *grid.processes()]
        for done, result in enumerate(pool.map(peers.increment(), range(count)), 1):
            assert result == done
            if not done % (count // 10):
                sizes = " ".join(f"{process.memory_info().rss >> 20:4}" for process in processes)
                print(f"{done:9,} tasks {time.monotonic() - began:6.0f} s  MiB: {sizes}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
