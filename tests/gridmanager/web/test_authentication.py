import pytest

from gridmanager.errors import Unproven
from gridmanager.web.authentication import CODE_SECONDS, Keys


def test_a_code_runs_out_and_the_secret_that_it_bought_does_not():
    now = 1000
    keys = Keys(lambda: now)
    prompt, late = keys.new_code(), keys.new_code()
    now += CODE_SECONDS - 1
    secret = keys.redeem(f" {prompt.lower().replace('-', ' ')}\n")
    now += 1
    with pytest.raises(Unproven):
        keys.redeem(late)
    keys.check(secret)
    for wrong in ("", prompt, secret.swapcase(), "\udcff"):
        with pytest.raises(Unproven):
            keys.check(wrong)
