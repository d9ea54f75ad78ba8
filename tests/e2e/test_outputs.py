"""Outputs that repeat, that pass their budget, or that the site has purged. The site is a real SSH host."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.folders import files_in, matching
from tests.researcher import until
from tests.testbeds.machine import make_folder, write_file


@pytest.mark.parametrize("in_pool", [False, True], ids=["batch job", "glide-in"])
def test_what_every_job_unpacks_crosses_once(grid, plain_host, make_relay, in_pool):
    relay, seeded = make_relay(plain_host.sshd), random.Random(1)
    grid.add_site("far", plain_host, via=relay)
    software = make_folder(plain_host.sshd.workdir / f"{grid.root.name}-software")
    sizes = {"large": 2 << 20, **{f"small{n}": 1 << 16 for n in range(32)}}
    contents = {name: seeded.randbytes(size // 2).hex() for name, size in sizes.items()}
    for name, content in contents.items():
        write_file(software / name, content, 0o644)
    if in_pool:
        grid.configure("far", 'relay_address = "127.0.0.1"')
        grid("glidein", "start", "far", "--cpus", 1, "--time", "20m")
        until(grid.client.slots)
    script = f"cp -R {software} tools$1; cd tools$1; echo $1 >own; chmod 750 *; touch -d @1000000000.5 *"

    def received(count):
        before = relay.received
        cluster = grid.submit(script.replace("tools$1", f"tools{count}.$1"), "", "--wait", count=count)
        assert all(("GridJobId" not in ad) == in_pool for ad in grid.jobs(cluster))
        return relay.received - before

    once = received(1)
    (grid.folder / "tools1.0/large").write_text("edited")
    assert received(3) < once / 2
    for number in range(3):
        made = list((grid.folder / f"tools3.{number}").iterdir())
        assert {path.name: path.read_text() for path in made} == contents | {"own": f"{number}\n"}
        assert {(path.stat().st_mode & 0o777, path.stat().st_mtime) for path in made} == {(0o750, 1e9 + 0.5)}
    if in_pool:
        grid("glidein", "stop")
        until(lambda: not grid.client.glideins()["glideins"])


def test_a_job_whose_results_were_purged_runs_again(grid, plain_host):
    workdir = grid.add_site("far", plain_host)
    grid.configure("far", "settings = { grace = 0 }")
    gate = plain_host.sshd.workdir / f"{grid.root.name}.go"
    grid.submit(f"until [ -e {gate} ]; do sleep 0.1; done; mkdir results; echo 1 >results/a")
    grid.await_state("1.0", "running")
    grid.kill_manager()
    gate.touch()
    shutil.rmtree(until(lambda: matching(workdir, "*/attempts/*/done,*"))[0].with_name("run.1"))
    until(lambda: grid.job("1.0").get("NumHolds"))
    grid("release", 1, code=None)  # it would go on by itself in some seconds
    ad = grid.await_state("1.0", "completed")
    assert "the site shows only 0 of" in ad["LastHoldReason"]
    assert (ad["NumJobStarts"], files_in(grid.folder / "results")) == (2, ["a"])


def test_kept_outputs_last_until_they_are_fetched_or_discarded(grid, plain_host):
    workdir = grid.add_site("far", plain_host)
    grid.configure("far", 'output_size = "1KB"')
    grid.submit(
        "mkdir big; cd big; seq 1000 >a; seq 400000 >b; seq 600 | xargs touch; echo said", "", "--wait"
    )
    grid("retry", 1)
    grid("wait")
    grid("site", "clean", "far")
    grid.submit("true", "", "--wait")
    grid.stop()
    with closing(sqlite3.connect(grid.client.home.database)) as database, database:
        database.execute("UPDATE events SET time = time - 7200")
        database.execute("UPDATE clusters SET submitted = submitted - 7200")
    with (grid.home / "config.toml").open("a") as config:
        config.write('[history]\nkeep = "1h"\n')
    until(lambda: [ad["ClusterId"] for ad in grid.jobs()] == [1], what="old history to be deleted")
    assert "`grid fetch 1.0`" in grid("site", "remove", "far", code=2).stderr
    assert [record["Files"] for record in grid.job("1.0")["KeptOutputs"]] == [603, 603]
    assert len(matching(workdir, "*/kept/*/big/a")) == 2

    assert "not a path inside" in grid("fetch", "1.0", "../other", code=2).stderr
    assert "absent is not among them" in grid("fetch", "1.0", "big/a", "absent", code=1).stderr
    grid("fetch", "1.0", "big/a")
    assert files_in(grid.folder / "big") == ["a"]
    grid("fetch", "1.0", "big/1", "--discard")
    assert [record["Files"] for record in grid.job("1.0")["KeptOutputs"]] == [603, 601]

    grid.write("big/b", "mine\n")
    assert "under another name" in grid("fetch", 1).stderr
    contents = sorted(path.read_text()[:9] for path in (grid.folder / "big").iterdir())
    assert contents == [""] * 600 + ["1\n2\n3\n4\n5"] * 2 + ["mine\n"]
    assert grid.read("out.1.0") == "said\n"
    assert not matching(workdir, "*/kept/*") and "kept at" not in grid("q").stdout
    assert "Nothing of 1 is kept" in grid("fetch", 1).stderr


def test_kept_outputs_that_the_site_purged_are_reported(grid, plain_host):
    workdir = grid.add_site("far", plain_host)
    grid.configure("far", "output_files = 1")
    grid.submit("mkdir d$1; cd d$1; touch a b c d", "", "--wait", count=3)
    shutil.rmtree(matching(workdir, "*/kept/*/d0")[0].parent)
    for path in matching(workdir, "*/kept/*/d1/[abc]"):
        path.unlink()
    assert "the site no longer has" in grid("fetch", "1.0", code=1).stderr
    assert "far no longer had at least" in grid("fetch", "1.1").stderr
    grid("fetch", "1.0", "--discard")
    assert "outputs of 1.2 stay at far" in grid("site", "remove", "far", "--force").stderr
    assert len(matching(workdir, "*/kept/*/d2/*")) == 4
    assert not any("KeptOutputs" in ad for ad in grid.jobs())


def test_a_dag_gets_all_that_its_nodes_make(grid):
    grid.configure("local", "output_files = 1")
    for name, script in {"parent": "mkdir d; echo 1 >d/a; echo 2 >d/b", "child": "cat d/* >both"}.items():
        grid.write(f"{name}.sh", f"#!/bin/sh\n{script}\n", 0o755)
    grid.write("parent.sub", "executable = parent.sh\nqueue\n")
    grid.write("child.sub", "executable = child.sh\ntransfer_input_files = d\nqueue\n")
    grid.write("main.dag", "JOB A parent.sub\nJOB B child.sub\nPARENT A CHILD B\n")
    grid("dag", "submit", "main.dag", "--wait")
    assert grid.read("both") == "1\n2\n"
