"""What a user may have in flight at an upgrade. To cover more, add a function here and to `SITUATIONS`.

Each is a generator in three parts. The first runs with the release, the second with no manager, and the third
with today's code, where it lets its jobs end. The test then checks that each job ran once.
"""

from tests.e2e.pool_user import ONLY_IN_POOL
from tests.folders import matching
from tests.researcher import until


def parked(work):
    """One ends while no manager runs, one runs through the upgrade, and a new glide-in takes the last."""
    names = ["parked1", "parked2", "parked3"]
    work.set_partition("down")
    work.glidein("west", "--cpus", 1)
    work.submit(None, names, ONLY_IN_POOL)
    assert "3 jobs parked" in work.grid("glidein", "park", "west").stdout
    work.set_partition("up")
    (first,) = until(lambda: work.started(*names), what="a parked job to start")
    yield
    work.finish(first)
    until(lambda: len(work.started(*names)) == 2, what="the released glide-in to take another")
    yield
    work.glidein("west", "--cpus", 1)
    until(lambda: work.started(*names) == names, what="a new glide-in to take the last")
    work.allow(*names)


def finished(work):
    work.allow("succeeded", "failed")
    batches = work.submit("north", ["succeeded"]), work.submit("local", ["failed"], "code=3")
    work.grid("rm", work.submit("north", ["removed"], "hold=true"))
    work.grid("wait", *batches, code=1)
    history = work.grid.json("history")
    assert sorted(ad["GridState"] for ad in history) == ["completed", "failed", "removed"]
    yield
    yield
    today = {ad["Name"]: ad for ad in work.grid.json("history") if "Name" in ad}
    for ad in history:
        assert ad.items() <= today[ad["Name"]].items()


def held(work):
    batch = work.submit("north", ["held"], "concurrency_limits=licence:2")
    work.grid("hold", batch, "--reason", "wrong input")
    yield
    yield
    ad = work.ads()["held"]
    assert ad["GridState"] == "held" and "wrong input" in ad["HoldReason"]
    work.allow("held")
    work.grid("edit", batch, "concurrency_limits=other")
    work.grid("release", batch)


def batch_jobs(work):
    """The idle one waits for a licence, of which config.toml allows one."""
    work.submit("north", ["batch-ends-away"])
    work.submit("north", ["batch-runs-on"], "concurrency_limits=licence")
    work.await_running("batch-ends-away", "batch-runs-on")
    work.submit("north", ["batch-idle"], "concurrency_limits=licence")
    yield
    work.finish("batch-ends-away")
    yield
    work.await_state("completed", "batch-ends-away")
    ads = work.ads()
    assert (ads["batch-runs-on"]["GridState"], ads["batch-idle"]["GridState"]) == ("running", "idle")
    work.allow("batch-runs-on", "batch-idle")


def in_the_local_startd(work):
    work.submit("local", ["local-ends-away", "local-runs-on", "local-waits"])
    work.await_running("local-ends-away", "local-runs-on")
    assert not work.started("local-waits")
    yield
    work.finish("local-ends-away")
    yield
    work.await_state("completed", "local-ends-away")
    assert work.ads()["local-runs-on"]["GridState"] == "running"
    work.allow("local-runs-on", "local-waits")


def in_a_glidein_that_lives_on(work):
    glidein = work.glidein("south", "--cpus", 2)
    work.submit(None, ["pool-ends-away", "pool-runs-on"], f'requirements=TARGET.Glidein == "{glidein}"')
    work.await_running("pool-ends-away", "pool-runs-on")
    yield
    work.finish("pool-ends-away")
    yield
    work.await_state("completed", "pool-ends-away")
    assert work.ads()["pool-runs-on"]["GridState"] == "running"
    work.allow("pool-runs-on")


def in_a_glidein_that_ends(work):
    """It leaves the job's result in the site's folder."""
    glidein = work.glidein("south", "--cpus", 1)
    work.submit(None, ["pool-saved"], f'requirements=TARGET.Glidein == "{glidein}"')
    work.await_running("pool-saved")
    batch_id = work.batch_id(glidein)
    yield
    work.finish("pool-saved")
    until(lambda: matching(work.south.workdir, f"*/pool/{glidein}/results/[!.]*"), what="a saved result")
    work.cluster.batch.run("scancel", batch_id)
    until(lambda: batch_id not in work.south.batch_jobs(), what="the glide-in to end")
    yield


def half_done_dag(work):
    nodes = ["dag-done", "dag-running", "dag-waiting"]
    lines = [f'JOB {node} job.sub\nVARS {node} names="{node}"' for node in nodes]
    lines += ["PARENT dag-done CHILD dag-running", "PARENT dag-running CHILD dag-waiting"]
    work.grid.write("note", '#!/bin/sh\necho "$@" >>scripts\n', 0o755)
    work.grid.write("chain.dag", "\n".join([*lines, "SCRIPT POST ALL_NODES note $JOB $RETURN\n"]))
    work.allow("dag-done")
    dag = work.grid.json("dag", "submit", "chain.dag", "--site", "north")["cluster"]
    work.await_running("dag-running")
    yield
    yield
    assert work.started(*nodes) == ["dag-done", "dag-running"]
    work.allow(*nodes)
    work.grid("wait", dag)
    assert work.grid.read("scripts").splitlines() == [f"{node} 0" for node in nodes]


def waiting_in_slurm(work):
    """A batch job and a glide-in, both of the release's making, start only after the upgrade."""
    work.set_partition("down")
    work.submit("north", ["batch-queued"])
    work.await_state("queued", "batch-queued")
    work.batch_id(work.glidein("south", "--cpus", 1))
    work.submit("south", ["awaits-glidein"])
    yield
    yield
    work.allow("batch-queued", "awaits-glidein")
    work.set_partition("up")


def inherited_environment(work):
    """The release kept it in the database, for jobs and for DAGs."""
    grid, secret = work.grid, "hunter2-0123456789"
    grid.env["LICENCE"] = secret
    grid.write(
        "secret.sub", "shell = echo $LICENCE | wc -c >length.$(Process)\ngetenv = true\nhold = true\nqueue\n"
    )
    batch = grid.json("submit", "secret.sub", "--site", "north")["cluster"]
    yield
    yield
    assert secret not in grid("q", "--all", "--json").stdout
    assert not [path for path in grid.home.glob("queue.sqlite*") if secret.encode() in path.read_bytes()]
    grid("release", batch)
    grid("wait", batch)
    assert int(grid.read("length.0")) == len(secret) + 1


SITUATIONS = [
    parked,
    finished,
    held,
    batch_jobs,
    in_the_local_startd,
    in_a_glidein_that_lives_on,
    in_a_glidein_that_ends,
    inherited_environment,
    half_done_dag,
    waiting_in_slurm,
]
"""They are set up in this order, and resumed in the opposite one."""
