"""Snapshots: the program and inputs of some jobs as they were at one moment, kept in the store."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Set
from typing import Protocol

from gahp.store import Store, StoreWriter
from gahp.trees import Member, Tree, id_of
from gridmanager.config.store import StoreConfig
from gridmanager.errors import StorageError, UserError, listed
from gridmanager.jobs import launch, software
from gridmanager.jobs.job import SNAPSHOT, SNAPSHOT_TIME, SNAPSHOTS, Attributes, Job
from gridmanager.queue.queue import Queue
from gridmanager.sandbox import commits
from gridmanager.sandbox.store import StoreCollector
from gridmanager.sandbox.whereabouts import Whereabouts, with_intermediates

ID_DIGITS = 14

_SOURCES = frozenset(
    {
        "cmd",
        "iwd",
        "projectdir",
        "softwarefile",
        "containerimage",
        "transfercontainer",
        "in",
        "transferinput",
        "transferexecutable",
        "transferin",
        "shouldtransferfiles",
        "jobuniverse",
    }
)

Pages = AsyncIterator[Iterable[Job]]
Recorder = Callable[[StoreWriter, str], Tree]
"""Gives the tree that stands for a source, having added its files to the store. May raise OSError."""


class Locker(Protocol):
    """Makes the locks of software files, which snapshots hold beside the jobs' inputs."""

    def use_variables(self, file: str, variables: Mapping[str, str]) -> None: ...

    def lock(self, file: str) -> Tree:
        """It blocks. Raises UserError, or OSError if the file cannot be read."""

    def sources(self, lock: Tree) -> Iterable[str]:
        """The user's own packages, which the snapshot must hold too."""


def names_sources(attributes: Iterable[str]) -> bool:
    """Whether any of these attributes decides which files a job sends."""
    return not _SOURCES.isdisjoint(map(str.lower, attributes))


def sources_of(job: Job) -> list[str]:
    """The files and folders of this computer that a job sends, and the lock of its software."""
    try:
        return [*(item["source"] for item in launch.inputs_of(job)), *software.lock_sources(job)]
    except ValueError:  # which its launch reports
        return []


class Snapshots:
    def __init__(self, store: Store, queue: Queue, config: Callable[[], StoreConfig]) -> None:
        self.collector = StoreCollector(store, queue, config)
        self.surveys: dict[str, Callable[[Job], Awaitable[Iterable[str]]]] = {}
        """For an inner place whose jobs stand for others, as a DAG's does: the sources of all of those."""
        self.locker: Locker | None = None
        self.store = store
        self._queue = queue
        self._config = config

    async def take(
        self,
        sources: Collection[str],
        over: str = "",
        recorder: Recorder | None = None,
        warnings: list[str] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> Attributes:
        """Record the sources, and return the attributes of a job that is to run with them.

        The rest of the snapshot `over` is carried on, so the id is the same if nothing has changed. A source
        that cannot be read is left out, and so is looked for again when its job is sent. The collector must
        be paused until the jobs are committed. `variables` are the submitter's, for locking software.
        """
        for source in sources if variables is not None else ():
            if self.locker and source.startswith(software.LOCK):
                self.locker.use_variables(source.removeprefix(software.LOCK), variables or {})
        attributes: dict[str, object] = {SNAPSHOT_TIME: self._queue.clock()}
        if sources:
            try:
                taken, pinned = await asyncio.to_thread(self._take, sources, over, recorder)
                attributes |= taken
            except OSError as error:
                raise StorageError(
                    f"cannot keep a snapshot in {self.store.folder}: {error.strerror}; make room there"
                ) from None
            if pinned and warnings is not None:
                warnings.append(
                    f"too large to copy, so leave as it is until the jobs have been sent: {listed(pinned, 3)}"
                )
        return attributes

    async def extend(self, id: str, sources: Set[str]) -> Attributes:
        """As `take`, but what this snapshot has stays as it is, if it is still kept."""
        with contextlib.suppress(UserError):
            sources -= self._kept(id).keys()
        return {SNAPSHOT: id, **await self.take(sources, id)}

    def add(self, writer: StoreWriter, sources: Collection[str], over: str, recorder: Recorder) -> Attributes:
        """What `take` does in a thread, for one of several snapshots that share a writer."""
        trees, whereabouts = dict[str, str](), Whereabouts(self.store)
        with contextlib.suppress(OSError):
            trees |= self.store.root(f"{SNAPSHOTS}/{over}") if over else {}
        for source in (waiting := sorted(sources)):
            try:
                trees[source] = writer.put_tree(tree := recorder(writer, source))
                whereabouts.add(tree)
                if self.locker and source.startswith(software.LOCK):
                    waiting += (more for more in self.locker.sources(tree) if more not in sources)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT) or self._is_ours(error):
                    raise
                trees.pop(source, None)
        id = id_of(json.dumps(trees, sort_keys=True).encode())[:ID_DIGITS]
        writer.keep(f"{SNAPSHOTS}/{id}", trees)
        return {SNAPSHOT: id, **whereabouts.attributes()}

    def record(self, writer: StoreWriter, source: str, members: Iterable[Member] | None = None) -> Tree:
        """The usual Recorder. It can take only some members, and leaves half of the disk's free room."""
        if self.locker and source.startswith(software.LOCK):
            return self.locker.lock(source.removeprefix(software.LOCK))
        config, room = self._config(), shutil.disk_usage(self.store.folder.parent).free
        return writer.record(
            source, config.pin_above, min(config.max_copy, (room + writer.copied) // 2), members
        )

    @contextlib.asynccontextmanager
    async def renewing(
        self,
        pages: Pages,
        edits: Callable[[Job], Attributes] = lambda job: {},
        only_new: bool = False,
        running_again: bool = False,
    ) -> AsyncIterator[Callable[[Job], Attributes]]:
        """Take new snapshots for these jobs, as they will be after the edits. The block gets the attributes
        for each job, and commits them. With `only_new`, what a job's snapshot already has stays as it is.

        Only jobs that are `running_again` get a new time, and so may replace what they made before.
        """
        sources: defaultdict[str, set[str]] = defaultdict(set)
        firsts: dict[str, Job] = {}
        with self.collector.paused():
            async for page in pages:
                for job in page:
                    firsts.setdefault(job.text(SNAPSHOT), job)
                    survey = self.surveys.get(job.text("GridSite"))
                    own = await survey(job) if survey else sources_of(job.overlaid(edits(job)))
                    sources[job.text(SNAPSHOT)].update(own)
            taken = {}
            for id, all_theirs in sources.items():
                kept = await asyncio.to_thread(self._kept, id) if only_new else {}
                taken[id] = dict(await self.take(all_theirs - kept.keys(), id))
                if not only_new:
                    taken[id] |= await commits.attributes_of(firsts[id])
                if not running_again:
                    del taken[id][SNAPSHOT_TIME]
            yield lambda job: taken.get(job.text(SNAPSHOT), {})

    @contextlib.asynccontextmanager
    async def releasing(self, pages: Pages) -> AsyncIterator[Callable[[Job], Attributes]]:
        """As `renewing`, for those of some held jobs whose files are at fault."""
        at_fault = ([job for job in page if job.flag("HeldForFiles")] async for page in pages)
        async with self.renewing(at_fault) as snapshot:
            yield lambda job: snapshot(job) if job.flag("HeldForFiles") else {}

    def trees(self, id: str) -> Mapping[str, str]:
        """The ids of a snapshot's trees, by source. Raises UserError."""
        try:
            return self.store.root(f"{SNAPSHOTS}/{id}") if id else {}
        except OSError:
            raise UserError(
                f"the snapshot {id} is no longer kept; `grid retry` runs a job with its files as they are now"
            ) from None

    def _kept(self, id: str) -> Mapping[str, str]:
        """A snapshot that jobs are to go on using. Its time is renewed, which keeps it from collection."""
        self.store.renew(f"{SNAPSHOTS}/{id}")
        return self.trees(id)

    def _take(
        self, sources: Collection[str], over: str, recorder: Recorder | None
    ) -> tuple[Attributes, list[str]]:
        """Also returns the files that are pinned."""

        def anew(writer: StoreWriter, source: str) -> Tree:
            old: Tree = ()
            with contextlib.suppress(OSError, KeyError):
                old = self.store.tree(self.store.root(f"{SNAPSHOTS}/{over}")[source]) if over else ()
            return with_intermediates(old, lambda: self.record(writer, source))

        with self.store.writing() as writer:
            return self.add(writer, sources, over, recorder or anew), writer.pinned

    def _is_ours(self, error: OSError) -> bool:
        return str(error.filename).startswith(f"{self.store.folder}/")
