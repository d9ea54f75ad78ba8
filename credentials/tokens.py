"""Bearer tokens. Their claims are read, not verified: that is for the service that accepts them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jwt

from . import files, places
from .errors import CredentialError, moment, too_early

# RFC 6750's b64token, and the colon, which CILogon and others use.
_SYNTAX = re.compile(r"[A-Za-z0-9._~+/:-]+=*")
_JSON_OBJECT = "eyJ"
_LAST_SECOND = 253402300799
_CLOCK_SLACK = 300


@dataclass(frozen=True)
class Token:
    """`claims` is empty for an opaque token. `path` is None for one from the variable BEARER_TOKEN."""

    value: str = field(repr=False)
    claims: dict[str, Any]
    path: Path | None = None
    lifetime: float | None = None
    """The `expires_in` of the answer that it came in."""
    noted: tuple[float, float] | None = None
    """When it was issued and when it expires, from `lifetimes`."""

    @property
    def expires(self) -> float | None:
        return self.noted[1] if self.noted else self.claims.get("exp")

    def check_times(self) -> None:
        if self.expires is not None and time.time() >= self.expires:
            raise CredentialError(f"the token expired at {moment(self.expires)}")
        if time.time() + _CLOCK_SLACK < (start := self.claims.get("nbf", 0)):
            raise too_early("the token", start)


def parse(data: bytes, source: object) -> Token:
    """A bare token, or an OAuth server's JSON answer, of which only the access token is kept."""
    value = files.text(data, source).strip()
    lifetime = None
    if value.startswith("{"):
        try:
            answer = json.loads(value)
            value, lifetime = answer["access_token"].strip(), lifetime_in(answer)
        except (ValueError, KeyError, AttributeError, RecursionError):
            raise CredentialError(f"{source} is not a token, nor JSON with an access_token") from None
    if not value:
        raise CredentialError(f"{source} is empty")
    if not _SYNTAX.fullmatch(value):
        flaw = (
            "more than one line" if "\n" in value else "spaces, quotes or other characters that no token has"
        )
        raise CredentialError(f"{source} must hold one token and nothing else, but has {flaw}")
    return Token(value, _claims(value, source), source if isinstance(source, Path) else None, lifetime)


def lifetime_in(answer: Mapping[str, Any]) -> float | None:
    """Some servers give the seconds as text, and some give 0 for a token that does not expire."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if 0 < (seconds := float(answer.get("expires_in", 0))) < _LAST_SECOND / 100:
            return seconds
    return None


def _claims(value: str, source: object) -> dict[str, Any]:
    encrypted = value.count(".") == 4
    if encrypted or not (value.startswith(_JSON_OBJECT) and "." in value):
        return {}
    try:
        claims = jwt.decode(value, options={"verify_signature": False})
    except (jwt.InvalidTokenError, RecursionError):
        raise CredentialError(f"the token in {source} is damaged or cut short") from None
    for name in claims.keys() & {"exp", "nbf", "iat"}:
        if type(claims[name]) not in (int, float) or not 0 <= claims[name] <= _LAST_SECOND:
            raise CredentialError(f"the claim {name} of the token in {source} is not a time")
    return claims


def discover_token(environ: Mapping[str, str] = os.environ) -> Token | None:
    """WLCG bearer token discovery. An empty place is passed over, and a malformed token is an error."""
    if value := environ.get("BEARER_TOKEN", "").strip():
        return parse(os.fsencode(value), "BEARER_TOKEN")
    for path in places.token_paths(environ):
        if os.path.exists(path) and (data := files.read(path)).strip():
            return parse(data, path)
    return None
