"""Against a real myproxy-server and its own clients."""

import socket

import pytest
from cryptography.hazmat.bindings.openssl.binding import Binding

import credentials
from credentials import CredentialError, certificates, channel, keys, renewal, sources, trust
from credentials import myproxy as client
from tests.testbeds.grid_security import ORGANISATION, MyProxy

PASSPHRASE = "open sesame"


def store(authority, account, user=None, **options):
    user = user or authority.user
    options = options or {"renewer": certificates.identity(user.chain)}
    owner = keys.Credential(user.key, user.chain)
    client.store(account, owner, authority.certificates, lifetime=86400, longest_fetch=7200, **options)


@pytest.fixture
def account(myproxy, tmp_path):
    return client.Account(myproxy.address, tmp_path.name)


def options(myproxy, account):
    return ["-s", "localhost", "-p", str(myproxy.port), "-l", account.username]


def test_myproxy_logon_fetches_what_we_store(trusted, myproxy, account, tmp_path):
    store(trusted, account, passphrase=PASSPHRASE)
    path = tmp_path / "proxy"
    logon = ["myproxy-logon", *options(myproxy, account), "-S", "-o", path]
    trusted.run(*logon, input=f"{PASSPHRASE}\n", X509_USER_PROXY=tmp_path / "absent")
    summary = credentials.inspect(path)
    assert summary.expires - summary.issued == pytest.approx(7200, abs=60)


def test_we_renew_what_myproxy_init_stored(trusted, myproxy, account, tmp_path):
    cert, key = trusted.user.save_pair(tmp_path)
    trusted.run(
        "myproxy-init", *options(myproxy, account), "-C", cert, "-y", key, "-R", "Test User", "-k", "long"
    )
    path = trusted.user.proxy(600).save(tmp_path / "proxy")
    before = credentials.inspect(path).expires
    named = client.Account(account.server, account.username, "long")
    renewal.set_up(path, sources.MyProxy(sources.Shape(3600), named))
    assert credentials.inspect(path).expires > before + 2000


def test_renewal_restores_attributes_and_the_chain_does_not_grow(
    trusted, account, voms, tmp_path, monkeypatch
):
    store(trusted, account)
    path = trusted.user.proxy(600).save(tmp_path / "proxy")
    shape = sources.Shape(3600, voms=["testvo:/testvo/Role=production"], vomses=[str(voms.vomses)])
    renewal.set_up(path, sources.MyProxy(shape, account))
    before = path.read_text()
    monkeypatch.delenv("X509_CERT_DIR")
    assert credentials.can_renew(path)
    credentials.renew(path)
    assert path.read_text() != before and path.read_text().count("BEGIN") == before.count("BEGIN")
    assert trusted.run("voms-proxy-info", "-file", path, "-fqan").stdout.startswith("/testvo/Role=production")


def test_a_renewable_credential_is_only_for_its_owner(trusted, account):
    user = trusted.issue(f"{ORGANISATION}/CN=A. Person (Lab) [2]")
    store(trusted, account, user)

    def fetch(holder, **options):
        proxy = holder and keys.Credential(*holder.proxy())
        return client.fetch(account, proxy, trusted.certificates, lifetime=60, proof=proxy, **options)

    assert certificates.identity(fetch(user).chain) == certificates.identity(user.chain)
    for holder, passphrase in (None, ""), (None, "anything"), (trusted.user, ""):
        with pytest.raises(client.MyProxyRefused):
            fetch(holder, passphrase=passphrase)


def test_a_remembered_passphrase_renews_an_expired_proxy(trusted, account, tmp_path):
    store(trusted, account, passphrase=PASSPHRASE)
    path = tmp_path / "proxy"
    with pytest.raises(CredentialError, match=r"refused: .*pass ?phrase") as caught:
        renewal.set_up(path, sources.MyProxy(sources.Shape(), account, "not the one"))
    assert "not the one" not in str(caught.value) and not path.exists()
    renewal.set_up(path, sources.MyProxy(sources.Shape(3600), account, PASSPHRASE))
    trusted.user.proxy(-5).save(path)
    credentials.renew(path)
    assert PASSPHRASE.encode() not in credentials.delegate(path, 60) + path.read_bytes()


def test_an_expired_proxy_cannot_vouch_for_itself(trusted, account, tmp_path):
    path = trusted.user.proxy(-5).save(tmp_path / "proxy")
    with pytest.raises(CredentialError, match="only a proxy that is still valid"):
        renewal.set_up(path, sources.MyProxy(sources.Shape(), account))


def test_the_server_must_be_the_one_named(trusted, tmp_path):
    subject = f"{ORGANISATION}/CN=elsewhere.example.org"
    with MyProxy(trusted, host=trusted.issue(subject)) as server:
        with pytest.raises(CredentialError, match="not for localhost"):
            store(trusted, client.Account(server.address, "me"))
        named = client.Account(server.address, "me", subject=subject)
        store(trusted, named)
        with pytest.raises(CredentialError, match="not trusted: unknown CA"):
            client.fetch(named, None, tmp_path, lifetime=60, passphrase=PASSPHRASE)


def test_a_refused_chain_does_not_spoil_the_next_connection(trusted, account):
    with pytest.raises(CredentialError, match="forged"):
        trust.check_proxies(trusted.user.proxy(signed_with=trusted.host.key).chain)
    assert not Binding.lib.ERR_peek_error()
    store(trusted, account)


def test_a_name_cannot_add_lines_to_the_request(trusted, myproxy):
    with pytest.raises(CredentialError, match="line break"):
        store(trusted, client.Account(myproxy.address, "me\nRETRIEVER=*"))


@pytest.mark.parametrize("server", ["", "localhost:port", "https://localhost", "[::1"])
def test_malformed_addresses(trusted, server):
    with pytest.raises(CredentialError, match="not of the form"):
        store(trusted, client.Account(server, "me"))


def test_a_silent_server_is_given_up_on(trusted, monkeypatch):
    monkeypatch.setattr(channel, "TIMEOUT", 0.3)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(CredentialError, match="did not answer"),
    ):
        store(trusted, client.Account(f"127.0.0.1:{silent.getsockname()[1]}", "me"))
