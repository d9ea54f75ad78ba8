"""The test systems as pytest fixtures.

A fixture named for a system is a running `Cluster` that many tests share: leave it as you found it. The
seldom used ones last only for a file, as they use CPU even when idle. A test that breaks a system, or counts
its logins and calls, takes a private one from a `make_` fixture.
"""

import contextlib
import functools
import os

import pytest

from tests import testbeds as systems
from tests.testbeds import Cluster, FakeLsf, FakePbs, GridEngine, HTCondor, Missing, Relay, Slurm, Sshd

BATCH_SYSTEMS = {
    "slurm": Slurm,
    "sge": GridEngine,
    "condor": HTCondor,
    "pbs": FakePbs,
    "torque": functools.partial(FakePbs, "torque"),
    "lsf": FakeLsf,
    "fork": lambda: None,
}


@contextlib.contextmanager
def _skip_if_missing():
    try:
        yield
    except Missing as missing:
        pytest.skip(str(missing))


def _cluster(system="slurm", *, sshd_config="", environment=None, shell=None, without=(), **options):
    batch = BATCH_SYSTEMS[system](**options)
    return Cluster(batch, sshd_config=sshd_config, environment=environment, shell=shell, without=without)


def _shared(system, **options):
    with _skip_if_missing(), _cluster(system, **options) as cluster:
        yield cluster


def _factory(build):
    with contextlib.ExitStack() as stack:

        def make(*arguments, **options):
            with _skip_if_missing():
                return stack.enter_context(build(*arguments, **options))

        yield make


@pytest.fixture(scope="session")
def slurm():
    yield from _shared("slurm")


@pytest.fixture(scope="module")
def offline_slurm():
    """It has no route out, and no Python on its PATH."""
    yield from _shared("slurm", cpus=4, offline=True, without=("python*",))


@pytest.fixture(scope="module")
def sge():
    yield from _shared("sge")


@pytest.fixture(scope="module")
def condor():
    yield from _shared("condor")


@pytest.fixture(scope="module")
def pbs():
    yield from _shared("pbs")


@pytest.fixture(scope="module")
def torque():
    yield from _shared("torque")


@pytest.fixture(scope="module")
def lsf():
    yield from _shared("lsf")


@pytest.fixture(scope="session")
def plain_host():
    yield from _shared("fork")


@pytest.fixture(params=BATCH_SYSTEMS)
def cluster(request):
    """Each of the shared systems in turn. For fewer: `parametrize("cluster", [...], indirect=True)`."""
    return request.getfixturevalue("plain_host" if request.param == "fork" else request.param)


@pytest.fixture
def make_cluster():
    """`make_cluster("slurm", cpus=4, sshd_config="MaxSessions 1")`, with options of both classes."""
    yield from _factory(_cluster)


@pytest.fixture
def make_sshd():
    yield from _factory(Sshd)


@pytest.fixture
def make_relay():
    yield from _factory(Relay)


@pytest.fixture(scope="session")
def python39():
    """The path of a real Python 3.9, which every account can run."""
    with _skip_if_missing():
        return systems.python39()


def _forbid_skip(report):
    if os.environ.get("GRID_TEST_NO_SKIPS") == "1" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"GRID_TEST_NO_SKIPS=1 forbids this skip. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))
