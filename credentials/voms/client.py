"""Asking VOMS servers for attributes, over HTTP or the XML protocol that came before it."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from .. import channel
from ..errors import CredentialError, quoted
from ..keys import Credential
from . import attributes, vomses
from .attributes import VomsAttributes
from .vomses import VomsServer

# Nothing that would need escaping in a URL or in XML. The server does not undo URL escapes.
_REQUEST = re.compile(r"([\w.-]+)(?::((?:/[\w.-]+)*(?:/Role=[\w.-]+)?)(?:/Capability=NULL)?)?", re.ASCII)
_FIRST_ERROR_NUMBER = 1000
"""In the older protocol, lower numbers are warnings."""


def obtain(
    requests: Sequence[str], member: Credential, lifetime: int, paths: Sequence[Path], ca_folder: Path
) -> list[VomsAttributes]:
    """Each request is `vo` or `vo:/vo/group/Role=role`. Their order is the order of the attributes."""
    wanted: dict[str, list[str]] = {}
    for request in requests:
        if not (match := _REQUEST.fullmatch(request)):
            raise CredentialError(f"{request!r} is not of the form VO or VO:/VO/group/Role=role")
        wanted.setdefault(match[1], []).append((match[2] or "").removesuffix("/Role=NULL"))
    return [
        _from_any(vomses.servers(name, paths), fqans, member, lifetime, ca_folder)
        for name, fqans in wanted.items()
    ]


def requests_for(granted: Sequence[VomsAttributes]) -> list[str]:
    """What to ask for to get these again. Groups come unasked, so only the first and the roles are named."""
    return [
        f"{each.vo}:{fqan}"
        for each in granted
        for fqan in each.fqans
        if fqan == each.fqans[0] or re.search("/Role=(?!NULL)", fqan)
    ]


def _from_any(
    servers: Sequence[VomsServer], fqans: Sequence[str], member: Credential, lifetime: int, ca_folder: Path
) -> VomsAttributes:
    vo, failures = servers[0].vo, []
    fqans = [f"/{vo}{fqan}" if not fqan or fqan.startswith("/Role=") else fqan for fqan in fqans]
    for server in servers:
        try:
            granted = attributes.parse(_ask(server, fqans, member, lifetime, ca_folder))
            if granted.vo != vo:
                raise CredentialError(f"{server.host}:{server.port} answered for {quoted(granted.vo)}")
            attributes.verify(granted, member.chain, ca_folder)
            return granted
        except CredentialError as error:
            failures.append(str(error))
    raise CredentialError(f"no attributes from {vo}: {'; '.join(failures)}")


def _ask(
    server: VomsServer, fqans: Sequence[str], member: Credential, lifetime: int, ca_folder: Path
) -> bytes:
    def exchange(request: str) -> bytes:
        with channel.connect("VOMS", server.host, server.port, member, ca_folder, server.subject) as link:
            link.send(request.encode())
            reply = b""
            while not reply.rstrip().endswith((b"</voms>", b"</vomsans>")) and (more := link.receive()):
                reply += more
            return reply

    # HTTP/1.0, so that the body is not chunked. The status says little: a warning alone makes it 500.
    query = f"lifetime={lifetime}&fqans={','.join(fqans)}"
    reply = exchange(f"GET /generate-ac?{query} HTTP/1.0\r\nHost: {server.host}:{server.port}\r\n\r\n")
    if reply.startswith(b"HTTP/"):
        return _certificate(reply.partition(b"\r\n\r\n")[2], server)
    commands = ("B" + fqan.replace("/Role=", ":") if "/Role=" in fqan else f"G{fqan}" for fqan in fqans)
    body = "".join(f"<command>{command}</command>" for command in commands)
    body += f"<base64>1</base64><version>4</version><lifetime>{lifetime}</lifetime>"
    return _certificate(exchange(f'<?xml version="1.0" encoding="US-ASCII"?><voms>{body}</voms>'), server)


def _certificate(reply: bytes, server: VomsServer) -> bytes:
    peer = f"the VOMS server {server.host}:{server.port}"
    if not reply:
        raise CredentialError(f"{peer} closed the connection; it may not trust your certificate")
    try:
        answer: Element = ElementTree.fromstring(reply)
        items = [
            i for i in answer.iterfind("error/item") if int(i.findtext("number", "")) >= _FIRST_ERROR_NUMBER
        ]
        errors = [*answer.iterfind("error/message"), *(m for item in items for m in item.iterfind("message"))]
        der = base64.b64decode(answer.findtext("ac", ""))
    except (ParseError, ValueError, LookupError):
        raise CredentialError(f"{peer} sent an answer that is not VOMS") from None
    if errors or not der:
        raise CredentialError(
            f"{peer} refused: {quoted(' '.join(e.text or '' for e in errors)) or 'no reason given'}"
        )
    return der
