"""What a job gets from a real startd: this computer's, an invited one, and glide-ins on real Slurm."""

import os
import signal
import sys

from glidein.bundle import bundle
from tests.e2e.pool_members import (
    ads,
    await_file,
    configure_pool,
    desktop,
    finish,
    states,
)
from tests.processes import Pid
from tests.researcher import until

# A child; one in a session of its own; an orphan; and an orphan that has also lost its environment.
WANDER = """
    sleep 600 & a=$!
    setsid sleep 600 & b=$!
    c=$(setsid sleep 600 >/dev/null & echo $!)
    d=$(env -i setsid sleep 600 >/dev/null & echo $!)
    until [ "$(cat /proc/$d/comm)" = sleep ]; do sleep 0.05; done
    echo $a $b $c $d >{folder}/pids.$1
"""


def pids(grid, number):
    return list(map(Pid, await_file(grid.folder / f"pids.{number}").split()))


def test_jobs_share_out_the_computer(grid):
    grid.env |= {"CUDA_VISIBLE_DEVICES": "3,5,7", "OMP_NUM_THREADS": "64"}
    grid.configure("local", "max_jobs = 5")
    grid.write("given", "original\n")
    script = f"""
        echo $1 >>given; cat given >seen.$1
        echo "$PWD|$(stat -c %a .)|$OMP_NUM_THREADS|$CUDA_VISIBLE_DEVICES"
        touch {grid.folder}/here.$1
        until [ -e {grid.folder}/go ]; do sleep 0.1; done
    """
    commands = """
        transfer_input_files = given
        transfer_output_files = seen.$(Process)
        request_gpus = {2, 1, 0, 1}[ProcId]
        request_cpus = {2, 1, 1, 1}[ProcId]
    """
    cluster = grid.submit(script, commands, count=4)
    until(lambda: all((grid.folder / f"here.{n}").exists() for n in range(3)))
    assert states(grid, f"{cluster}.3") == ["idle"]  # a core is free, but no GPU
    grid.write("go", "")
    finish(grid, cluster)
    rows = [grid.read(f"out.{cluster}.{n}").strip().split("|") for n in range(4)]
    sandboxes, modes, threads, gpus = zip(*rows, strict=True)
    assert (len(set(sandboxes)), set(modes), threads) == (4, {"700"}, ("2", "1", "1", "1"))
    assert gpus[:3] == ("3,5", "7", "")
    assert gpus[3] in ("3", "5", "7")
    assert [grid.read(f"seen.{n}") for n in range(4)] == [f"original\n{n}\n" for n in range(4)]
    until(lambda: not any(map(os.path.exists, sandboxes)))


def test_usage_is_measured_and_limits_hold(grid):
    grid.configure("local", "max_jobs = 5")
    hog = f"""{sys.executable} -c 'import time; x = b"x" * (90 << 20); print(flush=True); time.sleep(%d)'"""
    fill = "head -c 5000000 /dev/urandom >.scratch"
    burn = f"{sys.executable} -c 'import time\nwhile time.process_time() < 0.6: sum(range(9999))'"
    modest = grid.submit(f"{fill}; {burn}; {hog % 4}", "request_memory = 500MB")
    memory = grid.submit(f"(env -i setsid {hog % 600} &); sleep 600", "request_memory = 40MB")
    disk = grid.submit(f"{fill}; echo so far; sleep 600", "request_disk = 1MB")
    time = grid.submit("trap '' TERM; sleep 600", "batch_runtime = 1")
    finish(grid, modest)
    (ad,) = ads(grid, modest)
    assert 90 <= ad["MemoryUsage"] < 200
    assert 4800 < ad["DiskUsage"] < 6000
    assert ad["RemoteUserCpu"] >= 0.25
    until(lambda: states(grid, memory, disk, time) == ["held"] * 3)
    for ad, word in zip(ads(grid, memory, disk, time), ("memory", "disk", "time"), strict=True):
        assert word in ad["HoldReason"]


def test_the_whole_tree_ends_with_its_job_and_with_a_killed_startd(grid):
    grid.configure("local", "max_jobs = 3")
    wait = f"echo $PPID >{grid.folder}/startd; until [ -e {grid.folder}/end.$1 ]; do sleep 0.1; done"
    cluster = grid.submit(WANDER.format(folder=grid.folder) + wait, count=3)
    ended, removed, orphaned = (pids(grid, number) for number in range(3))
    grid.write("end.0", "")
    grid.client.act("remove", [f"{cluster}.1"])
    until(lambda: all(map(Pid.has_ended, ended + removed)))
    assert not any(map(Pid.has_ended, orphaned))
    finish(grid, f"{cluster}.0")  # a result that the startd still holds would die with it
    os.kill(int(await_file(grid.folder / "startd")), signal.SIGKILL)
    until(lambda: all(map(Pid.has_ended, orphaned)))
    until(lambda: pids(grid, 2) != orphaned)
    grid.write("end.2", "")
    finish(grid, f"{cluster}.0", f"{cluster}.2")
    assert [ad["NumJobStarts"] for ad in ads(grid, f"{cluster}.0", f"{cluster}.2")] == [1, 2]


def test_jobs_end_with_a_killed_startd_that_cannot_mark_them(grid):
    configure_pool(grid)
    grid("glidein", "invite", "lab")
    with desktop(grid, "lab.pyz", prefix=["prlimit", "--locks=100:100"]) as startd:
        grid.submit(f"sleep 600 & echo $$ $! >{grid.folder}/pids.0; wait", 'requirements = Site == "lab"')
        until(lambda: states(grid) == ["running"])
        started = pids(grid, 0)
        startd.kill()
        until(lambda: all(map(Pid.has_ended, started)))


def test_a_glidein_on_two_slurm_nodes_offers_what_it_was_granted(grid, make_cluster):
    # Slurm gives whole nodes here, so more cores than were asked for; and the site cuts the time and memory.
    cluster = make_cluster("slurm", cpus=3, nodes=2)
    cluster.batch.run("scontrol", "update", "partition=main", "OverSubscribe=EXCLUSIVE")
    cluster.replace("sbatch", 'exec "$real" $(echo "$@" | sed -E "s/--(time|mem)=[^ ]*/--\\1=20/g")')
    grid.add_site("north", cluster)
    grid.configure("north", 'relay_address = "127.0.0.1"')
    grid("glidein", "start", "north", "--nodes", 2, "--cpus", 2, "--memory", "1GB", "--time", "5h")
    slots = until(lambda: len(found := grid.client.slots()) == 2 and found)
    assert [(slot["Cpus"], slot["Memory"], slot["GPUs"]) for slot in slots] == [(3, 20, 0)] * 2
    assert all(600 < slot["TimeToLive"] < 1200 for slot in slots)
    meeting = cluster.sshd.workdir / "met"
    script = (
        f"echo $SLURMD_NODENAME | tee -a {meeting}; until [ $(wc -l <{meeting}) = 6 ]; do sleep 0.1; done"
    )
    jobs = grid.submit(script, count=6)
    finish(grid, jobs)
    assert sorted(meeting.read_text().split()) == ["node1"] * 3 + ["node2"] * 3
    assert cluster.calls("sbatch") == 1
    grid("glidein", "stop")
    until(lambda: not cluster.batch.run("squeue", "-h").stdout)


def test_a_node_with_no_place_for_sandboxes_says_so(grid):
    place = "/dev/null/scratch"
    grid.write("join.json", f'{{"scratch": "{place}"}}')
    (grid.folder / "glidein.pyz").write_bytes(bundle())
    with desktop(grid, "glidein.pyz", "join.json") as startd:
        assert startd.wait() == 1
    assert f"cannot make sandboxes in {place}" in (grid.root / "desktop.log").read_text()
