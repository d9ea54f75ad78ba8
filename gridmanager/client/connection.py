"""HTTP over the manager's socket. The first request that finds no manager starts one."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from glidein.backoff import backoff
from gridmanager.client.exchange import RawBody, Response, send_request
from gridmanager.client.silence import LOOK_SECONDS, Silence, Unresponsive, WatchedSocket
from gridmanager.errors import UserError
from gridmanager.home import Home

START_SECONDS = 120
TRIES = 5
_TOO_MANY_REQUESTS = 429
_REFUSAL_PIECES = 100

Result = TypeVar("Result")


class ApiError(UserError):
    def __init__(self, message: str, status: int, code: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        """Set if a site was at fault: a `gahp.messages.Code`."""


class NotRunning(UserError):
    """There is no manager, or it ended before it had answered."""


class ManagerUnreachable(NotRunning):
    """No connection could be made."""


class Connection:
    """Sends requests to the user's own manager. Paths are relative to /v1/."""

    url: str | None = None
    """The manager's address, if it is on another computer."""

    def __init__(self, home: Home, start: bool) -> None:
        self.home = home
        self._start = start

    def call(
        self,
        method: str,
        path: str,
        body: Any = None,
        file: RawBody = None,
        start: bool = True,
        deadline: float | None = None,
    ) -> Any:
        """Send `body` as JSON, or else all of `file`. Without `start`, no manager is started for it.

        A request that waits for something has a `deadline`, on the monotonic clock. It may be infinite.
        """
        if not start and self._start:
            return Connection(self.home, start=False).call(method, path, body, file)
        with self._response(method, path, body, file, deadline) as response:
            return json.loads(b"".join(response.body))

    def safe_call(self, method: str, path: str, body: Any = None, file: RawBody = None) -> Any:
        """As `call`, for a request that is safe to repeat."""
        return self.persist(lambda: self.call(method, path, body, file))

    def stream(
        self, method: str, path: str, body: Any = None, deadline: float | None = None
    ) -> Iterator[bytes]:
        with self._response(method, path, body, None, deadline) as response:
            yield from response.body

    def lines(
        self, path: str, body: Any = None, method: str = "POST", deadline: float | None = None
    ) -> Iterator[bytes]:
        rest = b""
        for data in self.stream(method, path, body, deadline):
            *lines, rest = (rest + data).split(b"\n")
            if lines and lines[-1].startswith(b'{"!error":'):  # after the reply had begun
                said = json.loads(lines.pop())
                yield from lines
                raise ApiError(said["!error"], said["status"])
            yield from lines

    def persist(self, request: Callable[[], Result]) -> Result:
        """Repeat a request that is safe to repeat, unless it is cut off again and again at once."""
        failures = 0
        while True:
            start = time.monotonic()
            try:
                return request()
            except NotRunning as error:
                # A slow network must not make a refusal look like a request that was getting somewhere.
                lasted = time.monotonic() > start + (60 if self.url else 1)
                progressed = lasted and not isinstance(error, ManagerUnreachable)
                failures = 0 if progressed else failures + 1
                if failures >= TRIES:
                    raise
                if self.url:
                    time.sleep(backoff(failures, 0.1, 60))

    def close(self) -> None:
        """Close the connections that are kept for reuse."""

    @contextlib.contextmanager
    def _response(
        self, method: str, path: str, body: Any, file: RawBody, deadline: float | None
    ) -> Iterator[Response]:
        data = file if body is None else json.dumps(body).encode()
        while True:
            headers, channel, reusable = self._headers(), self._open(deadline), False
            try:
                with contextlib.suppress(BrokenPipeError):  # a refusal may come before all is sent
                    send_request(channel, method, f"/v1/{path}", headers, data)
                with channel.makefile("rb") as reply:
                    if (response := Response(reply)).status < 400:
                        yield response
                        reusable = response.keeps_open and not any(response.body)
                        return
                    refusal = _refusal(response)
            except OSError as error:
                if isinstance(error, TimeoutError) and deadline and time.monotonic() > deadline:
                    raise Unresponsive(f"timed out: {self.url} does not answer", timed_out=True) from None
                raise NotRunning(self._lost()) from None
            finally:
                if reusable:
                    self._keep(channel)
                else:
                    channel.close()
            if refusal.status != _TOO_MANY_REQUESTS:
                raise refusal
            time.sleep(1)  # the request was not looked at

    def _headers(self) -> dict[str, str]:
        return {"Host": "localhost"}

    def _keep(self, channel: socket.socket) -> None:
        channel.close()

    def _lost(self) -> str:
        return f"the manager ended before it had answered; see {self.home.log}"

    def _open(self, deadline: float | None) -> socket.socket:
        last_chance, next_start = time.monotonic() + START_SECONDS, 0.0
        with contextlib.closing(Silence(self.home, deadline)) as silence:
            while True:
                channel = WatchedSocket(self.home, deadline)
                try:
                    channel.connect(os.fspath(self.home.socket))
                    return channel
                except (BlockingIOError, TimeoutError):  # its backlog is full
                    channel.close()
                    time.sleep(LOOK_SECONDS)
                    silence.look()
                    continue
                except (FileNotFoundError, ConnectionError):
                    channel.close()
                if not self._start:
                    raise NotRunning("the manager is not running")
                if time.monotonic() < next_start:
                    time.sleep(0.05)
                    continue
                if next_start:  # one that has the lock is still starting or stopping
                    silence.look()
                elif time.monotonic() > last_chance:
                    raise NotRunning(f"the manager does not answer; see {self.home.log}")
                next_start = 0 if self._start_manager(deadline) else time.monotonic() + LOOK_SECONDS

    def _start_manager(self, deadline: float | None) -> bool:
        """Returns False if another manager is starting or stopping."""
        import subprocess

        command, null = self.home.daemon(), subprocess.DEVNULL
        starter = subprocess.Popen(
            command, stdin=null, stdout=subprocess.PIPE, stderr=null, cwd="/", start_new_session=True
        )
        with starter, contextlib.closing(Silence(self.home, deadline)) as silence:
            while True:
                try:
                    said = os.fsdecode(starter.communicate(timeout=LOOK_SECONDS)[0]).strip()
                    break
                except subprocess.TimeoutExpired:
                    silence.look()
        if said not in ("ready", "running"):
            raise UserError(said or f"the manager did not start; see {self.home.log}")
        return said == "ready"


def _refusal(response: Response) -> ApiError:
    try:
        said = json.loads(b"".join(itertools.islice(response.body, _REFUSAL_PIECES)))
        return ApiError(said["error"], response.status, said.get("code"))
    except (ValueError, TypeError, KeyError):
        return ApiError(
            f"the answer is not a manager's: {response.status} {response.reason}", response.status
        )
