"""Each link, with real Slurm and OpenSSH, where every other way from the compute node is closed.

laptop ──ssh── login ──Slurm's ports── node        each is a network namespace
"""

import contextlib
import ctypes
import json
import os
import re
import socket
import stat
import subprocess

import psutil
import pytest

from tests.e2e.pool_members import ads, finish
from tests.folders import files_in
from tests.patience import slack
from tests.testbeds import Cluster, Missing, Slurm

LOGIN_INSIDE, NODE, LOGIN_OUTSIDE, LAPTOP = "10.1.0.1", "10.1.0.2", "10.2.0.1", "10.2.0.2"
_CLONE_NEWNET = 0x40000000


class Host:
    """A network namespace. Inside `with`, this thread and what it starts are on that host."""

    def __init__(self, stack):
        command = ["unshare", "--net", "sh", "-ec", "ip link set lo up; echo made; exec cat"]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not holder.stdout.readline():
            pytest.skip("a network namespace needs root, with CAP_SYS_ADMIN")
        self.pid, self._before = holder.pid, []

    def __enter__(self):
        self._before.append(os.open("/proc/thread-self/ns/net", os.O_RDONLY))
        self._move(os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY))

    def __exit__(self, *_):
        self._move(self._before.pop())

    def _move(self, descriptor):
        assert ctypes.CDLL(None).setns(descriptor, _CLONE_NEWNET) == 0
        os.close(descriptor)

    def ip(self, *lines):
        with self:
            subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)

    def wire(self, address, other, other_address):
        name = f"net{address.split('.')[1]}"
        self.ip(f"link add {name} type veth peer name {name} netns {other.pid}")
        for host, own in (self, address), (other, other_address):
            host.ip(f"address add {own}/24 dev {name}", f"link set {name} up")

    def reaches(self, other, address):
        """Whether it can connect to a port that the other really listens on."""
        with other:
            server = socket.create_server(("", 0))
        with self, server, socket.socket() as client:
            client.settimeout(30)
            return client.connect_ex((address, server.getsockname()[1])) == 0


class SplitSlurm(Slurm):
    """Its slurmd is on another host than its controller."""

    def __init__(self, node):
        super().__init__(cpus=2)
        self._node = node
        path = self.folder / "slurm.conf"
        text = re.sub("CommunicationParameters=.*\n", "", path.read_text())
        path.write_text(text.replace("(127.0.0.1)", f"({LOGIN_INSIDE})").replace("=127.0.0.1", f"={NODE}"))
        first = int(re.search(r"SlurmctldPort=(\d+)", text)[1])
        self.ports = f"{first}-{first + 98}"

    def spawn(self, name, *arguments, **options):
        with self._node if name in self.nodes else contextlib.nullcontext():
            return super().spawn(name, *arguments, **options)


@contextlib.contextmanager
def site(grid, *, login_open, laptop_open, sshd_config):
    with contextlib.ExitStack() as stack:
        laptop, login, node = Host(stack), Host(stack), Host(stack)
        login.wire(LOGIN_INSIDE, node, NODE)
        login.wire(LOGIN_OUTSIDE, laptop, LAPTOP)
        if laptop_open:
            laptop.wire("10.3.0.1", node, "10.3.0.2")
        stack.enter_context(login)
        try:
            slurm = SplitSlurm(node)
        except Missing as missing:
            pytest.skip(str(missing))
        if not login_open:
            allowed = (
                f"rule add pref 1 ipproto tcp {end} {slurm.ports} lookup main" for end in ("sport", "dport")
            )
            node.ip(*allowed, f"rule add pref 2 to {LOGIN_INSIDE} ipproto tcp prohibit")
        cluster = Cluster(
            slurm, sshd_config=f"ListenAddress {LOGIN_OUTSIDE}:22\nGatewayPorts no\n{sshd_config}"
        )
        sshd = stack.enter_context(cluster).sshd
        for path in (sshd.ssh_config, sshd.folder / "known_hosts"):
            text = path.read_text().replace(f"[127.0.0.1]:{sshd.port}", LOGIN_OUTSIDE)
            path.write_text(text.replace("127.0.0.1", LOGIN_OUTSIDE).replace(f"Port {sshd.port}", "Port 22"))
        assert node.reaches(login, LOGIN_INSIDE) == login_open
        assert node.reaches(laptop, "10.3.0.1") == laptop_open
        assert not node.reaches(laptop, LAPTOP)
        stack.enter_context(laptop)
        stack.callback(grid.stop)
        grid.add_site("north", cluster)
        yield cluster


def readable_by_others(path):
    return path.stat().st_mode & stat.S_IROTH and all(up.stat().st_mode & stat.S_IXOTH for up in path.parents)


def holding(secret, *folders):
    found = []
    for path in (folder / name for folder in folders for name in files_in(folder)):
        with contextlib.suppress(OSError):
            found += [path] if path.is_file() and secret.encode() in path.read_bytes() else []
    return found


def sweep(grid, link):
    """Run jobs whose input and output take many frames."""
    (grid.folder / "given").write_bytes(given := os.urandom(1_500_000))
    script = "cat given given >made.$1; hostname -I; env"
    cluster = grid.submit(script, "transfer_input_files = given", count=4)
    finish(grid, cluster)
    for proc in range(4):
        assert (grid.folder / f"made.{proc}").read_bytes() == given * 2
        assert grid.read(f"out.{cluster}.{proc}").startswith(NODE)
    assert not any("GridJobId" in ad for ad in ads(grid))
    assert {slot["Link"] for slot in grid.client.slots()} == {link}


@pytest.mark.parametrize("link", ["tunnel", "tls", "folder"])
def test_a_link_works_alone_and_keeps_its_secret(grid, link, python39):
    forwarding = "" if link == "tunnel" else "DisableForwarding yes"
    with site(
        grid, login_open=link == "tunnel", laptop_open=link == "tls", sshd_config=forwarding
    ) as cluster:
        grid.configure("north", f'python = "{python39}"')
        grid("glidein", "start", "north", "--link", link)
        sweep(grid, link)
        assert {slot["PythonVersion"] for slot in grid.client.slots()} == {"3.9"}

        if link == "tunnel":
            (notice,) = cluster.sshd.workdir.glob("*/*/pool/tunnel")
            ports = dict(json.loads(notice.read_text()))
            assert ports.keys() == {"127.0.0.1", LOGIN_INSIDE}
            for port in ports.values():  # from the laptop, as from anywhere outside
                with pytest.raises(ConnectionRefusedError):
                    socket.create_connection((LOGIN_OUTSIDE, port))

        (join,) = grid.home.glob("pool/*/join.json")
        secret = json.loads(join.read_text())["secret"]
        assert holding(secret, grid.root) == [join]
        at_site = holding(secret, cluster.sshd.folder, cluster.batch.folder)
        assert at_site
        assert not any(map(readable_by_others, [join, *at_site]))
        assert not holding(secret, cluster.batch.folder)
        for process in psutil.process_iter(["cmdline", "environ"]):
            assert secret not in str(process.info)


def test_a_forbidden_tunnel_falls_back_to_the_folder_for_good(grid):
    with site(grid, login_open=True, laptop_open=False, sshd_config="DisableForwarding yes"):
        # As for `auto`: it must try the folder well before it leaves as idle.
        grid("glidein", "start", "north", "--idle", f"{slack(20)}s")
        grid.submit("sleep 600")  # from then on it is never idle
        sweep(grid, "folder")
        assert "no tunnel" in grid("glidein", "list").stdout
        grid.kill_manager()
        sweep(grid, "folder")
