"""The pool's private key. It proves the manager to startds, and each glide-in's secret is derived from it."""

from __future__ import annotations

import datetime
import hmac
import secrets
import ssl
from functools import cached_property
from pathlib import Path

from glidein.durable import write_whole

_END_OF_KEY = "-----END PRIVATE KEY-----\n"


class PoolKey:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def secret(self, glidein: str, salt: str) -> str:
        """It is stored nowhere here. It is good while the glide-in's record, which has the salt, is."""
        return hmac.new(self._seed, f"{glidein} {salt}".encode(), "sha256").hexdigest()

    @property
    def certificate(self) -> str:
        return self._pem.read_text().partition(_END_OF_KEY)[2]

    @cached_property
    def tls(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._pem)
        return context

    @cached_property
    def _seed(self) -> bytes:
        if not (path := self._folder / "seed").exists():
            write_whole(path, secrets.token_bytes(32))
        return path.read_bytes()

    @cached_property
    def _pem(self) -> Path:
        if not (path := self._folder / "manager.pem").exists():
            write_whole(path, _self_signed())
        return path


def _self_signed() -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gridmanager pool")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        # Startds trust this very certificate, so its dates add nothing, and a node's clock may be wrong.
        .not_valid_before(datetime.datetime(2000, 1, 1))
        .not_valid_after(datetime.datetime(2200, 1, 1))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(pem)
