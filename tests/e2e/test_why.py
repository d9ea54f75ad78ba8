"""What `grid why` says of each cause. And `grid q --watch`."""

import shlex
import signal
import socket

import pytest

from gridmanager.cli.watching import Forecast
from gridmanager.client import ApiError
from tests.credentials.peers import running
from tests.e2e.pool_members import configure_pool, desktop
from tests.e2e.ssh_user import ASKS_FOR_CODE, adding
from tests.researcher import until
from tests.testbeds.grid_security import ORGANISATION, Authority
from tests.testbeds.service import Service

SETTINGS = """
sites = ["local"]
[data]
max_per_endpoint = 1
[pool.limits]
licence = 1
[sites.local]
max_jobs = 4
attributes = { Bandwidth = 10, Room = "attic" }
"""


@pytest.fixture(scope="module")
def service(module_grid):
    with running(Authority) as authority, Service(module_grid, authority, SETTINGS) as service:
        yield service


@pytest.fixture
def here(service):
    with service.operator.turn() as grid:
        yield grid


def why(grid, *which):
    told = grid.client.why(*map(str, which), typical=True)
    return "\n".join(told["reasons"]), told["command"]


def follow(grid, command):
    for part in command.split(" && grid "):
        grid(*shlex.split(part.removeprefix("grid ")))


def gate(grid):
    return f"until [ -e {grid.folder}/go ]; do sleep 0.1; done"


def test_a_clause_and_a_request_that_fit_nowhere(here):
    wanted = 'requirements = (Room == "attic" || Room == "hall") && Bandwidth >= 40 && HasLaser'
    id = here.submit("true", f"request_cpus = 9\n{wanted}")
    *_, reasons, nearest, command = here("why", id).stdout.splitlines()
    assert "it asks for 9 cores, and there are 4" in reasons
    assert "Bandwidth >= 40 does not hold (Bandwidth is 10)" in reasons and "HasLaser is undefined" in reasons
    assert nearest.endswith("with request_cpus=4 and with Bandwidth >= 10 and without HasLaser.")
    follow(here, command.removeprefix("Next: "))
    assert here.client.wait([str(id)])["outcome"] == "succeeded"
    assert why(here, id) == ("It succeeded.", None)
    assert '"hall"' in here.job(id)["Requirements"]


def test_a_limit_a_hold_and_a_failure_and_what_a_remote_user_is_told(here, service):
    first = here.submit(gate(here), "concurrency_limits = licence")
    here.await_state(first, "running")
    assert why(here, first)[1] == f"grid logs {first}.0 --follow"
    second = here.submit("exit $1", "concurrency_limits = licence", count=2)
    reasons, command = why(here, second)
    assert "limit licence is used up: other jobs have 1 of 1" in reasons
    assert command == f"grid wait {second}.0"
    here.client.act("hold", [f"{second}.1"], reason="`grid rm --all` now")
    reasons, release = why(here, second)
    assert "`grid rm --all` now" in reasons and release == f"grid release {second}.1"

    alice = service.client("alice")
    ad = {"Cmd": "/bin/true", "TransferExecutable": False, "ConcurrencyLimits": "licence"}
    hers = alice.why(str(alice.submit_ads([ad])["cluster"]))["reasons"]
    assert hers[0] == "Its concurrency limit licence is used up."
    with pytest.raises(ApiError, match="there is no job"):
        alice.why(str(first))

    (here.folder / "go").touch()
    follow(here, release)
    here.client.wait([str(second)])
    assert why(here, second) == ("It failed with exit code 1.", f"grid logs {second}.1")


def test_an_expired_credential(here, service):
    holder, path = service.authority.issue(f"{ORGANISATION}/CN=me"), here.folder / "my proxy"
    holder.proxy(3600).save(path)
    id = here.submit("true", f"x509userproxy = {path}\nrequirements = false")
    assert "and is not renewed automatically" in why(here, id)[0]
    holder.proxy(-60).save(here.folder / "stale")
    (here.folder / "stale").replace(path)
    here.await_state(id, "held")
    reasons, command = why(here, id)
    assert "expired at" in reasons and command == "grid proxy init --help"  # it has no certificate for `init`


def test_a_transfer_that_stalls_one_that_waits_for_it_and_a_job_that_needs_one(here):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/a"
        here.write("copy.sub", f"data_source = {url}\ndata_destination = a.$(Process)\nqueue 2\n")
        id = here.json("submit", "copy.sub")["cluster"]
        here.await_state(f"{id}.0", "running")
        assert why(here, f"{id}.0")[0].startswith("It has copied 0 bytes")
        assert "It waits for its turn at" in why(here, f"{id}.1")[0]
        job = here.submit("true", f"transfer_input_files = {url}")
        here.await_state(job, "submitting")
        assert why(here, job) == (
            "It is on its way to local: its URLs are being fetched.",
            f"grid wait {job}.0",
        )
        here.client.act("remove")


def test_a_dag_and_its_nodes_while_it_is_watched(here):
    here.write("wait.sh", f"#!/bin/sh\n{gate(here)}\n", 0o755)
    here.write("wait.sub", "executable = wait.sh\nqueue\n")
    here.write("bad.sub", "executable = /bin/false\nerror = bad.err\nqueue\n")
    nodes = [*(f"JOB {name} wait.sub" for name in ("A", "B", "C", "other", "never")), "JOB bad bad.sub"]
    links = ["PARENT A CHILD B", "PARENT B CHILD C", "PARENT bad CHILD never", "PRIORITY A 9"]
    limit = ["CATEGORY A few", "CATEGORY other few", "MAXJOBS few 1"]
    here.write("w.dag", "\n".join([*nodes, *links, *limit, ""]))
    id = here.json("dag", "submit", "w.dag")["cluster"]
    until(lambda: "Node bad failed" in why(here, id)[0] and "It runs at" in why(here, id, "A")[0])
    told = here("why", "w.dag", "C").stdout
    assert told == f"Node C waits for its parent B (waiting).\nNext: grid why {id} A\n"
    assert why(here, id, "never") == (
        "Node never will not run, because of its parent bad (failed).",
        f"grid why {id} bad",
    )
    assert "the MAXJOBS of 1 for its category few" in why(here, id, "other")[0]
    assert why(here, id)[1] == why(here, id, "bad")[1] and why(here, id)[1].startswith("grid logs ")
    with pytest.raises(ApiError, match="did you mean 'other'"):
        why(here, id, "othr")

    with here.start("q", "--watch") as watcher:
        try:
            rows = (line for line in watcher.stdout if "w.dag" in line)
            assert "100%" not in next(rows)
            (here.folder / "go").touch()
            assert next(row for row in rows if "100%" in row).split()[4:6] == ["4", "1"]
        finally:
            watcher.send_signal(signal.SIGINT)
        assert "Traceback" not in watcher.communicate()[1]


def test_a_login_the_nearest_of_two_sites_and_a_sites_own_reason(grid, make_sshd, slurm):
    grid.add_site("east", slurm)
    grid.configure("east", "attributes = { Bandwidth = 30 }")
    grid.configure("west", f'batch = "fork"\nworkdir = "{grid.root}/west"\nattributes = {{ Bandwidth = 10 }}')
    id = grid.submit("true", "requirements = Bandwidth > 50")
    until(lambda: "No site or slot satisfies Bandwidth > 50." in why(grid, id)[0])
    reasons, command = why(grid, id)
    assert "The nearest is east" in reasons and command == f"grid edit {id}.0 'requirements=Bandwidth >= 30'"

    late = grid.submit("true", "batch_extra_submit_args = --begin=now+1hour", "--site", "east")
    until(lambda: "BeginTime" in why(grid, late)[0])
    assert f"the queue of east as {grid.job(late)['GridJobId']}" in why(grid, late)[0]
    grid.configure("east", "max_jobs = 1")
    assert "the site's max_jobs is 1" in why(grid, grid.submit("true", "", "--site", "east"))[0]
    grid.client.act("remove")
    grid.await_state(late, "removed")

    grid(*adding(make_sshd(ASKS_FOR_CODE), "asyncssh"))
    id = grid.submit("true", "", "--site", "north")
    until(lambda: why(grid, id)[1] == "grid site login north")
    assert "north: needs login" in why(grid, id)[0]


def test_an_invited_computer_that_is_too_small(grid):
    configure_pool(grid)
    (grid.folder / "lab.pyz").write_bytes(
        grid.client.invite("lab", cpus=1, policy={"Start": False})["program"]
    )
    id = grid.submit("true", 'requirements = Site == "lab"\nrequest_cpus = 2')
    assert "lab: none of its computers is connected" in why(grid, id)[0]
    with desktop(grid, "lab.pyz"):
        until(lambda: "lab: it fits none of its computers: it asks for 2 cores" in why(grid, id)[0])
        assert why(grid, id)[1] == f"grid edit {id}.0 request_cpus=1"
        grid("edit", id, "request_cpus=1")
        assert "whose owner lets it start" in why(grid, id)[0]


def test_the_time_left_follows_the_recent_rate():
    forecast = Forecast(submitted=0)
    assert forecast.see(3600, 0, 1000) is None
    for second in range(1, 101):  # the hour in the site's queue is behind it
        left = forecast.see(3600 + second, 2 * second, 1000 - 2 * second)
    assert left == pytest.approx(400)
    assert forecast.see(3700.25, 200, 800) == pytest.approx(399.75)
    assert forecast.see(3800, 200, 800) == pytest.approx(800)
    assert Forecast(submitted=0).see(100, 10, 30) == pytest.approx(300)
