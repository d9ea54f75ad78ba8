"""The methods of `Client` for studies, and for the origins of files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gridmanager.client.connection import Connection

if TYPE_CHECKING:
    from gridmanager.client.results import Results


class StudyCalls:
    connection: Connection

    def results(
        self, ids: str | int | Sequence[str | int], file: str | None = None, constraint: str | None = None
    ) -> Results:
        """A study's table. `file` adds the fields of each job's own JSON or CSV output of that name."""
        from gridmanager.client.results import Results

        body = {
            "ids": [ids] if isinstance(ids, str | int) else list(ids),
            "file": file,
            "constraint": constraint,
        }
        return self.connection.persist(lambda: Results(self.connection.lines("results/query", body)))

    def study(self, batch: str | int) -> list[int]:
        """The batches of the study that this one begins or extends."""
        return list(self.connection.safe_call("POST", "studies/query", {"id": batch})["batches"])

    def origin(self, path: str | os.PathLike[str]) -> dict[str, Any] | None:
        """The `job` that wrote a file, with its `site`, `parameters`, `snapshot`, `lock` and `commit`."""
        from gridmanager.client.results import digest_of

        body = {"path": os.path.join(os.getcwd(), path), "digest": digest_of(path)}
        found: dict[str, Any] | None = self.connection.safe_call("POST", "outputs/origin", body)["origin"]
        return found

    def check_out(self, id: str, folder: str | os.PathLike[str]) -> dict[str, Any]:
        """Write a snapshot, or that of a job, in a new folder. Its large files may be `lacking`."""
        body = {"id": id, "folder": os.path.abspath(folder)}
        return dict(self.connection.call("POST", "snapshots/checkout", body))
