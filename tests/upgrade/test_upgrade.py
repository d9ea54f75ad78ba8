"""Today's code takes over all that a release left in flight on real Slurm."""

import psutil
import pytest

from tests.e2e.pool_user import ONLY_IN_POOL
from tests.researcher import until
from tests.testbeds.machine import kill_all
from tests.upgrade.releases import RELEASES, installed
from tests.upgrade.situations import SITUATIONS
from tests.upgrade.work import Work

SITE_FACTS = ("Name", "Host", "BatchSystem", "Folder", "Cost")


def sites(grid):
    return [[ad.get(name) for name in SITE_FACTS] for ad in grid.json("site", "list")]


@pytest.mark.parametrize("version", RELEASES)
def test_what_a_release_left_opens_whole_and_runs_to_the_end(grid, make_cluster, tmp_path, version):
    with installed(version, tmp_path, grid):
        work = Work(grid, make_cluster("slurm"))
        situations = [situation(work) for situation in SITUATIONS]
        for situation in situations:
            next(situation)
        old_ads, old_sites = work.ads(), sites(grid)
        kill_all([psutil.Process(grid.json("daemon", "status")["pid"])])
    config, events = (grid.home / "config.toml").read_text(), grid.read("events.log")

    for situation in reversed(situations):
        next(situation)
    assert not grid.manager()["running"]
    grid("daemon", "start")
    for situation in reversed(situations):
        next(situation, None)
    until(lambda: not list(grid.client.jobs()), what="every job to end")

    new = {"new-batch": ["north"], "new-local": ["local"], "new-pool": [None, ONLY_IN_POOL]}
    work.allow(*new)
    work.glidein("south", "--cpus", 1)
    batches = [work.submit(site, [name], *commands) for name, (site, *commands) in new.items()]
    grid("wait", *batches)
    assert min(batches) > max(ad["ClusterId"] for ad in old_ads.values())

    ads = work.ads()
    for name, old in old_ads.items():
        for attribute in ("ClusterId", "ProcId", "QDate", "Cmd", "Arguments", "Environment", "Iwd"):
            assert ads[name][attribute] == old[attribute]
    assert ads.pop("removed")["GridState"] == "removed" and not work.started("removed")
    for name, ad in ads.items():
        assert (ad["GridState"], ad["ExitCode"]) == (("failed", 3) if name == "failed" else ("completed", 0))
        work.check_ran_once(name, ad)
    (cause,) = grid.client.batches([str(old_ads["failed"]["ClusterId"])])["causes"]
    assert (cause["cause"], len(list(grid.client.jobs(scope="all", cause=cause["id"])))) == ("exit code 3", 1)
    table = grid.client.results(old_ads["failed"]["ClusterId"], "made")
    assert [row["problem"][:11] for row in table if row["outcome"] == "failed"] == ["exit code 3"]
    assert grid.read("events.log").startswith(events)
    assert (grid.home / "config.toml").read_text() == config and sites(grid) == old_sites

    grid("glidein", "stop")
    for site in (work.north, work.south, work.west):
        site.await_nothing_left()
