"""The stores at a site, over real SSH, and at the local startd: what crosses, stays and is mended."""

import hashlib
import os
import random
import shutil
import time

import pytest

from tests.e2e.pool_user import ONLY_IN_POOL
from tests.folders import matching
from tests.researcher import until

SIZE = 5 << 18
"""Enough to be an entry of its own."""


class Sender:
    """A user whose jobs print the digests of their inputs. `pattern` matches the store's entries."""

    def __init__(self, grid, folder, pattern, commands="", relay=None):
        self.grid, self.folder, self.relay = grid, folder, relay
        self._pattern, self._commands = pattern, commands
        grid.write("job.sh", '#!/bin/sh\ncat "$@" | sha1sum\n', 0o755)
        for name in "abc":
            (grid.folder / name).write_bytes(random.Random(name).randbytes(SIZE))

    def submit(self, name, *options, count=1):
        commands = f"executable = job.sh\narguments = {name}\ntransfer_input_files = {name.split('/')[0]}"
        return self.grid.submit("", f"{commands}\n{self._commands}", *options, count=count)

    def check(self, cluster, name, count=1):
        digest = hashlib.sha1((self.grid.folder / name).read_bytes()).hexdigest()
        assert [self.grid.read(f"out.{cluster}.{n}").split()[0] for n in range(count)] == [digest] * count

    def run(self, name, count=1):
        """Returns the bytes that went through the relay."""
        before = self.relay and self.relay.sent
        self.check(self.submit(name, "--wait", count=count), name, count)
        return self.relay and self.relay.sent - before

    def entries(self, name=None):
        key = hashlib.sha256((self.grid.folder / name).read_bytes()).hexdigest()[:40] if name else ""
        return matching(self.folder, f"{self._pattern}/{key}*")

    def held(self):
        return "".join(name for name in "abc" if self.entries(name))


@pytest.fixture
def far(grid, plain_host, make_relay):
    relay = make_relay(plain_host.sshd)
    return Sender(grid, grid.add_site("far", plain_host, via=relay), "*/store", relay=relay)


def overwrite(entry, size=SIZE):
    entry.chmod(0o600)
    entry.write_bytes(bytes(size))


def test_an_input_crosses_once_and_again_if_purged_damaged_or_changed(grid, far):
    def crossings(count=1):
        return far.run("a", count) // SIZE

    assert crossings(4) == 1
    until(lambda: not matching(far.folder, "*/submissions/*"), what="the idle site to be swept")
    grid.kill_manager()
    assert crossings() == 0
    overwrite(*far.entries("a"), size=SIZE - 1)
    assert crossings() == 1
    overwrite(*far.entries("a"))
    assert crossings() == 1
    shutil.rmtree(far.entries("a")[0].parent)
    assert crossings() == 1
    (grid.folder / "a").write_bytes(random.Random(2).randbytes(SIZE))
    assert crossings() == 1


def test_an_edit_of_a_project_sends_little(grid, far):
    dice = random.Random(1)
    for number in range(400):
        grid.write(f"project/{number // 100}/{number}", dice.randbytes(1000).hex())
    assert far.run("project/0/7") > 400_000
    grid.write("project/0/7", "edited\n")
    assert far.run("project/0/7") < 100_000


def test_a_site_keeps_its_budgets_and_is_left_with_nothing(grid, far):
    def run(name):
        far.run(name)
        until(lambda: not matching(far.folder, "*/submissions/*"), what="the idle site to be swept")

    grid.configure("far", 'store_size = "3MB"')
    for name in "abac":
        run(name)
    until(lambda: far.held() == "ac", what="the least recently used entry to go")
    sizes = [entry.stat().st_size for entry in far.entries()]
    until(
        lambda: (grid.site("far")["StoreFiles"], grid.site("far")["StoreBytes"]) == (len(sizes), sum(sizes))
    )
    assert f"in {len(sizes)} files" in grid("site", "list").stdout
    grid("site", "remove", "far")
    assert far.entries() == []


@pytest.mark.parametrize(("setting", "left"), [("store_files = 1", 1), ('store_keep = "1h"', 3)])
def test_the_other_budgets_of_a_site(grid, far, setting, left):
    """A job has three entries: its large input, the pack that names that, and its program."""
    grid.configure("far", setting)
    far.run("a")
    until(lambda: not matching(far.folder, "*/submissions/*"), what="the idle site to be swept")
    for entry in far.entries():
        os.utime(entry, (0, time.time() - 7200))
    far.run("b")
    until(lambda: len(far.entries()) == left and "a" not in far.held(), what="entries to go")


def test_what_a_waiting_job_needs_is_not_cleaned_away_and_is_mended(grid, make_cluster):
    cluster = make_cluster("slurm", cpus=1)
    north = Sender(grid, grid.add_site("north", cluster), "*/store")
    north.run("c")
    blocker = grid.submit("sleep 600")
    grid.await_state(f"{blocker}.0", "running")
    waiting = {name: north.submit(name) for name in "ab"}
    for number in waiting.values():
        grid.await_state(f"{number}.0", "queued")
    assert "Jobs there need" in grid("site", "clean", "north").stdout
    assert north.held() == "ab"
    overwrite(*north.entries("a"))
    overwrite(*north.entries("b"), size=1)
    grid("rm", blocker)
    for name, number in waiting.items():
        grid("wait", number)
        north.check(number, name)
    grid("site", "clean", "north")
    assert north.entries() == []


def test_a_startd_keeps_its_budget_and_is_sent_again_what_it_lost(grid):
    grid.configure("local", 'store_size = "3MB"')
    here = Sender(grid, grid.home, "pool/*/*/store", ONLY_IN_POOL)
    here.run("a")
    here.entries("a")[0].unlink()
    here.run("a", count=3)
    overwrite(*here.entries("a"))
    for name in "abac":
        here.run(name)
    until(lambda: here.held() == "ac", what="the least recently used entry to go")
