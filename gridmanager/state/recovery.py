"""Makes a damaged, older or copied queue fit for use again, with no manager running.

The queue cannot know what its jobs have done since it was written. So each one is held, or is in doubt until
its attempt shows itself (see `jobs/doubt.py`). The next manager picks up the attempts that the sites have.
"""

from __future__ import annotations

import contextlib
import itertools
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from glidein.durable import replacing, sync, sync_folders
from gridmanager.errors import Damaged, UserError
from gridmanager.home import Home
from gridmanager.jobs.events import Doubt
from gridmanager.jobs.job import LIVE, JobId
from gridmanager.queue.changes import SERIAL
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from gridmanager.queue.store import LAST, QueueStore
from gridmanager.queue.timeline import HALTED, RECOVERED, UNSURVEYED
from gridmanager.state.checks import objection, open_whole
from gridmanager.state.paths import PathMap
from gridmanager.state.relocation import relocate
from gridmanager.state.witnesses import IDENTITY, MarkFile, has_held_a_queue, identify

if TYPE_CHECKING:
    from gridmanager.queue.postgresql import PostgresSession


class Recovery(NamedTuple):
    source: str
    kept: Path | None
    """Where the file that was replaced is now."""
    lost: range
    """The cluster ids that were used after the source was written."""


async def recover(
    home: Home, place: Path | PostgresSession, sites: Iterable[str], given: Path | None, paths: list[str]
) -> Recovery:
    """Start from the copy that is `given`, or else from the newer of the queue and its backup."""
    if not given and not has_held_a_queue(home) and place == home.database and not home.database.exists():
        raise UserError(f"there is no queue in {home.state}")
    with contextlib.ExitStack() as stack:
        database, damage, source, kept = None, "", str(place), None
        try:
            stack.callback((database := open_whole(home, place)).close)
        except Damaged as error:
            damage = str(error)
        if database and not given and not objection(home, QueueStore(database)):
            raise UserError("the queue is whole and up to date, so there is nothing to recover")
        if isinstance(place, Path) and (file := given or _newer_backup(home, database)):
            stack.close()
            source, kept = str(file), _replace(home, file)
            stack.callback((database := Database(place, spool=home.spool, expected=True)).close)
        if database is None:
            mend = "name a copy of it with --from" if isinstance(place, Path) else "restore it first"
            raise UserError(f"{damage}, and there is no usable backup; {mend}")
        return Recovery(source, kept, await _doubt_all(home, database, sites, paths))


def _newer_backup(home: Home, database: Database | None) -> Path | None:
    try:
        with contextlib.closing(Database(home.backup, spool=home.spool, expected=True)) as backup:
            serial = QueueStore(backup).setting(SERIAL, 0)
    except Damaged:
        return None
    return home.backup if database is None or serial > QueueStore(database).setting(SERIAL, 0) else None


def _replace(home: Home, source: Path) -> Path | None:
    """Put a copy of the source in the database's place. Returns the new name of what was there."""
    path = home.database
    names = (path.with_name(f"{path.name}.damaged{n or ''}") for n in itertools.count())
    kept = next(name for name in names if not name.exists() and not Path(f"{name}-wal").exists())
    with replacing(path) as draft:
        shutil.copyfile(source, draft)
        try:
            Database(draft, spool=home.spool, expected=True).close()
        except Damaged as error:
            raise UserError(str(error).replace(str(draft), str(source))) from None
        sync(draft)
        for suffix in ("-wal", ""):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{kept}{suffix}")
    sync_folders([home.state])
    return kept if kept.exists() else None


async def _doubt_all(home: Home, database: Database, sites: Iterable[str], paths: list[str]) -> range:
    """Returns the cluster ids that are skipped. Until its last commit, no manager starts."""
    queue = Queue(database)
    queue.remember(HALTED, "the recovery of this queue was interrupted; run `grid database recover` again")
    queue.commit()
    if moved := PathMap.since(queue.recall(IDENTITY), home, paths):
        relocate(home, database, moved)
        queue = Queue(database)
    last = JobId(-LAST, -1)
    while page := queue.store.page(False, last, 2000, states=LIVE):
        for job in page:
            queue.apply(job, Doubt())
        last = page[-1].id
        queue.commit()
    files, known = (MarkFile.inside(home), MarkFile.outside(queue.id)), queue.store.last_cluster()
    used = max([known, *(mark.cluster for file in files if (mark := file.read()))])
    queue.skip_to(used)
    for name in {*sites, *queue.store.settings("site:")}:
        queue.remember(UNSURVEYED + name, True)
    queue.remember(RECOVERED, time.time())
    queue.remember(IDENTITY, identify(home))
    queue.remember(HALTED, None)
    queue.commit()
    for file in files:
        with contextlib.closing(file):
            file.write(queue.timeline.head)
            with contextlib.suppress(OSError):
                sync(file.path)  # for the mark that it replaces would stop the next manager
    return range(known + 1, used + 1)
