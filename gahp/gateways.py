"""The kinds of gateway: how a user names one, and which class in the helper talks to it."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import unquote

_HOST = r"(?:\w[\w.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_URL = rf"https://{_HOST}(?:/[\w./~-]*)?"
GRAM_CONTACT = (
    r"(?P<host>\w[\w.-]*|\[[0-9a-fA-F:]+\])(?::(?P<port>[0-9]{1,5})?)?"
    r"(?:/(?P<service>[\w.-]+))?(?::(?P<subject>/[ -~]+))?"
)


class GatewayKind(NamedTuple):
    form: str
    pattern: str
    """Of the address, which is all that follows the kind's name."""
    implementation: str


KINDS = {
    "arc": GatewayKind("https://HOST[:PORT]/arex", rf"{_HOST}|{_URL}", "arc.gateway.Arc"),
    "gt5": GatewayKind("HOST[:PORT][/SERVICE][:SUBJECT]", GRAM_CONTACT, "gram.gateway.Gram"),
    "condor": GatewayKind("SCHEDD POOL", rf"\w[\w.@-]* {_HOST}(?:\?sock=[\w.-]+)?", "schedd.Schedd"),
    "gridmanager": GatewayKind("https://HOST:PORT", _URL, "peer.Peer"),
}


def gateway_named(resource: str) -> str | None:
    """The one spelling, `KIND ADDRESS`, or None if it is not of a gateway's kind. Raises ValueError."""
    name, *words = resource.split() or [""]
    if (kind := KINDS.get(name := name.lower())) is None:
        return None
    if not re.fullmatch(kind.pattern, address := " ".join(words), re.A):
        raise ValueError(f"{resource!r} is not the address of a gateway; write '{name} {kind.form}'")
    return f"{name} {address.rstrip('/') if kind.pattern is _URL else address}"


def site_name(resource: str) -> str:
    """For a gateway that was never added. In a site's name, a slash would mean a glide-in at it."""
    name, _, address = resource.partition(" ")
    address = address.removeprefix(_scheme(name))
    return f"{name} {address.replace('%', '%25').replace('/', '%2F')}"


def resource_of(site: str) -> str:
    """The reverse of `site_name`. Any other name is left as it is."""
    name, _, address = site.partition(" ")
    return f"{name} {_scheme(name)}{unquote(address)}" if name in KINDS else site


def _scheme(name: str) -> str:
    """What every address of this kind starts with."""
    return "https://" if KINDS[name].pattern is _URL else ""


def forms() -> str:
    return ", ".join(f"'{name} {kind.form}'" for name, kind in KINDS.items())
