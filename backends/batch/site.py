"""The steps that the exactly-once logic can take at a site. Each is one request.

A step that raises Failure may or may not have happened, and may even happen later.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from backends.dialects.base import Dialect, Entry
from backends.errors import NotSubmitted
from backends.runner.statefile import StateFile
from glidein.plan import Launch


@dataclass(frozen=True)
class FolderScan:
    state_files: Mapping[str, StateFile]
    hints: Mapping[str, str]
    """The state that each wrapper says it has reached. Over NFS, its state file may show that only later."""


@dataclass(frozen=True)
class SubmitReceipt:
    """What the site knows of the submission to which an attempt belongs."""

    name: str
    number: int
    count: int
    output: str | None
    """What the submit command printed; None while it runs, or if it never ran."""
    started: bool

    @property
    def pending(self) -> bool:
        """The submit command is still running, or was killed."""
        return self.started and self.output is None


class BatchSite(Protocol):
    dialect: Dialect

    async def fence(self) -> None:
        """Make sure that no `submit` which was sent earlier, by anyone, can still make a ticket."""

    async def stage(self, launches: Sequence[Launch]) -> Mapping[str, NotSubmitted]:
        """Send the inputs, and return the tags for which that failed. Never raises Failure."""

    def forget(self, tag: str) -> None:
        """Stop staging for this tag."""

    async def submit(self, name: str, launches: Sequence[Launch]) -> str:
        """Make the tickets, run the submit command, and return what it printed. May raise NotSubmitted."""

    async def reword(self, name: str, launch: Launch) -> bool:
        """After a refusal, look for a form in which the request would be taken, and use that from now on."""

    async def survey(self, tags: Collection[str]) -> FolderScan:
        """Empty the inbox, and read the state files of the attempts named there and here."""

    async def rename(self, moves: Sequence[tuple[str, str, str]]) -> Mapping[str, StateFile]:
        """Try each (tag, old name, new name), and read the state file afterwards."""

    async def receipts(self, tags: Collection[str]) -> Mapping[str, SubmitReceipt]: ...

    async def scheduler_logs(self, tags: Mapping[str, str]) -> Mapping[str, str]:
        """`tags` has each attempt's `StateFile.reused`."""

    async def wrapper_logs(self, runs: Mapping[str, int]) -> Mapping[str, str]: ...

    async def query(self, ids: Collection[str]) -> Sequence[Entry]:
        """All the user's jobs in the scheduler."""

    async def cancel(self, ids: Sequence[str]) -> None: ...

    async def discard(self, tags: Collection[str]) -> None:
        """Remove the attempts' folders."""
