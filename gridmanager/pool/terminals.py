"""The manager's end of a terminal beside a pool job, over its startd's link."""

from __future__ import annotations

import asyncio
import secrets

from gahp.server import Failure
from glidein.attach import Attach
from glidein.messages import Terminal
from gridmanager.jobs.job import Job
from gridmanager.places import Channel
from gridmanager.pool.worker import Worker
from gridmanager.tasks import pause

_MOST_WAITING = 64 << 20


class StartdChannel(Channel):
    """It ends with the link on which it was opened."""

    def __init__(self, worker: Worker | None, job: Job, wanted: Attach) -> None:
        assert job.attempt
        if worker is None or worker.sender is None:
            raise Failure(f"the glide-in that runs {job.id} is not connected just now")
        if worker.outdated:
            raise Failure(f"the glide-in that runs {job.id} is of an earlier release, which has no shell")
        self._worker, self._sender = worker, worker.sender
        self._message = Terminal(op="terminal", session=secrets.randbits(48), tag=job.attempt.tag)
        self._waiting, self._news, self._ended = bytearray(), asyncio.Event(), False
        worker.terminals[self._message["session"]] = self._take
        self._sender.send(Terminal(**self._message, wanted=wanted))

    async def send(self, data: bytes) -> None:
        if data:
            self._sender.send(self._message, data)

    async def receive(self) -> bytes:
        while not (self._waiting or self._ended) and self._worker.sender is self._sender:
            await pause(self._news, 1)
        data = bytes(self._waiting)
        self._waiting.clear()
        return data

    async def close(self) -> None:
        self._worker.terminals.pop(self._message["session"], None)
        self._sender.send(self._message)

    def _take(self, data: bytes) -> None:
        self._ended |= not data or len(self._waiting) > _MOST_WAITING
        if not self._ended:
            self._waiting += data
        self._news.set()
