"""Limits one remote user's requests, and the CPU time that they take."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from gridmanager.errors import UserError

BURST_SECONDS = 2
MOST_AT_ONCE = 64
CPU_SHARE = 0.25
"""The largest share of the manager's time that one user's constraints can have."""


class TooMany(UserError):
    """The request was not looked at, and can be repeated shortly."""


class RateLimit:
    """A token bucket, kept as the time at which it will be full again."""

    def __init__(self) -> None:
        self._full_at = 0.0
        self._under_way = 0

    @contextlib.contextmanager
    def request(self, rate: int) -> Iterator[None]:
        if self._full_at > time.monotonic() + BURST_SECONDS or self._under_way >= MOST_AT_ONCE:
            raise TooMany(f"too many requests: the limits are {rate:,} a second and {MOST_AT_ONCE} at once")
        self._spend(1 / rate)
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1

    @contextlib.contextmanager
    def charging(self) -> Iterator[None]:
        """Charge the CPU time of a block, which must not await."""
        start = time.thread_time()
        try:
            yield
        finally:
            self.charge(time.thread_time() - start)

    def charge(self, cpu_seconds: float) -> None:
        self._spend(cpu_seconds / CPU_SHARE)

    def _spend(self, seconds: float) -> None:
        self._full_at = max(self._full_at, time.monotonic()) + seconds
