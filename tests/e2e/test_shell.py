"""`grid shell` and `--port`, through a pseudo-terminal, on real Slurm and on this computer."""

import random
import socket
import subprocess
import urllib.request

import pytest

from gridmanager.cli.ports import is_own
from gridmanager.client import ApiError
from tests.credentials.peers import running
from tests.e2e.pool_user import ONLY_IN_POOL, Site
from tests.e2e.terminal import Terminal
from tests.researcher import Researcher, until
from tests.testbeds.grid_security import Authority
from tests.testbeds.machine import account
from tests.testbeds.relay import Relay
from tests.testbeds.service import Service

PAGE = random.Random(1).randbytes(3 << 20)
SERVER = "/usr/bin/python3 -m http.server --bind 127.0.0.1"


@pytest.fixture(scope="module")
def north(module_grid, slurm):
    with Relay(slurm.sshd) as relay:
        routes = '[[sites.north.routes]]\nsetup = "export FROM_SETUP=loaded"'
        site = Site(module_grid, "north", slurm, routes, via=relay)
        site.relay = relay
        yield site


@pytest.fixture
def grid(module_grid):
    with module_grid.turn():
        yield module_grid


@pytest.fixture
def port(slurm):
    return slurm.sshd.reserve_ports()[0]


def started(grid, site, commands="", count=1):
    grid.write("given", "an input")
    commands = f"environment = OWN=yes\ntransfer_input_files = given\n{commands}"
    cluster = grid.submit("until [ -e enough ]; do sleep 0.2; done", commands, "--site", site, count=count)
    grid.await_state(id := f"{cluster}.{count - 1}", "running")
    return id


def fetched(port):
    def page():
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as reply:
                return reply.read()
        except OSError:  # the job's server is not yet up
            return None

    url = f"http://127.0.0.1:{port}/page"
    return until(page)


@pytest.mark.parametrize("route", ["batch", "glide-in", "local"])
def test_a_shell_has_the_jobs_sandbox_and_a_real_terminal(grid, north, route):
    if route == "glide-in":
        (glidein,) = north.start("--cpus", 1)
    where = "local" if route == "local" else "north"
    id = started(grid, where, ONLY_IN_POOL * (route == "glide-in"), count=2 if route == "batch" else 1)
    with Terminal(grid, "shell", id) as terminal:
        assert terminal.prompt() == id
        setup = "loaded" * (route != "local")
        assert (
            terminal.ask("echo `cat given`,$OWN,$FROM_SETUP,$TERM") == f"an input,yes,{setup},xterm-256color"
        )
        if route == "batch":
            assert terminal.ask("echo $SLURMD_NODENAME,$SLURM_STEP_ID") == "node1,"
            assert "grid-shell" in north.cluster.batch.run("squeue", "--steps", "-o", "%j").stdout
        assert terminal.ask("stty size") == "30 100"
        terminal.resize(50, 132)
        assert terminal.ask("stty size") == "50 132"
        terminal.type("yes flood\r")
        terminal.expect("flood\r\nflood")
        terminal.type("\x03")
        terminal.prompt()
        assert terminal.ask("echo $?") == "130"
        terminal.type("echo by hand >made; exit 7\r")
        assert terminal.exit_code() == 7
    assert grid.job(id)["GridState"] == "running"
    with Terminal(grid, "shell", id) as terminal:
        terminal.prompt()
        terminal.type("touch enough\r")
        assert terminal.exit_code() == 255
    grid.await_state(id, "completed")
    assert grid.read("made") == "by hand\n"
    if route == "glide-in":
        grid("glidein", "stop", glidein)
        until(lambda: not north.glideins())


def test_an_allocation_outlasts_a_cut_link_and_brings_its_files_home(grid, north, port):
    grid.write("notes/a", "old\n")
    (grid.folder / "page").write_bytes(PAGE)
    options = ["--project-dir", ".", "--cpus", 2, "--time", "20m", "--port", f"0:{port}"]
    with Terminal(grid, "shell", "--site", "north", *options) as terminal:
        here = terminal.expect(r"http://localhost:(\d+)/")[1]
        id = terminal.prompt()
        assert terminal.ask("echo $SLURM_CPUS_PER_TASK") == "2"
        terminal.type(f"echo new >notes/a; {SERVER} {port}\r")
        assert fetched(here) == PAGE
        north.relay.cut()
        terminal.expect(f"the link was lost. If it still runs, `grid shell {id}` opens another")
        assert terminal.exit_code() == 255
    north.relay.restore()
    grid("site", "login", "north")
    with Terminal(grid, "shell", id) as terminal:
        terminal.prompt()
        terminal.type("cp notes/a notes/b; exit\r")
        assert terminal.exit_code() == 0
    assert grid.job(id)["GridState"] == "completed"
    assert (grid.read("notes/a"), grid.read("notes/b")) == ("new\n", "new\n")


def test_grid_run_forwards_a_port(grid, port):
    (grid.folder / "page").write_bytes(PAGE)
    command = ["--site", "local", "--project-dir", ".", "--port", f"0:{port}", "--", *SERVER.split(), port]
    with Terminal(grid, "run", *command) as terminal:
        assert fetched(terminal.expect(r"http://localhost:(\d+)/")[1]) == PAGE
        terminal.type("\x03")
        assert terminal.exit_code() == 130


def test_a_failed_job_can_be_looked_into(grid, north):
    grid.write("given", "as submitted")
    held = grid.submit("echo kept >clue", "transfer_output_files = absent", "--site", "north")
    failed = grid.submit("echo left >clue; exit 1", "transfer_input_files = given", "--site", "local")
    grid("wait", held, failed, code=1)
    grid.write("given", "edited")
    with Terminal(grid, "shell", held) as terminal:
        terminal.expect("its kept sandbox")
        terminal.prompt()
        assert terminal.ask("cat clue") == "kept"
        terminal.type("\r~.")
        assert terminal.exit_code() == 255
    said = grid("shell", failed, input="echo `cat clue given` `ls *.sh`; touch stray\n")
    assert "left as submitted job1.sh" in said.stdout
    assert "nothing in it will come home" in said.stderr and not (grid.folder / "stray").exists()


def test_a_failed_batch_script_is_looked_into_with_what_it_left(grid):
    grid.write("job.sh", "#!/bin/sh\necho left >clue; exit 1\n")
    id = grid("sbatch", "--parsable", "--wait", "--site", "local", "job.sh", code=1).stdout.strip()
    assert "it left" in grid("shell", id, input="echo it `cat clue`\n").stdout


def test_a_refused_allocation_has_no_advice_for_the_job_that_is_gone(grid, north):
    said = grid("shell", "--site", "north", "-s", "batch_extra_submit_args=--bogus", code=2).stderr
    assert "north refused the job" in said and "`grid " not in said.splitlines()[-1]


def test_what_cannot_work_is_said(grid):
    waiting, done = grid.submit("true", "hold = true", count=2), grid.submit("true", "", "--site", "local")
    grid.client.wait([str(done)])
    transfer = grid.json("data", "copy", grid.write("a", ""), "b", "-s", "hold=true")["cluster"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            ([], "name a job"),
            ([waiting], "has several jobs"),
            ([f"{waiting}.1"], "has not run"),
            ([done], "has succeeded"),
            ([transfer], "run by the manager itself"),
            ([done, "--port", "http"], "--port takes a number"),
            ([done, "--port", taken.getsockname()[1]], "choose another"),
        ):
            assert cause in grid("shell", *arguments, code=2).stderr


def test_only_its_owner_gets_in():
    with (
        Researcher() as operator,
        Researcher() as alice,
        running(Authority) as authority,
        Service(operator, authority, 'sites = ["local"]') as service,
    ):
        alice.env |= service.environment("alice")
        with Terminal(alice, "shell", "--site", "local") as terminal:
            id = terminal.prompt()
            assert "only its owner" in operator("shell", id, code=2).stderr
            with pytest.raises(ApiError, match="there is no job"):
                service.client("bob").connection.call("POST", f"jobs/{id}/shell", {"term": "dumb"})
            terminal.type("echo hers >made; exit\r")
            assert terminal.exit_code() == 0
        assert alice.read("made") == "hers\n"


@pytest.mark.testbed
def test_a_port_is_closed_to_other_users_of_this_computer():
    caller = "import socket, sys; socket.create_connection(('127.0.0.1', sys.argv[1])).recv(1)"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for user, is_welcome in ((None, True), (account().pw_uid, False)):
            command = ["/usr/bin/python3", "-c", caller, str(listener.getsockname()[1])]
            with subprocess.Popen(command, user=user, cwd="/"), listener.accept()[0] as connection:
                assert is_own(connection) is is_welcome
