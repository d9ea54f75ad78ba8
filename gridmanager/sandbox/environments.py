"""The variables that jobs inherit from their submitter's shell. They may be secret, so no ad holds them.

Each set is a private file in its cluster's folder. That goes as soon as all the cluster's jobs have
succeeded, and otherwise stays a while for `grid retry`.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import classads
from glidein.durable import sync_folders, write_whole
from gridmanager.attributes import ENVIRONMENT_FILE, INHERITED
from gridmanager.errors import StorageError, UserError
from gridmanager.jobs.job import FINISHED, Attributes
from gridmanager.queue.queue import Change, Queue

SWEEP_SECONDS = 3600


class Environments:
    def __init__(self, spool: Path, queue: Queue, keep: Callable[[], float]) -> None:
        self._folder = spool / "environments"
        self._queue = queue
        self._keep = keep
        self._last: tuple[int, str, Path] | None = None
        """The jobs of a cluster mostly share one."""
        queue.listeners.append(self._notice)

    def filed(self, cluster: int, ad: Attributes) -> dict[str, Any]:
        """The ad with the name of a file in place of its inherited variables, if it has any."""
        rest = dict(ad)
        if INHERITED in rest:
            text = classads.from_json(rest.pop(INHERITED) or "")
            if not isinstance(text, str):
                raise UserError(f"the attribute {INHERITED} must be text")
            rest[ENVIRONMENT_FILE] = classads.to_json(str(self._write(cluster, text))) if text else None
        return rest

    def discard(self, cluster: int) -> None:
        self._last = None
        shutil.rmtree(self._folder / str(cluster), ignore_errors=True)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(SWEEP_SECONDS, max(self._keep(), 60)))
            for folder in list(self._folder.glob("[0-9]*")):
                with contextlib.suppress(OSError, ValueError):
                    cluster, old = (
                        int(folder.name),
                        folder.stat().st_mtime < time.time() - max(self._keep(), 60),
                    )
                    if (
                        old
                        and cluster not in self._queue.counters.clusters
                        and not self._queue.expects(cluster)
                    ):
                        self.discard(cluster)

    def _write(self, cluster: int, text: str) -> Path:
        if self._last is None or self._last[:2] != (cluster, text):
            path = self._folder / str(cluster) / secrets.token_hex(6)
            try:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_whole(path, text.encode())
            except OSError as error:
                raise StorageError(f"cannot write in {self._folder}: {error.strerror}") from None
            except UnicodeError:
                raise UserError("an inherited variable is not UTF-8 text") from None
            sync_folders(path.parents[:3])
            self._last = cluster, text, path
        return self._last[2]

    def _notice(self, changes: list[Change]) -> None:
        ended = {
            job.id.cluster
            for _, job, _ in changes
            if job.state in FINISHED
            and (ENVIRONMENT_FILE in job.cluster.attributes or ENVIRONMENT_FILE in job.own)
        }
        if ended := ended - self._queue.counters.clusters.keys():
            for tally in self._queue.store.tallies(ended):
                if tally.completed == tally.size:
                    self.discard(tally.cluster)
                else:
                    with contextlib.suppress(OSError):
                        os.utime(self._folder / str(tally.cluster))
