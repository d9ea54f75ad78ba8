"""Requirements on nodes and GPUs, in a slot and at a batch site."""

import pytest

import classads
from classads import ClassAd
from gridmanager.config.sites import SiteConfig
from gridmanager.jobs import matching
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.sites.nodes import SiteNodes

GROUPS = [{"Cpus": 8, "Memory": 1000, "Names": "n1,n2"}, {"Cpus": 8, "Memory": 9000, "Names": "gpu1"}]


def job(requirements="true", **attributes):
    ad = ClassAd({"Requirements": classads.parse(requirements), **attributes})
    return Job(JobId(1, 0), Cluster(1, ad.to_json()), State.IDLE, {})


def choice(job, system="slurm"):
    facts = {"BatchSystem": system, "NodeGroups": GROUPS, "Queues": ["main"]}
    return SiteNodes(facts, SiteConfig.read({}), ClassAd({"Site": "north"})).choose(job, 0)


@pytest.mark.parametrize(
    ("requirements", "attributes", "only", "avoid"),
    [
        ('Machine =!= "n2"', {}, [], ["n2"]),
        ('TARGET.Machine != "N2.example.org"', {}, [], ["n2"]),
        ('Machine =?= "n2"', {}, ["n2"], []),
        ('stringListMember(Machine, "n1.x, gpu1.x")', {}, ["n1", "gpu1"], []),
        ('regexp("^gpu", Machine)', {}, ["gpu1"], []),
        ('!regexp("^gpu", Machine)', {}, [], ["gpu1"]),
        ("Machine =!= LastRemoteHost", {}, [], []),
        ("Machine =!= LastRemoteHost", {"LastRemoteHost": "n1"}, [], ["n1"]),
        ('Site == "north" || Machine == "n1"', {}, [], []),
        ("Memory > 4000", {}, [], ["n1", "n2"]),
        ("Memory >= RequestMemory", {"RequestMemory": 4000}, [], []),
    ],
)
def test_a_site_and_a_slot_agree_on_nodes(requirements, attributes, only, avoid):
    wanting = job(requirements, **attributes)
    chosen = choice(wanting)
    assert (list(chosen.only), list(chosen.avoid), chosen.obstacle) == (only, avoid, "")
    for group in (group for group in GROUPS if group["Memory"] >= wanting.number("RequestMemory")):
        for name in group["Names"].split(","):
            slot = ClassAd({"Machine": name, "Site": "north", "Memory": group["Memory"]})
            assert matching.agree(wanting, slot) == (name in only if only else name not in avoid)


def test_what_a_site_cannot_do_is_named():
    assert "none of the site's nodes" in choice(job('Machine == "n9"')).obstacle
    assert "only 1" in choice(job('Machine == "n1"', MinHosts=2)).obstacle
    assert "not listed" in choice(job('Machine != "h1"', BatchQueue="hidden")).obstacle
    assert "PBS" in choice(job('Machine != "n1"'), "pbs").obstacle
    assert choice(job('Machine == "n1"'), "pbs").only == ["n1"]
    assert choice(job('Machine != "away"'), "condor").avoid == ["away"]


def test_where_the_node_is_unknown_a_requirement_must_hold_for_any():
    assert matching.agree(job("Machine =!= LastRemoteHost"), ClassAd())
    for requirements in ('Machine =!= "n1"', 'Machine =?= "n1"', '!regexp("^g.*", Machine)'):
        assert not matching.agree(job(requirements), ClassAd())


def test_requirements_that_were_taken_away_ask_nothing():
    assert matching.agree(job("false").overlaid({"Requirements": None}), ClassAd())


def test_a_slot_is_known_without_its_domain():
    assert not matching.agree(
        job("Machine =!= LastRemoteHost", LastRemoteHost="n1"), ClassAd({"Machine": "n1.x"})
    )


@pytest.mark.parametrize(
    ("offered", "said"),
    [
        ({"GPUs_Capability": 8.0}, ""),
        ({"GPUs_Capability": 7.0}, "Capability is 7"),
        ({"AvailableGPUs": [{"Capability": 8.0}, {"Capability": 9.0}]}, ""),
        ({"AvailableGPUs": [{"Capability": 8.0}, {"Capability": 6.1}]}, "Capability is 6.1"),
        ({"GPUs": 4}, "no attribute such as GPUs_Capability"),
    ],
)
def test_every_gpu_must_do(offered, said):
    wanting = job(RequestGPUs=1, RequireGPUs=classads.parse("Capability >= Least"), Least=7.5)
    found = "".join(matching.shortfalls(wanting, ClassAd(offered)))
    assert said in found
    assert matching.agree(wanting, ClassAd(offered)) == (not said) == (not found)
