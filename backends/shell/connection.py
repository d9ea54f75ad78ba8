"""One login to a site, and the few shells that share it.

Every request is short, because files move in pieces. So where a site allows one session only, all the
work takes turns on it, and nothing waits for a whole transfer.
"""

from __future__ import annotations

import asyncio
import contextlib
import random

from backends.shell.requests import Shell, ShellProfile, ShellReply
from backends.transports.base import Ask, ShellChannel, Transport
from gahp.messages import Code
from gahp.server import Failure
from glidein.backoff import backoff

MAX_SHELLS = 5
MAX_TRANSFERS = 2
"""Shells that may carry file contents at once. The rest are for submitting, watching and cancelling."""
SMALLEST_PIECE = 64 << 10
LARGEST_PIECE = 16 << 20
_NEEDS_A_PERSON = (Code.NEEDS_LOGIN, Code.DENIED)


class SiteConnection:
    def __init__(self, transport: Transport, profile: ShellProfile) -> None:
        self.transport = transport
        self.piece = 4 * SMALLEST_PIECE
        """The bytes that one request should carry: about a second's worth, in whole SMALLEST_PIECEs."""
        self.greeting = ""
        self._profile = profile
        self._idle: list[Shell] = []
        self._shells = 0
        self._most = MAX_SHELLS
        self._freed = asyncio.Event()
        self._turn = asyncio.Lock()
        self._logging_in = asyncio.Lock()
        self._transfers = asyncio.Semaphore(MAX_TRANSFERS)
        self._failure: Failure | None = None
        self._failures = 0
        self._retry_at = 0.0

    async def run(self, command: str, data: bytes = b"", seconds: float = 300) -> ShellReply:
        """Raises Failure if no reply came, and then the command may or may not have run."""
        shell = await self._take()
        try:
            reply = await shell.run(command, data, seconds)
        except BaseException as error:
            # Whatever broke this shell has probably broken the idle ones too.
            self._drop([shell, *self._idle] if isinstance(error, Failure) else [shell])
            raise
        self._idle.append(shell)
        self._freed.set()
        return reply

    async def transfer(self, command: str, data: bytes = b"") -> ShellReply:
        """Run a command that moves about one piece and is safe to repeat. It outlasts a short outage."""
        async with self._transfers:
            for pause in (0, 1, 2, 4, 8):
                try:
                    return await self._timed(command, data)
                except Failure as failure:
                    if failure.code != Code.UNREACHABLE:
                        raise
                    await asyncio.sleep(pause)
            return await self._timed(command, data)

    async def dedicated(self, command: str) -> ShellChannel:
        """One more session of a login that is up, which is this command's for as long as it runs."""
        try:
            return (await Shell.start(await self.transport.open(), self._profile, command)).as_channel()
        except Failure:
            raise Failure("the site allows this login no further session; see its MaxSessions") from None

    async def log_in(self, ask: Ask | None = None) -> None:
        """Connect now, without waiting out the pause that follows a failed try."""
        async with self._logging_in:
            try:
                await self.transport.connect(ask)
            except Failure as failure:
                self._failed(failure)
                raise
            self._failure = None
        if self._idle:
            with contextlib.suppress(Failure):  # this drops the shells of a login that was lost unnoticed
                await self.run("true", seconds=30)

    async def close(self) -> None:
        self._drop(self._idle)
        await self.transport.close()

    async def _timed(self, command: str, data: bytes) -> ShellReply:
        loop = asyncio.get_running_loop()
        start = loop.time()
        reply = await self.run(command, data)
        if (seconds := loop.time() - start) > 2:
            self.piece = max(int(self.piece / seconds) // SMALLEST_PIECE, 1) * SMALLEST_PIECE
        elif seconds < 0.5 and 2 * max(len(data), len(reply.output)) > self.piece:
            self.piece = min(self.piece * 2, LARGEST_PIECE)
        return reply

    async def _take(self) -> Shell:
        async with self._turn:  # first come, first served
            while not self._idle:
                if self._shells < self._most and (shell := await self._open()):
                    return shell
                if not self._idle and self._shells:
                    self._freed.clear()
                    await self._freed.wait()
            return self._idle.pop()

    async def _open(self) -> Shell | None:
        """A new shell, or None if the site allows no more than those that are open."""
        if not self._shells:
            self._most = MAX_SHELLS
            if self._failure and asyncio.get_running_loop().time() < self._retry_at:
                raise Failure(str(self._failure), self._failure.code)
            await self.log_in()
        try:
            shell = await Shell.start(await self.transport.open(), self._profile)
        except Failure as failure:
            if self._shells:
                self._most = self._shells
                return None
            self._failed(failure)
            raise
        self._shells += 1
        self._failures = 0
        self.greeting = shell.greeting
        return shell

    def _failed(self, failure: Failure) -> None:
        self._failure = failure
        self._failures += 1
        pause = backoff(self._failures, 0.25, 30) * random.uniform(0.7, 1)
        never = failure.code in _NEEDS_A_PERSON
        self._retry_at = float("inf") if never else asyncio.get_running_loop().time() + pause

    def _drop(self, shells: list[Shell]) -> None:
        for shell in list(shells):
            shell.close()
            self._shells -= 1
            if shell in self._idle:
                self._idle.remove(shell)
        self._freed.set()
