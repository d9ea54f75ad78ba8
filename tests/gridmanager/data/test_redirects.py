"""Which credentials follow a redirect. The two HTTPS servers are fakes, which note what they are shown."""

import contextlib
import http.server
import ipaddress
import os
import ssl
import subprocess
import threading

import pytest
from cryptography import x509

from glidein.plan import FETCH_FOLDER
from gridmanager.config.data import DataConfig
from gridmanager.data import nodefetch
from gridmanager.data.endpoints.base import TransferError
from gridmanager.data.reach import Access, Reach
from gridmanager.jobs.locations import Location
from tests.credentials.peers import running
from tests.testbeds.grid_security import ORGANISATION, Authority


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.shown.append((self.headers["Authorization"], bool(self.connection.getpeercert())))
        self.send_response(307 if self.server.onward else 200)
        self.send_header("Location", f"{self.server.onward}{self.path}")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_DELETE = do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def authority():
    with running(Authority) as authority:
        yield authority


@pytest.fixture
def servers(authority, tmp_path, monkeypatch):
    """One at localhost, which redirects to one at 127.0.0.1."""
    names = x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, capath=authority.certificates)
    context.load_cert_chain(authority.issue(f"{ORGANISATION}/CN=host", *names).save(tmp_path / "host"))
    context.verify_mode, context.verify_flags = ssl.CERT_OPTIONAL, ssl.VERIFY_ALLOW_PROXY_CERTS
    (tmp_path / "token").write_text("secret")
    authority.user.proxy().save(tmp_path / "proxy")
    monkeypatch.setenv("X509_CERT_DIR", str(authority.certificates))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with contextlib.ExitStack() as stack:
        pair = [stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler)) for _ in range(2)]
        for server in pair:
            server.socket, server.shown = context.wrap_socket(server.socket, server_side=True), []
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
        first, second = pair
        first.onward, second.onward = f"https://127.0.0.1:{second.server_port}", ""
        yield Location.parse(f"https://localhost:{first.server_port}/file"), first, second


def endpoint(tmp_path, file, access):
    return Reach(DataConfig, tmp_path, None).endpoint(file, access, lambda: None)


def with_both(tmp_path, *named):
    return Access(str(tmp_path / "proxy"), str(tmp_path / "token"), token_servers=("localhost", *named))


@pytest.mark.parametrize("named", [(), ("127.0.0.1",)])
def test_a_token_and_a_proxy_go_on_only_to_a_server_that_was_named(servers, tmp_path, named):
    file, first, second = servers
    endpoint(tmp_path, file, with_both(tmp_path, *named)).delete(file)
    assert first.shown == [("Bearer secret", True)]
    assert second.shown == (first.shown if named else [(None, False)])


@pytest.mark.parametrize("entry", ["default", "machine localhost"])
def test_a_password_does_not_go_on(servers, tmp_path, entry):
    file, first, second = servers
    (tmp_path / "netrc").write_text(f"{entry} login a password b\n")
    endpoint(tmp_path, file, Access()).delete(file)
    assert (first.shown, second.shown) == ([("Basic YTpi", False)], [(None, False)])


def test_an_upload_does_not_go_on_unencrypted(servers, tmp_path):
    file, first, second = servers
    first.onward = f"http://127.0.0.1:{second.server_port}"
    with (
        pytest.raises(TransferError, match="would not be encrypted"),
        endpoint(tmp_path, file, Access()).server.ask("PUT", file, {}, data=b""),
    ):
        pass


def test_a_node_follows_a_redirect_without_the_token_or_the_proxy(servers, tmp_path):
    (file, first, second), access = servers, with_both(tmp_path)
    nodefetch.write(
        tmp_path / FETCH_FOLDER, [nodefetch.step(Reach(DataConfig, tmp_path, None), file, "f", access)]
    )
    variables = os.environ | {"X509_USER_PROXY": access.proxy, "BEARER_TOKEN_FILE": access.token}
    subprocess.run(["sh", f"{FETCH_FOLDER}/run"], cwd=tmp_path, env=variables, check=True)
    assert (first.shown, second.shown) == ([("Bearer secret", True)], [(None, False)])
    assert (tmp_path / "f").exists()
