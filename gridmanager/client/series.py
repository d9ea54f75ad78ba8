"""A series: one ad that stands for many jobs of a submit, which differ only by their number in some text."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

Ad = TypeVar("Ad", bound=Mapping[str, Any])

SIZE = "*"
"""The key that has how many jobs it stands for. No attribute can have this name."""
NUMBER = "Proc7q2k9w4z8x"
"""It stands for each job's ProcId. Like digits, it needs no quoting anywhere."""
LONGEST = 10_000
"""The manager stores a series in one step, while other work waits."""
ATTRIBUTES = frozenset({"Arguments", "Environment", "Out", "Err", "TransferOutput", "TransferOutputRemaps"})
"""Only these may have the number. What a job is given, and may do, does not depend on it there."""


def size_of(ad: Mapping[str, Any]) -> int:
    return int(ad.get(SIZE, 1))


def is_sound(ad: Mapping[str, Any]) -> bool:
    """Whether what is true of one of its jobs is true of all. A colon may make a path a URL or a site's."""
    numbered = {name: value for name, value in ad.items() if NUMBER in f"{name} {value}"}
    paths = (value for name, value in numbered.items() if name not in ("Arguments", "Environment"))
    return numbered.keys() <= ATTRIBUTES and not any(":" in str(path) for path in paths)


def jobs_of(ad: Ad, first: int) -> Iterator[Ad]:
    """The jobs of a series that begins with that ProcId, or else the ad itself."""
    if SIZE not in ad:
        yield ad
        return
    text = json.dumps({name: value for name, value in ad.items() if name != SIZE})
    for proc in range(first, first + ad[SIZE]):
        yield json.loads(text.replace(NUMBER, str(proc)))


def expanded(ads: Iterable[Ad]) -> Iterator[Ad]:
    """A cluster's ads, with one for each job."""
    proc = 0
    for ad in ads:
        yield from jobs_of(ad, proc)
        proc += size_of(ad)
