"""The little of a user's text that reaches ADL and RSL."""

from xml.etree import ElementTree

import pytest

from backends.errors import NotSubmitted
from backends.gateways.arc import adl
from backends.gateways.base import GatewayContext
from backends.gateways.gram import rsl
from backends.gateways.gram.gateway import Gram
from backends.gateways.gram.protocol import Gatekeeper
from gahp.gateways import gateway_named

REQUEST = {"cpus": 4, "nodes": 2, "memory_mb": 1001, "seconds": 61, "queue": "long"}
DESCRIBE = [lambda request: adl.describe("tag", [], request, None), lambda request: rsl.job("f", request, 1)]


def test_a_request_in_adl():
    options = ["runtimeenvironment=ENV/GPU", "RunTime_Environment=APPS/R-4.3", "disk=2", "priority=70"]
    job = ElementTree.fromstring(adl.describe("tag", ["in"], REQUEST | {"options": options}, "d1"))
    expected = {
        "NumberOfSlots": ["8"],
        "SlotsPerHost": ["4"],
        "IndividualPhysicalMemory": [str(251 << 20)],
        "WallTime": ["61"],
        "QueueName": ["long"],
        "RuntimeEnvironment/{*}Name": ["ENV/GPU", "APPS/R-4.3"],
        "DiskSpaceRequirement": [str(2 << 20)],
        "Priority": ["70"],
        "DelegationID": ["d1"],
        "InputFile/{*}Name": ["in", "commit"],
    }
    assert {path: [each.text for each in job.findall(f".//{{*}}{path}")] for path in expected} == expected


def test_a_request_in_rsl():
    text = rsl.job('a "b"', REQUEST | {"project": "p-1", "options": ["Min_Memory=5", "queue=short"]}, 60)
    assert '(directory=$(HOME)#"/a ""b""")' in text
    assert "(count=8)" in text
    assert text.endswith(
        '(hostcount=2)(maxmemory=1001)(maxwalltime=2)(queue="short")(project="p-1")(minmemory="5")'
    )


@pytest.mark.parametrize("describe", DESCRIBE)
@pytest.mark.parametrize("text", ["a b", "a\n", 'a")(count="9', "</QueueName>", "$(HOME)", "`a`", "-a", "é"])
def test_text_that_the_site_would_not_keep_as_text_is_refused(describe, text):
    for request in ({"queue": text}, {"options": [f"architecture={text}"]}, {"options": [f"{text}=1"]}):
        with pytest.raises(NotSubmitted, match="unlike"):
            describe(request)


@pytest.mark.parametrize("describe", DESCRIBE)
@pytest.mark.parametrize("option", ["Executable=/bin/true", "two_phase=0"])
def test_an_option_cannot_replace_what_exactly_once_rests_on(describe, option):
    with pytest.raises(NotSubmitted, match="option"):
        describe({"options": [option]})


@pytest.mark.parametrize(
    ("contact", "parts"),
    [
        ("ce.example.org", ("ce.example.org", 2119, "jobmanager", None)),
        ("ce.example.org:99/jobmanager-pbs", ("ce.example.org", 99, "jobmanager-pbs", None)),
        ("[::1]/jobmanager-fork:/O=A B/CN=host/ce", ("::1", 2119, "jobmanager-fork", "/O=A B/CN=host/ce")),
        ("ce:99:/O=Grid/CN=ce", ("ce", 99, "jobmanager", "/O=Grid/CN=ce")),
        ("ce::/O=Grid", ("ce", 2119, "jobmanager", "/O=Grid")),
    ],
)
def test_contacts(contact, parts):
    assert gateway_named(f"GT5 {contact}") == f"gt5 {contact}"
    found = Gatekeeper(contact, None)
    assert (found.host, found.port, found.service, found.subject) == parts


@pytest.mark.parametrize(
    "setting",
    [{"gridftp": "gsiftp://ce/"}, {"callback": 5}, {"callback": ":70000"}, {"folder": "a\r\nDELE b"}],
)
def test_a_bad_setting_is_named(setting, tmp_path):
    with pytest.raises(ValueError, match=f"the setting {min(setting)} must be"):
        Gram(GatewayContext("ce", Gram.defaults | setting, None, tmp_path))
