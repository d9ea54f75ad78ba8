"""Passwords and one-time codes, against real OpenSSH and PAM."""

import subprocess

import pytest

from tests.e2e.ssh_user import (
    ASKS_FOR_CODE,
    ASKS_FOR_PASSWORD,
    adding,
    assert_kept_secret,
    at_terminal,
    await_site,
    north,
    transports,
)
from tests.researcher import until


@transports
def test_one_code_serves_a_whole_sweep(grid, make_cluster, transport):
    sshd = make_cluster("slurm", sshd_config=ASKS_FOR_CODE).sshd
    assert "grid site login north" in grid(*adding(sshd, transport)).stdout
    cluster = grid.submit("echo $1", count=30)
    assert (north(grid)["State"], sshd.tries()) == ("needs login", 0)
    code = sshd.issue_code()
    shown = at_terminal(grid, ["site", "login", "north"], ("Password:", code))
    assert "Type the code from your token." in shown and code not in shown
    grid("wait")
    assert [grid.read(f"out.{cluster}.{n}") for n in range(30)] == [f"{n}\n" for n in range(30)]
    assert (sshd.logins(), sshd.tries(), north(grid)["BatchSystem"]) == (1, 1, "slurm")
    assert_kept_secret(grid, code)


@transports
@pytest.mark.parametrize("demand", [ASKS_FOR_CODE, ASKS_FOR_PASSWORD], ids=["code", "password"])
def test_a_lost_login_waits_for_its_user(grid, make_sshd, transport, demand):
    sshd = make_sshd(demand)
    at_terminal(grid, adding(sshd, transport), ("assword", sshd.issue_code()))
    job = grid.submit(f"until [ -e {sshd.workdir}/go ]; do sleep 0.1; done; echo done")
    grid.await_state(job, "running")
    connections = sshd.connections()
    sshd.kill()
    sshd.start()
    assert "grid site login north" in await_site(grid, "needs login")["Reason"]
    (sshd.workdir / "go").touch()
    until(lambda: sshd.connections() > connections)
    grid.submit("true")
    grid("wait", "--timeout", 2, code=124)
    assert (sshd.tries(), sshd.connections()) == (1, connections + 1)

    code = sshd.issue_code()
    refusal = grid("site", "login", "north", input="wrong\n", code=2).stderr.splitlines()[-1]
    assert refusal.startswith("grid: ") and "did not accept" in refusal
    assert (sshd.tries(), north(grid)["State"]) == (2, "needs login")
    grid("site", "login", "north", input=f"{code}\r\n")
    grid("wait")
    assert (grid.read(f"out.{job}.0"), sshd.tries()) == ("done\n", 3)
    assert_kept_secret(grid, code)


@transports
def test_an_abandoned_login_does_not_block_the_next(grid, make_sshd, transport):
    sshd = make_sshd(ASKS_FOR_PASSWORD)
    grid(*adding(sshd, transport))
    assert "there was no answer" in grid("site", "login", "north", code=2).stderr
    grid("site", "login", "north", input=f"{sshd.issue_code()}\n")
    await_site(grid, "ready")  # the probe follows the login
    assert sshd.tries() == 1


@transports
def test_logging_in_again_at_an_idle_site(grid, make_sshd, transport):
    sshd = make_sshd(ASKS_FOR_PASSWORD)
    at_terminal(grid, adding(sshd, transport), ("assword", sshd.issue_code()))
    sshd.kill()
    sshd.start()
    assert "Logged in" in grid("site", "login", "north", input=f"{sshd.issue_code()}\n").stdout


@transports
@pytest.mark.parametrize("way", ["ProxyJump {alias}", "ProxyCommand ssh -F {config} -W %h:%p {alias}"])
def test_a_jump_host_with_a_prompt_of_its_own(grid, make_sshd, transport, way):
    gate, sshd = make_sshd(ASKS_FOR_PASSWORD), make_sshd(ASKS_FOR_CODE)
    way = way.format(alias=gate.alias, config=gate.ssh_config)
    config = grid.write("ssh_config", f"{gate.ssh_config.read_text()}{sshd.ssh_config.read_text()}{way}\n")
    grid(*adding(sshd, transport, config))
    assert (north(grid)["State"], gate.tries()) == ("needs login", 0)
    grid("site", "login", "north", input=f"{gate.issue_code()}\n{sshd.issue_code()}\n")
    assert grid("run", "--", "echo", "through").stdout == "through\n"
    assert (gate.tries(), sshd.tries()) == (1, 1)


@pytest.mark.no_fork
def test_a_control_socket_keeps_the_login_across_a_restart(grid, make_sshd):
    sshd = make_sshd(ASKS_FOR_CODE)
    at_terminal(grid, adding(sshd, "ssh"), ("Password:", sshd.issue_code()))
    for end in (grid.kill_manager, grid.stop):
        end()
        assert grid("run", "--", "echo", "again").stdout == "again\n"
    assert sshd.logins() == 1


def test_the_users_own_control_socket_is_used(grid, make_sshd):
    sshd = make_sshd()
    config = grid.write("ssh_config", f"{sshd.ssh_config.read_text()}ControlPath {grid.root}/%p\n")
    null = subprocess.DEVNULL
    subprocess.run(["ssh", "-F", config, "-MfN", sshd.alias], check=True, stdout=null, stderr=null)
    grid(*adding(sshd, "ssh", config))
    assert (north(grid)["State"], sshd.logins()) == ("ready", 1)
