import random
import tomllib
from types import SimpleNamespace

import pytest

import classads
from gridmanager.config.remote import Grants
from gridmanager.config.submit import SubmitConfig
from gridmanager.errors import UserError
from gridmanager.hooks.rules import Rules
from gridmanager.intake.admission import Admission
from gridmanager.intake.callers import Caller

JOB = {"Cmd": "/bin/true", "TransferExecutable": False, "JobStatus": 5}
SETTINGS = """
    defaults = { JobPrio = 3, Rank = "TARGET.Memory" }
    [[rules]]
    when = "RequestCpus > 2"
    set = { RequestMemory = "RequestCpus * 100", BatchQueue = '"wide"' }
    [[rules]]
    require = 'RequestCpus < 50 || Owner != "alice"'
"""


def admission(settings=SETTINGS, site=None, **grants):
    caller = Caller("alice", Grants(**grants)) if grants else Caller.operator()
    rules = [Rules(SubmitConfig.read(tomllib.loads(settings)))]
    sites = SimpleNamespace(named=lambda name: SimpleNamespace(name=name), others=lambda user: [])
    return Admission(sites, site, caller, rules, lambda cluster: "/spool")


def test_a_later_job_fares_as_it_would_alone():
    choices = {
        "RequestCpus": [None, 1, 4, "/Expr(Wide)/"],
        "Wide": [1, 8],
        "requestmemory": [None, 7],
        "JobPrio": [None, 9],
        "Arguments": ["a", "b"],
    }
    draw = random.Random(1)
    for _ in range(300):
        first, later = ({name: draw.choice(values) for name, values in choices.items()} for _ in range(2))
        together = admission()
        shared = together.shared(JOB | {name: value for name, value in first.items() if value}, 1, 0)
        own = together.own({name: value for name, value in later.items() if value != first[name]})
        alone = admission().shared(JOB | {name: value for name, value in later.items() if value}, 1, 0)
        job = classads.ClassAd.from_json(own, classads.ClassAd.from_json(shared))
        for name in (*choices, "BatchQueue", "Rank"):
            assert job.evaluate(name) == classads.ClassAd.from_json(alone).evaluate(name), (first, later)


def test_rules_hold_for_remote_users():
    with pytest.raises(UserError, match=r"rule 2 .* it requires RequestCpus < 50"):
        admission(sites=()).shared(JOB | {"RequestCpus": 50}, 1, 0)
    with pytest.raises(UserError, match="rules depend on RequestCpus"):
        admission(sites=()).edits({"requestcpus": 50})
    assert admission(sites=()).edits({"JobPrio": 1}) == {"JobPrio": 1}
    assert admission().edits({"RequestCpus": 50}) == {"RequestCpus": 50}


@pytest.mark.parametrize(
    "amount", ["JobPrio", "isUndefined(ProcId) ? 1 : 99", "time() < 4000000000 ? 1 : 99"]
)
def test_a_remote_user_cannot_give_an_amount_that_grows_after_the_rules_have_passed_it(amount):
    growing = {"requestcpus": f"/Expr({amount})/"}
    with pytest.raises(UserError, match="rules depend on RequestCpus; give it as a number"):
        admission(sites=()).shared(JOB | growing, 1, 0)
    (batch := admission(sites=())).shared(JOB | {"RequestCpus": 1, "RequestDisk": f"/Expr({amount})/"}, 1, 0)
    with pytest.raises(UserError, match="give it as a number"):
        batch.own(growing)


def test_a_remote_user_cannot_edit_what_a_rule_reads_through_a_default_or_move_the_job():
    settings = """
        defaults = { Cost = "RequestGPUs * 10" }
        rules = [{ when = 'GridSite == "dear"', require = "Cost < 20" }]
    """
    with pytest.raises(UserError, match="rules depend on RequestGPUs"):
        admission(settings, sites=()).edits({"RequestGPUs": 8})
    with pytest.raises(UserError, match="rules depend on GridSite"):
        admission(settings, "dear", sites=("dear",)).edits({})


def test_a_remote_user_needs_permission_to_choose_hooks():
    hooked = JOB | {"hookkeyword": "x"}
    with pytest.raises(UserError, match="hooks"):
        admission("", attributes=("*",)).shared(hooked, 1, 0)
    assert admission("", permissions=("hooks",)).shared(hooked, 1, 0)["HookKeyword"] == "x"
    assert admission("defaults.HookKeyword = '\"x\"'", sites=()).shared(JOB, 1, 0)["HookKeyword"] == "x"
