import pytest

import credentials
from credentials import CredentialError, trust
from tests.credentials.peers import running
from tests.testbeds.grid_security import ORGANISATION, Authority


@pytest.fixture
def ca():
    """A CA that the test may change."""
    with running(Authority) as system:
        yield system


def refusal(holder, authority):
    with pytest.raises(CredentialError) as caught:
        trust.verify(holder.chain, authority.certificates)
    return str(caught.value)


BROKEN = {
    "forged": (lambda ca: ca.user.proxy(signed_with=ca.host.key), "is forged"),
    "forged midway": (lambda ca: ca.user.proxy(signed_with=ca.host.key).proxy(), "is forged"),
    "over-long": (lambda ca: ca.user.proxy(path_length=0).proxy(), "path length"),
    "over-long by two": (lambda ca: ca.user.proxy(path_length=1).proxy(path_length=5).proxy(), "path length"),
    "another's name": (lambda ca: ca.user.proxy(subject=f"{ORGANISATION}/CN=Boss/CN=1"), "wrongly named"),
    "two more CNs": (
        lambda ca: ca.user.proxy(subject=f"{ORGANISATION}/CN=Test User/CN=1/CN=2"),
        "wrongly named",
    ),
    "not a CN": (lambda ca: ca.user.proxy(subject=f"{ORGANISATION}/CN=Test User/OU=1"), "wrongly named"),
}


@pytest.mark.parametrize(("make", "message"), BROKEN.values(), ids=BROKEN)
def test_a_broken_chain_is_refused_with_or_without_its_ca(authority, tmp_path, make, message):
    holder = make(authority)
    assert message in refusal(holder, authority)
    with pytest.raises(CredentialError, match=message):
        credentials.inspect(holder.save(tmp_path / "proxy"))


def test_another_persons_certificate_in_the_chain_lends_no_identity(authority):
    proxy = authority.user.proxy()
    mixed = proxy._replace(chain=[proxy.chain[0], *authority.host.chain, *authority.user.chain])
    assert "out of order" in refusal(mixed, authority)


def test_times(authority):
    subject = f"{ORGANISATION}/CN=Someone"
    assert refusal(authority.user.proxy(-5), authority).startswith("the proxy ")
    expired = refusal(authority.issue(subject, seconds=-5).proxy(), authority)
    assert expired.startswith(f"the certificate {subject} expired at")
    assert "check the clock" in refusal(authority.issue(subject, start=3600).proxy(), authority)


def test_unknown_and_impersonated_cas(authority, ca, tmp_path):
    assert "is forged" in refusal(ca.user.proxy(), authority)
    with pytest.raises(CredentialError, match=f"unknown CA: {ca.subject} is not among"):
        trust.verify([*ca.user.proxy().chain, ca.certificate], tmp_path)
    with pytest.raises(CredentialError, match="no folder of trusted CAs"):
        trust.verify(ca.user.chain, tmp_path / "absent")


def test_revocation(ca):
    proxy = ca.user.proxy().proxy()
    ca.revoke(ca.host.chain[0])
    trust.verify(proxy.chain, ca.certificates)
    ca.revoke(ca.user.chain[0])
    assert "CN=Test User has been revoked" in refusal(proxy, ca)
    ca.revoke(seconds=-60)
    assert "out of date" in refusal(proxy, ca)
    ca.revoke(signed_with=ca.user.key)
    assert "bad signature" in refusal(proxy, ca)
    ca.revoke().write_text("<html>Not found</html>")
    assert "is damaged" in refusal(proxy, ca)


def test_a_subordinate_ca_answers_to_its_parent(ca):
    with Authority("Sub CA", parent=ca) as sub:
        proxy = sub.user.proxy()
        ca.revoke()
        trust.verify(proxy.chain, ca.certificates)
        ca.revoke(sub.certificate)
        assert "CN=Sub CA has been revoked" in refusal(proxy, ca)
        ca.allow("/O=Other/*")
        assert f"sign {sub.subject}" in refusal(proxy, ca)


def test_signing_policies(ca):
    proxy = ca.user.proxy()
    assert "does not let" in refusal(ca.issue("/O=Other/CN=Someone").proxy(), ca)
    policy = ca.allow("/O=Other/*", "/o=grid/OU=Te?t/CN=Test User")
    trust.verify(proxy.chain, ca.certificates)
    text = policy.read_text()
    policy.write_text("\ufeff# The CA's policy\r\n\r\n" + text.replace("\n", "\r\n").replace("' '", "'\t'"))
    trust.verify(proxy.chain, ca.certificates)
    for changed, message in [
        (text.replace("Test CA", "Another CA"), "does not let"),
        (text.replace("Te?t", "T[e]st"), "does not let"),
        (text[:-5], "is damaged"),
    ]:
        policy.write_text(changed)
        assert message in refusal(proxy, ca)
    policy.unlink()
    trust.verify(proxy.chain, ca.certificates)
