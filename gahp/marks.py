"""Marks: how far a queue has come, as recorded outside its database.

Every commit has a serial number, and belongs to the run of one manager, which has a random name. A mark names
a commit, and is written only after that is durable. So a queue that finds a mark which is not in its own
history is an older copy, or one of two copies that have gone different ways.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

_MARK = re.compile(r"([0-9a-f]{12})-([0-9]{1,15})-([0-9]{1,15})")

Runs = Sequence[tuple[str, int]]
"""The name and first serial number of the latest runs, in order."""


class Mark(NamedTuple):
    run: str
    serial: int
    cluster: int
    """The highest cluster id that had been used."""

    @classmethod
    def parse(cls, text: str) -> Mark | None:
        found = _MARK.fullmatch(text.strip())
        return cls(found[1], int(found[2]), int(found[3])) if found else None

    def __str__(self) -> str:
        return f"{self.run}-{self.serial}-{self.cluster}"

    def leads_to(self, head: Mark, runs: Runs) -> bool:
        """Whether it is in the history that ends at `head`. One that is older than all the runs passes."""
        run = next((name for name, first in reversed(runs) if first <= self.serial), self.run)
        return self.serial <= head.serial and run == self.run
