"""Version 2 of the GRAM protocol, to a gatekeeper and to the job managers that it starts. Calls block."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding

from backends.gateways import gsi
from credentials import certificates, channel, places, proxies
from credentials.errors import CredentialError, quoted
from credentials.keys import Credential
from gahp.gateways import GRAM_CONTACT
from gahp.messages import Code
from gahp.server import Failure

LONGEST_MESSAGE = 64000
COMMIT, COMMIT_END = "signal 5", "signal 10"
_JOB_CONTACT = re.compile(
    r"https://([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})(/[0-9]{1,30}/[0-9]{1,30}/)", re.A
)
# With no state in the mask, it is never called. But with none at all, a restart crashes the job manager.
_NO_CALLBACKS = 'job-state-mask: 0\r\ncallback-url: "https://callback.invalid/"\r\n'


class GramState(IntEnum):
    PENDING = 1
    ACTIVE = 2
    FAILED = 4
    DONE = 8
    SUSPENDED = 16
    UNSUBMITTED = 32
    STAGE_IN = 64
    STAGE_OUT = 128


class Error(IntEnum):
    """The codes that we act on."""

    CANCELLED_BY_USER = 8
    CANCELLED_BY_SYSTEM = 9
    WRONG_STATE = 94
    WAITING_FOR_COMMIT = 110
    COMMIT_TIMED_OUT = 111
    NO_STATE_FILE = 121
    OLD_MANAGER_ALIVE = 124
    STOPPED = 130
    PROXY_EXPIRED = 131
    UNKNOWN_JOB = 156


_MEANINGS = {
    (1, 36, 134, 138, 147): "it does not know one of the job's options",
    (3, 22, 28, 76, 123): "it cannot write its files; the home folder may be full",
    (4, 52): "the job's folder is missing",
    (8,): "it was cancelled",
    (9,): "the site cancelled it",
    (14, 35, 51, 56): "it refuses the number of cores or nodes",
    (15, 48): "it cannot read the job's description",
    (17,): "the batch system did not take the job",
    (37, 62): "it refuses the queue",
    (38, 61): "it refuses the project",
    (85, 87): "it refuses the memory asked for",
    (101, 102): "it refuses the time asked for",
    (111,): "the commit came too late",
    (126,): "it does not know whether the batch system took the job",
    (131,): "the proxy has expired",
    (157,): "the delegation failed",
    (162, 163, 164, 165): "the site's rules deny it",
}


@dataclass(frozen=True)
class Answer:
    error: int
    """The request's error code, or 0."""
    state: int = 0
    failure: int = 0
    """The job's error code, or 0."""
    contact: str = ""
    message: str = ""

    @property
    def explained(self) -> str:
        return explain(self.error, self.message)


def explain(code: int, message: str = "") -> str:
    meaning = next((words for codes, words in _MEANINGS.items() if code in codes), "")
    return ": ".join(filter(None, (f"GRAM error {code}", meaning, quoted(message))))


def job_path(contact: str) -> str:
    """The part of a job's contact that stays when its job manager is restarted."""
    return "/" + contact.split("/", 3)[3]


class Gatekeeper:
    def __init__(self, contact: str, credential: Path | None) -> None:
        parts = re.fullmatch(GRAM_CONTACT, contact, re.A)
        assert parts is not None
        self.host, self.port = parts["host"].strip("[]"), int(parts["port"] or 2119)
        self.service, self.subject = parts["service"] or "jobmanager", parts["subject"]
        self.credential = credential

    def ping(self) -> None:
        with self._connect(delegating=False) as link:
            self._post(link, f"ping/{self.service}", "")

    def request(self, rsl: str, service: str | None = None, *, followed: bool = True) -> Answer:
        """Ask for a job, and delegate a proxy to it."""
        callbacks = _NO_CALLBACKS if followed else 'job-state-mask: 0\r\ncallback-url: ""\r\n'
        with self._connect(delegating=True) as link:
            fields = self._post(link, f"/{service or self.service}", f"{callbacks}rsl: {_quote(rsl)}\r\n")
        contact = fields.get("job-manager-url", "")
        if contact and not _JOB_CONTACT.fullmatch(contact):
            raise Failure(f"{link.peer} gave a job contact that cannot be used: {quoted(contact)}")
        return Answer(_number(link, fields, "status"), contact=contact, message=_message(fields))

    def tell(self, contact: str, command: str) -> Answer:
        """Talk to a job's manager. It runs under the proxy that we delegated, and so must prove to be us."""
        if not (parts := _JOB_CONTACT.fullmatch(contact)):
            raise Failure(f"{contact!r} is not the contact of a job")
        own = gsi.proxy(self.credential)
        host, port, subject = parts[1].strip("[]"), int(parts[2]), certificates.identity(own.chain)
        with channel.connect("job manager", host, port, own, places.ca_folder(), subject) as secured:
            link = gsi.GsiConnection(secured)
            self._send(link, contact, f"{_quote(command)}\r\n")
            fields = _renew(link, own) if command == "renew" else _fields(link)
        numbers = (_number(link, fields, name) for name in ("failure-code", "status", "job-failure-code"))
        error, state, failure = numbers
        return Answer(error, state, failure, contact, _message(fields))

    @contextlib.contextmanager
    def _connect(self, delegating: bool) -> Iterator[gsi.GsiConnection]:
        own = gsi.proxy(self.credential)
        if certificates.form(own.chain) == "limited":
            raise CredentialError(
                f"{self.credential} is a limited proxy, for which no gatekeeper starts a job"
            )
        with channel.connect("GRAM", self.host, self.port, own, places.ca_folder(), self.subject) as secured:
            link = gsi.GsiConnection(secured)
            secured.send(channel.DELEGATION if delegating else channel.NO_DELEGATION)
            if delegating:
                secured.skip_nul()
                proxy = proxies.answer_request(own, secured.read_der(), link.peer)[0]
                secured.send(proxy.public_bytes(Encoding.DER))
            yield link

    def _post(self, link: gsi.GsiConnection, target: str, text: str) -> dict[str, str]:
        self._send(link, target, text)
        link.channel.skip_nul()
        return _fields(link)

    def _send(self, link: gsi.GsiConnection, target: str, text: str) -> None:
        content = f"protocol-version: 2\r\n{text}\0".encode()
        if len(content) > LONGEST_MESSAGE:
            raise Failure(f"the job's description is longer than GRAM's {LONGEST_MESSAGE} bytes")
        # The gatekeeper expects these, in this order.
        headers = {
            "Host": self.host,
            "Content-Type": "application/x-globus-gram",
            "Content-Length": len(content),
        }
        link.send(f"POST {target} HTTP/1.1", headers, content)


def _renew(link: gsi.GsiConnection, own: Credential) -> dict[str, str]:
    """The messages of a delegation come between request and reply, each after its length."""

    def send(message: bytes) -> None:
        link.channel.send(len(message).to_bytes(4) + message)

    first = _fields(link)
    if _number(link, first, "failure-code"):
        return first
    send(channel.DELEGATION)
    request = link.channel.exactly(min(int.from_bytes(link.channel.exactly(4)), LONGEST_MESSAGE))
    chain = proxies.answer_request(own, request, link.peer)
    send(b"".join(each.public_bytes(Encoding.DER) for each in chain))
    return _fields(link)


def _fields(link: gsi.GsiConnection) -> dict[str, str]:
    with link.reply() as reply:
        if reply.status == 403:
            raise Failure(f"{link.peer} does not accept your proxy; its map file may lack you", Code.DENIED)
        if reply.status == 404:
            raise Failure(f"{link.peer} has no such service as the contact names")
        if reply.status != 200:
            raise Failure(f"{link.peer} answered {reply.status} {quoted(reply.reason)}", Code.UNREACHABLE)
        text = gsi.body(reply, LONGEST_MESSAGE).decode(errors="replace")
    found = re.findall(r'(?m)^([\w-]+): (?:"((?:[^"\\]|\\.)*)"|([^\r\n]*))', text)
    return {name: bare or re.sub(r"\\(.)", r"\1", escaped) for name, escaped, bare in found}


def _number(link: gsi.GsiConnection, fields: dict[str, str], name: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", fields.get(name, "")):
        raise Failure(f"{link.peer} does not answer as GRAM does", Code.UNREACHABLE)
    return int(fields[name])


def _message(fields: dict[str, str]) -> str:
    return fields.get("gt3-failure-message", "")


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
