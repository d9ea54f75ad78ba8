import contextlib
import gc
import os
import signal
import sys

import pytest

# The tests start `grid` thousands of times, which is several times slower with no bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A run that a script put in the background ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite(
    "tests.researcher", "tests.e2e.gateway_contract", "tests.e2e.stage_out_cases", "tests.upgrade"
)

from tests.researcher import Researcher  # noqa: E402

pytest_plugins = [
    "tests.forkserver.plugin",
    "tests.postmortem",
    "tests.selection",
    "tests.testbeds.fixtures",
    "tests.testbeds.gateways",
    "tests.testbeds.postgres",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collecting imports lives for ever, so the garbage collector need never look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def grid():
    """A user with an empty queue. The test fails if their manager logged a traceback."""
    with Researcher() as researcher:
        yield researcher
        assert "Traceback" not in researcher.log(), researcher.log()


@pytest.fixture(scope="module")
def module_grid():
    """One user, and so one manager, for all the tests of a file. Each must mind only its own jobs."""
    with Researcher() as researcher:
        yield researcher
        assert "Traceback" not in researcher.log(), researcher.log()


@pytest.fixture(scope="module")
def _regulars():
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def regular(cluster, _regulars):
    """A user who has `cluster` as the site `north`. A file's tests share them, each in a new folder."""
    stack, known = _regulars
    if cluster not in known:
        researcher = stack.enter_context(Researcher())
        researcher.add_site("north", cluster)
        known[cluster] = researcher
    with known[cluster].turn() as researcher:
        yield researcher
    assert "Traceback" not in researcher.log(), researcher.log()
