"""Makes and removes sandboxes in a thread, since either takes about as long as starting a short job."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from glidein.spares import SpareFolders

log = logging.getLogger(__name__)

Chore = Callable[[SpareFolders], None]
_SPARE_SECONDS = 2
"""Spare folders are removed once there has been no chore for this long."""


class SandboxThread:
    """It does its chores in the order given, so none that makes a sandbox follows its removal."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._chores: list[Chore] = []
        self._spares = SpareFolders()
        self._clearing: asyncio.TimerHandle | None = None

    def do(self, chore: Chore) -> None:
        if not self._chores:
            asyncio.get_running_loop().call_soon(self._hand_over)
        self._chores.append(chore)

    def _hand_over(self) -> None:
        chores, self._chores = self._chores, []
        self._thread.submit(_work_through, chores, self._spares)
        if self._clearing:
            self._clearing.cancel()
        loop = asyncio.get_running_loop()
        self._clearing = loop.call_later(_SPARE_SECONDS, self._thread.submit, self._spares.clear)


def _work_through(chores: list[Chore], spares: SpareFolders) -> None:
    for chore in chores:
        try:
            chore(spares)
        except (OSError, RecursionError) as error:  # a job can leave anything in its sandbox
            log.warning("cannot remove a sandbox: %s", error)
