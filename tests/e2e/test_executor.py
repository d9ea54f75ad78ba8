"""`PoolExecutor`, on this computer and in glide-ins on real Slurm."""

import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path

import pytest

from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.executor import PoolExecutor, TaskLost
from tests.e2e.pool_user import Site
from tests.researcher import until

KNAPSACK = Path(__file__).parents[2] / "examples/branch-and-bound/knapsack.py"


def test_tasks_on_this_computer(grid):
    grid("daemon", "start")
    client = Client(grid.home)
    with PoolExecutor(home=grid.home) as pool:
        assert list(pool.map(lambda n: n * n, range(5))) == [0, 1, 4, 9, 16]
        with pytest.raises(ZeroDivisionError) as raised:
            pool.submit(lambda: 1 / 0).result(60)
        assert "<lambda>" in str(raised.value.__cause__)
        with pytest.raises(TaskLost, match="exit code 3"):
            pool.submit(os._exit, 3).result(60)
        with pytest.raises(TypeError, match="pickle"):
            pool.submit(lambda: (n for n in ())).result(60)

        endless = pool.submit(time.sleep, 3600)
        until(lambda: list(client.jobs(constraint="JobStatus == 2")))
        assert endless.cancel() and wait([endless], timeout=60).done
        until(lambda: not list(client.jobs()))

        # Each result brings more tasks, and the manager dies among them.
        seen, running = [], {pool.submit(int, 1)}
        while running:
            finished, running = wait(running, 90, FIRST_COMPLETED)
            assert finished
            for n in (future.result() for future in finished):
                seen.append(n)
                running |= {pool.submit(int, child) for child in (2 * n, 2 * n + 1) if child < 8}
                if n == 2:
                    grid.kill_manager()
        assert sorted(seen) == [1, 2, 3, 4, 5, 6, 7]
    assert not list((grid.home / "spool").glob("tasks-*"))
    with pytest.raises(RuntimeError, match="shutdown"):
        pool.submit(int)


def test_branch_and_bound_agrees_with_dynamic_programming(grid):
    items, capacity = runpy.run_path(str(KNAPSACK))["problem"](50)
    best = [0] * (capacity + 1)
    for value, weight in items:
        best[weight:] = [
            max(without, rest + value) for without, rest in zip(best[weight:], best, strict=False)
        ]
    done = subprocess.run(
        [sys.executable, KNAPSACK], env=grid.env, capture_output=True, text=True, timeout=200
    )
    assert done.stdout.startswith(f"The best value is {best[-1]}, found by"), done.stderr
    assert int(done.stdout.split()[-2]) > 1


def test_tasks_go_only_to_trusted_glideins_and_outlive_them(grid, make_cluster, python39):
    cluster = make_cluster("slurm")
    north = Site(grid, "north", cluster)
    with pytest.raises(UserError, match="none of your sites is trusted"):
        PoolExecutor(home=grid.home)
    Site(grid, "old", cluster, f'trusted = true\npython = "{python39}"')
    with pytest.raises(UserError, match="north is not trusted"):
        PoolExecutor(home=grid.home, site="north")
    with pytest.raises(UserError, match=r"old has 3\.9"):
        PoolExecutor(home=grid.home)

    south = Site(grid, "south", cluster, "trusted = true")
    north.start("--cpus", 1)
    starts, gate = south.notes / "starts", south.notes / "go"

    def task():
        with starts.open("a") as file:
            print(os.environ["SLURM_JOB_ID"], file=file)
        while not gate.exists():
            time.sleep(0.1)
        return os.environ["SLURM_JOB_ID"]

    with PoolExecutor(home=grid.home) as pool:
        future = pool.submit(task)
        south.start("--cpus", 1)
        (lost,) = until(lambda: south.marks("starts"))
        (spare,) = south.start("--cpus", 1)
        cluster.batch.run("scancel", lost)
        until(lambda: len(south.marks("starts")) == 2)
        south.open("go")
        assert future.result(60) == south.glideins()[spare]["batch_id"] != lost
