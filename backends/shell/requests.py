"""Framed requests to one `sh` at a site. Whatever login scripts print is ignored."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import secrets
import shlex
from dataclasses import dataclass
from importlib import resources

from backends.transports.base import ShellChannel
from gahp.messages import Code
from gahp.server import Failure
from glidein.status import summary

MAX_REPLY = 128 << 20
_START_SECONDS = 90
_KNOCK, _KNOCK_SECONDS = "gridmanager", 0.5


@dataclass(frozen=True)
class ShellReply:
    status: int
    output: bytes
    errors: str

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")

    def checked(self, doing: str) -> ShellReply:
        if self.status != 0:
            raise Failure(f"cannot {doing}: {summary(self.errors or self.text) or f'status {self.status}'}")
        return self


def script(path: str) -> str:
    """The text of one of our shell scripts, by its path in this package."""
    return resources.files("backends").joinpath(path).read_text()


@dataclass(frozen=True)
class ShellProfile:
    """How to get a shell in which the scheduler's commands work."""

    works: str
    """A command that succeeds if a plain shell will do. If not, the user's login shell sets it up."""
    setup: str | None
    """Run by the login shell, in its own language."""
    prelude: str = ""


class Shell:
    def __init__(self, channel: ShellChannel) -> None:
        self._channel = channel
        self._buffer = bytearray()
        self.greeting = ""
        """What the login scripts and the `setup` line printed."""

    @classmethod
    async def start(cls, channel: ShellChannel, profile: ShellProfile, command: str = "") -> Shell:
        """With a `command`, it takes no requests, and the channel is that command's."""
        shell = cls(channel)
        try:
            async with asyncio.timeout(_START_SECONDS):
                await shell._become_sh()
                await shell._prepare(profile)
                before, after = ("echo", f"; {command}; exit") if command else ("gm_serve", "")
                await shell._say(f"{script('shell/agent.sh')}\n{profile.prelude}\n{before}", after)
        except BaseException as error:
            shell.close()
            if not isinstance(error, Failure | TimeoutError):
                raise
            said = summary(shell.greeting + shell._buffer[-4000:].decode(errors="replace"))
            why = "; a login script may be waiting for input" if isinstance(error, TimeoutError) else ""
            raise Failure(f"the site gave no shell{why}: {said or 'no answer'}", Code.UNREACHABLE) from None
        return shell

    async def run(self, command: str, data: bytes, seconds: float) -> ShellReply:
        """Run a command with `data` as its input. After any exception the shell must be closed."""
        mark = secrets.token_hex(12)
        line = command.replace("\\", "\\\\").replace("\n", "\\n")
        self._channel.write(os.fsencode(f"{mark} {len(data)} {line}\n"))
        if data:
            self._channel.write(data)
        try:
            async with asyncio.timeout(seconds):
                output = await self._until(f"\n{mark} ")
                status, _, errors = (await self._until(f"\n{mark}\n")).partition(b"\n")
            return ShellReply(int(status), output, errors.decode(errors="replace"))
        except (TimeoutError, ValueError):
            raise Failure(f"the site gave no answer within {seconds:.0f} s", Code.UNREACHABLE) from None

    def as_channel(self) -> ShellChannel:
        async def read(most: int) -> bytes:
            early, self._buffer = bytes(self._buffer), bytearray()
            return early or await self._channel.read(most)

        return ShellChannel(read, self._channel.write, self._channel.close)

    def close(self) -> None:
        self._channel.close()

    async def _prepare(self, profile: ShellProfile) -> None:
        """Pass through a login shell if need be. If that ends early, the `sh` that started it goes on."""
        works = "false" if profile.setup else profile.works
        check = f"gm_plain=; ({works}) >/dev/null 2>&1 </dev/null && gm_plain=1; echo"
        await self._say(check, '; echo "$gm_plain"; [ -n "$gm_plain" ] || "${SHELL:-sh}" -l')
        if await self._until("\n"):
            return
        if profile.setup:
            await self._knock()
            self._channel.write(os.fsencode(f"eval {shlex.quote(profile.setup)}\n"))
        await self._become_sh()

    async def _become_sh(self) -> None:
        """Start a fresh `sh`, because a login script may have replaced ours with another shell."""
        await self._knock()
        await self._say("exec sh -c 'echo", "; exec sh'")

    async def _knock(self) -> None:
        """Repeat a harmless line until a shell runs it, because login scripts may eat our input."""
        mark = secrets.token_hex(12)
        while True:
            self._channel.write(f"echo {_KNOCK}  {mark}\n".encode())  # only a shell makes one space of two
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_KNOCK_SECONDS):
                    return await self._listen(f"{_KNOCK} {mark}\n")

    async def _say(self, before: str, after: str) -> None:
        """Send a line that prints a mark, and wait for it. A shell loses what it read ahead of an `exec`."""
        mark = secrets.token_hex(12)
        self._channel.write(os.fsencode(f"{before} {mark}{after}\n"))
        await self._listen(f"{mark}\n")

    async def _listen(self, mark: str) -> None:
        said = (await self._until(mark))[-4000:].decode(errors="replace")
        self.greeting += re.sub(rf"{_KNOCK} \w+\n", "", said)

    async def _until(self, text: str) -> bytes:
        mark, searched = text.encode(), 0
        while (end := self._buffer.find(mark, searched)) < 0:
            if len(self._buffer) > MAX_REPLY:
                raise Failure(f"the site's reply is longer than {MAX_REPLY >> 20} MiB", Code.UNREACHABLE)
            searched = max(len(self._buffer) - len(mark), 0)
            if not (data := await self._channel.read(1 << 20)):
                raise Failure("the connection was lost", Code.UNREACHABLE)
            self._buffer += data
        before = bytes(memoryview(self._buffer)[:end])
        del self._buffer[: end + len(mark)]
        return before
