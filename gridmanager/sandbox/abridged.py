"""What is left of a snapshot for as long as history names it: its list of files, and the small ones."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping

from gahp.store import Store
from gahp.trees import Member, Tree
from gridmanager.jobs.job import SNAPSHOTS

ABRIDGED = "abridged"
"""Their kind of root in the store. A file that is not kept is marked as pinned, and keeps its hash."""
LARGEST = 1 << 20
IN_ALL = 32 << 20


def trees_of(store: Store, id: str) -> dict[str, Tree] | None:
    """By source: those of the snapshot, or else of what is left of it."""
    for kind in (SNAPSHOTS, ABRIDGED) if id.isalnum() else ():
        with contextlib.suppress(OSError):
            return {source: store.tree(tree) for source, tree in store.root(f"{kind}/{id}").items()}
    return None


def is_stored(member: Member) -> bool:
    return member.size is not None and not member.pinned and not member.is_kept


def abridge(store: Store, ids: Iterable[str]) -> None:
    """Keep the small files of these snapshots under roots of their own."""
    with store.writing() as writer:
        for id in ids:
            trees = trees_of(store, id) or {}
            kept = _small(trees)
            short = {
                source: tuple(
                    m._replace(pinned=True) if is_stored(m) and m.content not in kept else m for m in tree
                )
                for source, tree in trees.items()
            }
            writer.keep(f"{ABRIDGED}/{id}", {source: writer.put_tree(tree) for source, tree in short.items()})


def _small(trees: Mapping[str, Tree]) -> set[str]:
    """Data comes in folders of many files, so where there is too much, those of few files go first."""
    files = [
        (os.path.dirname(source + member.name), member.size or 0, member.content)
        for source, tree in trees.items()
        for member in tree
        if is_stored(member) and (member.size or 0) <= LARGEST
    ]
    crowds, kept, room = Counter(folder for folder, _, _ in files), set[str](), IN_ALL
    for _, size, content in sorted((crowds[folder], size, content) for folder, size, content in files):
        if content not in kept and size <= room:
            kept.add(content)
            room -= size
    return kept
