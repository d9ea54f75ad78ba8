"""The other name under which an output is kept when its own is taken, or refused by the disk."""

from __future__ import annotations

import errno
import itertools
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

BAD_NAME = (errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL)
"""The ways in which a file system refuses a name."""

_LONGEST_NAME = 255
_EXTENSION = re.compile(r"(?<=[^.])(\.tar)?\.[A-Za-z0-9]{1,12}\Z")


def other_name(name: str, label: str, number: int = 1, is_folder: bool = False) -> str:
    """`result.txt` becomes `result.LABEL.txt`, and then `result.LABEL-2.txt`."""
    stem, extension = (name, "") if is_folder else _split(name)
    return f"{stem}.{label}{f'-{number}' * (number > 1)}{extension}"


def other_paths(path: Path, label: str) -> Iterator[Path]:
    """The path itself, and then its other names without end."""
    yield path
    name = path.name if len(os.fsencode(path.name + label)) < _LONGEST_NAME - 10 else portable(path.name)
    for number in itertools.count(1):
        yield path.with_name(other_name(name, label, number))


def portable(name: str) -> str:
    """A short name that any file system takes. It differs wherever the names do, even if they are paths."""
    stem, extension = _split(name)
    letters = re.sub(r"[^\w-]", "_", stem[:40], flags=re.ASCII)
    return f"{letters}~{zlib.crc32(os.fsencode(name)):08x}{extension}"


def _split(name: str) -> tuple[str, str]:
    found = _EXTENSION.search(name)
    if found is None or found[0][1:].isdecimal():  # as in `out.17`
        return name, ""
    return name[: found.start()], found[0]
