"""Gives the researchers the fork servers, except in tests marked `no_fork` and in a run with `--no-fork`."""

import pytest

from tests.forkserver import ForkServers
from tests.researcher import Researcher, environment

_SERVERS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--no-fork", action="store_true", help="start every grid, manager and helper afresh")


def pytest_configure(config):
    config.stash[_SERVERS] = ForkServers(environment())
    config.add_cleanup(config.stash[_SERVERS].close)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    afresh = item.config.getoption("no_fork") or item.get_closest_marker("no_fork")
    Researcher.fork_servers = None if afresh else item.config.stash[_SERVERS]
