"""The manager as a process: how it starts, who can reach it, and what damage it survives."""

import os
import pty
import shutil
import subprocess

import psutil
import pytest

from gridmanager.home import Home
from tests.researcher import GRID, until


@pytest.mark.no_fork
def test_start_status_and_stop(grid):
    assert grid.json("daemon", "status", code=1) == {"running": False, "pid": None}
    grid.submit(f"until [ -e {grid.root}/go ]; do sleep 0.1; done; echo done")
    grid.await_state("1.0", "running")
    assert str(grid.manager()["pid"]) in grid("daemon", "start").stdout
    assert "1 running" in grid("daemon", "status").stdout
    grid("daemon", "stop")
    assert "not running" in grid("daemon", "stop").stdout
    (grid.root / "go").touch()
    grid("wait")
    assert (grid.read("out.1.0"), grid.job("1.0")["NumJobStarts"]) == ("done\n", 1)


def test_only_its_user_can_open_the_socket_and_the_queue(grid):
    grid.home.mkdir()
    grid.home.chmod(0o755)
    subprocess.run([GRID, "daemon", "start"], env=grid.env, umask=0, check=True, capture_output=True)
    for name in ("run", "run/manager.sock", "queue.sqlite", "queue.sqlite-wal", "manager.log"):
        assert (grid.home / name).stat().st_mode & 0o077 == 0, name
    assert psutil.Process(grid.manager()["pid"]).net_connections("inet") == []
    grid.stop()
    (grid.home / "run").chmod(0o777)
    assert "only you can open" in grid("q", code=2).stderr


def test_many_clients_start_one_manager(grid):
    grid.write("a.sub", "executable = /bin/true\nhold = true\nqueue\n")
    clients = [grid.start("submit", "a.sub") for _ in range(10)]
    said = {client.communicate() for client in clients}
    assert said == {(f"1 job submitted to cluster {n}.\n", "") for n in range(1, 11)}
    assert grid.log().count("started as process") == 1


@pytest.mark.no_fork
def test_a_dead_helper_is_replaced(grid):
    grid.submit(f"until [ -e {grid.root}/go ]; do sleep 0.1; done", "grid_resource = batch fork")
    grid.await_state("1.0", "running")
    first = grid.manager()["helpers"]["local"]
    psutil.Process(first).kill()
    until(lambda: grid.manager()["helpers"].get("local", first) != first)
    (grid.root / "go").touch()
    grid("wait")
    assert grid.job("1.0")["NumJobStarts"] == 1


def test_the_users_own_modules_are_never_imported(grid):
    for name in ("backends/__init__", "credentials", "gahp", "classads", "gridmanager", "json"):
        grid.write(f"{name}.py", "raise SystemExit('the user\\'s own module')\n")
    grid.env["PYTHONPATH"] = "."
    assert grid("run", "--", "echo", "fine", code=None).returncode != 0  # the modules would do harm
    del grid.env["PYTHONPATH"]
    assert grid("run", "--", "echo", "fine").stdout == "fine\n"


def test_commands_import_no_heavy_library(grid):
    grid.submit("true")
    grid.env["PYTHONPROFILEIMPORTTIME"] = "1"
    for call in ("submit job0.sub --wait", "q", "run true", "edit 1 priority=1", "site list", "logs 1"):
        imported = {line.rpartition("|")[2].strip() for line in grid(*call.split()).stderr.splitlines()}
        assert "gridmanager.client" in imported
        assert not imported & {"aiohttp", "asyncssh", "sqlalchemy", "backends"}, call


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("queue.sqlite", b"not a database" * 100, "queue.sqlite"),
        ("config.toml", b"[sites.far\n", "line 1"),
        ("spool", b"", "spool"),
        ("run", b"", "run"),
    ],
)
def test_damaged_state_is_named_and_left_as_it_is(grid, name, content, phrase):
    grid.home.mkdir()
    (grid.home / name).write_bytes(content)
    assert phrase in grid("q", code=2).stderr
    assert (grid.home / name).read_bytes() == content
    (grid.home / name).unlink()
    assert grid.jobs() == []


@pytest.mark.parametrize("home", ["/dev/null/state", "~no-such-user/state"])
def test_an_impossible_home(grid, home):
    grid.env["GRID_HOME"] = home
    assert "set GRID_HOME" in grid("q", code=2).stderr


def test_a_home_too_long_for_a_socket_and_the_default_home(grid):
    del grid.env["GRID_HOME"]
    grid.env["HOME"] = str(home := grid.root / ("long " * 20))
    assert grid("run", "--", "echo", "fine").stdout == "fine\n"
    state = Home.at(home / ".local/state/gridmanager")
    assert state.database.exists()
    grid.stop()
    shutil.rmtree(state.sockets())  # it lies outside the test's folder


def test_a_wait_shows_a_bar_on_a_terminal(grid):
    grid.submit(f"[ $1 = 0 ] || until [ -e {grid.root}/go ]; do sleep 0.1; done", count=2)
    ours, theirs = pty.openpty()
    env = grid.env | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([GRID, "wait"], env=env, stdin=theirs, stdout=theirs, stderr=theirs) as wait:
        screen = b""
        try:
            while b"1 done, 1 running" not in screen:
                screen += os.read(ours, 4096)
        finally:
            (grid.root / "go").touch()
        while b"Finished: 2 done." not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert wait.returncode == 0
