"""How far a copy has got, and what a later copy needs to resume it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gridmanager.jobs.locations import Checksum, Location


class Unfinished(NamedTuple):
    """What a later copy needs to go on with a draft, or to remove it."""

    key: str
    handle: str
    name: str
    """Below the destination; empty for the destination itself."""
    size: int = 0
    checksum: str = ""
    """Of the first `size` bytes that it was given."""


@dataclass
class CopyProgress:
    bytes: int = 0
    total: int | None = None
    files: int = 0
    resumed: int = 0
    """Bytes that a cut did not make it move again."""
    failures: int = 0
    trouble: str = ""
    """Why it pauses just now."""
    source: Location | None = None
    checksum: Checksum | None = None
    """Of a single file, once it is in place."""
    unfinished: Unfinished | None = None
    renamed: dict[Location, Location] = field(default_factory=dict)
    """Where each file is that took its other name, by the place that it wanted."""
