"""The joblib backend, with real scikit-learn on real Slurm."""

import pytest

from tests.e2e.pool_user import Site
from tests.e2e.tool_user import equipped_site, example, installed, run

pytestmark = pytest.mark.testbed

AGAIN_HERE = """
from sklearn.base import clone
here = clone(search).set_params(n_jobs=1).fit(*load_digits(return_X_y=True))
assert list(search.cv_results_["mean_test_score"]) == list(here.cv_results_["mean_test_score"])
"""


def test_the_guides_search_gives_its_local_answer(grid, slurm):
    equipped_site(grid, slurm).start("--cpus", 1)
    program = example("joblib").replace('"grid"', '"grid", software=False, glideins=0')
    assert "'C': 10" in run(grid, grid.write("search.py", program + AGAIN_HERE)).stdout
    tasks = grid.jobs()
    assert tasks and all(ad["GridState"] == "completed" and "north" in ad["AssignedSite"] for ad in tasks)
    grid("glidein", "stop")


CALLS = """
import os, time
import joblib
from joblib import Parallel, delayed, parallel_config
import gridmanager.joblib
from gridmanager.executor import PoolExecutor, TaskLost

def raised(parallel, *calls):
    try:
        parallel(calls)
    except Exception as error:
        return type(error)

def inner(n):
    return sum(Parallel(2)(delayed(abs)(-k) for k in range(n)))

data = os.urandom(3 << 20)
with parallel_config(backend="grid", software=False, glideins=1):
    assert Parallel()(delayed(int)(hex(n), base=16) for n in range(300)) == list(range(300))
    assert Parallel(2)(delayed(lambda data, n: data[n])(data, n) for n in range(12)) == list(data[:12])
    assert list(Parallel(2, return_as="generator")(delayed(inner)(n) for n in (3, 4))) == [3, 6]
    assert raised(Parallel(2), delayed(int)("x"), delayed(time.sleep)(999)) is ValueError
    assert raised(Parallel(2), delayed(os._exit)(3)) is TaskLost
    assert raised(Parallel(2, timeout=1), delayed(time.sleep)(999)).__name__ == "TimeoutError"
with PoolExecutor(site="local") as pool, parallel_config(backend="grid", executor=pool):
    assert Parallel()([delayed(os.getenv)("SLURM_JOB_ID")]) == [None]
assert Parallel(2, backend="grid", site="local")([delayed(os.getenv)("SLURM_JOB_ID")]) == [None]
"""


@pytest.mark.soak
def test_calls_errors_and_shared_data(grid, slurm, make_relay):
    relay = make_relay(slurm.sshd)
    equipped_site(grid, slurm, via=relay)
    run(grid, grid.write("calls.py", CALLS))
    assert 3 << 20 < relay.sent < 6 << 20
    grid("glidein", "stop")
    assert not any(ad["GridState"] in ("idle", "running") for ad in grid.jobs())


UNSENDABLE = """
import threading
from joblib import Parallel, delayed, parallel_config
import gridmanager.joblib

with parallel_config(backend="grid", site="local"):
    for odd in (0, 9):
        try:
            Parallel(2, batch_size=1)(delayed(bool)(threading.Lock() if n == odd else n) for n in range(12))
        except TypeError as error:
            print(error)
    print(Parallel(2)(delayed(abs)(n) for n in (-1, -2)))
"""


def test_a_call_that_cannot_be_pickled_raises_however_late_it_comes(grid):
    done = run(grid, grid.write("unsendable.py", UNSENDABLE))
    assert done.stdout == "cannot pickle '_thread.lock' object\n" * 2 + "[1, 2]\n"
    assert "Traceback" not in done.stderr


@pytest.mark.soak
def test_the_guides_example_at_a_site_that_has_nothing(grid, offline_slurm, tmp_path):
    python = installed(tmp_path, "scikit-learn", extra="joblib")
    Site(grid, "north", offline_slurm, "trusted = true")
    run(grid, grid.write("search.py", example("joblib") + AGAIN_HERE), python=python)
    assert grid.jobs()
