"""A damaged, restored, copied or moved queue runs no job twice. The sites are real."""

import shutil
import socket
import subprocess

import pytest

from tests.e2e.pool_user import ONLY_IN_POOL
from tests.researcher import Researcher, until
from tests.testbeds.witness import Witness

MOVED = "This queue has moved"


def counted(grid, name, count=1, commands="", wait=""):
    """Submit local jobs that note each start. Returns their cluster, and a function that lists the starts."""
    runs = grid.root / f"runs.{name}"
    gate = f"until [ -e {grid.root}/{wait} ]; do sleep 0.1; done" if wait else ""
    cluster = grid.submit(f"echo $1 >>{runs}; {gate}\necho $1", commands, count=count)
    return cluster, lambda: sorted(runs.read_text().split()) if runs.exists() else []


def copy(source, target):
    subprocess.run(["cp", "-a", source, target], check=True, capture_output=True)


def in_doubt(grid):
    ads = (ad for ad in grid.jobs() if ad["GridState"] == "held" and "may have run" in ad["HoldReason"])
    return [f"{ad['ClusterId']}.{ad['ProcId']}" for ad in ads]


def files(folder):
    return sorted(str(path) for path in folder.rglob("*"))


def overwrite_pages(path):
    with path.open("r+b") as file:
        file.seek(3 * 4096)
        file.write(b"\xff" * 5 * 4096)


DAMAGE = {
    "is empty": lambda path: path.write_bytes(b""),
    "is missing": lambda path: path.unlink(),
    "malformed": lambda path: path.write_bytes(path.read_bytes()[:20480]),
    "is damaged": overwrite_pages,
}


def test_damage_is_named_and_the_backup_mends_it(grid):
    done, _ = counted(grid, "done")
    grid("wait", done)
    until(grid.client.home.backup.exists)
    held, runs = counted(grid, "held", commands="hold = true")
    grid.stop()
    database = grid.client.home.database
    assert grid.client.home.backup.stat().st_mode & 0o077 == 0
    whole, stored = database.read_bytes(), files(grid.home / "store")
    for phrase, damage in DAMAGE.items():
        database.write_bytes(whole)
        damage(database)
        left = database.exists() and database.read_bytes()
        said = grid("q", code=2).stderr
        assert phrase in said and "grid database recover" in said
        assert (database.exists() and database.read_bytes(), files(grid.home / "store")) == (left, stored)
    assert "queue.sqlite.damaged" in grid("database", "recover").stdout
    assert (grid.home / "queue.sqlite.damaged").read_bytes() == left
    assert (grid.job(done)["GridState"], in_doubt(grid)) == ("completed", [f"{held}.0"])
    grid("release", "--constraint", "InDoubt")
    grid("wait", held)
    assert runs() == ["0"]
    assert "nothing to recover" in grid("database", "recover", code=2).stderr


@pytest.mark.parametrize("restored", ["database", "open database", "folder"])
def test_a_restored_queue_runs_no_local_job_again(grid, restored):
    grid.configure("local", "max_jobs = 1")
    cluster, runs = counted(grid, "sweep", 3, "periodic_release = true", wait="go")
    grid.await_state(f"{cluster}.0", "running")
    grid.write("data", "old")
    transfer = grid.json("data", "copy", "data", "copied", "--set", "hold=true")["cluster"]
    grid.stop()
    copy(grid.home, old := grid.root / "old")
    (grid.root / "go").touch()
    grid("release", transfer)
    grid("wait")
    later, _ = counted(grid, "later")
    grid("wait", later)
    grid.stop()
    if restored == "open database":  # whose write-ahead log then has the latest serial number
        grid("retry", later)
    if restored == "folder":
        grid.home.rename(grid.root / "newer")
        copy(old, grid.home)
    else:
        shutil.copyfile(old / "queue.sqlite", grid.client.home.database)
    until(lambda: not grid.manager()["running"])
    assert "grid database recover" in grid("q", code=2).stderr
    said = grid("database", "recover", "--from", old / "queue.sqlite").stdout
    assert f"not used again: {later}." in said
    until(lambda: len(in_doubt(grid)) == 4, what="all to be held")
    fresh, _ = counted(grid, "fresh")
    grid("wait", fresh)
    assert (fresh, runs()) == (later + 1, ["0", "1", "2"])


def test_a_crash_and_new_permissions_are_no_damage(grid):
    cluster, runs = counted(grid, "one", wait="go")
    grid.await_state(f"{cluster}.0", "running")
    marks = [grid.home / "mark", *(grid.root / "home/.cache/gridmanager/marks").iterdir()]
    early = marks[0].read_bytes()
    for left in (early, bytes(64), b""):  # what a power cut can leave of a file that was not flushed
        grid("edit", cluster, f"priority={len(left)}")
        grid.kill_manager()
        for mark in marks:
            mark.write_bytes(left)
        (grid.home / "identity").chmod(0o400)
        grid("q")
    (grid.root / "go").touch()
    grid("wait")
    assert (len(marks), runs()) == (2, ["0"])


def test_a_copy_starts_nothing_until_it_replaces_the_original(grid):
    cluster, runs = counted(grid, "one", commands="hold = true")
    with Researcher() as other:
        other.env["HOME"] = grid.env["HOME"]
        subprocess.run(["cp", "-a", grid.home, other.home], capture_output=True)
        assert f"is a copy of the queue in {socket.gethostname()}" in other("q", code=2).stderr
        grid("q")
        other("database", "recover")
        assert MOVED in grid("release", cluster, code=2).stderr
        other("release", cluster)
        other("wait")
    assert MOVED in grid("q", code=2).stderr
    assert runs() == ["0"]


def test_attempts_made_after_the_backup_are_picked_up(grid, slurm):
    workdir, jobs = grid.add_site("north", slurm), Witness(grid, slurm)
    grid("glidein", "start", "north", "--cpus", 2)
    until(lambda: grid.client.slots())
    script = "[ $1 = 0 ] || pause; echo $1"
    batch = jobs.submit(script, "hold = true\nuniverse = grid\ngrid_resource = batch slurm north", count=2)
    pooled = jobs.submit(script, f"hold = true\n{ONLY_IN_POOL}", count=2)
    grid.stop()
    shutil.copyfile(grid.client.home.backup, grid.root / "backup")
    grid("release", batch, pooled)
    for id in (batch, pooled):
        grid.await_state(f"{id}.0", "completed")
        grid.await_state(f"{id}.1", "running")
    until(lambda: len(list(workdir.glob("*/attempts/*"))) == 2, what="the finished attempt to go")
    grid.kill_manager()
    grid.client.home.database.write_bytes(b"")
    shutil.copyfile(grid.root / "backup", grid.client.home.backup)
    assert "is empty" in grid("q", code=2).stderr
    grid("database", "recover")
    for id in (batch, pooled):
        grid.await_state(f"{id}.1", "running")
    jobs.go()
    for id in (batch, pooled):
        grid.await_state(f"{id}.1", "completed")
        assert (jobs.starts(id), grid.read(f"out.{id}.1")) == ([1, 1], "1\n")
    assert in_doubt(grid) == [f"{batch}.0", f"{pooled}.0"]
    grid("glidein", "stop", "--all")


def test_a_recovered_dag_waits_while_its_nodes_run_on(grid):
    grid.write(
        "node.sh",
        f"#!/bin/sh\necho $1 >>{grid.root}/runs\nuntil [ -e {grid.root}/$1 ]; do sleep 0.1; done",
        0o755,
    )
    grid.write("node.sub", "executable = node.sh\narguments = $(JOB)\nqueue\n")
    grid.write("a.dag", "JOB A node.sub\nJOB B node.sub\nPARENT A CHILD B\n")
    grid("dag", "submit", "a.dag")
    until(lambda: (grid.root / "runs").exists())
    grid.stop()
    grid.client.home.database.unlink()
    grid("database", "recover")
    (grid.root / "A").touch()
    grid.await_state("2.0", "completed")
    assert (in_doubt(grid), len(grid.jobs())) == (["1.0"], 2)
    (grid.root / "B").touch()
    grid("release", 1)
    grid("wait", 1)
    assert (grid.root / "runs").read_text() == "A\nB\n"


@pytest.mark.parametrize("first", ["is stopped", "runs on"])
def test_a_site_tells_the_first_computer_that_a_copy_has_gone_on(grid, slurm, first):
    grid.add_site("north", slurm)
    grid.configure("north", "max_jobs = 1")
    jobs = Witness(grid, slurm)
    cluster = jobs.submit("pause", count=2)
    jobs.await_starts(cluster)
    grid.stop()
    with Researcher() as other:
        copy(grid.home, other.home)
        if first == "runs on":
            grid("q")
        assert "is a copy" in other("q", code=2).stderr
        other("database", "recover")
        until(lambda: not grid.manager()["running"])
        jobs.go()
        other("release", f"{cluster}.1")
        other("wait")
    assert MOVED in grid("q", code=2).stderr
    assert jobs.starts(cluster) == [1, 1]


def test_a_queue_moves_while_its_jobs_run(grid, slurm):
    grid.add_site("north", slurm)
    grid.configure("north", "max_jobs = 2")
    home, jobs = grid.root / "home", Witness(grid, slurm)
    grid.folder = home / "study"
    grid.write("input", "data")
    grid.env["SECRET"] = "inherited"
    commands = f"transfer_input_files = {grid.folder}/input\nlog = events\ngetenv = SECRET"
    cluster = jobs.submit("pause; echo $(cat input) $SECRET", commands, count=3)
    jobs.await_starts(cluster, 2)
    grid.write("node.sub", "executable = /bin/cat\ninput = input\noutput = $(JOB).out\nqueue\n")
    grid.write("a.dag", f"JOB A node.sub\nJOB B {grid.folder}/node.sub\nPARENT A CHILD B\n")
    grid("dag", "submit", "a.dag")
    local, _ = counted(grid, "local", commands="universe = local", wait="never")
    grid.await_state(f"{local}.0", "running")
    assert f"({local}.0)" in grid("database", "export", grid.root / "queue.tar", code=2).stderr
    grid("rm", local)
    grid("wait", local, code=1)
    grid("database", "export", archive := grid.root / "queue.tar")
    assert MOVED in grid("q", code=2).stderr and archive.stat().st_mode & 0o077 == 0
    with Researcher() as other:
        other.folder = other.root / "home" / "study"
        grid.folder.rename(other.folder)
        grid.folder = grid.root
        shutil.rmtree(grid.home / "spool")
        assert "not a whole file" in other("database", "import", "input", code=2).stderr
        assert other("database", "import", archive).stderr == ""
        (other.folder / "input").write_text("edited since")
        jobs.go()
        other("wait", cluster, "a.dag")
        assert [other.read(f"out.{cluster}.{proc}") for proc in range(3)] == ["data inherited\n"] * 3
        assert (other.read("B.out"), other.read("events").count("Job terminated")) == ("data", 3)
        assert "has a queue already" in other("database", "import", archive, code=2).stderr
        assert "Traceback" not in other.log()
    assert (jobs.starts(cluster), (home / "study").exists()) == ([1, 1, 1], False)
    assert MOVED in grid("q", code=2).stderr


def test_a_job_at_a_site_with_no_host_cannot_move(grid):
    grid.configure("here", f'batch = "fork"\nworkdir = "{grid.root}/here"')
    cluster, runs = counted(grid, "one", wait="go")
    until(runs)
    assert f"({cluster}.0)" in grid("database", "export", "queue.tar", code=2).stderr
    (grid.root / "go").touch()
    grid("wait")
    assert not (grid.folder / "queue.tar").exists()


def test_a_job_at_a_gateway_is_picked_up(grid, peer):
    grid.env |= peer.env
    grid("site", "add", "far", peer.target, *peer.options, "--set", "poll=1")
    cluster, runs = counted(grid, "far", commands="hold = true", wait="go")
    grid.stop()
    old = grid.client.home.database.read_bytes()
    grid("release", cluster)
    until(runs)
    grid.stop()
    grid.client.home.database.write_bytes(old)
    grid.client.home.backup.unlink()
    assert "is an older copy" in grid("q", code=2).stderr
    grid("database", "recover")
    (grid.root / "go").touch()
    grid("wait")
    assert (runs(), grid.read(f"out.{cluster}.0")) == (["0"], "0\n")


def test_a_restored_postgresql_queue_is_recovered(grid, postgres):
    def use(url):
        grid.stop()
        (grid.home / "config.toml").write_text(f'[database]\nurl = "{url}"\n')

    grid.home.mkdir()
    use(url := postgres.database())
    cluster, runs = counted(grid, "one", commands="hold = true")
    grid.stop()
    name = url.rpartition("/")[2].partition("?")[0]
    postgres.sql(f"CREATE DATABASE {name}_old TEMPLATE {name} OWNER grid")
    grid("release", cluster)
    grid("wait")
    use(postgres.database())
    assert "is empty, and it held a queue" in grid("q", code=2).stderr
    use(url.replace(name, f"{name}_old"))
    assert "is an older copy" in grid("q", code=2).stderr
    grid("database", "recover")
    assert (in_doubt(grid), runs()) == ([f"{cluster}.0"], ["0"])
