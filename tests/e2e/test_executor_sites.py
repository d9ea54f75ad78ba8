"""`PoolExecutor` on real Slurm."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gridmanager.errors import UserError
from gridmanager.executor import PoolExecutor, TaskLost
from tests.e2e.pool_user import Site
from tests.researcher import until


@pytest.fixture(autouse=True)
def _in_the_folder(grid, monkeypatch):
    monkeypatch.chdir(grid.folder)


def test_tasks_go_only_to_trusted_glideins_and_outlive_them(grid, make_cluster, python39):
    cluster = make_cluster("slurm")
    north = Site(grid, "north", cluster)
    with pytest.raises(UserError, match="none of your sites is trusted; `grid site trust north`"):
        PoolExecutor(home=grid.home)
    Site(grid, "old", cluster, f'trusted = true\npython = "{python39}"')
    with pytest.raises(UserError, match="north is not trusted"):
        PoolExecutor(home=grid.home, site="north")
    with pytest.raises(UserError, match=r"old has 3\.9"):
        PoolExecutor(home=grid.home, software=False)

    south = Site(grid, "south", cluster)
    grid("site", "trust", "south")
    grid("site", "trust", "old", "--off")
    north.start("--cpus", 1)
    starts, gate = south.notes / "starts", south.notes / "go"

    def task():
        with starts.open("a") as file:
            print(os.environ["SLURM_JOB_ID"], file=file)
        while not gate.exists():
            time.sleep(0.1)
        return os.environ["SLURM_JOB_ID"]

    with PoolExecutor(home=grid.home, software=False) as pool:
        future = pool.submit(task)
        (lost,) = until(lambda: south.marks("starts"))
        cluster.batch.run("scancel", lost)
        until(lambda: len(south.marks("starts")) == 2)
        south.open("go")
        assert [future.result(60)] == [one["batch_id"] for one in south.glideins().values()] != [lost]


def test_large_values_cross_the_link_once(grid, slurm, make_relay):
    relay, size = make_relay(slurm.sshd), 3 << 20
    Site(grid, "north", slurm, "trusted = true", via=relay)
    with PoolExecutor(home=grid.home, software=False, glideins=1) as pool:
        pool.submit(int).result(90)
        before, data = relay.sent, os.urandom(size)
        assert list(pool.map(len, [data] * 4)) == [size] * 4
        made = pool.submit(os.urandom, size)
        assert pool.submit(lambda data: data[-9:], made).result(60) == made.result()[-9:]
        assert size < relay.sent - before < 1.5 * size
    grid("glidein", "stop")


def test_long_tasks_are_batch_jobs_and_a_spent_budget_is_an_error(grid, slurm):
    north = Site(grid, "north", slurm, "trusted = true")
    with PoolExecutor("batch_runtime=1h", home=grid.home, software=False) as pool:
        made, failed = pool.submit(bytes, 100_000), pool.submit(int, "x")
        assert pool.submit(len, made).result(90) == 100_000 and isinstance(failed.exception(90), ValueError)
        assert "GridJobId" in grid.job(made.job) and not north.glideins()
    with (
        PoolExecutor(home=grid.home, software=False, core_hours=0) as pool,
        pytest.raises(TaskLost, match="spent"),
    ):
        pool.submit(int).result(90)


def test_a_python_that_is_not_there_is_an_error(grid, slurm):
    Site(grid, "north", slurm, 'trusted = true\npython = "/no/python"')
    with pytest.raises(UserError, match="north has no Python at /no/python"):
        PoolExecutor(home=grid.home, software=False)


@pytest.mark.soak
def test_glideins_that_keep_failing_are_an_error(grid, slurm):
    python = (north := Site(grid, "north", slurm, "trusted = true")).notes / "python"
    python.write_text(
        '#!/bin/sh\n[ -z "$SLURM_JOB_ID" ] && exec python3 "$@"\necho not on nodes >&2; exit 1\n'
    )
    python.chmod(0o755)
    grid.configure(north.name, f'python = "{python}"')
    with (
        PoolExecutor(home=grid.home, software=False) as pool,
        pytest.raises(TaskLost, match=r"keep failing at north.*not on nodes"),
    ):
        pool.submit(int).result(200)


SCRIPT = """
import sys
import numpy
from gridmanager.executor import PoolExecutor
import model

def task(n):
    return model.scaled(numpy.arange(n)).sum(), numpy.__version__, sys.version_info[:2], sys.executable

with PoolExecutor() as pool:
    *there, python = pool.submit(task, 4).result()
assert there == [12, numpy.__version__, sys.version_info[:2]] and python != sys.executable
"""


@pytest.mark.soak
def test_tasks_get_the_callers_python_packages_and_modules(grid, offline_slurm, tmp_path):
    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "bin/python"
    subprocess.run([uv, "venv", "--python", sys.executable, tmp_path], check=True)
    subprocess.run(
        [uv, "pip", "install", "--python", python, Path(__file__).parents[2], "numpy<2.3"], check=True
    )
    Site(grid, "north", offline_slurm, "trusted = true")
    grid.write("model.py", "def scaled(values):\n    return 2 * values\n")
    subprocess.run([python, grid.write("main.py", SCRIPT)], env=grid.env, check=True, timeout=400)
