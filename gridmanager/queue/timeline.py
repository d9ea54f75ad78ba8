"""Numbers the queue's commits, so that `gahp.marks` can tell this copy of the queue from any other."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable

from gahp.marks import Mark
from gridmanager.errors import StorageError
from gridmanager.queue.changes import SERIAL, Changes
from gridmanager.queue.store import QueueStore

HALTED = "halted"
"""The setting that says why no manager may use this copy."""
RECOVERED = "recovered"
"""The setting that has the time of the last recovery."""
UNSURVEYED = "unsurveyed/"
"""Begins the name of a setting for each site whose records have not been read since then."""
_RUNS_KEPT = 200


class Timeline:
    def __init__(self, store: QueueStore) -> None:
        self._store = store
        self._run = secrets.token_hex(6)
        self.runs: list[tuple[str, int]] = [(name, first) for name, first in store.setting("runs", ())]
        self.head = Mark(
            self.runs[-1][0] if self.runs else "", store.setting(SERIAL, 0), store.last_cluster()
        )
        """The last commit."""
        self.halted: str | None = None
        self.check: Callable[[], None] = lambda: None
        """Called before each commit. It may `halt`."""
        self.advanced: Callable[[Mark], None] = lambda mark: None
        self.on_halt: Callable[[], None] = lambda: None

    def includes(self, mark: Mark) -> bool:
        return mark.leads_to(self.head, self.runs)

    def write(self, changes: Changes, cluster: int) -> None:
        """Commit the changes as the next step. `cluster` is the highest id that has been used."""
        self.check()
        if self.halted:
            raise StorageError(self.halted)
        runs, changes.serial = self.runs, self.head.serial + 1
        if self.head.run != self._run:
            runs = [*runs[-_RUNS_KEPT:], (self._run, changes.serial)]
            changes.settings |= {"runs": runs, SERIAL: changes.serial}
        self._store.write(changes)
        self.runs, self.head = runs, Mark(self._run, changes.serial, cluster)
        self.advanced(self.head)

    def halt(self, why: str) -> None:
        """Commit nothing more, so that nothing more is acted on, and keep later managers out too."""
        if self.halted is None:
            self.halted = why
            with contextlib.suppress(StorageError):  # the next manager then finds the same evidence
                self._store.write(Changes(settings={HALTED: why}))
            self.on_halt()


def superseded(witness: str) -> str:
    """The reason to halt when a mark that is not in the queue's history is found there."""
    return (
        f"This queue has moved, or is an older copy: {witness} has a record of work that it does not know. "
        "It starts and deletes nothing. Use the newer copy; or, if that is gone, run `grid database recover`"
    )
