"""Real receivers of notifications, on loopback: aiosmtpd, and Python's HTTP server."""

import email
import email.policy
import http.server
import json
import ssl
import threading

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from .machine import System

USER, PASSWORD = "me@example.org", "open sesame"


class Inboxes(System):
    """With the PEM file of a host's certificate and key, the mail server demands STARTTLS and a login.

    While `closed`, both answer that they cannot take anything just now.
    """

    def __init__(self, certificate=None):
        super().__init__()
        self.mails, self.posts, self.closed = [], [], False
        self.smtp_port = self.reserve_ports()[0]
        secure = {}
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            secure = {"tls_context": context, "require_starttls": True, "auth_required": True}
        self._smtp = Controller(
            self,
            "127.0.0.1",
            self.smtp_port,
            ready_timeout=90,
            server_hostname="test",
            authenticator=_check,
            **secure,
        )
        inboxes = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                closed = inboxes.closed
                inboxes.posts += [] if closed else [body]
                self.send_response(503 if closed else 204)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}/secret-path"

    def start(self):
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        self._smtp.start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()
        self._smtp.stop()
        super().stop()

    def to(self, address):
        return [mail for recipients, mail in self.mails if recipients == [address]]

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.closed or address.startswith("nobody@"):
            return "451 try later" if self.closed else "550 no such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.mails.append(
            (envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default))
        )
        return "250 OK"


def _check(server, session, envelope, mechanism, given):
    return AuthResult(
        success=(given.login.decode(), given.password.decode()) == (USER, PASSWORD), handled=False
    )
