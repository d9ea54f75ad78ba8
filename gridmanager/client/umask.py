"""The submitter's umask, which a job carries so that its outputs are no more open than their other files."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

ATTRIBUTE = "GridUmask"
_reading = threading.Lock()


def current() -> int:
    """It can be read only by setting it. A file that another thread makes meanwhile is private."""
    with _reading:
        os.umask(mask := os.umask(0o077))
    return mask


def added(ads: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """A cluster's ads, of which the first has this process's umask unless it gives its own."""
    for number, ad in enumerate(ads):
        yield ad if number or ATTRIBUTE.lower() in map(str.lower, ad) else {**ad, ATTRIBUTE: current()}
