"""Slow, broken and crowded links to real OpenSSH."""

import hashlib
import random

import pytest

from tests.e2e.ssh_user import adding, await_site, transports
from tests.patience import slack
from tests.researcher import until


@transports
@pytest.mark.parametrize("fault", ["cut", "black_hole"])
def test_it_reconnects_by_itself(grid, make_sshd, make_relay, transport, fault):
    sshd = make_sshd()
    relay = make_relay(sshd)
    impatient = f"ServerAliveInterval 1\nServerAliveCountMax {slack(5)}\nConnectTimeout {slack(10)}\n"
    grid(*adding(sshd, transport, grid.write("ssh_config", relay.ssh_config.read_text() + impatient)))
    job = grid.submit(f"until [ -e {sshd.workdir}/go ]; do sleep 0.1; done; echo done")
    grid.await_state(job, "running")
    getattr(relay, fault)()
    await_site(grid, "unreachable")
    (sshd.workdir / "go").touch()
    relay.restore()
    grid("wait")
    assert (grid.read(f"out.{job}.0"), grid.job(job)["NumJobStarts"]) == ("done\n", 1)
    assert sshd.logins() >= 2


@pytest.mark.parametrize(
    ("transport", "sessions"),
    [pytest.param("asyncssh", 1, marks=pytest.mark.soak), ("asyncssh", 10), ("ssh", 1)],
)
def test_a_large_transfer_lets_others_pass_and_survives_a_cut(
    grid, make_cluster, make_relay, transport, sessions
):
    sshd = make_cluster("slurm", sshd_config=f"MaxSessions {sessions}").sshd
    relay = make_relay(sshd)
    grid(*adding(sshd, transport, relay.ssh_config))
    ending = grid.submit(f"until [ -e {sshd.workdir}/go ]; do sleep 0.1; done")
    removed = grid.submit("sleep 600")
    grid.await_state(removed, "running")
    data = random.Random(1).randbytes(40 << 20)
    (grid.folder / "large").write_bytes(data)
    relay.bandwidth = 150_000
    large = grid.submit("sha256sum <large; cp large copy", "transfer_input_files = large")
    until(lambda: relay.sent > 300_000)

    (sshd.workdir / "go").touch()
    grid("rm", removed)
    grid("wait", ending)
    grid.await_state(removed, "removed")
    assert relay.sent < len(data) / 2

    # A cut loses the pieces that are under way, which grow to a second's worth.
    relay.bandwidth = 8_000_000
    for way in ("sent", "received"):
        until(lambda way=way: getattr(relay, way) > len(data) / 2)
        relay.cut()
        relay.restore()
    grid("wait", large)
    assert grid.read(f"out.{large}.0").split()[0] == hashlib.sha256(data).hexdigest()
    assert (grid.folder / "copy").read_bytes() == data
    assert max(relay.sent, relay.received) < 1.5 * len(data), "a transfer began again"


@pytest.mark.soak
def test_thirty_clients_at_once(grid, make_sshd):
    sshd = make_sshd()
    grid(*adding(sshd, "asyncssh"))
    grid.stop()
    logins = sshd.logins()
    lines = "executable = /bin/echo\ntransfer_executable = false\narguments = $(Cluster).$(Process)\n"
    grid.write("job.sub", f"{lines}output = out.$(Cluster).$(Process)\nqueue 15\n")
    clients = [grid.start("submit", "job.sub") for _ in range(30)]
    said = [client.communicate() for client in clients]
    assert [client.returncode for client in clients] == [0] * 30, said
    grid("wait")
    outputs = list(grid.folder.glob("out.*"))
    assert len(outputs) == 450
    assert all(f"out.{path.read_text()}" == f"{path.name}\n" for path in outputs)
    assert sshd.logins() == logins + 1
    assert grid.log().count("started as process") == 2
