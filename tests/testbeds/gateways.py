"""Real gateways, as the contract in tests/e2e/gateway_contract.py needs them.

Each has `target`, the `options` of `grid site add`, `env` for the researcher, the `account` that jobs run as,
a `folder`, and `leftovers()`, which lists the jobs that it still has.
"""

import os
import pwd

import pytest

from tests.folders import files_in
from tests.researcher import Researcher

from .arc import ArcCe
from .fixtures import _skip_if_missing
from .gram import Gatekeeper
from .grid_security import Authority
from .htcondor import HTCondor
from .machine import write_file
from .service import Service


class RemoteSchedd:
    """A running `HTCondor`, reached over TCP with an IDTOKEN."""

    def __init__(self, pool):
        self.pool, self.account, self.folder = pool, pool.account, pool.folder
        name = pool.run("condor_status", "-schedd", "-af", "Name", user=True).stdout.strip()
        self.target = f"condor {name} {pool.run('condor_config_val', 'COLLECTOR_HOST').stdout.strip()}"
        token = pool.run("condor_token_create", "-identity", f"{self.account.pw_name}@localhost", user=True)
        self.options = ["--credential", write_file(pool.folder / "idtoken", token.stdout, 0o600)]
        self.env = {"CONDOR_CONFIG": "/dev/null"}

    def ask(self, *attributes):
        listed = self.pool.run(
            "condor_q", "-constraint", "GridTag isnt undefined", "-af", *attributes, user=True
        )
        return listed.stdout.splitlines()

    def leftovers(self):
        return self.ask("ClusterId", "JobStatus", "HoldReason", "RemoveReason")


class Peer:
    """A second manager, which runs its user's jobs on its own host."""

    def __init__(self, service):
        self.service, self.operator, self.folder = service, service.operator, service.folder
        self.account = pwd.getpwuid(os.getuid())
        self.target = f"gridmanager {service.url}"
        self.options = ["--credential", service.proxy("alice")]
        self.env = service.authority.environment

    def leftovers(self):
        inputs = [name for name in files_in(self.operator.home / "spool") if name.endswith("inputs.tar")]
        return [*self.operator.client.jobs(), *inputs]


@pytest.fixture(scope="module")
def peer():
    settings = 'sites = ["local"]\n[sites.local]\nmax_jobs = 16'
    with (
        Researcher() as operator,
        Authority() as authority,
        Service(operator, authority, settings) as service,
    ):
        yield Peer(service)
        assert "Traceback" not in operator.log(), operator.log()


@pytest.fixture(scope="module")
def schedd():
    pytest.importorskip("htcondor2")
    # This build cannot make a signing request, so it must copy a job's proxy to the node.
    config = "DELEGATE_JOB_GSI_CREDENTIALS = false\nSHADOW_CHECKPROXY_INTERVAL = 1"
    with _skip_if_missing(), HTCondor(config) as pool:
        yield RemoteSchedd(pool)


@pytest.fixture(scope="module")
def arc_ce():
    with _skip_if_missing(), Authority() as authority, ArcCe(authority) as ce:
        yield ce


@pytest.fixture(scope="module")
def gatekeeper():
    with _skip_if_missing(), Authority() as authority, Gatekeeper(authority) as site:
        yield site
