"""Making and reading RFC 3820 proxies."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import NameOID

from . import certificates, keys, trust
from .certificates import Chain, ProxyInfo, ProxyPolicy
from .errors import CredentialError, Garbled
from .keys import Credential

BITS = 2048
BACKDATING = 300
"""A new proxy starts this many seconds ago, so that a site with a slow clock accepts it."""


def new_key(bits: int = BITS) -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(65537, bits)


def make(
    issuer: Credential,
    lifetime: float,
    *,
    bits: int = BITS,
    limited: bool = False,
    path_length: int | None = None,
    extensions: Sequence[x509.ExtensionType] = (),
) -> Credential:
    key = new_key(bits)
    return Credential(key, sign(issuer, key.public_key(), lifetime, limited, path_length, extensions))


def answer_request(issuer: Credential, request: bytes, peer: str) -> Chain:
    """A limited proxy for the key of a DER signing request. No gatekeeper starts a job for such a proxy."""
    # ARC writes a version number that does not exist.
    request = re.sub(rb"(?s)^(\x30\x82..\x30\x82..\x02\x01).", rb"\1\0", request)
    try:
        key = x509.load_der_x509_csr(request).public_key()
    except certificates.MALFORMED:
        raise Garbled(f"{peer} sent a damaged request for a proxy") from None
    return sign(issuer, key, certificates.expires(issuer.chain) - time.time(), limited=True)


def sign(
    issuer: Credential,
    public_key: CertificatePublicKeyTypes,
    lifetime: float,
    limited: bool = False,
    path_length: int | None = None,
    extensions: Sequence[x509.ExtensionType] = (),
) -> Chain:
    """The chain of a proxy for this key. It neither outlives its issuer nor has more rights."""
    if not lifetime >= 1:
        raise CredentialError("a proxy must last at least a second")
    trust.check_times(issuer.chain)
    if (left := certificates.delegations_left(issuer.chain)) is not None and left < 1:
        raise CredentialError(
            "the proxy's path length forbids delegating it; make one with a greater --path-length"
        )
    limited = limited or certificates.form(issuer.chain) == "limited"
    language = certificates.LIMITED if limited else certificates.INHERIT_ALL
    info = ProxyInfo(path_length=path_length, policy=ProxyPolicy(language=language, policy=None))
    parent, serial, now = issuer.chain[0], secrets.randbelow(2**31 - 1) + 1, time.time()
    own_name = x509.RelativeDistinguishedName([x509.NameAttribute(NameOID.COMMON_NAME, str(serial))])
    builder = x509.CertificateBuilder(
        issuer_name=parent.subject,
        subject_name=x509.Name([*parent.subject.rdns, own_name]),
        public_key=public_key,
        serial_number=serial,
        not_valid_before=datetime.fromtimestamp(now - BACKDATING, UTC),
        not_valid_after=datetime.fromtimestamp(min(now + lifetime, certificates.expires(issuer.chain)), UTC),
    )
    builder = builder.add_extension(
        x509.UnrecognizedExtension(certificates.PROXY_INFO, asn1.encode_der(info)), True
    )
    for inherited in parent.extensions:
        if isinstance(inherited.value, x509.KeyUsage):
            builder = builder.add_extension(_usage(inherited.value), critical=True)
        elif isinstance(inherited.value, x509.ExtendedKeyUsage):
            builder = builder.add_extension(inherited.value, inherited.critical)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    chain = [builder.sign(issuer.key, hashes.SHA256()), *issuer.chain]
    trust.check_proxies(chain)
    return chain


def _usage(parent: x509.KeyUsage) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_encipherment=parent.key_encipherment,
        data_encipherment=parent.data_encipherment,
        content_commitment=False,
        key_agreement=False,
        key_cert_sign=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )


def parse(data: bytes, source: object) -> Credential:
    """A proxy that is sound in itself. It may have expired, and its CA is not looked at."""
    first = certificates.load_pem(data, source)[0]
    if certificates.is_old_proxy(first):
        raise CredentialError(f"{source} is a proxy of a form older than RFC 3820; run `grid proxy init`")
    if not certificates.proxy_info(first):
        raise long_term(source)
    if data.count(b"PRIVATE KEY-----") > 2:
        raise CredentialError(f"{source} holds more than one private key, which a proxy never does")
    proxy = keys.from_pem(data, source, data, source, None)
    try:
        trust.check_proxies(proxy.chain)
    except CredentialError as error:
        raise CredentialError(f"{source}: {error}") from None
    return proxy


def long_term(source: object) -> CredentialError:
    return CredentialError(
        f"{source} is a long-term certificate or key, not a proxy; make a proxy with `grid proxy init`"
    )


def is_long_term(data: bytes) -> bool:
    """Whether this is a long-term certificate or key, which its owner could not make again."""
    if b"CERTIFICATE-----" not in data:
        return keys.is_pkcs12(data) or b"PRIVATE KEY-----" in data
    try:
        first = certificates.load_pem(data, "")[0]
    except CredentialError:
        return False
    return not (certificates.proxy_info(first) or certificates.is_old_proxy(first))
