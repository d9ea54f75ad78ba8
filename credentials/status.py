"""Looking at a credential file of either kind, and making what travels to a site."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from . import certificates, files, lifetimes, places, proxies, tokens, trust
from .certificates import Chain
from .errors import CredentialError
from .keys import Credential
from .tokens import Token
from .voms import attributes as voms

Kind = Literal["proxy", "token"]


@dataclass(frozen=True)
class Status:
    """Times are seconds since 1970. `expires` is the earliest expiry, or None if a token's is unknown."""

    kind: Kind
    issued: float
    expires: float | None
    attributes: dict[str, str | int]


def inspect(path: files.StrPath) -> Status:
    """Describe a proxy or token, expired or not. It needs no network and no CA."""
    path = Path(path)
    held = load(path)
    with files.doing("read", path):
        written = path.stat().st_mtime
    if isinstance(held, Token):
        issued = held.noted[0] if held.noted else held.claims.get("iat", held.claims.get("nbf", written))
        return Status("token", issued, held.expires, {})
    # Proxies are backdated, and the file's age tells by how much.
    start, end = certificates.starts(held.chain[:1]), _earliest_expiry(held.chain)
    issued = min(max(start, written), start + proxies.BACKDATING, end)
    return Status("proxy", issued, end, _job_attributes(held.chain))


def delegate(path: files.StrPath, lifetime: float, *, limited: bool = False) -> bytes:
    """A new proxy with its own key, for at most `lifetime` seconds, or else the access token alone."""
    held = load(Path(path))
    check_times(held)
    if isinstance(held, Token):
        return f"{held.value}\n".encode()
    lifetime = min(lifetime, max(1, _earliest_expiry(held.chain) - time.time()))
    return proxies.make(held, lifetime, limited=limited).pem()


def load(path: Path) -> Credential | Token:
    held = parse(files.read(path), path)
    return lifetimes.recall(held) if isinstance(held, Token) else held


def parse(data: bytes, source: object) -> Credential | Token:
    if proxies.is_long_term(data):
        raise proxies.long_term(source)
    return proxies.parse(data, source) if b"-----BEGIN" in data else tokens.parse(data, source)


def expiry(held: Credential | Token) -> float | None:
    return held.expires if isinstance(held, Token) else _earliest_expiry(held.chain)


def check_times(held: Credential | Token) -> None:
    if isinstance(held, Token):
        held.check_times()
        return
    trust.check_times(held.chain)
    for granted in voms.find(held.chain):
        granted.check_times()


def problem(chain: Chain, *, with_voms: bool = True) -> str | None:
    """Why a site that trusts what this computer trusts would refuse the proxy."""
    ca_folder = places.ca_folder()
    try:
        trust.verify(chain, ca_folder)
        for granted in voms.find(chain) if with_voms else []:
            voms.check_signer(granted.vo, voms.verify(granted, chain, ca_folder), places.voms_folder())
    except CredentialError as error:
        return str(error)
    return None


def _earliest_expiry(chain: Chain) -> float:
    return min([certificates.expires(chain), *(granted.expires for granted in voms.find(chain))])


def _job_attributes(chain: Chain) -> dict[str, str | int]:
    subject = certificates.identity(chain)
    ad: dict[str, str | int] = {"x509userproxysubject": subject}
    ad["x509UserProxyExpiration"] = int(_earliest_expiry(chain))
    if email := certificates.email(certificates.end_entity(chain)):
        ad["x509UserProxyEmail"] = email
    for primary in voms.find(chain)[:1]:
        parts = (part.replace("&", "&amp;").replace(",", "&comma;") for part in (subject, *primary.fqans))
        ad["x509UserProxyVOName"] = primary.vo
        ad["x509UserProxyFirstFQAN"] = primary.fqans[0]
        ad["x509UserProxyFQAN"] = ",".join(parts)
    return ad
