"""No command waits for the manager without a word."""

import socket

import psutil
import pytest

from gridmanager.client import Client, Login, Unresponsive, remote, silence
from tests.researcher import until


@pytest.fixture
def manager(grid):
    grid.start("daemon", "start").communicate()  # not through a fork server, whose command line differs
    grid.submit(f"until [ -e {grid.root}/go ]; do sleep 0.1; done")
    process = psutil.Process(grid.manager()["pid"])
    yield process
    process.resume()


@pytest.fixture
def hasty(monkeypatch):
    for name, seconds in {"LOOK": 0.05, "STOPPED": 0.2, "WARN": 0.1, "STUCK": 0.3}.items():
        monkeypatch.setattr(silence, f"{name}_SECONDS", seconds)


def test_timeouts_hold_and_the_stopped_manager_is_named(grid, manager):
    manager.suspend()
    advice = f"`kill -CONT {manager.pid}`"
    patient = grid.start("wait")
    for call in ("wait --timeout 1", "submit job0.sub --wait --timeout 1"):
        assert advice in grid(*call.split(), code=124, timeout=30).stderr
    assert advice in patient.stderr.readline()
    (grid.root / "go").touch()
    manager.resume()
    assert "Finished" in patient.communicate()[1]


def test_the_client_gives_up_on_a_stopped_manager(grid, manager, hasty):
    manager.suspend()
    client, large = Client(grid.home), [{"Cmd": "x" * 1000}] * 5000
    for request in (client.status, client.stop, lambda: client.submit_ads(large)):
        with pytest.raises(Unresponsive, match=f"process {manager.pid}, is stopped"):
            request()
    manager.kill()
    manager.resume = lambda: None
    until(lambda: not grid.manager()["running"])


def test_a_stuck_manager_is_named(grid, manager, hasty, monkeypatch, caplog):
    """It is stopped, and taken for one that hangs in a system call."""
    monkeypatch.setattr(silence, "_examine", lambda pid: (pid, False, 0))
    manager.suspend()
    with pytest.raises(Unresponsive, match=f"kill -KILL {manager.pid}"):
        list(Client(grid.home).jobs())
    assert f"process {manager.pid}, has not answered" in caplog.text


def test_a_long_request_is_not_cut_off(grid, monkeypatch):
    grid("daemon", "start")
    monkeypatch.setattr(silence, "STUCK_SECONDS", 2)
    body = {"after": grid.client.feed(None)["last"], "timeout": 3.5}
    assert grid.client.connection.call("POST", "events/query", body)["events"] == []


def test_a_timeout_holds_for_a_remote_manager(monkeypatch):
    monkeypatch.setattr(remote, "OVERTIME_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(Unresponsive, match=f"timed out: {url}"):
            Client(url=url, login=Login(token_text="unused")).wait(timeout=0.1)
