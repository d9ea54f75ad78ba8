"""`GridCluster`, with real Dask on real Slurm."""

import subprocess
import sys

import pytest

from tests.e2e.pool_user import Site
from tests.e2e.tool_user import equipped_site, example, installed, run
from tests.researcher import until

pytestmark = pytest.mark.testbed

ANSWER = sum(n * (999_999 - n) for n in range(1_000_000))
THEN = """
    import os, psutil
    first, second = client.nthreads()
    made = client.submit(os.urandom, 2 << 20, workers=first)
    assert client.submit(lambda data: data[-9:], made, workers=second).result() == made.result()[-9:]
    assert all(client.run(os.getenv, "SLURM_JOB_ID").values()) and first.startswith("tls://")

    def listening():
        return {one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"}

    assert [listening(), *client.run(listening).values()] == [{"127.0.0.1"}] * 3
"""
START = """
import os, time
import dask.array
from distributed import Client
from gridmanager.client import Client as Grid
from gridmanager.dask import GridCluster
from gridmanager.executor import TaskLost

def until(condition):
    while not condition():
        time.sleep(0.2)

def total():
    return dask.array.arange(1000, chunks=100).sum().compute()
"""


def is_idle(grid):
    return not list(grid.client.jobs())


def test_the_guides_sum_gives_its_local_answer(grid, slurm):
    equipped_site(grid, slurm)
    program = example("dask").replace('"1GiB"', '"400MiB", software=False') + THEN
    done = run(grid, grid.write("sum.py", program))
    assert done.stdout == f"{ANSWER}\n"
    until(lambda: is_idle(grid))
    assert len(grid.jobs()) == 2 and not any("PRIVATE KEY" in str(ad) for ad in grid.jobs())
    assert [path.name for path in grid.folder.iterdir()] == ["sum.py"]
    grid("glidein", "stop")


LIFE = """
with GridCluster(2, memory="400MiB", software=False) as cluster, Client(cluster) as client:
    client.wait_for_workers(2)
    kept = [client.scatter(n, workers=[address]) for n, address in enumerate(client.nthreads())]
    cluster.scale(1)
    until(lambda: len(cluster.workers) == 1)
    assert client.gather(kept) == [0, 1]
    del kept

    def replaced(by):
        (before,) = client.nthreads()
        by()
        until(lambda: set(client.nthreads()) - {before})
        assert total() == 499500

    replaced(lambda: os.kill(*client.run(os.getpid).values(), 9))
    replaced(lambda: os.kill(Grid().status()["pid"], 9))
    replaced(lambda: Grid().stop_glideins())

    cluster.adapt(maximum=2, interval="200ms")
    until(lambda: not cluster.workers and not list(Grid().jobs()))
    assert total() == 499500

long = ["batch_runtime=1h"]
with GridCluster(1, memory="400MiB", software=False, commands=long) as cluster, Client(cluster):
    assert total() == 499500
    (ad,) = Grid().jobs([cluster.workers[0].job])
    assert "GridJobId" in ad

with GridCluster(1, memory="400MiB", software=False, worker_options={"nonsense": 1}) as cluster:
    try:
        cluster.wait_for_workers(1)
    except TaskLost as error:
        print(error)
"""


@pytest.mark.soak
def test_workers_come_and_go(grid, slurm):
    equipped_site(grid, slurm)
    assert "nonsense" in run(grid, grid.write("life.py", START + LIFE)).stdout
    until(lambda: is_idle(grid))
    grid("glidein", "stop")


@pytest.mark.soak
def test_workers_leave_when_the_program_is_killed(grid, slurm):
    equipped_site(grid, slurm)
    program = 'cluster = GridCluster(1, memory="400MiB", software=False)\ncluster.wait_for_workers(1)\n'
    script = grid.write("killed.py", f"{START}{program}os.kill(os.getpid(), 9)")
    assert subprocess.run([sys.executable, script], env=grid.env, cwd=grid.folder).returncode == -9
    until(lambda: is_idle(grid))
    grid("glidein", "stop")


@pytest.mark.soak
def test_the_guides_example_at_a_site_that_has_nothing(grid, offline_slurm, tmp_path):
    python = installed(tmp_path, "numpy", extra="dask")
    Site(grid, "north", offline_slurm, "trusted = true")
    assert run(grid, grid.write("sum.py", example("dask")), python=python).stdout == f"{ANSWER}\n"
