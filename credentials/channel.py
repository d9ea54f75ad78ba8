"""TLS to a grid service, with a credential that stays in memory and a server checked by `trust`."""

from __future__ import annotations

import contextlib
import io
import ipaddress
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from cryptography import x509
from cryptography.x509.oid import NameOID
from OpenSSL import SSL

from . import certificates, files, trust
from .errors import CredentialError, Garbled, Unreachable, Untrusted
from .keys import Credential

TIMEOUT = 60
"""Seconds for a whole conversation."""
NO_DELEGATION, DELEGATION = b"0", b"D"
"""A gatekeeper and a GridFTP server expect one of these after the TLS handshake."""

_RECORD = 16384
_T = TypeVar("_T")


class Channel(io.RawIOBase):
    streaming = False
    """Whether each record that comes restarts the limits on time and bytes, as a long transfer needs."""

    def __init__(self, connection: SSL.Connection, peer: str, timeout: float | None = None) -> None:
        self.peer = peer
        self._timeout = timeout or TIMEOUT
        self._connection = connection
        self.reader = io.BufferedReader(self, 4 * _RECORD)
        self.prolong()

    def prolong(self) -> None:
        """Restart the limits on time and bytes."""
        self._deadline = time.monotonic() + self._timeout
        self._received = 0

    def send(self, data: bytes) -> None:
        """Globus servers take each TLS record as one message, so this writes them as long as they come."""
        while data:
            data = data[self.wait_for(self._connection.send, data) :]

    def pour(self, data: bytes) -> None:
        """Send data of any length, with a time limit for each record rather than for all."""
        for start in range(0, len(data), _RECORD):
            self.prolong()
            self.send(data[start : start + _RECORD])

    def receive(self, most: int = _RECORD) -> bytes:
        """Up to one record, or nothing once the server has closed. Use either this or `reader`."""
        if self.streaming:
            self.prolong()
        data = self.wait_for(self._record, min(most, _RECORD))
        self._received += len(data)
        if self._received > files.LARGEST:
            raise CredentialError(f"{self.peer} sent more than 1 MiB")
        return data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.receive(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def exactly(self, count: int) -> bytes:
        if len(data := self.reader.read(count)) < count:
            raise self.hung_up()
        return data

    def skip_nul(self) -> bool:
        """Drop the next byte if it is a NUL, with which Globus servers open on TLS 1.3."""
        return self.reader.peek(1).startswith(b"\0") and bool(self.reader.read(1))

    def read_der(self) -> bytes:
        """A certificate or signing request. Each is long enough to have its length in the long form."""
        head = self.exactly(2)
        length = self.exactly(head[1] & 0x7F)
        return head + length + self.exactly(min(int.from_bytes(length), files.LARGEST))

    def _record(self, most: int) -> bytes:
        try:
            return self._connection.recv(most)
        except (SSL.ZeroReturnError, SSL.SysCallError):
            return b""

    def wait_for(self, step: Callable[..., _T], *arguments: object) -> _T:
        while (left := self._deadline - time.monotonic()) > 0:
            try:
                return step(*arguments)
            except (SSL.WantReadError, SSL.WantWriteError) as wanted:
                reading = isinstance(wanted, SSL.WantReadError)
                with selectors.DefaultSelector() as selector:
                    selector.register(
                        self._connection, selectors.EVENT_READ if reading else selectors.EVENT_WRITE
                    )
                    selector.select(left)
            except (SSL.ZeroReturnError, SSL.SysCallError):
                raise self.hung_up() from None
            except SSL.Error as error:
                reasons = ", ".join(str(entry[-1]) for entry in error.args[0])
                # An alert is the other side's refusal.
                kind = CredentialError if "alert" in reasons else Garbled
                raise kind(f"TLS with {self.peer} failed: {reasons}") from None
        raise Unreachable(f"{self.peer} did not answer within {self._timeout:g} s")

    def finish(self) -> None:
        """Tell the other side that all was sent, and wait until it hangs up."""
        self.wait_for(self._connection.shutdown)
        with contextlib.suppress(OSError):  # it has already
            self._connection.sock_shutdown(socket.SHUT_WR)
        while self.receive():
            pass

    def hung_up(self) -> CredentialError:
        return Unreachable(f"{self.peer} closed the connection; it may not trust your certificate")


@contextlib.contextmanager
def connect(
    service: str,
    host: str,
    port: int,
    client: Credential | None,
    ca_folder: Path,
    subject: str | None,
    timeout: float | None = None,
    await_answer: Callable[[socket.socket], None] | None = None,
) -> Iterator[Channel]:
    """Nothing can be sent until the server has proved to be `subject` or, with none given, `host`.

    `await_answer` is called once our hello is sent, for a server that may refuse on another connection.
    """
    peer = f"the {service} server {host}:{port}"
    own = context(client, peer)
    with dial(host, port, peer) as link:
        link.setblocking(False)
        connection = SSL.Connection(own, link)
        connection.set_tlsext_host_name(host.encode("idna"))
        connection.set_connect_state()
        channel = Channel(connection, peer, timeout)
        if await_answer:
            with contextlib.suppress(SSL.Error):
                connection.do_handshake()
            await_answer(link)
        channel.wait_for(connection.do_handshake)
        check(connection, peer, ca_folder, service, host, subject)
        yield channel


def accept(link: socket.socket, peer: str, own: Credential, ca_folder: Path) -> Channel:
    """The server's side, for a caller that proves to be the same person as `own`."""
    ours = context(own, peer)
    # This only asks for the chain, which OpenSSL alone cannot judge.
    ours.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, lambda *_: True)
    link.setblocking(False)
    connection = SSL.Connection(ours, link)
    connection.set_accept_state()
    channel = Channel(connection, peer)
    channel.wait_for(connection.do_handshake)
    check(connection, peer, ca_folder, "", "", certificates.identity(own.chain))
    return channel


def dial(host: str, port: int, peer: str) -> socket.socket:
    try:
        link = socket.create_connection((host, port), TIMEOUT)
    except (OSError, UnicodeError) as error:
        raise Unreachable(f"cannot reach {peer}: {getattr(error, 'strerror', None) or error}") from None
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def context(own: Credential | None, peer: str) -> SSL.Context:
    """A TLS context that verifies no certificate, so `check` must follow each handshake."""
    made = SSL.Context(SSL.TLS_METHOD)
    made.set_min_proto_version(SSL.TLS1_2_VERSION)
    made.set_options(SSL.OP_IGNORE_UNEXPECTED_EOF | SSL.OP_NO_RENEGOTIATION)
    if own:
        trust.check_times(own.chain)
        try:
            made.use_certificate(own.chain[0])
            made.use_privatekey(own.key)
            for certificate in own.chain[1:]:
                made.add_extra_chain_cert(certificate)
        except SSL.Error:
            raise CredentialError(f"your key or certificate is too weak for TLS with {peer}") from None
    return made


def check(
    connection: SSL.Connection, peer: str, ca_folder: Path, service: str, host: str, subject: str | None
) -> None:
    """Raise unless the other side has proved to be `subject` or, with none given, `host`."""
    try:
        first = connection.get_peer_certificate(as_cryptography=True)
        rest = connection.get_peer_cert_chain(as_cryptography=True) or []
        # OpenSSL counts a server's own certificate into its chain, but not a client's.
        chain = certificates.parsed(rest if first is None or rest[:1] == [first] else [first, *rest])
        trust.verify(chain, ca_folder)
        _check_name(certificates.end_entity(chain), service, host, subject)
    except (CredentialError, *certificates.MALFORMED) as error:
        raise Untrusted(f"{peer} is not trusted: {error}") from None


def _check_name(certificate: x509.Certificate, service: str, host: str, subject: str | None) -> None:
    actual = certificates.slashed(certificate.subject)
    if subject:
        matches = certificates.same_name(actual) == certificates.same_name(subject)
    else:
        matches = _is_for_host(certificate, service, host.lower())
    if not matches:
        raise CredentialError(f"its certificate is for {actual}, not for {subject or host}")


def _is_for_host(certificate: x509.Certificate, service: str, host: str) -> bool:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(host)) in certificates.other_names(certificate, x509.IPAddress)
    if names := certificates.other_names(certificate, x509.DNSName):
        return any(name.lower() in (host, f"*.{host.partition('.')[2]}") for name in names)
    common = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return any(
        str(part.value).lower() in (host, f"host/{host}", f"{service.lower()}/{host}") for part in common
    )
