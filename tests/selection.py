"""Which tests run, and in what order.

`--quick` leaves out the longest files, and any test as soon as it or one of its fixtures looks for a real
system's program, which every testbed does through `find_program`.
"""

import pytest

from tests.testbeds import machine

LONGEST = """
    test_schedules test_on_systems test_launch_contract test_ssh_links test_glideins test_outages test_chaos
    test_gateway_arc_ce test_glidein_survival test_contract test_contract_time test_upgrade test_pool_owner
    test_web test_catalog test_examples test_slurm_sites test_site_state test_testbeds test_gram test_arc
    test_recovery test_unfinished test_hooks test_nothing_lost test_pool_bounds test_silent_manager
    test_software test_offline test_web_truth test_advice
""".split()  # noqa: SIM905


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out long tests and real systems")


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
    if not machine.real_systems and (item.get_closest_marker("testbed") or item.path.stem in LONGEST):
        pytest.skip(machine.LEFT_OUT)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report):
    """Such tests are counted apart from skips, which the summary lists one by one."""
    if report.skipped and machine.LEFT_OUT in str(report.longrepr):
        return "left out", "", "LEFT OUT"
    return None
