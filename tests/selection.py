"""Which tests run, and in what order.

With `--quick`, a test is left out as soon as it or one of its fixtures looks for a real system's program,
which every testbed does through `find_program`.
"""

import pytest

from tests.testbeds import machine

LONGEST = ("test_glideins", "test_chaos", "test_outages", "test_on_systems", "test_faults_following")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that need a real system")


def pytest_configure(config):
    machine.real_systems = not config.getoption("quick")


def pytest_collection_modifyitems(items):
    """Slow files start first and quick ones fill the gaps at the end, so that no worker finishes alone."""
    items.sort(key=lambda item: (item.path.stem not in LONGEST, item.path.parent.name != "e2e"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("testbed") and not machine.real_systems:
        pytest.skip(machine.LEFT_OUT)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report):
    """Such tests are counted apart from skips, which the summary lists one by one."""
    if report.skipped and machine.LEFT_OUT in str(report.longrepr):
        return "left out", "", "LEFT OUT"
    return None
