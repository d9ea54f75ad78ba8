import jwt
import pytest

from gridmanager.data.reach import Access
from gridmanager.jobs.locations import Location

STORE = "https://store.example.org:2880/a"


@pytest.mark.parametrize(
    ("audience", "named", "url", "shown"),
    [
        (None, "", STORE, False),
        ("ANY", "", STORE, False),
        ("https://wlcg.cern.ch/jwt/v1/any", "", "https://wlcg.cern.ch/a", False),
        ("https://store.example.org", "", STORE, True),
        ("https://store.example.org", "", "https://store.example.org.test/a", False),
        ("https://store.example.org", "", "http://store.example.org/a", False),
        (["other", 7, "STORE.example.org:2880"], "", "davs://store.example.org:2880/a", True),
        ("store.example.org:1094", "", STORE, False),
        ("[", "store.example.org", STORE, True),
        (None, "store.example.org:443", "https://store.example.org/a", True),
        (None, "example.org", STORE, False),
        (None, "*.example.org", STORE, True),
        (None, "*.ample.org", STORE, False),
        (None, "", "osdf:///lab/a", True),
        (None, "", "pelican://store.example.org/a", False),
    ],
)
def test_a_token_goes_to_its_audience_and_to_the_servers_that_were_named(
    tmp_path, audience, named, url, shown
):
    (path := tmp_path / "token").write_text(jwt.encode({"aud": audience}, "k" * 32))
    access = Access(token=str(path), token_servers=tuple(named.split()))
    assert access.token_for(Location.parse(url)) == str(path) * shown
