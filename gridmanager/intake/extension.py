"""What a batch that extends a study must pass: that no other has come first, and that its code is meant."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from gahp.store import StoreWriter
from gahp.trees import Tree
from gridmanager.attributes import STUDY, STUDY_FILES, STUDY_SIZE
from gridmanager.errors import CodeChanged, UserError, listed
from gridmanager.jobs.job import Attributes, Job, JobId
from gridmanager.jobs.study import COMMIT, study_of
from gridmanager.queue import studies
from gridmanager.queue.changes import Write
from gridmanager.queue.queue import Queue
from gridmanager.sandbox.snapshots import Recorder, Snapshots
from gridmanager.sandbox.versions import Code, Versions, versions_in


class Extension:
    """One such batch on its way in, which its first job stands for."""

    def __init__(self, first: Job, versions: Versions, snapshots: Snapshots) -> None:
        self._first = first
        self._versions = versions
        self._snapshots = snapshots
        self._files = first.text(STUDY_FILES)

    def recorder(self) -> Recorder | None:
        """With the same files, the study's latest code takes the place of what has changed."""

        def restoring(writer: StoreWriter, source: str) -> Tree:
            return self._versions.current.restored(
                source, self._snapshots.record(writer, source), self._first
            )

        return restoring if self._files == "same" else None

    async def check(self, job: Job) -> Attributes:
        """`job` is the first, with its snapshot. Returns changes to its ad, or raises CodeChanged."""
        if self._files == "new":
            return {}
        code, study = Code(self._snapshots.store, job), study_of(job.cluster)
        if changes := await asyncio.to_thread(self._versions.current.changes_in, code):
            said = f"the study of batch {study} last ran other code; changed: {listed(changes.names, 8)}"
            if changes.commands or changes.is_unknown:
                raise UserError(f"{said}. To run the new points with it all the same, add --new-files")
            raise CodeChanged(
                f"{said}. Add --same-files to run the new points with the study's code, "
                "or --new-files to run them with the code as it is now"
            )
        return {COMMIT: self._versions.current.commit} if self._files == "same" else {}

    def write(self, cluster: int) -> Write:
        return studies.ADD_EXTENSION, {"cluster": cluster, "study": study_of(self._first.cluster)}


class Extensions:
    def __init__(self, queue: Queue, snapshots: Snapshots) -> None:
        self._queue = queue
        self._snapshots = snapshots
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def admitting(self, first: Job) -> AsyncIterator[Extension | None]:
        """The block queues the batch, and gets None if that extends nothing. Raises UserError."""
        if (id := first.cluster.folded.get(STUDY.lower())) is None:
            yield None
            return
        async with self._turn:
            batches = self._batches(id, first)
            if sum(batches.values()) != first.number(STUDY_SIZE):
                raise UserError(f"the study of batch {id} has changed meanwhile; run the command again")
            versions = await versions_in(self._queue, self._snapshots.store, batches)
            yield Extension(first, versions, self._snapshots)

    def _batches(self, id: object, first: Job) -> dict[int, int]:
        """The size of each of the study's. To a remote user, another's does not exist."""
        store = self._queue.store
        self._queue.commit()
        with contextlib.suppress(LookupError):
            if type(id) is int and id > 0 and STUDY in first.cluster.attributes:
                sizes = {tally.cluster: tally.size for tally in studies.batches_of(store, id)}
                job = self._queue.get(JobId(max(sizes, default=0), 0))
                if job and (study_of(job.cluster), job.cluster.remote_user) == (
                    id,
                    first.cluster.remote_user,
                ):
                    return sizes
        raise UserError(f"there is no study of yours that batch {id} begins")
