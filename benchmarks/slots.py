"""How busy a large pool stays: `python -m benchmarks.slots [SLOTS...]`.

Each glide-in is a job on real Slurm, whose partition is down. A simulated startd takes its place. It joins
with that secret, speaks the real protocol over TLS, sleeps for each job, and sends a line of output.
"""

import asyncio
import json
import math
import random
import resource
import sys
import time
from collections import deque

import psutil

from glidein import links, wire
from glidein.sender import Sender
from glidein.startd import PING_SECONDS
from gridmanager.api.pool import MAX_GLIDEINS
from tests.researcher import Researcher, until
from tests.testbeds import Cluster, Slurm

CORES = 8
"""Of each glide-in. They have more if the pool would pass `MAX_GLIDEINS`."""
SECONDS = 60
SETTLING, MEASURING = SECONDS / 2, 3 * SECONDS
JOB = f"executable = job.sh\narguments = {SECONDS}\noutput = out.$(Process)\n"


class Startd:
    def __init__(self, join, cores, starts, lags):
        self.join, self.starts, self.lags = join, starts, lags
        self.free, self.waiting, self.unrecorded = cores, deque(), {}

    async def run(self):
        name = random.randbytes(6).hex()
        reader, writer = await links.connect(self.join, None, "tls", 60)
        self.sender = Sender(writer)
        hello = {"op": "hello", "version": wire.VERSION, "worker": name, "link": "tls"}
        self.sender.send(hello | {key: self.join[key] for key in ("glidein", "secret")})
        assert (await wire.read(reader))[0][0]["op"] == "welcome"
        ad = {"Machine": name, "Cpus": self.free, "Memory": 64_000, "Disk": 1 << 30, "GPUs": 0}
        self.sender.send({"op": "state", "ad": ad, "asks": [], "left": None, "news": [], "inputs": {}})
        self.ping()
        while True:
            messages, _ = await wire.read(reader)
            self.waiting += [message["launch"]["tag"] for message in messages if message["op"] == "run"]
            for tag in (tag for message in messages if message["op"] == "forget" for tag in message["tags"]):
                self.lags.append(time.monotonic() - self.unrecorded.pop(tag))
            self.start()

    def ping(self):
        self.sender.send({"op": "ping", "sent": time.time(), "round_trip": 0.001})
        asyncio.get_running_loop().call_later(PING_SECONDS, self.ping)

    def start(self):
        while self.free and self.waiting:
            self.free -= 1
            self.starts.append(time.monotonic())
            self.sender.send(_news(tag := self.waiting.popleft(), "running"))
            asyncio.get_running_loop().call_later(SECONDS, self.finish, tag)

    def finish(self, tag):
        self.free += 1
        self.unrecorded[tag] = time.monotonic()
        self.sender.send({"op": "file", "set": tag, "name": "stdout", "mode": 0o644, "start": 0}, b"done\n")
        self.sender.send(_news(tag, "finished", result={"exit_code": 0, "wall": SECONDS}) | {"set": tag})
        self.start()


def _news(tag, state, **more):
    return {"op": "news", "news": [{"tag": tag, "state": state, "runs": 1, **more}]}


async def simulate(joins, cores, manager):
    """They all join at once, and their jobs are all as long, so these end in waves: the hardest case."""
    starts, lags, slots = [], [], len(joins) * cores
    startds = [asyncio.create_task(Startd(join, cores, starts, lags).run()) for join in joins]
    await asyncio.sleep(SETTLING)
    start, used = time.monotonic(), sum(manager.cpu_times()[:2])
    await asyncio.sleep(MEASURING)
    for startd in startds:
        assert not startd.done(), startd.exception()
    end, load = start + MEASURING, (sum(manager.cpu_times()[:2]) - used) / MEASURING
    busy = sum(max(min(began + SECONDS, end) - max(began, start), 0) for began in starts) / slots / MEASURING
    memory = manager.memory_info().rss / 1e6
    print(f"{slots:,} slots: {busy:.1%} busy; the manager has {load:.0%} of a core and {memory:.0f} MB")
    print(f"The slowest result was in place and recorded {max(lags):.1f} s after its job's end")
    return sum(began + SECONDS < end for began in starts)


def measure(slots):
    count = slots // (cores := max(CORES, math.ceil(slots / MAX_GLIDEINS)))
    with Cluster(Slurm(cpus=max(cores, 16))) as cluster, Researcher() as grid:
        cluster.batch.run("scontrol", "update", f"PartitionName={cluster.batch.queue}", "State=DOWN")
        grid.home.mkdir()
        (grid.home / "config.toml").write_text('[pool]\nlisten = "127.0.0.1"\naddress = "127.0.0.1"\n')
        grid.add_site("north", cluster)
        grid.configure("north", f"max_idle = {count}")
        began = time.monotonic()
        grid("glidein", "start", "north", "--count", count, "--cpus", cores, "--link", "tls", timeout=900)
        print(f"{count:,} glide-ins: asked for in {time.monotonic() - began:.1f} s", end="", flush=True)
        until(lambda: len(cluster.batch.run("squeue", "-rh").stdout.splitlines()) == count, 900)
        print(f", and all with Slurm after {time.monotonic() - began:.1f} s")
        grid.write("job.sh", '#!/bin/sh\nsleep "$1" && echo done\n', 0o755)
        grid.write("job.sub", f"{JOB}queue {6 * slots}\n")
        grid("submit", "job.sub")
        joins = [json.loads(path.read_text()) for path in grid.home.glob("pool/g*/join.json")]
        resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
        ended = asyncio.run(simulate(joins, cores, psutil.Process(grid.manager()["pid"])))
        until(lambda: sum(path.read_text() == "done\n" for path in grid.folder.glob("out.*")) >= ended)


if __name__ == "__main__":
    for size in sys.argv[1:] or (1000, 10_000):
        measure(int(size))
