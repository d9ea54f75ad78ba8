"""Our proxies before Globus and OpenSSL, and theirs before us."""

import os
import time

import pytest
from cryptography import x509

import credentials
from credentials import CredentialError, certificates, files, keys, places, proxies, status
from tests.testbeds.grid_security import ORGANISATION

USER = f"{ORGANISATION}/CN=Test User"


def saved(path, data):
    files.write(path, data)
    return path


def ours(holder):
    return keys.Credential(holder.key, holder.chain)


@pytest.mark.parametrize(
    ("options", "kind"),
    [({}, "impersonation"), ({"limited": True}, "limited"), ({"path_length": 1}, "impersonation")],
)
def test_the_real_tools_accept_our_proxy_and_its_delegate(authority, tmp_path, options, kind):
    first = saved(tmp_path / "first", proxies.make(ours(authority.user), 3600, **options).pem())
    for path in first, saved(tmp_path / "second", credentials.delegate(first, 600)):
        shown = authority.run("grid-proxy-info", "-file", path).stdout
        assert f"RFC 3820 compliant {kind} proxy" in shown and f"identity : {USER}\n" in shown
        assert "RFC" in authority.run("voms-proxy-info", "-file", path, "-type").stdout
        checking = ["-allow_proxy_certs", "-CApath", authority.certificates, "-untrusted", path]
        assert authority.run("openssl", "verify", *checking, path).stdout.endswith("OK\n")


@pytest.mark.parametrize(
    ("options", "form", "left"),
    [
        ([], "full", None),
        (["-limited"], "limited", None),
        (["-independent"], "independent", None),
        (["-path-length", "2"], "full", 2),
    ],
)
def test_we_read_the_proxies_of_globus(trusted, tmp_path, options, form, left):
    cert, key = trusted.user.save_pair(tmp_path)
    path = tmp_path / "proxy"
    trusted.run("grid-proxy-init", "-cert", cert, "-key", key, "-out", path, "-valid", "2:00", *options)
    chain, summary = status.load(path).chain, credentials.inspect(path)
    assert (certificates.form(chain), certificates.delegations_left(chain)) == (form, left)
    assert status.problem(chain) is None
    assert summary.expires - summary.issued == pytest.approx(7200, abs=60)
    assert summary.attributes == {
        "x509userproxysubject": USER,
        "x509UserProxyExpiration": summary.expires,
        "x509UserProxyEmail": "user@example.org",
    }


@pytest.mark.parametrize("option", ["-old", "-draft"])
def test_older_forms_are_named(authority, tmp_path, option):
    cert, key = authority.user.save_pair(tmp_path)
    authority.run("grid-proxy-init", "-cert", cert, "-key", key, "-out", tmp_path / "proxy", option)
    with pytest.raises(CredentialError, match="older than RFC 3820"):
        credentials.inspect(tmp_path / "proxy")


def test_names_are_spelled_as_globus_spells_them(authority, tmp_path):
    user = authority.issue(f"{ORGANISATION}/DC=ch/UID=zm/CN=Zoë Müller/1.2.840.113549.1.9.1=z@example.org")
    path = user.proxy().save(tmp_path / "proxy")
    ad = credentials.inspect(path).attributes
    assert (
        ad["x509userproxysubject"] + "\n" == authority.run("grid-proxy-info", "-f", path, "-identity").stdout
    )
    assert ad["x509UserProxyEmail"] == "z@example.org"


def test_a_delegate_has_its_own_key_and_never_outlives_its_parent(authority, tmp_path):
    parent = authority.user.proxy(3600)
    path = parent.save(tmp_path / "proxy")
    short, long = (proxies.parse(credentials.delegate(path, seconds), "") for seconds in (60, 10**9))
    assert certificates.expires(short.chain) <= time.time() + 60
    assert certificates.expires(long.chain[:1]) <= certificates.expires(parent.chain)
    assert short.key.public_key() not in (parent.key.public_key(), long.key.public_key())
    assert (
        certificates.form(proxies.parse(credentials.delegate(path, 60, limited=True), "").chain) == "limited"
    )


def test_what_cannot_be_delegated(authority, tmp_path):
    user, path = authority.user, tmp_path / "proxy"
    for holder, message in [
        (user, "long-term certificate"),
        (user.proxy(-10), "expired at"),
        (user.proxy(path_length=0), "path length forbids"),
        (user.proxy(path_length=1).proxy(), "path length forbids"),
        (user.proxy(7200, start=3600), "check the clock"),
    ]:
        with pytest.raises(CredentialError, match=message):
            credentials.delegate(holder.save(path), 60)


def test_an_expired_proxy_can_still_be_inspected(authority, tmp_path):
    summary = credentials.inspect(authority.user.proxy(-10).save(tmp_path / "proxy"))
    assert summary.issued <= summary.expires < time.time()


def test_files_that_are_no_proxy(authority, tmp_path):
    user, proxy = authority.user, authority.user.proxy()
    text = proxy.save(tmp_path / "proxy").read_text()
    for content, message in [
        (user.save(tmp_path / "both").read_text(), "long-term"),
        (user.key_pem(), "long-term"),
        (text + user.key_pem(), "more than one private key"),
        (text.replace(proxy.key_pem(), user.key_pem()), "does not match"),
        (text.replace(proxy.key_pem(), ""), "no private key"),
        (text[: text.rindex("-----BEGIN CERT")], "lacks the certificate"),
        (text[:500], "damaged"),
        ("", "is empty"),
        ("x" * (files.LARGEST + 1), "larger than"),
    ]:
        with pytest.raises(CredentialError, match=message) as caught:
            credentials.inspect(saved(tmp_path / "file", content.encode()))
        assert len(str(caught.value).replace(str(tmp_path), "")) < 120


def test_paths_that_are_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("pipe", "not an ordinary file"), ("absent", "No such file"), (".", "directory")]:
        with pytest.raises(CredentialError, match=message):
            credentials.inspect(tmp_path / name)


def test_another_users_file_is_refused(authority, tmp_path, monkeypatch):
    path = authority.user.proxy().save(tmp_path / "proxy")
    if os.geteuid() == 0:
        os.chown(path, 4242, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 4242)
    with pytest.raises(CredentialError, match="belongs to another user"):
        credentials.inspect(path)


def test_a_file_is_private_before_it_has_its_name(tmp_path, monkeypatch):
    path, modes, replace = tmp_path / "secret", [], os.replace
    path.write_text("old")
    monkeypatch.setattr(os, "replace", lambda a, b: (modes.append(os.stat(a).st_mode & 0o777), replace(a, b)))
    umask = os.umask(0)
    try:
        files.write(path, b"new")
    finally:
        os.umask(umask)
    assert (modes, path.read_text(), os.listdir(tmp_path)) == ([0o600], "new", ["secret"])


@pytest.mark.parametrize(
    "export",
    [
        "pkcs12 -export -in usercert.pem -inkey userkey.pem -certfile {ca}",
        "pkcs12 -export -legacy -in usercert.pem -inkey userkey.pem",
        "pkcs8 -topk8 -in userkey.pem",
        "rsa -des3 -traditional -in userkey.pem",
    ],
)
def test_encrypted_keys(authority, tmp_path, monkeypatch, export):
    cert, _ = authority.user.save_pair(tmp_path)
    monkeypatch.chdir(tmp_path)
    key, words = tmp_path / "locked", export.format(ca=authority.folder / "ca.pem").split()
    authority.run("openssl", *words, "-out", key, "-passout", "stdin", input="sésame ouvre\n")
    cert = key if "pkcs12" in export else cert
    opened = keys.load(cert, key, lambda _: "sésame ouvre")
    assert opened.was_encrypted and list(opened.chain) == authority.user.chain
    with pytest.raises(CredentialError, match=r"^wrong passphrase for \S+$"):
        keys.load(cert, key, lambda _: "barley")
    with pytest.raises(CredentialError, match="is encrypted"):
        keys.load(cert, key)


def test_an_elliptic_curve_certificate_signs_proxies(authority, tmp_path):
    both = tmp_path / "both.pem"
    request = ["-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", USER]
    request += ["-addext", "basicConstraints=CA:FALSE", "-keyout", both, "-out", both]
    ca = authority.user._replace(key=authority.key, chain=[authority.certificate]).save(tmp_path / "ca")
    authority.run("openssl", "req", *request, "-CA", ca)
    path = saved(tmp_path / "proxy", proxies.make(keys.load(both, both), 60).pem())
    checking = ["-allow_proxy_certs", "-CApath", authority.certificates, "-untrusted", path]
    authority.run("openssl", "verify", *checking, path)
    assert (
        x509.load_pem_x509_certificate(path.read_bytes()).signature_algorithm_oid._name == "ecdsa-with-SHA256"
    )


def test_the_usual_places(tmp_path, monkeypatch):
    globus = tmp_path / ".globus"
    globus.mkdir()
    assert str(credentials.default_proxy_path()) == f"/tmp/x509up_u{os.getuid()}"
    (globus / "usercred.p12").touch()
    assert places.certificate_and_key() == (globus / "usercred.p12",) * 2
    (globus / "usercert.pem").touch()
    assert places.certificate_and_key() == (globus / "usercert.pem", globus / "userkey.pem")
    (globus / "certificates").mkdir()
    assert places.ca_folder() == globus / "certificates"
    for name in "USER_CERT", "USER_KEY", "USER_PROXY", "CERT_DIR":
        monkeypatch.setenv(f"X509_{name}", f"/{name}")
    found = *places.certificate_and_key(), credentials.default_proxy_path(), places.ca_folder()
    assert [path.name for path in found] == ["USER_CERT", "USER_KEY", "USER_PROXY", "CERT_DIR"]
