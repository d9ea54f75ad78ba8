"""One thing that `grid why` has to say."""

from __future__ import annotations

import shlex
from typing import NamedTuple


class Finding(NamedTuple):
    text: str
    command: str = ""
    """A command that would help. Of several findings, the first one's is shown."""


def grid(*words: object) -> str:
    """A quoted `grid` command line. Users paste it, so never build one from text that a site sent."""
    return shlex.join(["grid", *map(str, words)])
