"""When a credential is renewed, delegated again and warned of, on a clock of the test's own."""

import math
import subprocess
import sys
from dataclasses import replace

from gridmanager.delegation import standing
from gridmanager.delegation.credential import WatchedCredential
from gridmanager.delegation.reading import DelegatedCopy, Reading
from gridmanager.jobs.credentials import JobCredential

HOUR, DAY = 3600, 86400
PROXY, TOKEN = JobCredential("proxy", "/p"), JobCredential("token", "/t")


def reading(issued, expires, renewable=True, copy_expires=None):
    return Reading(
        1, renewable, issued, expires, copy=DelegatedCopy("secret", issued, copy_expires or expires)
    )


def fruitless_tries(credential, until):
    tries = []
    for now in range(until):
        if credential.is_due(now):
            tries.append(now)
            credential.tried("", now)
    return tries


def test_renewal_starts_half_way_and_backs_off_while_it_gains_nothing():
    credential = WatchedCredential(PROXY, reading(0, 2 * HOUR), 0)
    assert not credential.warning(HOUR, DAY)
    tries = fruitless_tries(credential, 2 * HOUR - 60)
    assert [time - HOUR for time in tries[:4]] == [0, 5, 15, 35] and len(tries) < 30
    assert "expires at" in credential.warning(2 * HOUR - 60, HOUR)
    credential.take(reading(2 * HOUR, 4 * HOUR), 2 * HOUR)
    assert not credential.warning(2 * HOUR, DAY)
    assert not credential.is_due(3 * HOUR - 1) and credential.is_due(3 * HOUR)


def test_a_token_that_is_issued_old_is_not_renewed_without_pause():
    credential = WatchedCredential(TOKEN, reading(-DAY, HOUR), 0)
    credential.tried("", 0)
    credential.take(reading(-DAY, HOUR + 1), 1)
    assert not credential.is_due(500)


def test_an_opaque_token_is_renewed_by_its_age():
    credential = WatchedCredential(TOKEN, reading(0, math.inf), 0)
    assert not credential.is_due(599) and credential.is_due(600)
    assert not credential.trouble(DAY) and not credential.warning(DAY, DAY)
    credential.tried("the command failed", 600)
    assert "the command failed" in credential.warning(600, HOUR)


def test_a_copy_is_made_anew_only_while_that_would_last_longer():
    credential = WatchedCredential(PROXY, reading(0, 7 * DAY, copy_expires=DAY), 0)
    assert not credential.is_outdated(1, 5 * HOUR) and credential.is_outdated(1, 7 * HOUR)
    assert not WatchedCredential(PROXY, reading(0, DAY), 0).is_outdated(1, 7 * HOUR)


def test_the_last_copy_outlasts_its_file():
    credential = WatchedCredential(PROXY, reading(0, HOUR, renewable=False), 0)
    credential.take(Reading(None, False, problem="it has gone"), 1)
    assert not credential.trouble(HOUR - 1) and "it has gone" in credential.warning(1, 0)
    assert credential.trouble(HOUR) == "it has gone"
    assert "secret" not in repr(credential.copy)


def test_neither_the_manager_nor_the_command_imports_credentials_unasked():
    program = "import sys, gridmanager.api.app, gridmanager.cli; sys.exit('credentials' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_proxy_that_only_renews_itself_is_warned_of_while_no_job_keeps_it_valid():
    seen = replace(reading(0, 12 * HOUR), lapses=True, advice="Run `grid proxy renew`")
    assert standing.of_unwatched(PROXY, seen, "", HOUR) == ("valid", "by hand", "")
    state, _, warning = standing.of_unwatched(PROXY, seen, "", 10 * HOUR)
    assert state == "ends soon" and "Nothing renews it while no job uses it" in warning
    assert standing.of_watched(WatchedCredential(PROXY, seen, 0), HOUR) == ("valid", "automatic", "")
