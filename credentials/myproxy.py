"""A client of MyProxy, which keeps a long-lived proxy and hands out short ones."""

from __future__ import annotations

import contextlib
import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding

from . import certificates, channel, proxies, trust
from .certificates import Chain
from .errors import CredentialError, quoted
from .keys import Credential

PORT = 7512
_GET, _PUT, _DESTROY = 0, 1, 3
_OK, _CHALLENGE = "0", "2"
_BY_CERTIFICATE = b"\2\0\0\0"
_SEQUENCE = 0x30


class MyProxyRefused(CredentialError):
    """The server understood, and said no."""


@dataclass(frozen=True)
class Account:
    """One stored credential. `subject` is the server's, for when its certificate does not name its host."""

    server: str
    username: str
    name: str | None = None
    subject: str | None = None


class _Proof(NamedTuple):
    proxy: Credential
    digest: hashes.HashAlgorithm


def store(
    account: Account,
    owner: Credential,
    ca_folder: Path,
    *,
    lifetime: int,
    longest_fetch: int,
    passphrase: str = "",
    renewer: str | None = None,
) -> None:
    """Delegate a proxy to the server, which makes the key. It is had back by passphrase, or by `renewer`."""
    client = proxies.make(owner, lifetime)
    with _session(account, client, ca_folder) as session:
        session.request(_PUT, passphrase, longest_fetch, renewer and _literally(renewer))
        session.reply()
        try:
            public_key = x509.load_der_x509_csr(session.der()).public_key()
        except certificates.MALFORMED:
            raise session.garbled() from None
        session.link.send(_packed(proxies.sign(client, public_key, lifetime)))
        session.reply()


def fetch(
    account: Account,
    client: Credential | None,
    ca_folder: Path,
    *,
    lifetime: int,
    passphrase: str = "",
    proof: Credential | None = None,
) -> Credential:
    """With no passphrase, the server wants `proof`: a proxy of the same person that is still valid."""
    key = proxies.new_key()
    name = x509.Name.from_rfc4514_string("CN=proxy")
    request = x509.CertificateSigningRequestBuilder(name).sign(key, hashes.SHA256())

    def attempt(digest: hashes.HashAlgorithm) -> Chain:
        with _session(account, client, ca_folder) as session:
            session.request(_GET, passphrase, lifetime)
            session.reply(_Proof(proof, digest) if proof else None)
            session.link.send(request.public_bytes(Encoding.DER))
            chain = session.chain()
            session.reply()
            if chain[0].public_key() != key.public_key():
                raise session.garbled()
            return chain

    try:
        chain = attempt(hashes.SHA256())
    except MyProxyRefused as refusal:
        # Older servers, such as 6.2.14, want the challenge signed with SHA-1, and say so in no other way.
        if "Verifying signature" not in str(refusal):
            raise
        chain = attempt(hashes.SHA1())
    trust.verify(chain, ca_folder)
    return Credential(key, chain)


def destroy(account: Account, owner: Credential, ca_folder: Path) -> None:
    with _session(account, owner, ca_folder) as session:
        session.request(_DESTROY, "", 0)
        session.reply()


def _literally(subject: str) -> str:
    """MyProxy's patterns are extended regular expressions, but with *, ? and . as in the shell."""
    return re.sub(r"[][(){}+|^$]", r"\\\g<0>", re.sub(r"[*?\\]", "?", subject))


def _packed(chain: Chain) -> bytes:
    return bytes([len(chain)]) + b"".join(certificate.public_bytes(Encoding.DER) for certificate in chain)


@contextlib.contextmanager
def _session(account: Account, client: Credential | None, ca_folder: Path) -> Iterator[_Session]:
    try:
        address = urllib.parse.urlsplit(f"//{account.server}")
        host, port = address.hostname, address.port or PORT
    except ValueError:
        host = None
    if not host or address.netloc != account.server:
        raise CredentialError(f"the MyProxy server {account.server!r} is not of the form HOST or HOST:PORT")
    with channel.connect("MyProxy", host, port, client, ca_folder, account.subject) as link:
        yield _Session(link, account)


class _Session:
    def __init__(self, link: channel.Channel, account: Account) -> None:
        self.link, self._account = link, account
        self._passphrase = ""

    def request(self, command: int, passphrase: str, lifetime: int, renewer: str | None = None) -> None:
        self._passphrase = passphrase
        fields = {"VERSION": "MYPROXYv2", "COMMAND": command, "USERNAME": self._account.username}
        fields |= {"PASSPHRASE": passphrase, "LIFETIME": lifetime}
        fields |= {
            key: value for key, value in [("CRED_NAME", self._account.name), ("RENEWER", renewer)] if value
        }
        if any(re.search("[\0\r\n]", str(value)) for value in fields.values()):
            raise CredentialError("a MyProxy name or passphrase cannot hold a line break")
        self.link.send(channel.NO_DELEGATION)
        lines = "".join(f"{key}={value}\n" for key, value in fields.items())
        self.link.send(lines.encode(errors="surrogateescape") + b"\0")

    def reply(self, proof: _Proof | None = None) -> None:
        """Read a reply, answering a challenge if there is one. Anything but success raises."""
        self._peek()
        text = b"".join(iter(lambda: self.link.exactly(1), b"\0")).decode(errors="replace")
        response = re.findall("(?m)^RESPONSE=(.*)", text)
        if response == [_OK]:
            return
        if response == [_CHALLENGE]:
            self._answer(text, proof)
            self.reply()
            return
        reason = " ".join(re.findall("(?m)^ERROR=(.*)", text))
        if not reason:
            raise self.garbled()
        reason = reason.replace(self._passphrase, "...") if self._passphrase else reason
        raise MyProxyRefused(f"{self.link.peer} refused: {quoted(reason)}")

    def _answer(self, text: str, proof: _Proof | None) -> None:
        # Only the usual 32 hex digits are signed, or the server could have a certificate signed this way.
        challenge = re.search("(?m)^AUTHORIZATION_DATA=X509_certificate:([0-9a-f]{32})$", text)
        if not (challenge and proof and isinstance(proof.proxy.key, rsa.RSAPrivateKey)):
            raise MyProxyRefused(f"{self.link.peer} wants the stored credential's passphrase")
        signature = proof.proxy.key.sign(challenge[1].encode(), padding.PKCS1v15(), proof.digest)
        self.link.send(_BY_CERTIFICATE + len(signature).to_bytes(4) + signature + _packed(proof.proxy.chain))

    def chain(self) -> Chain:
        if self._peek() == ord("V"):
            self.reply()
        try:
            count = self.link.exactly(1)[0]
            chain = certificates.parsed([x509.load_der_x509_certificate(self.der()) for _ in range(count)])
        except certificates.MALFORMED:
            raise self.garbled() from None
        if not chain:
            raise self.garbled()
        return chain

    def der(self) -> bytes:
        """A certificate or signing request, in place of which the server may send a refusal."""
        if self._peek() != _SEQUENCE:
            self.reply()
            raise self.garbled()
        return self.link.read_der()

    def garbled(self) -> CredentialError:
        return CredentialError(f"{self.link.peer} sent an answer that is not MyProxy")

    def _peek(self) -> int:
        """The next message's first byte."""
        while self.link.skip_nul():
            pass
        if not (head := self.link.reader.peek(1)):
            raise self.link.hung_up()
        return head[0]
