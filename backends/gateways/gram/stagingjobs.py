"""Staging for a site with no GridFTP server: a short job on the gatekeeper's host calls this computer.

This is the way of Globus's own GASS. We listen only while such a job runs, answer only a caller who holds
the user's own proxy, and serve only that job's files, under a secret name.
"""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import io
import logging
import math
import posixpath
import re
import secrets
import shlex
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from backends.gateways import gsi, sandbox
from backends.gateways.gram import rsl
from backends.gateways.gram.protocol import Error, Gatekeeper, GramState
from credentials import channel, places
from credentials.errors import CredentialError
from gahp.messages import Code
from gahp.server import Failure
from glidein.status import summary

log = logging.getLogger(__name__)

SERVICE = "jobmanager-fork"
AT_ONCE = 4
CALLERS = 16
"""Connections that are served at once. Further ones are closed."""
SILENCE = 120
"""Seconds without a byte, after which a staging job is given up."""
LOOK_SECONDS = 5
FOLDERS_AT_ONCE = 50
_ABSENT = 66
_REPORT = 2048


class NoCall(Failure):
    """The site never reached this computer."""


@dataclass
class _StagingJob:
    files: sandbox.Files
    target: BinaryIO
    """Takes what the script prints, and after that its report."""
    room: float
    done: asyncio.Future[None]
    heard: float = field(default_factory=time.monotonic)
    called: bool = False


class StagingJobs:
    """It has the methods of `GridFtpStaging`."""

    def __init__(self, gatekeeper: Gatekeeper, host: str, port: int) -> None:
        """The site is told to call `host` and `port`. By default they are those that we listen on."""
        self._gatekeeper = gatekeeper
        self._host, self._port = host, port
        self._out: dict[str, _StagingJob] = {}
        self._room = asyncio.Semaphore(AT_ONCE)
        self._callers = threading.BoundedSemaphore(CALLERS)
        self._listener: socket.socket | None = None

    async def check(self) -> None:
        await self._run("true")

    async def put(self, folder: str, files: sandbox.Files, *, create: bool = False) -> None:
        steps = [f"cd {(word := _word(folder))}"]
        for name, content in files.items():
            with sandbox.opened(content) as (_, size):
                steps += [f'globus-url-copy "$url"/{name} - >part.$$', f"[ $(wc -c <part.$$) = {size} ]"]
            steps.append(f"mv part.$$ {name}")
        script = " && ".join(steps)
        if create:
            parent = _word(posixpath.dirname(folder))
            script = f"mkdir -p {parent} && mkdir {word} || exit; ({script}) || {{ rm -rf {word}; exit 1; }}"
        await self._run(script, files)

    async def get(self, path: str, target: BinaryIO, start: int = 0, length: int | None = None) -> bool:
        script = f"[ -e {_word(path)} ] || exit {_ABSENT}; tail -c +{start + 1} {_word(path)}"
        if length is None:
            return await self._run(script, target=target, most=math.inf)
        return await self._run(f"{script} | head -c {length}", target=target, most=length)

    async def remove(self, folders: Sequence[str]) -> None:
        for start in range(0, len(folders), FOLDERS_AT_ONCE):
            words = " ".join(map(_word, folders[start : start + FOLDERS_AT_ONCE]))
            await self._run(f"chmod -R u+rwX {words} 2>/dev/null; rm -rf {words}")

    def close(self) -> None:
        """Nothing is open between staging jobs."""

    async def _run(
        self, script: str, files: sandbox.Files | None = None, target: BinaryIO | None = None, most: float = 0
    ) -> bool:
        """`target` must be open for reading too. Returns False if the script exits with _ABSENT."""
        secret = secrets.token_hex(16)
        staging_job = _StagingJob(
            files or {}, target or io.BytesIO(), most + _REPORT, asyncio.get_running_loop().create_future()
        )
        async with self._room:
            near = await gsi.in_thread(self._near_side)
            with self._listening(near, secret, staging_job) as address:
                job = rsl.staging_job(_reporting(script, address, secret))
                answer = await gsi.in_thread(self._gatekeeper.request, job, SERVICE, followed=False)
                if answer.error:
                    raise Failure(f"the site cannot move files: {answer.explained}")
                await self._await(staging_job, answer.contact, address)
        return _concluded(staging_job.target, secret)

    async def _await(self, staging_job: _StagingJob, contact: str, address: str) -> None:
        over = False
        while not (await asyncio.wait([staging_job.done], timeout=LOOK_SECONDS))[0]:
            if over or time.monotonic() > staging_job.heard + SILENCE:
                if staging_job.called:
                    raise Failure("the site broke off a transfer", Code.UNREACHABLE)
                raise NoCall(
                    f"the site cannot call this computer at {address} to move files. Behind NAT or a "
                    "firewall, give the site the setting `gridftp`, or a `callback` that it can reach"
                )
            with contextlib.suppress(Failure):
                answer = await gsi.in_thread(self._gatekeeper.tell, contact, "status")
                over = answer.error == Error.UNKNOWN_JOB or answer.state in (GramState.DONE, GramState.FAILED)
        staging_job.done.result()

    def _near_side(self) -> tuple[socket.AddressFamily, str]:
        """Our address on the way to the gatekeeper. Connecting a datagram socket sends nothing."""
        try:
            found = socket.getaddrinfo(self._gatekeeper.host, self._gatekeeper.port, type=socket.SOCK_DGRAM)
            family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return family, probe.getsockname()[0]
        except OSError as error:
            raise Failure(
                f"cannot reach {self._gatekeeper.host}: {error.strerror}", Code.UNREACHABLE
            ) from None

    @contextlib.contextmanager
    def _listening(
        self, near: tuple[socket.AddressFamily, str], secret: str, staging_job: _StagingJob
    ) -> Iterator[str]:
        loop = asyncio.get_running_loop()
        if self._listener is None:
            try:
                self._listener = socket.create_server((near[1], self._port), family=near[0])
            except OSError as error:
                where = f"{near[1]} port {self._port}"
                raise Failure(f"cannot listen on {where}: {error.strerror}", Code.UNREACHABLE) from None
            self._listener.setblocking(False)
            loop.add_reader(self._listener, self._accept, self._listener)
        host, port = self._listener.getsockname()[:2]
        host = self._host or host
        self._out[secret] = staging_job
        try:
            yield f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        finally:
            del self._out[secret]
            if not self._out:
                loop.remove_reader(self._listener)
                self._listener.close()
                self._listener = None

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            caller, address = listener.accept()
            if self._callers.acquire(blocking=False):
                threading.Thread(target=self._serve, args=(caller, address[0]), daemon=True).start()
            else:
                caller.close()

    def _serve(self, caller: socket.socket, address: str) -> None:
        try:
            with caller:
                own = gsi.proxy(self._gatekeeper.credential)
                secured = channel.accept(caller, f"the caller {address}", own, places.ca_folder())
                self._answer(gsi.GsiConnection(secured))
        except (CredentialError, Failure, http.client.HTTPException, OSError, ValueError) as error:
            log.warning("a transfer failed: %s", error)
        finally:
            self._callers.release()

    def _answer(self, link: gsi.GsiConnection) -> None:
        asked = re.fullmatch(rb"(GET|POST|PUT) /(\w+)/?(\S*) HTTP/1\.1\r\n", link.reader.readline(1000))
        http.client.parse_headers(link.reader)
        staging_job = self._out.get(asked[2].decode()) if asked else None
        if asked and staging_job and asked[1] != b"GET":
            staging_job.called = True
            self._take_report(link, staging_job)
            link.send("HTTP/1.1 200 OK", {"Connection": "close", "Content-Length": 0})
        elif asked and staging_job and (name := asked[3].decode()) in staging_job.files:
            staging_job.called = True
            with sandbox.opened(staging_job.files[name]) as (file, size):
                link.send("HTTP/1.1 200 OK", {"Connection": "close", "Content-Length": size})
                while piece := file.read(gsi.PIECE):
                    link.channel.pour(piece)
                    staging_job.heard = time.monotonic()
        else:
            link.send("HTTP/1.1 404 Not Found", {"Connection": "close", "Content-Length": 0})
        link.channel.finish()

    def _take_report(self, link: gsi.GsiConnection, staging_job: _StagingJob) -> None:
        """Store the script's output, which comes in HTTP's chunked encoding."""
        end = staging_job.done.get_loop().call_soon_threadsafe
        try:
            while left := int(link.reader.readline(100).partition(b";")[0], 16):
                while left > 0 and (piece := link.reader.read(min(left, gsi.PIECE))):
                    if staging_job.target.tell() + len(piece) > staging_job.room:
                        raise Failure("the site sent more than was asked for")
                    left -= staging_job.target.write(piece)
                    staging_job.heard = time.monotonic()
                link.reader.readline(2)
        except (OSError, Failure) as error:
            end(staging_job.done.set_exception, error)
            raise
        end(staging_job.done.set_result, None)


def _word(path: str) -> str:
    return shlex.quote(path if path.startswith("/") else f"./{path}")


def _reporting(script: str, address: str, secret: str) -> str:
    """Send us what the script prints, and then the secret, its exit code and its complaints."""
    report = f'printf "{secret} %s %.{_REPORT // 2}s" $? "$said"'
    return (
        f"url={shlex.quote(f'https://{address}/{secret}')}; PATH=$PATH:$GLOBUS_LOCATION/bin; umask 077; "
        f'{{ said=$( ({script}) 2>&1 >&3 ); {report}; }} 3>&1 | globus-url-copy - "$url"'
    )


def _concluded(target: BinaryIO, secret: str) -> bool:
    """Take the report off the end of what the script printed."""
    start = target.seek(max(target.tell() - _REPORT, 0))
    before, found, report = target.read().rpartition(f"{secret} ".encode())
    target.truncate(start + len(before))
    status, _, said = report.decode(errors="replace").partition(" ")
    if not found:
        raise Failure("the site broke off a transfer", Code.UNREACHABLE)
    if status not in ("0", str(_ABSENT)):
        raise Failure(f"the site cannot move the job's files: {summary(said) or 'one arrived in part'}")
    return status == "0"
