"""The clock that gives files their times, which may be a file server's."""

from __future__ import annotations

import os
import tempfile
import time
from typing import NamedTuple

_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.011, 2.0


class FileClock(NamedTuple):
    ahead: float
    """Seconds by which it is ahead of this computer's."""
    tick: float
    """By how much a file's time may lag behind it."""

    @classmethod
    def of(cls, folder: str | os.PathLike[str]) -> FileClock:
        """Read it by making a file. A folder that cannot be written is taken to have this computer's."""
        before = time.time()
        try:
            with tempfile.TemporaryFile(dir=folder, prefix=".grid-") as file:
                theirs = os.fstat(file.fileno()).st_ctime
        except OSError:
            return cls(0, _TICK_SECONDS)
        after, tick = time.time(), _TICK_SECONDS if theirs % 1 else _COARSE_TICK_SECONDS
        return (
            cls(0, tick) if before - tick <= theirs <= after else cls(theirs - after, tick + after - before)
        )
