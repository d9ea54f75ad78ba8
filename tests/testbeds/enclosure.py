"""A grid service that listens on every address, and so runs in a network namespace of its own."""

import os
import subprocess
import sys
from pathlib import Path

from tests.processes import folder_of

from .grid_security import ORGANISATION
from .machine import ROOT, Missing, System, account, make_folder, wait_until, write_file


class Enclosure(System):
    """It runs under the test account, to which it maps the authority's user. `host` is its certificate.

    A client needs `env`, which names the proxy that is at `proxy`.
    """

    def __init__(self, authority, host=None):
        if not ROOT or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
            raise Missing("Grid gateways need a network namespace: run the tests as root, with CAP_SYS_ADMIN")
        super().__init__()
        self.authority, self.account = authority, account()
        self.ports = self.reserve_ports()
        self.port = self.ports[0]
        self.proxy = authority.user.proxy(12 * 3600).save(self.folder / "proxy.pem")
        self.env = {**authority.environment, "X509_USER_PROXY": str(self.proxy)}
        self.home = make_folder(self.folder / "home", self.account)
        self.cert, self.key = (host or authority.host).save_pair(self.folder, "host")
        for file in (self.cert, self.key):
            os.chown(file, self.account.pw_uid, self.account.pw_gid)
        self.map = write_file(
            self.folder / "grid-mapfile", f'"{ORGANISATION}/CN=Test User" {self.account.pw_name}\n'
        )

    def enclose(self, inward, outward=()):
        """Make the namespace. Only these loopback ports lead into it and out of it."""
        ports = (",".join(map(str, each)) for each in (inward, outward))
        self._bridge = self.spawn(
            "bridge", [sys.executable, "-I", Path(__file__).with_name("bridge.py"), *ports]
        )
        wait_until(lambda: "bridged" in (self.folder / "bridge.log").read_text(), "a network namespace")

    def spawn_inside(self, name, command, **environment):
        enter = ["nsenter", f"--net=/proc/{self._bridge.pid}/ns/net"]
        enter += [f"--setuid={self.account.pw_uid}", f"--setgid={self.account.pw_gid}"]
        # With no LOGNAME, the job manager crashes.
        variables = {
            "HOME": self.home,
            "LOGNAME": self.account.pw_name,
            "X509_USER_CERT": self.cert,
            "X509_USER_KEY": self.key,
        }
        variables |= {"GRIDMAP": self.map, "GLOBUS_HOSTNAME": "localhost", **self.authority.environment}
        return self.spawn(name, [*enter, *map(str, command)], variables | environment)

    def await_port(self, port):
        def listens():
            tables = (Path(f"/proc/{self._bridge.pid}/net/{name}") for name in ("tcp", "tcp6"))
            rows = (
                line.split() for table in tables if table.exists() for line in table.read_text().splitlines()
            )
            return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)

        wait_until(listens, f"{type(self).__name__} to listen on port {port}", 170)

    def owns(self, pid):
        """These services give jobs an environment of their own, without the marker."""
        return super().owns(pid) or folder_of(pid).is_relative_to(self.folder)
