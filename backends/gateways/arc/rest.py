"""Version 1.0 of ARC's REST interface. Every call blocks."""

from __future__ import annotations

import base64
import binascii
import contextlib
import http.client
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from cryptography.hazmat.primitives.serialization import Encoding

from backends.gateways import gsi, sandbox
from credentials import channel, places, proxies
from credentials.errors import Garbled, quoted
from credentials.tokens import Token
from gahp.messages import Code
from gahp.server import Failure

LARGEST_REPLY = 64 << 20
TRIES = 5
IDS_AT_ONCE = 1000
_ID = re.compile(r"[A-Za-z0-9]{1,200}")
_STATES = "ACCEPTING,ACCEPTED,PREPARING,PREPARED,SUBMITTING,RUNNING,EXECUTED,FINISHING,KILLING"
_STATES += ",FINISHED,FAILED,KILLED,WIPED"
_CODES = {401: Code.DENIED, 403: Code.DENIED} | dict.fromkeys((408, 429, 502, 503, 504), Code.UNREACHABLE)


class Rest:
    def __init__(self, url: str, credential: Path | None) -> None:
        parts = urlsplit(url if "://" in url else f"https://{url}")
        self._host, self._port, self._authority = parts.hostname or "", parts.port or 443, parts.netloc
        self._base = f"{parts.path.rstrip('/').removesuffix('/rest/1.0') or '/arex'}/rest/1.0"
        self._credential = credential
        self._peer = f"the ARC CE {parts.netloc}"

    def info(self) -> Any:
        return self._json("GET", "info")

    def states(self) -> dict[str, str]:
        """The state of each of the user's jobs. Unlike the action `status`, it is not a minute old."""
        jobs = many(self._json("GET", f"jobs?state={_STATES}"), "job")
        return {id: str(job.get("state")) for job in jobs if _ID.fullmatch(id := str(job.get("id")))}

    def create(self, description: bytes) -> str:
        made = many(self._json("POST", "jobs?action=new", description, "application/xml"), "job")
        if len(made) != 1 or str(made[0].get("status-code")) != "201":
            raise Failure(f"{self._peer} refused the job: {quoted(str(made and made[0].get('reason')))}")
        return self._id(made[0].get("id"))

    def act(self, action: str, ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        """The answer for each job, but for those that the CE says it does not have."""
        answers: dict[str, dict[str, Any]] = {}
        for start in range(0, len(ids), IDS_AT_ONCE):
            asked = json.dumps({"job": [{"id": id} for id in ids[start : start + IDS_AT_ONCE]]}).encode()
            reply = self._json("POST", f"jobs?action={action}", asked, "application/json")
            answers |= {str(job.get("id")): job for job in many(reply, "job")}
        for id in ids:
            answer = answers.get(id, {"reason": "it gave no answer"})
            if not re.fullmatch("2..|404", str(answer.get("status-code"))):
                raise Failure(
                    f"{self._peer} refused `{action}` for {id}: {quoted(str(answer.get('reason')))}"
                )
        return {id: answers[id] for id in ids if str(answers[id]["status-code"]) != "404"}

    def delegate(self, id: str | None = None) -> str | None:
        """Give the CE a proxy, or renew the one with this id. A token cannot be delegated."""
        if isinstance(held := gsi.login(self._credential), Token):
            return None
        path = f"delegations/{self._id(id)}?action=renew" if id else "delegations?action=new"
        with self._call("POST", path) as reply:
            # The rest of `Location` is malformed.
            id = id or self._id(reply.getheader("Location", "").rpartition("/")[2])
            request = re.sub(rb"-----[^-]*-----", b"", gsi.body(reply, 1 << 16))
        with contextlib.suppress(binascii.Error):
            request = base64.b64decode(request)
        chain = b"".join(
            each.public_bytes(Encoding.PEM) for each in proxies.answer_request(held, request, self._peer)
        )
        with self._call("PUT", f"delegations/{id}", chain, {"Content-Type": "application/x-pem-file"}):
            return id

    def upload(self, id: str, files: sandbox.Files) -> None:
        for name, content in files.items():
            with self._call("PUT", f"jobs/{id}/session/{name}", content):
                pass

    def delete(self, id: str, names: Sequence[str]) -> None:
        for name in names:
            # ARC has one answer for a file that is not there and for one that it cannot remove.
            with self._call("DELETE", f"jobs/{id}/session/{name}", also=[500]):
                pass

    def download(self, id: str, name: str, target: BinaryIO) -> bool:
        with self._call("GET", f"jobs/{id}/session/{name}", also=[404]) as reply:
            if reply.status != 404:
                gsi.copy(reply, target)
            return reply.status != 404

    def read(self, id: str, path: str, start: int = 0, length: int = 1 << 16) -> bytes:
        """Part of a file under `session/` or `diagnose/`, or nothing if there is none."""
        part = {"Range": f"bytes={start}-{start + length - 1}"} if start else {}
        with self._call("GET", f"jobs/{id}/{path}", headers=part, also=[404, 416]) as reply:
            return gsi.body(reply, length) if reply.status < 300 else b""

    def _id(self, given: object) -> str:
        if not isinstance(given, str) or not _ID.fullmatch(given):
            raise Failure(f"{self._peer} gave an id that cannot be used: {quoted(str(given))}")
        return given

    def _json(self, method: str, path: str, content: bytes = b"", kind: str | None = None) -> Any:
        with self._call(method, path, content, {"Content-Type": kind} if kind else {}) as reply:
            text = gsi.body(reply, LARGEST_REPLY)
        try:
            # An empty list comes as no text at all.
            return json.loads(text.decode(errors="replace").strip() or "{}", strict=False)
        except (ValueError, RecursionError):
            raise Failure(f"{self._peer} does not answer as ARC's REST interface does") from None

    @contextlib.contextmanager
    def _call(
        self,
        method: str,
        path: str,
        content: sandbox.Content = b"",
        headers: Mapping[str, str] = {},
        also: Collection[int] = (),
    ) -> Iterator[http.client.HTTPResponse]:
        """Raises Failure unless the status is a success, or is in `also`."""
        # A busy ARC 6 now and then sends a TLS record that is not due. Any request may be repeated: at
        # worst it makes a second job, which is never committed.
        for tries_left in reversed(range(TRIES)):
            with contextlib.ExitStack() as held:
                try:
                    reply = held.enter_context(self._exchange(method, path, content, headers))
                except Garbled:
                    if tries_left:
                        continue
                    raise
                if (reply.status // 100 != 2 and reply.status not in also) or _is_denial(reply.reason):
                    raise self._refusal(reply)
                yield reply
                return

    @contextlib.contextmanager
    def _exchange(
        self, method: str, path: str, content: sandbox.Content, headers: Mapping[str, str]
    ) -> Iterator[http.client.HTTPResponse]:
        held = gsi.login(self._credential)
        head = {"Host": self._authority, "Accept": "application/json", "Connection": "close", **headers}
        if isinstance(held, Token):
            head["Authorization"] = f"Bearer {held.value}"
        client = None if isinstance(held, Token) else held
        with (
            sandbox.opened(content) as (file, size),
            channel.connect("ARC", self._host, self._port, client, places.ca_folder(), None) as secured,
        ):
            link = gsi.GsiConnection(secured)
            link.send(f"{method} {self._base}/{path} HTTP/1.1", {**head, "Content-Length": size}, file)
            with link.reply() as reply:
                yield reply

    def _refusal(self, reply: http.client.HTTPResponse) -> Failure:
        said = f"{reply.status} {quoted(reply.reason)}"
        code = Code.DENIED if _is_denial(reply.reason) else _CODES.get(reply.status, Code.FAULT)
        if code == Code.DENIED:
            return Failure(f"{self._peer} does not accept {self._credential} ({said})", code)
        return Failure(f"{self._peer} answered {said}", code)


def many(parent: Any, name: str) -> list[dict[str, Any]]:
    """ARC's JSON is made from XML, so a list of one is no list."""
    found = parent.get(name, []) if isinstance(parent, dict) else []
    return [each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)]


def _is_denial(reason: str) -> bool:
    """An unmapped user gets the status 500."""
    return "be assigned configuration" in reason
