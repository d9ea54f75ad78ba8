"""A login whose prompts travel to the user one GAHP call at a time."""

from __future__ import annotations

import asyncio

from backends.shell.connection import SiteConnection
from gahp.messages import Challenge, Code
from gahp.server import Failure

PATIENCE = 300
"""Seconds for which a prompt waits for its answer."""


class InteractiveLogin:
    def __init__(self, connection: SiteConnection) -> None:
        self._challenges: asyncio.Queue[Challenge | None] = asyncio.Queue()
        self._answers: asyncio.Queue[list[str]] = asyncio.Queue()
        self._task = asyncio.create_task(connection.log_in(self._ask))
        self._task.add_done_callback(lambda _: self._challenges.put_nowait(None))

    async def step(self, answers: list[str] | None) -> Challenge | None:
        """Pass on the answers to the last challenge. Returns the next, or None when logged in."""
        if answers is not None:
            self._answers.put_nowait(answers)
        if not self._task.done() and (challenge := await self._challenges.get()):
            return challenge
        if self._task.cancelled():
            raise Failure("the login was abandoned or took too long", Code.NEEDS_LOGIN)
        self._task.result()
        return None

    def abandon(self) -> None:
        self._task.cancel()

    async def _ask(self, challenge: Challenge) -> list[str]:
        self._challenges.put_nowait(challenge)
        timer = asyncio.get_running_loop().call_later(PATIENCE, self.abandon)
        try:
            answers = await self._answers.get()
        finally:
            timer.cancel()
        return [*answers, *[""] * len(challenge["prompts"])][: len(challenge["prompts"])]
