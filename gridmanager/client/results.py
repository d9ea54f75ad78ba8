"""A study's table, as `Client.results` gives it, and what the manager knows a result file by."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from gridmanager import parameters
from gridmanager.client.connection import NotRunning

HASHED = 1 << 20
"""A larger output is known only by its size, its two ends and its time."""


def digest_of(path: str | os.PathLike[str]) -> str:
    """Empty unless it is a small file that can be read."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= HASHED):
        return ""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:40]


class Results:
    """Its rows are dictionaries with the same keys, as `pandas.DataFrame` takes them. They wait on disk."""

    def __init__(self, lines: Iterable[bytes]) -> None:
        self._file = tempfile.SpooledTemporaryFile(4 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._length, last = -1, b"{}"
        for last in lines:
            self._file.write(last + b"\n")
            self._length += 1
        if "columns" not in (summary := json.loads(last)):
            raise NotRunning("the manager was stopped before the table was whole; try again")
        self._columns: list[dict[str, Any]] = summary["columns"]
        self.columns: list[str] = [column["name"] for column in self._columns]
        self.notes: list[str] = summary["notes"]
        """What its reader should know, such as that rows come from different code."""
        self.files: list[str] = summary["files"]
        """If it has no fields of results: some outputs that could give them."""

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """A parameter is a number if all of its column are. A cell with no value is None."""
        numeric = [c["name"] for c in self._columns if c["group"] == "parameters" and c["numeric"]]
        for cells in self.as_typed():
            row = dict(zip(self.columns, cells, strict=True))
            yield row | {name: parameters.number(row[name] or "") for name in numeric}

    def as_typed(self) -> Iterator[list[Any]]:
        """The cells of each row, with the parameters as text."""
        places, offset = [(column["group"], column["field"]) for column in self._columns], 0
        for _ in range(self._length):
            self._file.seek(offset)  # another iterator may be under way
            offset += len(line := self._file.readline())
            row = json.loads(line)
            yield [row[group].get(field) for group, field in places]
