"""Renewal in place. The OAuth server is a fake; MyProxy has tests of its own."""

import shlex
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import credentials
from credentials import CredentialError, keys, oauth, renewal, sources
from gridmanager.delegation import reading
from gridmanager.delegation.credential import WatchedCredential
from gridmanager.jobs.credentials import JobCredential
from tests.credentials.peers import FakeIssuer, make_token
from tests.processes import Pid
from tests.testbeds.machine import wait_until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "credential"


def by_refresh_token(path, issuer, **options):
    endpoint = oauth.token_endpoint(issuer.url, options.get("ca_path"))
    renewal.set_up(path, sources.RefreshToken(endpoint, "client", issuer.refresh_token, **options))


def by_key(path, holder):
    cert, key = holder.save_pair(path.parent)
    source = sources.LongTermKey(sources.Shape(3600), str(cert), str(key), encrypted=False)
    renewal.initialise(path, keys.load(cert, key), source)


def test_nothing_is_set_up_at_first(path):
    path.write_text(make_token())
    assert not credentials.can_renew(path)
    with pytest.raises(CredentialError, match="no renewal is set up"):
        credentials.renew(path)


def test_a_key_renews_an_expired_missing_or_damaged_proxy(authority, path):
    by_key(path, authority.user)
    for spoil in (
        lambda: authority.user.proxy(-5).save(path),
        path.unlink,
        lambda: path.write_text("-----BEGIN"),
    ):
        spoil()
        credentials.renew(path)
        assert credentials.delegate(path, 60)


def test_a_link_to_the_file_shares_its_renewal(authority, path):
    by_key(path, authority.user)
    (link := path.with_name("link")).symlink_to(path)
    before = path.read_bytes()
    credentials.renew(link)
    assert link.is_symlink() and path.read_bytes() != before


def test_renewal_does_no_harm_to_what_another_tool_put_there(authority, path):
    by_key(path, authority.user)
    longer = authority.user.proxy(86400).save(path).read_bytes()
    credentials.renew(path)
    assert path.read_bytes() == longer
    for holder, message in (authority.host.proxy(60), "another identity"), (authority.user, "left alone"):
        before = holder.save(path).read_bytes()
        assert not credentials.can_renew(path)
        with pytest.raises(CredentialError, match=message):
            credentials.renew(path)
        assert path.read_bytes() == before


def test_rotated_refresh_tokens_are_kept_privately(issuer, path):
    by_refresh_token(path, issuer, client_secret="s:1", scope="storage.read:/", audience="any")
    seen = {path.read_text()}
    for _ in range(2):
        credentials.renew(path)
        seen.add(path.read_text())
    assert len(seen) == 3 and b"refresh-" not in credentials.delegate(path, 60)
    assert issuer.requests[-1].items() >= {"basic": "client:s%3A1", "scope": "storage.read:/"}.items()
    record = renewal.CredentialFile(path).record_path
    assert [each.stat().st_mode & 0o777 for each in (path, record, record.parent)] == [0o600, 0o600, 0o700]
    assert renewal.destroy(path) and not record.exists() and not path.exists()


def test_a_rotated_refresh_token_survives_a_useless_answer(issuer, path):
    by_refresh_token(path, issuer)
    issuer.seconds = -5
    with pytest.raises(CredentialError, match="expired"):
        credentials.renew(path)
    issuer.seconds = 6000
    credentials.renew(path)
    summary = credentials.inspect(path)
    assert summary.expires - summary.issued == 6000


def test_renewals_at_once_spend_one_refresh_token(issuer, path, monkeypatch):
    by_refresh_token(path, issuer)
    arrived, locked = threading.Barrier(4), renewal.CredentialFile.locked
    monkeypatch.setattr(renewal.CredentialFile, "locked", lambda place: (arrived.wait(), locked(place))[1])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(credentials.renew, [path] * 4))
    assert len(issuer.requests) == 2


def test_failures_change_nothing_and_tell_no_secret(issuer, path):
    by_refresh_token(path, issuer)
    before, secret, issuer.refresh_token = path.read_bytes(), issuer.refresh_token, "revoked"
    for answer, message in [
        (None, "expired or was revoked"),
        ((500, {}, {"error": secret}), "HTTP 500"),
        ((307, {"Location": f"{issuer.url}/elsewhere"}, {}), "HTTP 307"),
        ((200, {}, [secret]), "no access token"),
        ((200, {}, {"access_token": f"a {secret}"}), "one token"),
    ]:
        issuer.answer = answer
        with pytest.raises(CredentialError, match=message) as caught:
            credentials.renew(path)
        assert secret not in str(caught.value) and path.read_bytes() == before


def test_token_servers_need_tls(authority, issuer, path):
    with pytest.raises(CredentialError, match="must start with https"):
        oauth.token_endpoint(issuer.url.replace("localhost", "127.1"), None)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.host.save_pair(path.parent, "host"))
    with FakeIssuer(tls=context) as secure:
        with pytest.raises(CredentialError, match="not trusted"):
            by_refresh_token(path, secure)
        by_refresh_token(path, secure, ca_path=str(authority.certificates))
    with pytest.raises(CredentialError, match="cannot reach"):
        credentials.renew(path)


@pytest.mark.parametrize("script", ['cat "$OIDC_SOCK"', 'echo Fetching; cp next "$BEARER_TOKEN_FILE"'])
def test_a_command_runs_where_it_was_set_up(path, tmp_path, monkeypatch, script):
    (tmp_path / "next").write_text(make_token())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OIDC_SOCK", "next")
    renewal.set_up(path, sources.Command("token", script))
    monkeypatch.chdir("/")
    monkeypatch.delenv("OIDC_SOCK")
    (tmp_path / "next").write_text(token := make_token(900))
    credentials.renew(path)
    assert path.read_text() == f"{token}\n"


def test_a_command_may_make_a_proxy(authority, path):
    cert, key = authority.user.save_pair(path.parent)
    script = shlex.join(["grid-proxy-init", "-cert", str(cert), "-key", str(key)])
    renewal.set_up(path, sources.Command("proxy", script, environment=authority.environment))
    assert credentials.inspect(path).kind == "proxy"
    with pytest.raises(CredentialError, match="is not a proxy"):
        renewal.set_up(path, sources.Command("proxy", "echo done"))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo hush; echo hush >&2; exit 3", "exited with 3"),
        (": hush", "is empty"),
        ("echo hush now", "one token"),
    ],
)
def test_failed_commands(path, script, message):
    with pytest.raises(CredentialError, match=message) as caught:
        renewal.set_up(path, sources.Command("token", script))
    assert "hush" not in str(caught.value) and not path.exists() and not credentials.can_renew(path)


def test_a_command_that_hangs_is_ended_with_its_children(path, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "COMMAND_TIMEOUT", 2)
    with pytest.raises(CredentialError, match="did not finish"):
        renewal.set_up(path, sources.Command("token", "sleep 600 & echo $! >pid; wait", str(tmp_path)))
    wait_until(Pid((tmp_path / "pid").read_text()).has_ended, "its end")


def test_a_record_that_others_could_change_is_not_obeyed(path):
    renewal.set_up(path, sources.Command("token", "echo opaque"))
    record = renewal.CredentialFile(path).record_path
    record.chmod(0o666)
    with pytest.raises(CredentialError, match="other users can open"):
        credentials.renew(path)
    record.chmod(0o600)
    record.write_text("[]")
    with pytest.raises(CredentialError, match="is damaged"):
        credentials.renew(path)


@pytest.mark.parametrize("seconds", [300, "300"])
def test_an_opaque_token_is_renewed_by_the_lifetime_that_it_came_with(issuer, path, seconds):
    issuer.answer = (200, {}, {"access_token": "opaque", "expires_in": seconds})
    by_refresh_token(path, issuer)
    seen = reading.read(use := JobCredential("token", str(path)), 3600)
    watched = WatchedCredential(use, seen, seen.issued)
    assert (seen.expires - seen.issued, path.read_text()) == (300, "opaque\n")
    assert [watched.is_due(seen.issued + later) for later in (149, 150)] == [False, True]
    path.write_text("another")
    assert credentials.inspect(path).expires is None


def test_a_command_can_tell_an_opaque_tokens_lifetime(path):
    renewal.set_up(path, sources.Command("token", """echo '{"access_token": "opaque", "expires_in": 60}'"""))
    summary = credentials.inspect(path)
    assert summary.expires - summary.issued == 60
