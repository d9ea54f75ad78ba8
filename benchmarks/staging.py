"""Inputs that go to a plain host over SSH. We are timed twice: until they are at the site, which is
the peers' work, and until a job has made its own copy of them and ended.

The peers have what we have: a login that is already open, and AES-GCM.
"""

import contextlib
import itertools
import os
import shlex
import subprocess
import time

from tests.researcher import Researcher, until
from tests.testbeds import Cluster

SIZE = 10**9
FILES = 10_000


@contextlib.contextmanager
def large_file():
    """Staging one 1 GB file"""
    with _site() as (grid, sshd, options):
        with open(grid.folder / "data", "wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(SIZE // 10**6))
        yield {
            **_ours(grid, sshd, f"test $(wc -c <data) = {SIZE}"),
            "scp": _peer(grid, f"scp {options} data {sshd.alias}:{sshd.workdir}/{{}}"),
        }


@contextlib.contextmanager
def small_files():
    """Staging 10,000 files of 1 kB"""
    with _site() as (grid, sshd, options):
        names = [f"data/{n // 100}/{n}" for n in range(FILES)]
        for name in names:
            grid.write(name, os.urandom(500).hex())
        unpack = shlex.quote(f"cd {sshd.workdir} && mkdir {{0}} && tar -xf - -C {{0}}")
        yield {
            **_ours(grid, sshd, f"test -s {names[-1]}"),
            "tar | ssh": _peer(grid, f"tar -cf - data | ssh {options} {sshd.alias} {unpack}"),
        }


@contextlib.contextmanager
def _site():
    with Cluster() as cluster, Researcher() as grid:
        grid.add_site("north", cluster)
        grid("run", "--", "true")
        sshd = cluster.sshd
        options = f"-F {sshd.ssh_config} -c aes128-gcm@openssh.com -o ControlPath={grid.root}/login"
        with subprocess.Popen(["ssh", *options.split(), "-M", "-N", sshd.alias]) as login:
            try:
                until((grid.root / "login").exists)
                yield grid, sshd, options
            finally:
                login.terminate()


def _ours(grid, sshd, check):
    grid.write("job.sh", f"#!/bin/sh\n{check}\n", 0o755)
    grid.write("job.sub", "executable = job.sh\ntransfer_input_files = data\nqueue\n")

    (cache,) = sshd.workdir.rglob("cache")

    def submit(*options):
        grid("submit", "job.sub", *options)
        return tidy

    def tidy():
        """The site drops its copy a few seconds after the job, so each round sends everything."""
        grid("wait")
        until(lambda: not any(cache.iterdir()))

    def stage():
        submit()
        while not any(cache.glob("*/data")):  # an input enters the cache only when it is whole
            time.sleep(0.01)
        return tidy

    return {"gridmanager": stage, "gridmanager, whole job": lambda: submit("--wait")}


def _peer(grid, command):
    rounds = itertools.count()
    return lambda: subprocess.run(command.format(next(rounds)), shell=True, cwd=grid.folder, check=True)
