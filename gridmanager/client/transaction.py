"""A submit in steps: take a cluster id, send files, and then queue the jobs or leave no trace."""

from __future__ import annotations

import contextlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypedDict

from gridmanager.attributes import DESCRIPTION
from gridmanager.client import umask
from gridmanager.client.connection import Connection
from gridmanager.client.spool import Spool
from gridmanager.errors import UserError

_LONGEST_RECORD, _LONGEST_REMOTE_RECORD = 12 << 20, 128 << 10
"""They leave room in the longest ad that a manager takes."""


class QueuedCluster(TypedDict):
    cluster: int
    count: int
    warnings: list[str]


class CommitReply(QueuedCluster):
    unmatched: bool
    """The first job matches no site or slot."""


class Transaction(Spool):
    """As a context manager, it is rolled back at the end unless it was committed."""

    def __init__(self, connection: Connection, opened: Mapping[str, Any]) -> None:
        super().__init__(connection, opened["cluster"])
        self.key: str = opened["transaction"]
        self.committed: bool = opened["committed"]
        self.folder: str = opened["folder"]
        """Where the spool is on the manager's host."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.committed:
            with contextlib.suppress(UserError):  # it then times out
                self.roll_back()

    def commit(
        self, ads: Iterable[Mapping[str, Any]], record: Callable[[], str | None] | None = None
    ) -> CommitReply:
        """`ads` has the first job's ad, then each other job's differences from it.

        `record` is called after the last ad, and gives the description that `grid edit` is to build on.
        """
        encode, given = (
            json.JSONEncoder(separators=(",", ":")).encode,
            iter(ads if self._connection.url else umask.added(ads)),
        )
        with tempfile.SpooledTemporaryFile(8 << 20) as rest, tempfile.SpooledTemporaryFile(8 << 20) as file:
            first = list(itertools.islice(given, 1))
            for ad in given:
                rest.write(f"{encode(ad)}\n".encode())
            text = record() if record else None
            fits = text and len(text) <= (_LONGEST_REMOTE_RECORD if self._connection.url else _LONGEST_RECORD)
            for ad in first:
                file.write(f"{encode({**ad, DESCRIPTION: text} if fits else ad)}\n".encode())
            rest.seek(0)
            shutil.copyfileobj(rest, file)
            receipt: CommitReply = self._connection.safe_call("PUT", f"transactions/{self.key}", file=file)
        self.committed = True
        return receipt

    def roll_back(self) -> None:
        self._connection.call("DELETE", f"transactions/{self.key}", start=False)

    def _path(self, part: str = "", /, **query: object) -> str:
        return super()._path(part, transaction=self.key, **query)
