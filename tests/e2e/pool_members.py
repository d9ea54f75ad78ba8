"""Members for a test's pool: real invited computers, and a fake startd that says what the test tells it."""

import contextlib
import io
import json
import os
import socket
import ssl
import struct
import subprocess
import sys
import zipfile

from glidein import wire
from tests.patience import slack
from tests.researcher import until


def configure_pool(grid, text='listen = "127.0.0.1"'):
    grid.home.mkdir(exist_ok=True)
    with open(grid.home / "config.toml", "a") as config:
        config.write(f"\n[pool]\n{text}\n")


def ads(grid, *ids):
    return list(grid.client.jobs(list(map(str, ids)), scope="all"))


def states(grid, *ids):
    return [ad["GridState"] for ad in ads(grid, *ids)]


def finish(grid, *ids):
    outcome = grid.client.wait(list(map(str, ids)), slack(120))["outcome"]
    assert outcome == "succeeded", (ads(grid, *ids), grid.log())


def story(grid, id):
    return json.dumps(grid.client.events(id))


def invite(grid, name="lab"):
    """What an invitation tells its startd."""
    program = grid.client.invite(name)["program"]
    return json.loads(zipfile.ZipFile(io.BytesIO(program)).read("glidein/join.json"))


@contextlib.contextmanager
def desktop(grid, *arguments, python=sys.executable, prefix=(), **env):
    """A real startd. It sees none of our installed packages."""
    command = [*prefix, python, "-I", "-S", *arguments]
    env = grid.env | {"TMPDIR": str(grid.root)} | env
    with open(grid.root / "desktop.log", "a") as log:
        process = subprocess.Popen(command, cwd=grid.folder, env=env, stdin=subprocess.DEVNULL, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(said := (grid.root / "desktop.log").read_text())
    assert "Traceback" not in said


class FakeStartd:
    """It runs nothing. `orders` has what the manager has sent and `expect` has not yet returned."""

    def __init__(self, join, **hello):
        context = ssl.create_default_context(cadata=join["certificate"])
        context.check_hostname = False
        self.socket = context.wrap_socket(socket.create_connection(tuple(join["addresses"][0]), 60))
        self.orders, self.data = [], b""
        own = {"op": "hello", "version": wire.VERSION, "worker": os.urandom(6).hex(), "link": "tls"}
        self.send(own | {"glidein": join["glidein"], "secret": join["secret"]} | hello)

    def __del__(self):
        self.socket.close()

    def join(self, left=None, asks=(), **ad):
        self.expect("welcome")
        ad = {"Machine": "fake", "Cpus": 1, "Memory": 4000, "Disk": 1 << 30, "HasFileTransfer": True} | ad
        ad = {"OpSys": "LINUX", "Requirements": True} | ad
        self.send({"op": "state", "ad": ad, "asks": list(asks), "left": left, "news": [], "inputs": {}})
        self.expect("forget")
        return self

    def send(self, message, data=b""):
        self.socket.sendall(wire.pack([message], data))

    def expect(self, op):
        while not (found := [order for order in self.orders if order["op"] == op]):
            assert self._read(), f"the link ended before {op}, after {self.orders}"
        self.orders.remove(found[0])
        return found[0]

    def take(self):
        """The launch of the next job that it is sent."""
        return self.expect("run")["launch"]

    def pending(self, op="run"):
        """Such orders as the manager has seen fit to send. A pass takes a few turns of its loop."""
        for _ in range(10):
            self.send({"op": "ping", "sent": 1, "round_trip": 0})
            self.expect("pong")
        return [order for order in self.orders if order["op"] == op]

    def tell(self, launch, state, more=None, **news):
        self.send({"op": "news", "news": [{"tag": launch["tag"], "state": state, **news}], **(more or {})})

    def finish(self, launch, wall=1000, **more):
        self.tell(launch, "finished", more, runs=1, result={"exit_code": 0, "wall": wall})

    def until_dropped(self):
        """The kinds of order that it got before the manager ended the link."""
        while self._read():
            pass
        return [order["op"] for order in self.orders]

    def _read(self):
        try:
            text, data = struct.unpack("!II", self._exactly(8))
            self.orders += json.loads(self._exactly(text))
            self.data += self._exactly(data)
        except (EOFError, ConnectionError, ssl.SSLError):
            return False
        return True

    def _exactly(self, count):
        data = b""
        while len(data) < count:
            if not (more := self.socket.recv(count - len(data))):
                raise EOFError
            data += more
        return data


def await_file(path):
    return until(lambda: path.exists() and path.read_text().endswith("\n") and path.read_text(), what=path)
