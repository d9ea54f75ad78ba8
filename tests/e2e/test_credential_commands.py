"""`grid proxy` and `grid token`, with real MyProxy and VOMS servers and a fake OAuth server."""

# ruff: noqa: F811

import pytest

from tests.credentials.peers import authority, issuer, make_token, myproxy, voms  # noqa: F401
from tests.testbeds.grid_security import ORGANISATION, MyProxy

PASSPHRASE = "open sesame"


@pytest.fixture
def user(grid, authority):
    """A researcher with an encrypted key in ~/.globus."""
    authority.user.save_pair(grid.root / "home/.globus", passphrase=PASSPHRASE)
    grid.proxy = grid.folder / "proxy"
    grid.env = {name: value for name, value in grid.env.items() if not name.startswith("MYPROXY_")}
    grid.env |= {**authority.environment, "X509_USER_PROXY": str(grid.proxy)}
    return grid


def test_a_proxy_from_start_to_end(user, authority, voms):
    user.write("credentials.py", "raise SystemExit('the wrong credentials')")
    user.env["PYTHONPATH"] = "."
    options = ["--voms", "testvo:/Role=production", "--vomses", voms.vomses, "--valid", "2:30", "--limited"]
    assert not user("proxy", "init", *options, "--path-length", 3, input=f"{PASSPHRASE}\n").stderr
    assert "limited proxy" in authority.run("grid-proxy-info", "-file", user.proxy).stdout
    before = user.proxy.read_bytes()
    user("proxy", "renew", input=f"{PASSPHRASE}\r\n")
    assert user.proxy.read_bytes() != before
    info = user.json("proxy", "info")
    assert info.items() >= {"type": "limited", "path_length": 3, "renewal": None, "problem": None}.items()
    assert 8000 < info["seconds_left"] <= 9000
    assert info["voms"][0]["fqans"][0] == info["attributes"]["x509UserProxyFirstFQAN"]
    assert "/testvo/Role=production" in user("proxy", "info").stdout
    user("proxy", "destroy")
    assert "grid proxy init" in user("proxy", "info", code=2).stderr


def test_each_fault_has_its_own_message(user, authority):
    subject = f"{ORGANISATION}/CN=Someone"
    cert, key = authority.user.save_pair(user.folder)
    old = authority.issue(subject, seconds=-60).save(user.folder / "old")
    new = authority.issue(subject, start=3600).save(user.folder / "new")
    key_before = key.read_bytes()
    for options, message in [
        ([], "wrong passphrase"),
        (["--cert", cert, "--key", old], "does not match"),
        (["--cert", old], "expired at"),
        (["--cert", new], "check the clock"),
        (["--cert", cert, "--out", key], "would replace"),
        (["--cert", cert, "--out", old], "left alone"),
        (["--valid", "12h"], "H:M"),
    ]:
        told = user("proxy", "init", *options, input="barley\n", code=2).stderr
        assert message in told and "barley" not in told and not user.proxy.exists()
    assert "left alone" in user("proxy", "destroy", "--file", key, code=2).stderr
    assert key.read_bytes() == key_before


def test_untrusted_and_expired_proxies(user, authority):
    user.env["X509_CERT_DIR"] = str(user.write("cas/00000000.0", "").parent)
    assert "unknown CA" in user("proxy", "init", input=PASSPHRASE).stderr
    assert "unknown CA" in user("proxy", "verify", code=1).stdout
    authority.user.proxy(-5).save(user.proxy)
    assert user.json("proxy", "info", code=1)["seconds_left"] == 0


def test_myproxy_renews_with_no_passphrase(user, myproxy, voms):
    user.env |= {"MYPROXY_SERVER": myproxy.address, "VOMS_USERCONF": str(voms.vomses)}
    user("proxy", "init", "--voms", "testvo:/testvo/analysis", input=PASSPHRASE)
    user("proxy", "store", "--username", "renewing", input=PASSPHRASE)
    user("proxy", "renew")
    assert user.json("proxy", "info")["voms"][0]["fqans"][0].startswith("/testvo/analysis/")
    assert "renewed by MyProxy" in user("proxy", "init", input=PASSPHRASE).stdout
    assert "the server's copy" in user("proxy", "destroy", "--stored").stdout
    assert not list(myproxy.folder.glob("store/renewing*"))


def test_a_server_that_lets_no_proxy_renew_itself(user, authority):
    with MyProxy(authority, config="") as strict:
        user.env["MYPROXY_SERVER"] = strict.address
        assert "--renewer" in user("proxy", "store", input=PASSPHRASE, code=2).stderr
        user("proxy", "store", "--renewer", authority.host.save(user.folder / "host"), input=PASSPHRASE)
        user("proxy", "renew")
        user("proxy", "store", "--protect", input=f"{PASSPHRASE}\nanother secret\n")
        assert "without you" in user("proxy", "fetch", input="another secret").stdout
        assert not any(b"another secret" in path.read_bytes() for path in user.home.glob("credentials/*"))
        user("proxy", "fetch", "--remember", input="another secret")
        user("proxy", "renew")


def test_a_token_from_start_to_end(grid, issuer):
    path = grid.folder / "token"
    grid.env["BEARER_TOKEN_FILE"] = str(path)
    options = ["--issuer", issuer.url, "--client-id", "me", "--scope", "compute.create", "--scope", "openid"]
    shown = grid("token", "init", *options, input=f"{issuer.refresh_token}\n").stdout
    before = path.read_text()
    shown += grid("token", "renew").stdout + grid("token", "info").stdout
    info = grid.json("token", "info")
    assert path.read_text() != before and info["claims"]["scope"] == "compute.create openid"
    assert "compute.create" in shown and "eyJ" not in f"{shown}{info}" and "refresh-" not in f"{shown}{info}"
    grid("token", "destroy")
    assert "no renewal" in grid("token", "renew", code=2).stderr


def test_tokens_from_a_command_and_a_variable(grid):
    grid.write("next", make_token(sub="\x1b[2Jsomeone"))
    grid("token", "init", "--command", "cat next", "--out", "token")
    shown = grid("token", "info", "--file", "token").stdout
    assert "by a command, when a job" in shown and "someone" in shown and "\x1b" not in shown
    grid.env["BEARER_TOKEN"] = make_token(-5)
    assert grid.json("token", "info", code=1)["path"] is None
