"""Jobs in glide-ins on real Slurm, while the manager is dead, stopped or cut off."""

from collections import Counter

from tests.e2e.pool_user import ONLY_IN_POOL, Site
from tests.folders import matching
from tests.patience import slack
from tests.processes import Pid
from tests.researcher import until


def test_jobs_outlive_the_manager_the_link_and_their_glidein(grid, make_cluster, make_relay):
    cluster = make_cluster("slurm")
    relay = make_relay(cluster.sshd)
    north = Site(grid, "north", cluster, via=relay)
    script = f"echo $1 >>{north.notes}/starts; {north.gate('go.$1')}; echo $1; seq 400000 >made.$1"
    jobs = grid.submit(script, ONLY_IN_POOL, count=3)
    north.start("--cpus", 3, "--idle", f"{slack(10)}s")  # it must join within that time
    until(lambda: len(north.marks("starts")) == 3)

    north.restart_manager()
    north.open("go.0")
    north.await_state(f"{jobs}.0", "completed")

    relay.cut()
    north.open("go.1")
    until(lambda: matching(north.workdir, "*/pool/g1/results/[!.]*"), what="a saved result")
    relay.restore()
    north.await_state(f"{jobs}.1", "completed")

    grid.stop()
    north.open("go.2")
    until(lambda: not north.batch_jobs(), what="the glide-in to end")
    grid("wait", jobs)

    assert sorted(north.marks("starts")) == ["0", "1", "2"]
    for proc in range(3):
        assert grid.read(f"out.{jobs}.{proc}") == f"{proc}\n"
        assert grid.read(f"made.{proc}") == "".join(f"{n}\n" for n in range(1, 400_001))
        story = north.story(f"{jobs}.{proc}")
        assert (story["started"], story["evicted"], story["exited"]) == (1, 0, 1)
    north.await_nothing_left()


def test_a_lease_stops_a_job_before_it_runs_elsewhere(grid, make_cluster, make_relay):
    cluster = make_cluster("slurm")
    relay = make_relay(cluster.sshd)
    north, south = Site(grid, "north", cluster, via=relay), Site(grid, "south", cluster)
    north.start("--cpus", 1, "--lease", f"{slack(8)}s")
    script = f"""
        identity() {{ cut -d ' ' -f 1,22 /proc/$1/stat; }}  # the pid and its start time
        if read pid start <{north.notes}/pid; then
            [ "$(identity $pid)" = "$pid $start" ] && echo both || echo alone; exit
        fi 2>/dev/null
        identity $$ >{north.notes}/pid
        {north.gate("never")}
    """
    jobs = grid.submit(script, ONLY_IN_POOL)
    north.await_state(f"{jobs}.0", "running")
    until(lambda: north.marks("pid"))
    relay.black_hole()
    south.start("--cpus", 1)
    grid("wait", jobs)
    assert grid.read(f"out.{jobs}.0") == "alone\n"
    story = [e for e in north.client.events(f"{jobs}.0") if e["kind"] in ("started", "evicted")]
    assert [(e["kind"], e["site"][:5]) for e in story] == [
        ("started", "north"),
        ("evicted", "north"),
        ("started", "south"),
    ]
    assert "lease" in story[1]["reason"]
    relay.restore()


def test_glideins_finish_a_parked_sweep_with_no_manager(grid, make_cluster):
    total = 60
    north = Site(grid, "north", make_cluster("slurm"))
    north.cluster.batch.run("scontrol", "update", "partition=main", "state=down")
    grid("glidein", "start", "north", "--count", 2, "--cpus", 2, "--idle", "3s")
    grid.write("shared", "common\n")
    script = f"echo $1 >>{north.notes}/starts; cat shared; echo $1 >made.$1"
    jobs = grid.submit(script, "transfer_input_files = shared", count=total + 1)
    assert f"{total + 1} jobs parked" in grid("glidein", "park", "north").stdout
    grid("rm", f"{jobs}.{total}")
    north.await_state(f"{jobs}.{total}", "removed")
    until(lambda: all(one["batch_id"] for one in north.glideins().values()))

    grid.stop()
    north.cluster.batch.run("scontrol", "update", "partition=main", "state=up")
    until(lambda: not north.batch_jobs(), 150, "the glide-ins to end")
    once = Counter(map(str, range(total)))
    assert Counter(north.marks("starts")) == once
    assert not list(grid.folder.glob("made.*"))

    grid("wait", *(f"{jobs}.{proc}" for proc in range(total)))
    for proc in range(total):
        assert (grid.read(f"out.{jobs}.{proc}"), grid.read(f"made.{proc}")) == ("common\n", f"{proc}\n")
        story = north.story(f"{jobs}.{proc}")
        assert (story["started"], story["evicted"], story["exited"]) == (1, 0, 1)
    assert Counter(north.marks("starts")) == once
    north.await_nothing_left()

    # One that runs is stopped by its removal, and one that waits returns when no glide-in is left.
    north.cluster.batch.run("scontrol", "update", "partition=main", "state=down")
    grid("glidein", "start", "north", "--cpus", 1)
    jobs = grid.submit(f"echo $1 $$ >>{north.notes}/late; {north.gate('go')}", ONLY_IN_POOL, count=3)
    grid("glidein", "park", "north")
    north.cluster.batch.run("scontrol", "update", "partition=main", "state=up")
    proc, pid = until(lambda: north.marks("late"))
    program = Pid(pid)
    grid("rm", f"{jobs}.{proc}")
    until(lambda: len(north.marks("late")) == 4, what="the next one to start")
    assert program.has_ended()
    grid("glidein", "stop")
    north.await_state(f"{jobs}.{proc}", "removed")
    for other in {"0", "1", "2"} - {proc}:
        north.await_state(f"{jobs}.{other}", "idle")
        assert north.story(f"{jobs}.{other}")["evicted"] == north.marks("late")[::2].count(other)
