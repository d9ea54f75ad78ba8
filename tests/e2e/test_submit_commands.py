"""Commands that decide where and when a job runs and where its output goes, in the pool and on real Slurm."""

import subprocess
import time

import pytest

from glidein import plan, planscript
from glidein.system import distribution
from glidein.terms import IN_BACKLOG
from tests.researcher import until

ALONE = 'mkdir "{0}/busy" || exit 9; sleep 0.2; rmdir "{0}/busy"'


@pytest.fixture(params=["local", "north"])
def site(request, grid):
    """Its name, and a folder that its jobs can write in."""
    if request.param == "local":
        grid.configure("local", "max_jobs = 4")
        return "local", grid.folder
    cluster = request.getfixturevalue("slurm")
    workdir = grid.add_site("north", cluster)
    cluster.sshd.run(f"mkdir -p {workdir}")
    return "north", workdir


def test_requirements_choose_among_a_sites_nodes(grid, make_cluster):
    grid.add_site("north", make_cluster("slurm", nodes=3))
    with open("/etc/os-release") as file:
        version = distribution(file.read())["OpSysMajorVer"]

    def submit(requirements, *options, count=1, script="echo $SLURMD_NODENAME", more=""):
        return grid.submit(script, f"requirements = {requirements}\n{more}", *options, count=count)

    off = submit('Machine =!= "node1" && Machine != "node3.example.org"', count=3)
    on = submit(f'Machine =?= "node3" && OpSysMajorVer == {version}', "--site", "north")
    among = submit(r'regexp("^node[23]\z", Machine)')
    moving = submit(
        "Machine =!= LastRemoteHost", script='[ "$SLURMD_NODENAME" != node1 ]', more="max_retries = 1"
    )
    nowhere = submit('Machine == "node9"', "--site", "north")
    grid("wait", off, on, among, moving)
    assert [grid.read(f"out.{off}.{n}") for n in range(3)] == ["node2\n"] * 3
    assert grid.read(f"out.{on}.0") == "node3\n"
    assert grid.read(f"out.{among}.0") in ("node2\n", "node3\n")
    assert grid.job(moving)["LastRemoteHost"] != "node1"
    assert "holds on none of the site's nodes" in grid("why", nowhere).stdout


def test_streams_grow_in_the_output_directory(grid, site):
    name, folder = site
    script = f"""
        await() {{ until [ -e "{folder}/$1" ]; do sleep 0.1; done; }}
        echo one; echo trouble >&2; await go1; echo two; await go2; echo three; echo 1 >result
    """
    old = grid.write("runs/0/log", "an earlier run\n")
    commands = "output = log\nerror = errors\nstream_output = true\noutput_directory = runs/$(Process)"
    id = grid.submit(script, commands, "--site", name)
    until(lambda: old.read_text() == "one\n", what="the first line")
    (folder / "go1").touch()
    until(lambda: old.read_text() == "one\ntwo\n", what="the second line")
    assert not (grid.folder / "runs/0/errors").exists()
    grid.kill_manager()
    (folder / "go2").touch()
    grid("wait", id)
    found = {path.name: path.read_text() for path in old.parent.iterdir()}
    assert found == {"log": "one\ntwo\nthree\n", "errors": "trouble\n", "result": "1\n"}
    assert grid("logs", id).stdout == found["log"]
    assert grid.client.replaced(old)[1:], "the earlier run's file is kept, beside the part that was streamed"


def test_a_batch_is_throttled_and_keeps_no_other_waiting(grid, site):
    name, folder = site
    script = f'until [ -e "{folder}/go" ]; do sleep 0.1; done; {ALONE.format(folder)}'
    serial = grid.submit(script, "max_materialize = 1", "--site", name, count=3)
    grid.await_state(f"{serial}.0", "running")
    assert "max_materialize = 1" in grid("why", f"{serial}.1").stdout
    other = grid.json("submit", "job0.sub", "--site", name)["cluster"]
    grid.await_state(f"{other}.0", "running")
    grid("rm", other)
    until(lambda: not list(grid.client.jobs([str(other)])), what="the other batch to go")
    (folder / "go").touch()
    grid("wait", serial)


def test_max_idle_counts_the_jobs_that_wait_at_a_site(grid, slurm):
    grid.add_site("north", slurm)
    id = grid.submit("true", "max_idle = 2\nbatch_extra_submit_args = --begin=now+1day", count=5)

    def statuses():
        return [ad.get("GridJobStatus", "").partition(" (")[0] for ad in grid.client.jobs([str(id)])]

    until(lambda: statuses() == ["PENDING"] * 2 + [IN_BACKLOG] * 3)
    grid("rm", f"{id}.0")
    until(lambda: statuses() == ["PENDING"] * 2 + [IN_BACKLOG] * 2)
    grid("rm", id)
    until(lambda: not list(grid.client.jobs()), what="the jobs to leave Slurm")


def test_deferral(grid, site):
    name, _ = site
    later = grid.submit("true", "deferral_time = +1d", "--site", name)
    soon = grid.submit("date +%s", "deferral_time = time() + 2\ndeferral_window = 1h", "--site", name)
    missed = grid.submit(
        "true", f"deferral_time = {int(time.time()) - 100}\ndeferral_window = 1m", "--site", name
    )
    grid("wait", soon)
    assert int(grid.read(f"out.{soon}.0")) >= grid.job(soon)["DeferralTime"]
    assert "It waits for its deferral_time" in grid("why", later).stdout
    assert grid.await_state(missed, "held")["HoldReasonCode"] == 20
    grid("edit", missed, "deferral_window=")
    grid("release", missed)
    grid("wait", missed)
    assert grid.job(later)["NumJobStarts"] == 0


def test_a_node_keeps_the_deferral_window_too(tmp_path):
    """The manager may be away when a scheduler starts the job."""
    for seconds, code in (-60, 1), (3600, 0):
        launch = plan.bare_launch("/bin/true", {}) | {"start_by": int(time.time()) + seconds}
        step = [
            "sh",
            "-c",
            planscript.script(launch, "out", "err"),
            "sh",
            plan.steps(launch)[0],
            tmp_path,
            tmp_path,
        ]
        done = subprocess.run(step, capture_output=True, text=True)
        assert (done.returncode, "deferral_window" in done.stderr) == (code, bool(code))


def test_custom_resources_are_counted_and_gpus_described(grid):
    grid.env["CUDA_VISIBLE_DEVICES"] = "0"
    grid.configure("local", "max_jobs = 4\nattributes = { Fpgas = 3, GPUs_GlobalMemoryMb = 16000 }")
    fitting = grid.submit(ALONE.format(grid.folder), "request_fpgas = 2", count=3)
    gpu = grid.submit("true", "request_gpus = 1\ngpus_minimum_memory = 8GB")
    too_many = grid.submit("true", "request_fpgas = 4")
    too_large = grid.submit("true", "request_gpus = 1\ngpus_minimum_memory = 1TB")
    grid("wait", fitting, gpu)
    assert "it asks for 4 fpgas, and there are 3" in grid("why", too_many).stdout
    assert "GlobalMemoryMb >= 1048576" in grid("why", too_large).stdout


def test_an_empty_list_queues_nothing(grid):
    grid.write("none.sub", "shell = true\nqueue f matching *.none\n")
    done = grid("submit", "none.sub", "--wait")
    assert (done.stdout, grid.jobs()) == ("0 jobs submitted.\n", [])
    assert "has no items" in done.stderr
