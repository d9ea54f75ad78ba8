"""Which tests run, and in what order.

With `--quick`, a test is left out as soon as it or one of its fixtures looks for a real system's program,
which every testbed does through `find_program`.
"""

import pytest

from tests.testbeds import machine

LONGEST = """
    test_on_systems test_glideins test_outages test_ssh_links test_launch_contract test_chaos test_schedules
    test_pool_owner test_gateway_arc_ce test_glidein_survival test_upgrade test_web test_testbeds
    test_site_state test_gram test_arc
""".split()  # noqa: SIM905


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that need a real system")


def pytest_configure(config):
    machine.real_systems = not config.getoption("quick")


def pytest_collection_modifyitems(items):
    """Slow files start first and quick ones fill the gaps at the end, so that no worker finishes alone."""
    items[:] = [item for item in items if not _is_excepted(item)]
    rank = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: (rank.get(item.path.stem, len(rank)), item.path.parent.name != "e2e"))


def _is_excepted(item):
    marker = item.get_closest_marker("but_for")
    return marker and marker.kwargs.items() <= item.callspec.params.items()


def pytest_runtest_setup(item):
    if item.get_closest_marker("testbed") and not machine.real_systems:
        pytest.skip(machine.LEFT_OUT)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report):
    """Such tests are counted apart from skips, which the summary lists one by one."""
    if report.skipped and machine.LEFT_OUT in str(report.longrepr):
        return "left out", "", "LEFT OUT"
    return None
