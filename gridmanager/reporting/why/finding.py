"""One thing that `grid why` has to say."""

from __future__ import annotations

import shlex
from typing import NamedTuple


class Finding(NamedTuple):
    text: str
    command: str = ""
    """For a shell. Of an explanation's commands, the first is the one to give."""


def grid(*words: object) -> str:
    """Users paste it, and so it is never taken from a reason, which may have a site's words in it."""
    return shlex.join(["grid", *map(str, words)])
