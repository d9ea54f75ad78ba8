"""What the queue says of runs that began and ended with no manager, on real Slurm."""

import time

from tests.e2e.pool_user import ONLY_IN_POOL, Site
from tests.researcher import until

SECONDS = 3


def test_runs_that_the_manager_missed_have_their_true_times(grid, make_cluster):
    north = Site(grid, "north", make_cluster("slurm"))
    north.start("--cpus", 2, "--idle", "10m")

    def submit(name, commands, first=":"):
        note = f"date +%s >>{north.notes}/{name}"
        return grid.submit(f"{note}; {first}; sleep {SECONDS}; {note}", f"log = {name}.log\n{commands}")

    ids = {"pool": submit("pool", f"{ONLY_IN_POOL}\nrequest_cpus = 2", north.gate("go"))}
    north.await_state(f"{ids['pool']}.0", "running")
    north.cluster.batch.run("scontrol", "update", "partition=main", "state=down")
    ids["parked"] = submit("parked", ONLY_IN_POOL)
    grid("glidein", "park", "north")
    ids["batch"] = submit("batch", "request_cpus = 3")
    north.await_state(f"{ids['batch']}.0", "queued")
    grid.kill_manager()
    north.cluster.batch.run("scontrol", "update", "partition=main", "state=up")
    north.open("go")
    until(lambda: all(north.marks(name)[1:] for name in ids) and len(north.batch_jobs()) == 1)
    until(lambda: not list(north.workdir.glob("*/submissions/*/parked.*")))
    woken = int(time.time()) + 2
    until(lambda: time.time() >= woken)

    grid("wait")
    for name, id in ids.items():
        began, ended = map(int, north.marks(name))
        times = {event["kind"]: event["time"] for event in grid.client.events(f"{id}.0")}
        assert times["started"] <= began + 1 and ended - 1 <= times["exited"] < woken, name
        assert list(times.values()) == sorted(times.values()), name
        job = grid.job(id)
        assert (job["JobStartDate"], job["CompletionDate"]) == (times["started"], times["exited"])
        assert abs(job["RemoteWallClockTime"] - (times["exited"] - times["started"])) <= 1
        for code, kind in (("001", "started"), ("005", "exited")):
            stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(times[kind]))
            assert f"{code} ({id:03d}.000.000) {stamp}" in grid.read(f"{name}.log")
    grid("glidein", "stop")
    north.await_nothing_left()
