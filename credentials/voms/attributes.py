"""VOMS attribute certificates (RFC 5755), and the proxy extension that carries them."""

# The ASN.1 classes are built from their annotations, which therefore must not be postponed.

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.x509.oid import SignatureAlgorithmOID as Algorithm

from .. import certificates, files, trust
from ..certificates import Chain, same_name, slashed
from ..errors import CredentialError, moment, too_early

_EXTENSION = x509.ObjectIdentifier("1.3.6.1.4.1.8005.100.100.5")
_FQANS = x509.ObjectIdentifier("1.3.6.1.4.1.8005.100.100.4")
_SIGNERS = x509.ObjectIdentifier("1.3.6.1.4.1.8005.100.100.10")
_CLOCK_SLACK = 300
_DIGESTS: dict[x509.ObjectIdentifier, hashes.HashAlgorithm] = {
    Algorithm.RSA_WITH_SHA1: hashes.SHA1(),
    Algorithm.RSA_WITH_SHA256: hashes.SHA256(),
    Algorithm.RSA_WITH_SHA384: hashes.SHA384(),
    Algorithm.RSA_WITH_SHA512: hashes.SHA512(),
    Algorithm.ECDSA_WITH_SHA256: hashes.SHA256(),
    Algorithm.ECDSA_WITH_SHA384: hashes.SHA384(),
    Algorithm.ECDSA_WITH_SHA512: hashes.SHA512(),
}


@asn1.sequence
class _Wrapped:
    """VOMS puts its lists of certificates inside one more SEQUENCE than they need."""

    members: list[asn1.TLV]


@asn1.sequence
class _Algorithm:
    oid: x509.ObjectIdentifier
    parameters: asn1.Null | None


@asn1.sequence
class _IssuerSerial:
    names: list[asn1.TLV]
    serial: int


@asn1.sequence
class _Holder:
    certificate: Annotated[_IssuerSerial, asn1.Implicit(0)]


@asn1.sequence
class _Issuer:
    names: list[asn1.TLV]


@asn1.sequence
class _Validity:
    start: asn1.GeneralizedTime
    end: asn1.GeneralizedTime


@asn1.sequence
class _VomsAttribute:
    oid: x509.ObjectIdentifier
    values: asn1.SetOf[asn1.TLV]


@asn1.sequence
class _Fqans:
    authority: Annotated[list[asn1.TLV], asn1.Implicit(0)]
    values: list[bytes]


@asn1.sequence
class _Extension:
    oid: x509.ObjectIdentifier
    critical: Annotated[bool, asn1.Default(False)]
    value: bytes


@asn1.sequence
class _Statement:
    version: int
    holder: _Holder
    issuer: Annotated[_Issuer, asn1.Implicit(0)]
    algorithm: _Algorithm
    serial: asn1.TLV
    validity: _Validity
    attributes: list[_VomsAttribute]
    issuer_id: asn1.BitString | None
    extensions: list[_Extension] | None


@asn1.sequence
class _Signed:
    statement: asn1.TLV
    algorithm: _Algorithm
    signature: asn1.BitString


@dataclass(frozen=True)
class VomsAttributes:
    """What one VO says. Reading it proves nothing: `verify` does."""

    vo: str
    server: str
    fqans: tuple[str, ...]
    starts: float
    expires: float
    der: bytes

    def check_times(self) -> None:
        if time.time() + _CLOCK_SLACK < self.starts:
            raise too_early(f"the VOMS certificate of {self.vo}", self.starts)
        if time.time() >= self.expires:
            raise CredentialError(f"the VOMS attributes of {self.vo} expired at {moment(self.expires)}")


def parse(der: bytes) -> VomsAttributes:
    try:
        statement = asn1.decode_der(_Signed, der).statement.parse(_Statement)
        (attribute,) = (each for each in statement.attributes if each.oid == _FQANS)
        granted = attribute.values.as_list()[0].parse(_Fqans)
        vo, _, server = bytes(granted.authority[0].data).decode().partition("://")
        fqans = (granted.values[0].decode(), *(value.decode() for value in granted.values[1:]))
    except (ValueError, IndexError):
        raise _damaged() from None
    start, end = statement.validity.start.as_datetime(), statement.validity.end.as_datetime()
    return VomsAttributes(vo, server, fqans, start.timestamp(), end.timestamp(), der)


def _damaged() -> CredentialError:
    return CredentialError("the VOMS attributes are damaged; make a new proxy")


def _members(der: bytes) -> list[bytes]:
    try:
        return [asn1.encode_der(member) for member in asn1.decode_der(_Wrapped, der).members]
    except ValueError:
        raise _damaged() from None


def find(chain: Chain) -> list[VomsAttributes]:
    """Those of the newest proxy that has any, as VOMS reads them. The first VO is the primary one."""
    for certificate in chain:
        if value := certificates.extension(certificate, _EXTENSION):
            return [parse(member) for member in _members(value)]
    return []


def extension(granted: Sequence[VomsAttributes]) -> x509.ExtensionType:
    members = [asn1.decode_der(asn1.TLV, each.der) for each in granted]
    return x509.UnrecognizedExtension(_EXTENSION, asn1.encode_der(_Wrapped(members=members)))


def verify(granted: VomsAttributes, holder: Chain, ca_folder: Path) -> Chain:
    """Check the times, the holder and the signature. Returns the signer, which may yet be the wrong one."""
    granted.check_times()
    signed = asn1.decode_der(_Signed, granted.der)
    statement = signed.statement.parse(_Statement)
    lists = [each.value for each in statement.extensions or [] if each.oid == _SIGNERS]
    try:
        signer = certificates.parsed([x509.load_der_x509_certificate(der) for der in _members(lists[0])])
        names = [x509.Name.from_bytes(bytes(name.data)) for name in statement.holder.certificate.names]
    except (IndexError, *certificates.MALFORMED):
        raise _damaged() from None
    owner = certificates.end_entity(holder)
    # Older servers name the holder by its subject, where the RFC wants its issuer.
    named = owner.issuer in names or owner.subject in names
    if not named or statement.holder.certificate.serial != owner.serial_number:
        raise CredentialError(f"the VOMS attributes of {granted.vo} were granted to another certificate")
    trust.verify(signer, ca_folder)
    if signed.signature.padding_bits() or not _is_signed_by(signed, signer[0]):
        raise CredentialError(f"the signature on the VOMS attributes of {granted.vo} is forged or damaged")
    return signer


def _is_signed_by(signed: _Signed, signer: x509.Certificate) -> bool:
    key, digest = signer.public_key(), _DIGESTS.get(signed.algorithm.oid)
    signature, message = signed.signature.as_bytes(), asn1.encode_der(signed.statement)
    try:
        if digest and isinstance(key, rsa.RSAPublicKey):
            key.verify(signature, message, padding.PKCS1v15(), digest)
        elif digest and isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(signature, message, ec.ECDSA(digest))
        else:
            return False
    except InvalidSignature:
        return False
    return True


def check_signer(vo: str, signer: Chain, voms_folder: Path) -> None:
    """A VO's .lsc files list who may sign for it: a subject on one line, and its issuer on the next."""
    subject = slashed(signer[0].subject)
    wanted = [same_name(subject), same_name(slashed(signer[0].issuer))]
    # The VO's name comes from the proxy, so it is never made into a path.
    for path in (path for path in voms_folder.glob("*/*.lsc") if path.parent.name == vo):
        for listed in files.text(files.read(path, own=False), path).split("NEXT CHAIN"):
            names = [same_name(line) for line in listed.splitlines() if line.strip().startswith("/")]
            if names[:2] == wanted:
                return
    raise CredentialError(f"no .lsc file in {voms_folder}/{vo} lets {subject} sign for that VO")
