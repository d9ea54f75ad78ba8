"""The credentials that one batch site should have: those of its attempts that have not ended."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from gridmanager.delegation.monitor import CredentialMonitor
from gridmanager.jobs.credentials import JobCredential
from gridmanager.jobs.job import Job


class SiteCopies:
    def __init__(
        self, credential_monitor: CredentialMonitor, send: Callable[[dict[str, str | None]], object]
    ) -> None:
        self._credential_monitor = credential_monitor
        self._send = send
        self._uses: dict[str, list[JobCredential]] = {}
        self._counts: Counter[JobCredential] = Counter()
        self._changed = False

    def add(self, tag: str, job: Job) -> dict[str, str]:
        """Returns the name of each of its copies, by the variable that is to name it."""
        if not (uses := self._credential_monitor.of_attempt(job)):
            return {}
        self._uses[tag] = uses
        self._changed |= any(use not in self._counts for use in uses)
        self._counts.update(uses)
        return {use.variable: use.name for use in uses}

    def drop(self, tag: str) -> None:
        for use in self._uses.pop(tag, ()):
            self._counts[use] -= 1
            if not self._counts[use]:
                del self._counts[use]
                self._changed = True

    def renewed(self, use: JobCredential) -> None:
        self._changed |= use in self._counts
        self.flush()

    def flush(self) -> None:
        if self._changed:
            self._changed = False
            self._send({use.name: self._credential_monitor.content(use) for use in self._counts})
