"""The gateways' contract, at a real Globus gatekeeper."""

import pytest

from tests.e2e.gateway_contract import *  # noqa: F403
from tests.e2e.gateway_contract import check_refresh


@pytest.fixture(scope="module")
def gateway(gatekeeper):
    return gatekeeper


def test_a_running_job_gets_a_fresh_proxy(grid, gateway, jobs):
    holder = gateway.authority.user
    check_refresh(grid, jobs, "x509userproxy", "X509_USER_PROXY", lambda path: holder.proxy().save(path))
