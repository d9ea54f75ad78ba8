"""The manager's side of the protocol: a helper process whose commands are awaitable calls."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Sequence

from gahp import codec
from gahp.server import Failure


class HelperDied(Exception):
    """The helper is gone. Whether it carried out the command is unknown."""


class GahpClient:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None and process.stdout is not None
        self._process = process
        self._input = process.stdin
        self._output = process.stdout
        self._ids = itertools.count(1)
        self._calls: dict[str, asyncio.Future[list[str]]] = {}
        self._unanswered: deque[str] = deque()
        self._send("ASYNC_MODE_ON", "ASYNC_MODE_ON")
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def start(cls, argv: Sequence[str]) -> GahpClient:
        pipe = asyncio.subprocess.PIPE
        return cls(await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe, limit=codec.MAX_LINE))

    @property
    def pid(self) -> int:
        return self._process.pid

    async def call(self, command: str, *arguments: str) -> list[str]:
        """The fields of the result after its code and message. Raises Failure or HelperDied."""
        if self._reader.done():
            raise HelperDied
        request = str(next(self._ids))
        self._calls[request] = asyncio.get_running_loop().create_future()
        self._send(request, command, request, *arguments)
        try:
            return await self._calls[request]
        finally:
            del self._calls[request]

    async def close(self) -> None:
        self._input.close()
        try:
            await asyncio.wait_for(self._process.wait(), 3)
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()

    def _send(self, label: str, *fields: str) -> None:
        self._unanswered.append(label)
        self._input.write(codec.encode(fields))

    async def _line(self) -> list[str]:
        if not (fields := await codec.read(self._output)):
            raise HelperDied
        return [field or "" for field in fields]

    async def _read(self) -> None:
        try:
            await self._line()  # the version banner
            while True:
                status, *rest = await self._line()
                if status == "R":
                    self._send("RESULTS", "RESULTS")
                elif (label := self._unanswered.popleft()) == "RESULTS":
                    for _ in range(int(rest[0])):
                        request, code, message, *fields = await self._line()
                        self._settle(request, fields if code == "0" else Failure(message, int(code)))
                elif status != "S":
                    self._settle(label, Failure(" ".join(rest) or "the helper refused the command"))
        except (HelperDied, ValueError, IndexError):
            pass  # A helper that breaks the protocol is as good as dead.
        finally:
            for request in self._calls:
                self._settle(request, HelperDied())

    def _settle(self, request: str, outcome: list[str] | Exception) -> None:
        if (result := self._calls.get(request)) is None or result.done():
            return
        if isinstance(outcome, Exception):
            result.set_exception(outcome)
        else:
            result.set_result(outcome)
