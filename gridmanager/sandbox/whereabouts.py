"""Which sites already have the files of a snapshot, as attributes for its jobs."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from classads import to_json
from gahp import origins
from gahp.inputs import LARGE
from gahp.store import Store
from gahp.trees import Tree, whole
from gridmanager.jobs import intermediates
from gridmanager.jobs.intermediates import Intermediate
from gridmanager.jobs.job import Attributes, Job
from gridmanager.sandbox.delivery import Output

DATA_SITE = "GridDataSite"
"""The site that has the most bytes of the job's inputs."""
MUCH_DATA = "GridMuchData"
"""True if those are at least MUCH bytes."""
MUCH = 16 << 20


class Whereabouts:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._bytes = Counter[str]()
        self._has_kept = False

    def add(self, tree: Tree) -> None:
        for member in tree:
            if member.is_kept:
                self._has_kept = True
                self._bytes[Intermediate.parse(member.content).site] += member.size or 0
            elif (member.size or 0) > LARGE and (origin := origins.find(self._store, member.content)):
                self._bytes[origin.site] += member.size or 0

    def attributes(self) -> Attributes:
        found: dict[str, object] = {intermediates.READS: True} if self._has_kept else {}
        for site, size in self._bytes.most_common(1):
            if self._has_kept or size >= MUCH:
                found |= {DATA_SITE: to_json(site), MUCH_DATA: size >= MUCH}
        return found


def note_origins(job: Job, store: Store, items: Mapping[str, Output], placed: Mapping[str, Path]) -> None:
    """After a stage-out. A file that no longer has the time which it came with may be another."""
    for name, path in placed.items():
        if (item := items[name]).key and item.mtime:
            with contextlib.suppress(OSError):
                if isinstance(item.source, Path):
                    item.source.unlink()  # it may be a second name, whose removal would change the identity
                if abs((status := path.stat()).st_mtime - item.mtime) < 0.001:
                    origins.note(store, status, origins.Origin(item.key, job.text("AssignedSite")))


def with_intermediates(old: Tree, record: Callable[[], Tree]) -> Tree:
    """A source as it is now, with the intermediate files that it had and the user has not made since."""
    if not any(member.is_kept for member in old):
        return record()
    try:
        now = {member.name: member for member in record()}
    except FileNotFoundError:
        now = {}
    for member in old:
        own = now.get(member.name)
        if (member.is_kept and not (own and own.mtime_ns > member.mtime_ns)) or (
            member.size is None and not own
        ):
            now[member.name] = member
    return whole(now)
