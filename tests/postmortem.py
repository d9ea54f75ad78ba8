"""Adds to a failed test's report what its managers and systems knew, because CI keeps nothing else."""

import collections
import re
import threading

import pytest

from gridmanager.client import Client
from gridmanager.errors import UserError
from tests.researcher import AT_WORK
from tests.testbeds.machine import RUNNING

PATIENCE = 30
"""Seconds for each account. What is being described may hang."""
_SITE = ("Name", "State", "IdleJobs", "RunningJobs", "Reason")
_DETAILS = ("GridState", "AssignedSite", "GridJobStatus", "GridMessage", "HoldReason", "ExitCode")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        # The queue comes last, as a long output is often read from its end.
        for system in list(RUNNING):
            _add(report, f"{type(system).__name__} in {system.folder}", system.describe())
        for grid in list(AT_WORK):
            _add(report, f"end of {grid.home}/manager.log", grid.log().splitlines()[-40:])
            _add(report, f"queue of {grid.home}", _queue(grid))
    return report


def _add(report, title, lines):
    told = []

    def collect():
        try:
            told.extend(line[:400] for line in lines)
        except Exception as error:
            told.append(f"(cut short by {error!r})")

    thread = threading.Thread(target=collect, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    if told := [*told, *["(no answer)"] * thread.is_alive()]:
        report.sections.append((title, "\n".join(told)))


def _queue(grid):
    try:
        client = Client(grid.home, start=False)
        sites = client.sites()
    except UserError as error:
        yield str(error)
        return
    for site in sites:
        yield f"site {_some(site, _SITE)}"
    for glidein in client.glideins()["glideins"][:5]:
        yield f"glide-in {glidein}"
    alike = collections.defaultdict(list)
    for ad in client.jobs(scope="all", limit=2000):
        details = _some(ad, _DETAILS)
        alike[ad["GridState"], re.sub(r"\d+\.\d+", "ID", details)].append(f"{ad['ClusterId']}.{ad['ProcId']}")
    for (state, details), ids in list(alike.items())[:20]:
        yield f"{len(ids)} like {ids[0]}: {details}"
        if state not in ("completed", "failed", "removed"):
            why = client.why(ids[0])
            yield from (f"    {str(line)[:160]}" for line in [*why["events"][-3:], *why["reasons"]])


def _some(ad, names):
    return " ".join(f"{name}={ad[name]!r}" for name in names if name in ad)
