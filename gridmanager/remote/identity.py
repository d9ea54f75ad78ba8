"""From a certificate chain or a bearer token to an identity, and from an identity to a user.

An identity is a subject such as `/O=Grid/CN=Alice`, or for a token `ISSUER,SUBJECT`.
"""

from __future__ import annotations

import re
import ssl
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jwt

from credentials import CredentialError, certificates, trust
from gridmanager.config.readers import read_text
from gridmanager.config.remote import USER_NAME, Issuer
from gridmanager.errors import Unproven, UserError

MAX_MAP = 16 << 20
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "ES256", "ES384", "ES512", "EdDSA")
_CLOCK_SLACK = 60
_ENTRY = re.compile(r'(?:"((?:[^"\\]|\\.)+)"|([^\s"]+))\s+([^\s,#]+)(?:\s*,\s*[^\s,#]*)*\s*(?:#.*)?')


class Proof(NamedTuple):
    identity: str
    expires: float


def presented_chain(tls: ssl.SSLObject) -> bytes:
    """The peer's verified chain, in PEM."""
    if not tls.getpeercert(binary_form=True):
        return b""
    if sys.version_info >= (3, 13):
        return "".join(map(ssl.DER_cert_to_PEM_cert, tls.get_verified_chain())).encode()
    chain = tls._sslobj.get_verified_chain()  # type: ignore[attr-defined]  # there is no public way yet
    return "".join(certificate.public_bytes() for certificate in chain or ()).encode()


def by_certificate(pem: bytes, authorities: str) -> Proof:
    """The handshake showed that the caller has the key. It knew nothing of revocation or signing policies."""
    try:
        chain = certificates.load_pem(pem, "the connection")
        trust.verify(chain, Path(authorities))
    except CredentialError as error:
        raise Unproven(str(error)) from None
    if (form := certificates.form(chain)) != "full":
        raise Unproven(f"a proxy that is {form} cannot be used here")
    return Proof(certificates.identity(chain), certificates.expires(chain))


def by_token(token: str, issuers: Mapping[str, Issuer]) -> Proof:
    try:
        name = jwt.decode(token, options={"verify_signature": False}).get("iss")
        if not isinstance(name, str) or name not in issuers:
            raise Unproven("the token's issuer is not trusted here")
        key = _key(issuers[name], jwt.get_unverified_header(token).get("kid"))
        claims = jwt.decode(
            token,
            key,
            algorithms=_ALGORITHMS,
            audience=issuers[name].audience,
            leeway=_CLOCK_SLACK,
            options={"require": ["exp", "sub", "aud"]},
        )
    except (jwt.PyJWTError, RecursionError, TypeError, ValueError, OverflowError) as error:
        raise Unproven(f"the token is refused: {error}") from None
    if (scope := issuers[name].scope) and scope not in str(claims.get("scope")).split():
        raise Unproven(f"the token lacks the scope {scope}")
    return Proof(f"{name},{claims['sub']}", float(claims["exp"]) + _CLOCK_SLACK)


def _key(issuer: Issuer, id: object) -> jwt.PyJWK:
    try:
        keys = jwt.PyJWKSet.from_json(Path(issuer.keys).read_text("utf-8-sig")).keys
    except (OSError, ValueError, AttributeError, jwt.PyJWTError):
        raise Unproven("the manager cannot read the keys of the token's issuer; tell its operator") from None
    if not (found := [key for key in keys if key.key_id == id or (id is None and len(keys) == 1)]):
        raise Unproven("the token is signed with a key that is not known here")
    return found[0]


def comparable(identity: str) -> str:
    return certificates.same_name(identity) if identity.startswith("/") else identity


def read_map(path: str) -> dict[str, str]:
    """A grid-mapfile: `"IDENTITY" user` on each line. Of several users, the first counts."""
    users: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, read_text(path, MAX_MAP).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not (entry := _ENTRY.fullmatch(line)) or not USER_NAME.fullmatch(user := entry[3]):
            raise UserError(f'{path}, line {number}: write "IDENTITY" and then the name of a user')
        identity = (entry[1] or entry[2]).replace('\\"', '"')
        if identity.startswith("/"):  # as `certificates.slashed` writes what is not ASCII
            identity = "".join(chr(byte) if byte < 127 else f"\\x{byte:02X}" for byte in identity.encode())
        if users.setdefault(comparable(identity), user) != user:
            raise UserError(f"{path}, line {number}: an earlier line gives this identity another user")
    return users
