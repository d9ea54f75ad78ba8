"""500 jobs on real Slurm, while everything between them and their owner is killed at random."""

import contextlib
import os
import random
import time

import psutil
import pytest

from tests.folders import matching
from tests.researcher import until
from tests.testbeds.witness import Witness

JOBS = 500
SEED = int(os.environ.get("GRID_TEST_SEED", 1))


@pytest.mark.no_fork
@pytest.mark.timeout(1500)
def test_every_job_starts_once_and_every_output_is_right(grid, make_cluster, make_relay):
    cluster = make_cluster("slurm", cpus=32)
    relay = make_relay(cluster.sshd)
    workdir = grid.add_site("north", cluster, via=relay)
    # With a short queue at the site, submissions go on for as long as the faults do.
    grid.configure("north", "max_idle = 100\nsettings = { grace = 5 }")
    jobs, chance = Witness(grid, cluster), random.Random(SEED)
    grid.write("shared", "shared\n")
    for n in range(JOBS):
        grid.write(f"in.{n}", f"{n * n}\n")
    script, inputs = "cat shared in.$1 >result.$1; echo $1", "transfer_input_files = shared, in.$(Process)"
    id = jobs.submit(script, inputs, count=JOBS)

    def kill_helpers():
        for helper in psutil.Process(grid.manager()["pid"]).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                helper.kill()

    def restart_controller():
        # It comes back having forgotten its last seconds, and would kill the programs that it does not know.
        until(lambda: not matching(workdir, "*/attempts/*/claim,*"), what="the running jobs to end")
        cluster.batch.start_controller()

    def progress(condition):
        def met():
            if not (done := condition()):
                cluster.batch.repair()
                time.sleep(0.5)
            return done

        until(met, 400)

    faults = [
        (grid.kill_manager, lambda: grid("q")),
        (kill_helpers, lambda: None),
        (cluster.sshd.kill, cluster.sshd.start),
        (cluster.batch.kill_controller, restart_controller),
        (relay.cut, relay.restore),
    ]
    # Faults are tied to progress, so that a slow machine meets as many as a fast one.
    schedule = chance.sample(faults * 3, 15)
    for started, (fault, mend) in zip(sorted(chance.sample(range(JOBS - 30), 15)), schedule, strict=True):
        progress(lambda started=started: sum(jobs.starts(id)) >= started)
        time.sleep(chance.uniform(0, 0.5))
        fault()
        time.sleep(chance.uniform(0, 1))
        mend()
    progress(lambda: grid.client.wait([str(id)], 2)["outcome"] != "timeout")

    assert {ad["GridState"] for ad in grid.jobs(id)} == {"completed"}, grid("q").stdout
    assert jobs.starts(id) == [1] * JOBS
    for n in range(JOBS):
        assert (grid.read(f"result.{n}"), grid.read(f"out.{id}.{n}")) == (f"shared\n{n * n}\n", f"{n}\n")
