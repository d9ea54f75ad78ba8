"""Against two real VOMS servers and the real clients."""

import dataclasses
import random
import ssl
import time

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

import credentials
from credentials import CredentialError, certificates, files, keys, proxies, sources, status, trust
from credentials.voms import attributes, client, vomses
from tests.testbeds.grid_security import ORGANISATION

PRODUCTION = "/testvo/Role=production/Capability=NULL"


def obtain(authority, listing, *requests, user=None, lifetime=3600):
    user = user or authority.user
    shape = sources.Shape(lifetime, voms=list(requests), vomses=[str(listing)])
    return shape.proxy_from(keys.Credential(user.key, user.chain))


@pytest.fixture(params=["voms", "old_voms"])
def server(request):
    return request.getfixturevalue(request.param)


def test_voms_reads_and_verifies_our_proxy_and_its_delegate(trusted, server, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    files.write(first, obtain(trusted, server.vomses, "testvo:/testvo/Role=production").pem())
    files.write(second, credentials.delegate(first, 60))
    for path in first, second:
        shown = trusted.run("voms-proxy-info", "-file", path, "-fqan")
        fqans = shown.stdout.split()
        assert fqans[0] == PRODUCTION and not shown.stderr
        ad = credentials.inspect(path).attributes
        assert (ad["x509UserProxyVOName"], ad["x509UserProxyFirstFQAN"]) == ("testvo", PRODUCTION)
        assert ad["x509UserProxyFQAN"] == ",".join([ad["x509userproxysubject"], *fqans])
        assert status.problem(status.load(path).chain) is None


def test_we_read_and_restore_what_voms_proxy_init_made(trusted, voms, tmp_path):
    cert, key = trusted.user.save_pair(tmp_path)
    options = [
        "-vomses",
        voms.vomses,
        "-voms",
        "testvo:/testvo/analysis",
        "-voms",
        "testvo:/testvo/Role=production",
    ]
    trusted.run("voms-proxy-init", "-cert", cert, "-key", key, "-out", tmp_path / "proxy", *options)
    chain = status.load(tmp_path / "proxy").chain
    assert status.problem(chain) is None
    (theirs,) = attributes.find(chain)
    (again,) = attributes.find(obtain(trusted, voms.vomses, *client.requests_for([theirs])).chain)
    assert again.fqans == theirs.fqans and PRODUCTION in again.fqans


def test_the_earliest_expiry_counts(trusted, old_voms, tmp_path, monkeypatch):
    proxy, path = obtain(trusted, old_voms.vomses, "testvo"), tmp_path / "proxy"
    files.write(path, proxy.pem())
    expires = credentials.inspect(path).expires
    assert expires <= time.time() + 600 < certificates.expires(proxy.chain)
    assert certificates.expires(proxies.parse(credentials.delegate(path, 3000), "").chain) <= expires
    monkeypatch.setattr(time, "time", lambda: expires + 1)
    with pytest.raises(CredentialError, match="VOMS attributes of testvo expired"):
        credentials.delegate(path, 60)


def test_refusals_carry_the_servers_reason(trusted, server):
    with pytest.raises(CredentialError, match=r"refused: .*Unable to satisfy"):
        obtain(trusted, server.vomses, "testvo:/testvo/Role=admin")
    with pytest.raises(CredentialError, match=r"refused: .*[Uu]nknown"):
        obtain(trusted, server.vomses, "testvo", user=trusted.issue(f"{ORGANISATION}/CN=Stranger"))


@pytest.mark.parametrize("request_", ["", "testvo:analysis", "testvo:/a&lifetime=1", "testvo:/a</command>"])
def test_malformed_requests(trusted, tmp_path, request_):
    with pytest.raises(CredentialError, match="not of the form"):
        obtain(trusted, tmp_path, request_)


def test_the_next_server_is_tried_and_each_must_be_who_is_listed(trusted, voms, tmp_path):
    good, listing = voms.vomses.read_text(), tmp_path / "vomses"
    down = good.replace(str(voms.port), str(voms.port + 1))
    listing.write_text(down + good.replace("CN=localhost", "CN=voms"))
    with pytest.raises(CredentialError, match=r"cannot reach.*; .*its certificate is for"):
        obtain(trusted, listing, "testvo")
    listing.write_text(down + good)
    assert attributes.find(obtain(trusted, listing, "testvo").chain)[0].vo == "testvo"


def test_changed_borrowed_and_unlisted_attributes_are_refused(trusted, voms, tmp_path, monkeypatch):
    def carrying(holder, granted):
        issuer = keys.Credential(holder.key, holder.chain)
        return proxies.make(issuer, 600, extensions=[attributes.extension([granted])]).chain

    (granted,) = attributes.find(obtain(trusted, voms.vomses, "testvo").chain)
    changed = dataclasses.replace(granted, der=granted.der.replace(b"analysis", b"sysadmin"))
    assert "forged" in status.problem(carrying(trusted.user, changed))
    assert "another certificate" in status.problem(carrying(trusted.host, granted))
    (tmp_path / "testvo").mkdir()
    (tmp_path / "testvo/host.lsc").write_text(f"{ORGANISATION}/CN=elsewhere\n{trusted.subject}\n")
    monkeypatch.setenv("X509_VOMS_DIR", str(tmp_path))
    assert "no .lsc file" in status.problem(carrying(trusted.user, granted))


LINE = '"cms" "voms.example.org" "15002" "/DC=org/CN=voms.example.org" "cms"'


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"\ufeff{LINE}\r\n",
        f"# CMS\n\n  {LINE}  \n",
        f'{LINE} "24"',
        LINE.replace(" ", "\t"),
        f"junk\n{LINE}",
    ],
)
def test_vomses_as_users_save_them(tmp_path, text):
    (tmp_path / "cms").write_text(text)
    expected = [("cms", "voms.example.org", 15002, "/DC=org/CN=voms.example.org", "cms")]
    assert vomses.servers("CMS", [tmp_path]) == vomses.servers("cms", [tmp_path / "cms"]) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LINE.replace("cms", "atlas").encode(), "they name atlas"),
        (b"\n" + LINE.replace("15002", "99999").encode(), "line 2: expected"),
        (LINE.encode("utf-16"), "UTF-16"),
    ],
)
def test_vomses_that_lack_the_vo(tmp_path, data, message):
    (tmp_path / "vomses").write_bytes(data)
    with pytest.raises(CredentialError, match=message):
        vomses.servers("cms", [tmp_path])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_proxy_is_never_trusted_and_never_crashes_the_reader(trusted, voms):
    proxy, dice = obtain(trusted, voms.vomses, "testvo"), random.Random(1)

    def damaged(der):
        position = dice.randrange(len(der))
        return der[:position] + bytes([der[position] ^ dice.randrange(1, 256)]) + der[position + 1 :]

    (granted,) = attributes.find(proxy.chain)
    for _ in range(150):
        ders = [certificate.public_bytes(Encoding.DER) for certificate in proxy.chain]
        victim = dice.randrange(len(ders))
        ders[victim] = damaged(ders[victim])
        with pytest.raises(CredentialError):
            pem = "".join(map(ssl.DER_cert_to_PEM_cert, ders)).encode()
            trust.verify(certificates.load_pem(pem, ""), trusted.certificates)
        with pytest.raises(CredentialError):
            attributes.verify(attributes.parse(damaged(granted.der)), proxy.chain, trusted.certificates)
