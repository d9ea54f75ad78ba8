"""The helper's side of the protocol. No command blocks: slow ones run as tasks and queue their results."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from gahp import codec

log = logging.getLogger(__name__)

VERSION = ("$GahpVersion:", "1.8.0", "Dec", "25", "2026", "gridmanager", "$")
_BUILT_IN = ("ASYNC_MODE_OFF", "ASYNC_MODE_ON", "COMMANDS", "QUIT", "RESULTS", "VERSION")


class Failure(Exception):
    """A command's result with a code other than 0."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class GahpCommand:
    """A slow command. Its result line is the request id, a code, a message and what `run` returns."""

    run: Callable[..., Awaitable[Sequence[str]]]
    arguments: int
    """Not counting the request id."""
    on_failure: Sequence[str] = ()
    """Fields that stand in for the result, because HTCondor's client asserts their number."""


class GahpServer:
    def __init__(self, commands: Mapping[str, GahpCommand], write: Callable[[bytes], object]) -> None:
        self._commands = commands
        self._write = write
        self._results: list[bytes] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._announces = False
        self._announced = False

    async def serve(self, stream: asyncio.StreamReader) -> None:
        """Answer commands until QUIT or the end of input."""
        self._reply(*VERSION)
        try:
            while (fields := await codec.read(stream)) is not None:
                name = (fields[0] or "").upper() if fields else ""
                if name == "QUIT":
                    self._reply("S")
                    return
                self._answer(name, fields[1:])
        finally:
            for task in self._tasks:
                task.cancel()

    def _answer(self, name: str, arguments: list[str | None]) -> None:
        if name == "VERSION":
            self._reply("S", *VERSION)
        elif name == "COMMANDS":
            self._reply("S", *sorted([*_BUILT_IN, *self._commands]))
        elif name in ("ASYNC_MODE_ON", "ASYNC_MODE_OFF"):
            self._announces = name == "ASYNC_MODE_ON"
            self._reply("S")
            self._announce()
        elif name == "RESULTS":
            self._write(b"".join([codec.encode(["S", str(len(self._results))]), *self._results]))
            self._results.clear()
            self._announced = False
        elif (command := self._commands.get(name)) is None:
            self._reply("E", "Unknown command")
        elif len(arguments) != command.arguments + 1:
            self._reply("E", f"expected {command.arguments + 1} parameters, {len(arguments)} found")
        elif not (arguments[0] or "").lstrip("0").isdecimal():
            self._reply("E", "the request id must be a positive number")
        else:
            self._reply("S")
            task = asyncio.create_task(self._run(name, command, arguments[0], arguments[1:]))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run(
        self, name: str, command: GahpCommand, request: str | None, fields: list[str | None]
    ) -> None:
        try:
            result = ["0", "No error", *await command.run(*(field or "" for field in fields))]
        except Failure as failure:
            result = [str(failure.code), str(failure), *command.on_failure]
        except Exception as error:
            log.exception("%s failed", name)
            result = ["1", f"internal error: {type(error).__name__}", *command.on_failure]
        self._results.append(codec.encode([request, *result]))
        self._announce()

    def _announce(self) -> None:
        if self._announces and self._results and not self._announced:
            self._announced = True
            self._reply("R")

    def _reply(self, *fields: str) -> None:
        self._write(codec.encode(fields))


async def serve_stdin(commands: Mapping[str, GahpCommand], replies: BinaryIO) -> None:
    """Answer the commands that come on standard input."""

    def write(data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # the client has died, and so our input will end too
            replies.write(data)
            replies.flush()

    stream = asyncio.StreamReader(limit=codec.MAX_LINE)
    protocol = asyncio.StreamReaderProtocol(stream)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    await GahpServer(commands, write).serve(stream)
