"""Makes and removes sandboxes in a thread, since either takes about as long as starting a short job."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

log = logging.getLogger(__name__)


class SandboxThread:
    """It does its chores in the order given, so none that makes a sandbox follows its removal."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._chores: list[Callable[[], None]] = []

    def do(self, chore: Callable[[], None]) -> None:
        if not self._chores:
            asyncio.get_running_loop().call_soon(self._hand_over)
        self._chores.append(chore)

    def _hand_over(self) -> None:
        chores, self._chores = self._chores, []
        self._thread.submit(_work_through, chores)


def _work_through(chores: list[Callable[[], None]]) -> None:
    for chore in chores:
        try:
            chore()
        except (OSError, RecursionError) as error:  # a job can leave anything in its sandbox
            log.warning("cannot remove a sandbox: %s", error)
