"""Files that stay where they are used, on real Slurm. The sites north and south share one cluster."""

import hashlib
import itertools
import os
import shutil

import pytest

from tests.researcher import Researcher, until
from tests.testbeds.machine import write_file
from tests.testbeds.relay import Relay

SIZE = 3_000_000
MAKE = f"head -c {SIZE} /dev/urandom"


@pytest.fixture(scope="module")
def user(slurm):
    with Relay(slurm.sshd) as relay, Researcher() as grid:
        grid.relay = relay
        grid.workdirs = {name: grid.add_site(name, slurm, via=relay) for name in ("south", "north")}
        yield grid


@pytest.fixture
def grid(user):
    with user.turn():
        yield user


def node(grid, name, script, commands="", site="north"):
    grid.write(f"{name}.sh", f"#!/bin/sh\nset -e\n{script}\n", 0o755)
    pin = f'+GridSite = "{site}"\n' if site else ""
    lines = f"executable = {name}.sh\noutput = {name}.out\nerror = {name}.err\n{pin}{commands}\nqueue\n"
    grid.write(f"{name}.sub", lines)


def chain(grid, names, more=""):
    edges = [f"PARENT {one} CHILD {other}" for one, other in itertools.pairwise(names)]
    grid.write("flow.dag", "\n".join([*(f"JOB {name} {name}.sub" for name in names), *edges, more]))


def run(grid, code=0):
    grid("dag", "submit", "flow.dag", "--wait", code=code)


def kept(grid):
    folders = (folder for workdir in grid.workdirs.values() for folder in workdir.glob("*/kept"))
    return sorted(name for folder in folders for _, _, names in os.walk(folder) for name in names)


def stop_glideins(grid):
    grid("glidein", "stop")
    until(lambda: not grid.json("glidein", "list"), what="the glide-ins to leave")


def moved(grid):
    return grid.relay.sent + grid.relay.received


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest() + "\n"


def ads(grid, name):
    found = (ad for ad in grid.jobs() if ad.get("DAGNodeName") == name and "DAGScript" not in ad)
    return [ad for ad in found if ad["Iwd"] == str(grid.folder)]


def test_a_pipeline_follows_its_files_and_none_crosses_the_home_link(grid):
    grid.write("raw", "a stale file from an earlier run")
    node(grid, "a", f"{MAKE} >raw; cksum <raw", "intermediate_files = raw")
    node(
        grid,
        "b",
        "mkdir -p parts/empty; cp raw 'parts/o ne'; echo b >log\n"
        "echo 'echo ran' >parts/tool; chmod +x parts/tool",
        "transfer_input_files = raw\ntransfer_output_files = log, parts\nintermediate_files = parts",
        site=None,
    )
    node(grid, "c", "cksum <'parts/o ne'; ls parts/empty; parts/tool", "transfer_input_files = parts", None)
    chain(grid, "abc")
    before = moved(grid)
    run(grid)
    assert grid.read("c.out") == grid.read("a.out") + "ran\n" and str(SIZE) in grid.read("c.out")
    assert moved(grid) - before < 1_000_000
    assert [ads(grid, name)[0]["AssignedSite"] for name in "bc"] == ["north", "north"]
    assert grid.read("log") == "b\n" and "stale" in grid.read("raw") and not (grid.folder / "parts").exists()
    until(lambda: not kept(grid), what="the intermediate files to be freed")


def test_a_rescue_run_has_them_and_their_nodes_make_again_what_was_purged(grid):
    node(grid, "a", "echo a >one; echo a >note", "intermediate_files = one")
    node(grid, "b", "cat one one >two", "transfer_input_files = one\nintermediate_files = two")
    node(grid, "c", "exit 1", "transfer_input_files = two")
    chain(grid, "abc")
    run(grid, code=1)
    assert kept(grid) == ["one", "two"]
    shutil.rmtree(*grid.workdirs["north"].glob("*/kept"))
    grid.write("note", "edited since")
    node(grid, "c", "cat two", "transfer_input_files = two")
    run(grid)
    assert grid.read("c.out") == "a\na\n"
    assert [ad["NumJobStarts"] for name in "ab" for ad in ads(grid, name)] == [2, 2]
    assert [path.read_text() for path in grid.folder.glob("note*")] == ["edited since"]
    until(lambda: not kept(grid), what="the intermediate files to be freed")


def test_they_reach_another_site_this_computer_and_a_script_that_names_them(grid):
    node(grid, "a", "for f in u x y z; do echo $f >$f; done", "intermediate_files = u, x, y, z")
    grid.write("d.sub", "universe = data\ndata_source = u\ndata_destination = sent\nqueue\n")
    node(grid, "b", "cat x x >w", "transfer_input_files = x\nintermediate_files = w", "south")
    node(grid, "c", "cat w y z >v", "transfer_input_files = w, y, z\nintermediate_files = v", "local")
    chain(grid, "abcd", "SCRIPT POST a /bin/cp y copy")
    run(grid)
    assert (grid.read("v"), grid.read("copy"), grid.read("sent")) == ("x\nx\ny\nz\n", "y\n", "u\n")
    assert [name for name in "wxyz" if (grid.folder / name).exists()] == ["y"]
    until(lambda: not kept(grid) and not list(grid.workdirs["south"].glob("*/relayed/*")), what="tidy sites")


def test_a_dependent_takes_them_at_the_site_and_they_stay_until_fetched(grid):
    first = grid.submit(
        "mkdir d; echo 1 >d/big; echo 2 >d/small", "intermediate_files = d/big", "--site", "north"
    )
    second = grid.submit("cat d/big d/small", f"dependency = afterok:{first}\ntransfer_input_files = d")
    lacking = grid.submit("true", "intermediate_files = typo", "--site", "north")
    grid("wait", second)
    assert grid.read(f"out.{second}.0") == "1\n2\n" and not (grid.folder / "d/big").exists()
    assert "did not make its output typo" in grid.await_state(lacking, "held")["HoldReason"]
    grid("fetch", first)
    assert grid.read("d/big") == "1\n" and not kept(grid)


@pytest.mark.parametrize("pinned", [False, True])
def test_an_output_that_came_home_is_not_sent_back_unless_either_copy_has_changed(grid, pinned):
    config = grid.home / "config.toml"
    settings = config.read_text()
    write_file(config, '[store]\npin_above = "1MB"\n' * pinned + settings)

    def upload():
        before = grid.relay.sent
        id = grid.submit("sha256sum <big | cut -c -64", "transfer_input_files = big", "--site", "north")
        grid("wait", id)
        assert grid.read(f"out.{id}.0") == digest(grid.folder / "big")
        return grid.relay.sent - before

    grid("wait", grid.submit(f"{MAKE} >big", "", "--site", "north"))
    assert upload() < SIZE / 10
    (damaged,) = grid.workdirs["north"].glob(f"*/store/{digest(grid.folder / 'big')[:40]}-*")
    for path in (grid.folder / "big", damaged)[pinned:][:1]:
        with path.open("r+b") as file:
            file.write(b"something else")
    assert upload() > SIZE
    write_file(config, settings)


def test_paths_at_sites_are_inputs_and_destinations_with_no_trip_home(grid, slurm):
    there = slurm.sshd.workdir / f"{grid.folder.name} data"
    made = grid.submit(f"mkdir -p in/sub; {MAKE} >in/sub/big", f"output_destination = north:{there}")
    before = moved(grid)
    grid("wait", made)
    commands = f"""
        transfer_input_files = north:{there}/in/, north:{there}/in/sub/big
        transfer_input_remaps = "north:{there}/in/sub/big = same"
        transfer_output_remaps = "copy = north:{there}/out/; sum = total"
    """
    second = grid.submit("cmp same sub/big && cp same copy && sha256sum <copy | cut -c -64 >sum", commands)
    grid("wait", second)
    assert grid.read("total") == digest(there / "in/sub/big") == digest(there / "out/copy")
    assert moved(grid) - before < SIZE / 3 and not (grid.folder / "in").exists()
    assert [grid.job(id)["AssignedSite"] for id in (made, second)] == ["north", "north"]

    commands = (
        f'transfer_input_files = north:{there}/out/copy\ntransfer_output_remaps = "far = north:{there}/"'
    )
    grid("wait", grid.submit("cp copy far", commands, "--site", "south"))
    assert digest(there / "far") == grid.read("total")


def test_a_wrong_path_at_a_site_holds_the_job_and_an_edit_needs_no_second_run(grid):
    absent = grid.submit("true", "transfer_input_files = north:no/such/file")
    commands = "transfer_output_files = d\noutput_destination = north:/dev/null/results"
    id = grid.submit("mkdir -p d/empty; echo made >d/f", commands)
    ad = grid.await_state(absent, "held")
    assert "north:no/such/file" in ad["HoldReason"] and ad["NumJobStarts"] == 0
    assert "/dev/null/results" in grid.await_state(id, "held")["HoldReason"]
    grid("edit", id, "output_destination=")
    grid("release", id)
    assert grid.await_state(id, "completed")["NumJobStarts"] == 1
    assert grid.read("d/f") == "made\n" and (grid.folder / "d/empty").is_dir()


def test_a_sub_dag_takes_and_gives_them_in_a_project_and_in_a_glidein(grid):
    project = "project_dir = .\n"
    node(grid, "a", "mkdir -p data; echo a >data/one", f"{project}intermediate_files = data/one")
    node(grid, "b", "cat data/one data/one >data/two", f"{project}intermediate_files = data/two")
    node(grid, "c", "cat data/*", f"{project}requirements = TARGET.Glidein =!= undefined")
    grid.write("inner.dag", "JOB b b.sub\n")
    grid.write(
        "flow.dag",
        "JOB a a.sub\nSUBDAG EXTERNAL b inner.dag\nJOB c c.sub\nPARENT a CHILD b\nPARENT b CHILD c\n",
    )
    flow = grid.start("dag", "submit", "flow.dag", "--wait")
    until(lambda: ads(grid, "c"), what="the last node to be submitted")
    grid("glidein", "start", "north", "--cpus", "1")
    assert flow.communicate() and flow.returncode == 0
    stop_glideins(grid)
    assert grid.read("c.out") == "a\na\na\n" and not list(grid.folder.glob("data/*"))
    until(lambda: not kept(grid), what="the intermediate files to be freed")


def test_a_job_waits_through_a_restart_for_a_remake_and_is_held_if_that_fails(grid):
    (code := grid.workdirs["north"].parent / f"{grid.folder.name}.code").write_text("0")
    script = f"until [ -s {code} ]; do sleep 0.1; done; echo made >big; exit $(cat {code})"
    grid("wait", first := grid.submit(script, "intermediate_files = big", "--site", "north"))
    grid("fetch", first, "--discard")
    code.write_text("")
    second = grid.submit("cat big", f"dependency = afterok:{first}\ntransfer_input_files = big")
    until(lambda: f"waits for job {first}.0 to make" in grid("why", second).stdout)
    grid.kill_manager()
    code.write_text("3")
    assert f"`grid retry {first}.0`" in grid.await_state(second, "held")["HoldReason"]
    grid("fetch", first, "--discard")


def test_outputs_stay_within_the_stores_budget_and_draw_jobs_from_idle_startds_elsewhere(grid):
    grid.configure("north", 'store_size = "30MB"')
    for name in "12":
        grid("wait", grid.submit(f"yes {name} | head -c 17000000 >big{name}", "", "--site", "north"))
    stored = [path.name for path in grid.workdirs["north"].glob("*/store/*-17000000-*")]
    assert [name[:40] for name in stored] == [digest(grid.folder / "big2")[:40]]
    grid("glidein", "start", "south", "--cpus", "1")
    grid("wait", grid.submit("true", "requirements = TARGET.Glidein =!= undefined"))
    grid("wait", id := grid.submit("true", "transfer_input_files = big2"))
    stop_glideins(grid)
    assert grid.job(id)["AssignedSite"] == "north"
