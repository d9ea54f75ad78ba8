"""Files that a job's undeclared outputs must not replace, beyond the job's own: those of its workflow.

They may be many and serve many jobs, so the ad only names a list of them.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

ATTRIBUTE = "ProtectedFileList"
NAME = "protected-files"

_RESCUE = re.compile(r"\.rescue[0-9]{3}$", re.IGNORECASE)


def add(listing: Path, paths: Iterable[str]) -> None:
    """List those of the paths that are files. For a link, both it and what it leads to count."""
    real = functools.cache(os.path.realpath)
    found: set[str] = set()
    for path in filter(os.path.isfile, paths):
        folder, name = os.path.split(path)
        found.add(os.path.join(real(folder), name))
        if os.path.islink(path):
            found.add(real(path))
    with listing.open("a") as file:
        file.write(f"\n{json.dumps(sorted(found))}\n")
        file.flush()
        os.fsync(file.fileno())


def covers(listing: str, destination: Path) -> bool:
    """A DAG's rescue files count before they exist, because one would make the next run skip nodes."""
    if os.path.basename(listing) != NAME or not os.path.isfile(listing):
        return False
    status, path = os.stat(listing), _RESCUE.sub("", str(destination))
    alike = _read(listing, status.st_size, status.st_mtime_ns).get(path.casefold(), ())
    # Where letter case is ignored, another spelling is the same file.
    return any(other == path or _is_same(other, path) for other in alike)


def _is_same(one: str, other: str) -> bool:
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)


@functools.lru_cache(maxsize=16)
def _read(listing: str, *version: int) -> dict[str, list[str]]:
    paths = defaultdict(list)
    with open(listing) as file:
        for line in file:
            for path in json.loads(line) if line.endswith('"]\n') else ():  # the last may be unfinished
                paths[path.casefold()].append(path)
    return paths
