"""What is known of one credential file: when it is due for work, and what its user is told. No I/O."""

from __future__ import annotations

import math
from typing import Any

import classads
from glidein.backoff import backoff
from gridmanager.delegation.reading import DelegatedCopy, Reading
from gridmanager.errors import timestamp
from gridmanager.jobs.credentials import JobCredential

OPAQUE_SECONDS = 600
"""How often a token is renewed that does not tell when it expires."""
LEAST_PAUSE, MOST_PAUSE = 5, 600
"""Between renewals that gain nothing."""
REREAD_SECONDS = 30
"""For a file that gave no copy. Time alone mends one that is not valid yet."""

_VOMS = ("x509UserProxyVOName", "x509UserProxyFirstFQAN", "x509UserProxyFQAN")
_NOT_ALWAYS_THERE = dict.fromkeys(("x509UserProxyEmail", *_VOMS))


class WatchedCredential:
    def __init__(self, use: JobCredential, reading: Reading, now: float) -> None:
        self.use = use
        self.copy: DelegatedCopy | None = None
        """It outlasts a file that has gone or is half written."""
        self.attributes: dict[str, Any] = {}
        """For its jobs' ads, in JSON form."""
        self.renewing_since: float | None = None
        self.failure = ""
        """Why its last renewal failed."""
        self._tries = 0
        self._next_try = 0.0
        self.reading = reading
        self.take(reading, now)

    def take(self, reading: Reading, now: float) -> None:
        if (reading.expires, reading.renewable) != (self.reading.expires, self.reading.renewable):
            self.failure, self._tries = "", 0
            self._next_try = now + min(((reading.expires or 0) - now) / 4, MOST_PAUSE)
        self.reading, self._read_at = reading, now
        self.copy = reading.copy or self.copy
        if reading.attributes:
            values = {name: classads.to_json(value) for name, value in reading.attributes.items()}
            self.attributes = _NOT_ALWAYS_THERE | values

    def is_outdated(self, version: object, now: float) -> bool:
        """A delegated proxy is made anew early, so that most of it is left whenever the manager goes away."""
        copy = self.reading.copy
        if version != self.reading.version:
            return True
        if self.reading.lapses and self.reading.renewable and now >= (self.reading.expires or 0):
            return True  # it can no longer be renewed, and needs other advice
        if copy is None:
            return now > self._read_at + REREAD_SECONDS
        return copy.expires < (self.reading.expires or 0) and now > copy.made + (copy.expires - copy.made) / 4

    def is_due(self, now: float) -> bool:
        """Whether to renew it now."""
        issued, expires = self.reading.issued, self.reading.expires or 0
        due = issued + OPAQUE_SECONDS if expires == math.inf else (issued + expires) / 2
        return self.renewing_since is None and now >= max(due, self._next_try)

    def tried(self, failure: str, now: float) -> None:
        """Back off, until a reading shows that the renewal gained time. Several tries fit before the end."""
        left = (self.reading.expires or 0) - now
        most = min(MOST_PAUSE, left / 4) if left > 0 else MOST_PAUSE
        self._next_try = now + max(backoff(self._tries, LEAST_PAUSE, most), LEAST_PAUSE)
        self.failure, self._tries, self.renewing_since = failure, self._tries + 1, None

    def trouble(self, now: float) -> str:
        """Why no job may start with it."""
        expires = self.reading.expires
        if expires is not None and now >= expires:
            return f"{self._title} expired at {timestamp(expires)}"
        if self.copy is None or now >= self.copy.expires:
            return self.reading.problem or f"the last copy of {self._title} has expired"
        return ""

    def warning(self, now: float, within: float) -> str:
        """What its user should know, if it will end within that time. The words do not change with time."""
        expires = self.reading.expires or 0
        failed = f"; renewing it failed: {self.failure}" if self.failure else ""
        if trouble := self.trouble(now):
            return f"{trouble}, so jobs that have not started are held{failed}. {self.mend}"
        if self.reading.problem:
            return f"{self.reading.problem}; jobs have its last copy while that lasts{failed}. {self.mend}"
        if expires == math.inf:
            return f"{self._title} may expire{failed}" if failed else ""
        # A working renewal never lets it get this close to its end.
        stalled = self._tries > 1 and expires - now < (expires - self.reading.issued) / 4
        if failed or (now + within > expires and (stalled or not self.reading.renewable)):
            why = failed or ("" if self.reading.renewable else ", and is not renewed automatically")
            return f"{self._title} expires at {timestamp(expires)}{why}. {self.mend}"
        return ""

    @property
    def mend(self) -> str:
        return self.reading.mend(self.failure)

    @property
    def _title(self) -> str:
        return f"the {self.use.kind} in {self.use.path}"
