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
from tests.testbeds.relay import Relay

SIZE = 10**9
FILES = 10_000


@contextlib.contextmanager
def large_file():
    """Staging one 1 GB file"""
    with plain_host() as (grid, sshd, options):
        with open(grid.folder / "data", "wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(SIZE // 10**6))
        yield {
            **_ours(grid, sshd, f"test $(wc -c <data) = {SIZE}"),
            "scp": _peer(grid, f"scp {options} data {sshd.alias}:{sshd.workdir}/{{}}"),
        }


@contextlib.contextmanager
def small_files():
    """Staging 10,000 files of 1 kB"""
    with plain_host() as (grid, sshd, options):
        names = _project(grid)
        unpack = shlex.quote(f"cd {sshd.workdir} && mkdir {{0}} && tar -xf - -C {{0}}")
        yield {
            **_ours(grid, sshd, f"test -s {names[-1]}"),
            "tar | ssh": _peer(grid, f"tar -cf - data | ssh {options} {sshd.alias} {unpack}"),
        }


@contextlib.contextmanager
def edited_project():
    """Staging them again after a one-line edit"""
    with plain_host() as (grid, sshd, options):
        edited = grid.folder / _project(grid)[FILES // 2]
        rsync = _peer(grid, f"rsync -a -e {shlex.quote(f'ssh {options}')} data {sshd.alias}:{sshd.workdir}/")
        stage = _ours(grid, sshd, f"test -s {edited.relative_to(grid.folder)}", again=True)["gridmanager"]

        def edit():
            with edited.open("a") as file:
                file.write("one more line\n")

        def after_an_edit(send):
            def contender():
                edit()
                return send()

            return contender

        time.sleep(2)  # the store reads a file again if it had only just been written
        stage()()
        rsync()
        print(f"  gridmanager sends {_bytes_sent(grid, sshd, edit):,} bytes for a whole job", flush=True)
        yield {"gridmanager": after_an_edit(stage), "rsync -a": after_an_edit(rsync)}


def _bytes_sent(grid, sshd, edit):
    """Counted at a second site, so that the relay slows no contender."""
    with Relay(sshd) as relay:
        grid(
            "site",
            "add",
            "south",
            sshd.alias,
            "--ssh-config",
            relay.ssh_config,
            "--workdir",
            sshd.workdir / "south",
        )
        for _ in range(2):
            edit()
            before = relay.sent
            grid("submit", "job.sub", "--site", "south", "--wait")
        sent = relay.sent - before
        grid("site", "remove", "south")
    return sent


def _project(grid):
    names = [f"data/{n // 100}/{n}" for n in range(FILES)]
    for name in names:
        grid.write(name, os.urandom(500).hex())
    return names


@contextlib.contextmanager
def plain_host():
    """A researcher with the site `north`, its sshd, and the options that give the peers their login."""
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


def _ours(grid, sshd, check, again=False):
    grid.write("job.sh", f"#!/bin/sh\n{check}\n", 0o755)
    grid.write("job.sub", "executable = job.sh\ntransfer_input_files = data\nqueue\n")

    (store,) = sshd.workdir.rglob("store")

    def submit(*options):
        grid("submit", "job.sub", *options)
        return tidy

    def tidy():
        """Unless it sends them `again`, each round records and sends everything."""
        grid("wait")
        for site in () if again else ("north", "local"):
            grid("site", "clean", site)

    def stage():
        before = set(store.iterdir())
        submit()
        while before.issuperset(store.iterdir()):  # a job's entries enter together, when all are whole
            time.sleep(0.005)
        return tidy

    return {"gridmanager": stage, "gridmanager, whole job": lambda: submit("--wait")}


def _peer(grid, command):
    rounds = itertools.count()
    return lambda: subprocess.run(command.format(next(rounds)), shell=True, cwd=grid.folder, check=True)
