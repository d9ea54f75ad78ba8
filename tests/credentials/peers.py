"""Fixtures for the real grid security servers, and a fake OAuth server."""

import base64
import contextlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import jwt
import pytest

from tests.testbeds import Missing
from tests.testbeds.grid_security import Authority, MyProxy, Voms


@contextlib.contextmanager
def running(kind, *arguments, **options):
    try:
        system = kind(*arguments, **options)
    except Missing as missing:
        pytest.skip(str(missing))
    with system:
        yield system


def make_token(seconds=600, **claims):
    now = int(time.time())
    usual = {"iss": "https://issuer.example.org", "sub": "someone", "iat": now, "exp": now + seconds}
    return jwt.encode({**usual, "jti": secrets.token_hex(4), **claims}, "k" * 32)


class FakeIssuer(ThreadingHTTPServer):
    """OpenID discovery and the refresh grant, on loopback. Each refresh token works once.

    `answer` replaces the next replies with a (status, headers, body).
    """

    def __init__(self, seconds=600, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://localhost:{self.server_port}"
        self.seconds, self.refresh_token = seconds, f"refresh-{secrets.token_hex(8)}"
        self.requests, self.answer = [], None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200, {}, {"issuer": self.server.url, "token_endpoint": f"{self.server.url}/token"})

    def do_POST(self):
        server = self.server
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        basic = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        server.requests.append({**form, "basic": basic})
        if server.answer:
            self._reply(*server.answer)
        elif (form["grant_type"], form["refresh_token"]) != ("refresh_token", server.refresh_token):
            self._reply(
                400, {}, {"error": "invalid_grant", "error_description": f"Bad: {form['refresh_token']}"}
            )
        else:
            server.refresh_token = f"refresh-{secrets.token_hex(8)}"
            token = make_token(server.seconds, iss=server.url, scope=form.get("scope", "openid"))
            self._reply(200, {}, {"access_token": token, "refresh_token": server.refresh_token})

    def _reply(self, status, headers, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def authority():
    with running(Authority) as system:
        yield system


@pytest.fixture(scope="session")
def myproxy(authority):
    with running(MyProxy, authority) as system:
        yield system


@pytest.fixture(scope="session")
def voms(authority):
    with running(Voms, authority) as system:
        yield system


@pytest.fixture(scope="session")
def old_voms(authority):
    """It speaks only the older protocol, and grants attributes for ten minutes at most."""
    with running(Voms, authority, http=False, longest=600) as system:
        yield system


@pytest.fixture
def issuer():
    with FakeIssuer() as server:
        yield server
