"""A job's inputs on this computer, and the entries in which they travel to a site's or a startd's store.

A large file is an entry of its own, whose key is its content's id. The rest of an input is one pack, with the
key FAMILY_TREE_BASE. The versions of one input share a FAMILY. If the other side has an earlier one, BASE,
the pack holds only what has changed since, so the keys alone say what can be made from a store's entries.
"""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gahp import origins
from gahp.compression import compressed
from gahp.projects import members_of
from gahp.store import Store
from gahp.trees import Member, Tree, id_of, identity
from glidein import packs
from glidein.packs import Recipe
from glidein.plan import Input
from glidein.wire import PIECE

LARGE = 1 << 20
"""A file past this size is not packed."""
MOST_PACKS = 12
MOST_REMOVED = 1000
_COMPRESSIBLE = 16 << 10
"""Packs whose files are smaller on average are mostly headers and text. Others are not worth the time."""


class StoreEntry(NamedTuple):
    key: str
    size: int
    """Before any compression."""
    source: str
    chunks: Callable[[], Iterator[bytes]]
    """Reads it, in pieces that are not empty. Raises OSError, with the name of the user's file."""


class InputSet:
    """One input with all that it holds: as its snapshot has it, or else as it is now."""

    def __init__(self, item: Input, store: Store | None) -> None:
        """Raises OSError, with the name of the user's file, if it cannot be sent."""
        self.source, self._name, self._store = item["source"], posixpath.normpath(item["name"]), store
        self._key = item.get("key")
        self.family = id_of(os.fsencode(f"{self.source}\0{self._name}"))[:12]
        try:
            stored = store.root(item["root"]).get(self.source) if store and "root" in item else None
            tree = store.tree(stored) if store and stored else None
        except OSError:
            raise OSError(0, "its snapshot is no longer in the store", self.source) from None
        self.is_stored = tree is not None
        self._tree = tree or members_of(self.source)
        self.id = stored or id_of(ascii(self._tree).encode())
        self._pins = [
            member for member in self._tree if member.pinned and self.is_stored and not member.is_kept
        ]
        self.check_pins()

    def check_pins(self) -> None:
        for member in self._pins:
            self._check(member, os.stat(self.source + member.name))

    @functools.cached_property
    def members(self) -> dict[str, Member]:
        """By their names in the sandbox, with the folders above it."""
        return self._placed(self._tree)

    @functools.cached_property
    def large(self) -> dict[str, Member]:
        return {name: member for name, member in self.members.items() if (member.size or 0) > LARGE}

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        """Of the large files, by name. One that came from a site has the key that it was left under."""
        found = {
            name: self._store and origins.find(self._store, one.content) for name, one in self.large.items()
        }
        return {
            name: self._key or (origin.key if origin else self.large[name].content)
            for name, origin in found.items()
        }

    @property
    def prefixes(self) -> list[str]:
        """What begins the key of each entry that could serve to make it."""
        return [self.family, *self._keys.values()]

    def plan(self, held: Iterable[str], earlier: Sequence[InputSet]) -> tuple[Recipe, list[StoreEntry]]:
        """The recipe, and the entries that it needs besides packs that are held.

        `held` are the keys of its family's packs in the other store, the most lately used first. `earlier`
        are the inputs that the job gets before this one, from which a recipe must remove nothing.
        """
        by_tree = {key.split("_")[1]: key for key in reversed(list(held))}
        chains = [_chain(by_tree, id) for id in (self.id, *list(by_tree)[:-3:-1])]
        chain, changed, removed = [], self.members, list[str]()
        for packed in filter(None, chains):
            if len(packed) >= MOST_PACKS and packed[-1] != by_tree.get(self.id):
                del packed[1:]
            if (difference := self._since(packed)) and not removes_from(difference[1], earlier):
                chain, (changed, removed) = packed, difference
                break
        entries = [
            StoreEntry(self._keys[name], member.size or 0, self.source + member.name, self._reader(member))
            for name, member in self.large.items()
        ]
        if (base := chain[-1].split("_")[1] if chain else "") != self.id:
            chain.append(key := f"{self.family}_{self.id}_{base}")
            entries.append(StoreEntry(key, _packed_size(changed), self.source, lambda: self._pack(changed)))
        large = [(self._keys[name], name, member.mode) for name, member in self.large.items()]
        return Recipe(packs=chain, removed=removed, large=large), entries

    def _since(self, chain: list[str]) -> tuple[dict[str, Member], list[str]] | None:
        """What to add to these packs, and what to remove. None if they are of too little use."""
        there: dict[str, Member] = {}
        last: dict[str, Member] = {}
        for id in (key.split("_")[1] for key in chain):
            try:
                last = self.members if id == self.id else self._placed(self._earlier_tree(id))
            except OSError:
                return None
            if any((there.get(name, new).size is None) != (new.size is None) for name, new in last.items()):
                return None
            there |= last
        ours = self.members
        if any((there.get(name, new).size is None) != (new.size is None) for name, new in ours.items()):
            return None  # tar cannot put a file in the place of a folder
        gone = {name: there[name] for name in there.keys() - ours.keys()}
        names = {name for name, member in ours.items() if last.get(name) != member}
        names.update(parent for name in list(names) for parent in _parents(name))  # which keep their times
        changed = {name: member for name, member in ours.items() if name in names} if names else {}
        removed = sorted(name for name in gone if posixpath.dirname(name) not in gone)
        if len(removed) > MOST_REMOVED or _packed_size(changed | gone) > _packed_size(ours) * 0.75:
            return None
        return changed, removed

    def _earlier_tree(self, id: str) -> Tree:
        if self._store is None or not id.isalnum():
            raise FileNotFoundError
        try:
            return self._store.tree(id)
        except TypeError:  # a site may name any object
            raise FileNotFoundError from None

    def _placed(self, tree: Tree) -> dict[str, Member]:
        """Files that are kept at a site reach the sandbox in another way."""
        if self._name == ".":
            return {member.name[1:]: member for member in tree[1:] if not member.is_kept}
        above = dict.fromkeys(_parents(self._name), Member("", 0o755, tree[0].mtime_ns, None))
        return above | {self._name + member.name: member for member in tree if not member.is_kept}

    def _pack(self, members: dict[str, Member]) -> Iterator[bytes]:
        return compressed(self._archive(members), _packed_size(members) < _COMPRESSIBLE * len(members))

    def _archive(self, members: dict[str, Member]) -> Iterator[bytearray]:
        waiting = bytearray()
        for name, member in members.items():
            if len(waiting) >= PIECE:
                yield waiting
                waiting = bytearray()
            small = member.size and member.size <= LARGE
            content = None if member.size is None else b"".join(self._reader(member)()) if small else b""
            waiting += packs.member(f"./{name}", content, member.mode, member.mtime_ns)
        yield waiting + packs.END

    def _reader(self, member: Member) -> Callable[[], Iterator[bytes]]:
        def chunks() -> Iterator[bytes]:
            own, left = self.source + member.name, member.size or 0
            path = self._store.path(member.content) if self._store and not member.pinned else own
            try:
                with open(path, "rb", buffering=0) as file:
                    while left and (data := file.read(min(left, 4 * PIECE))):
                        left -= len(data)
                        yield data
                    if member.pinned:
                        self._check(member, os.fstat(file.fileno()))
                if left:
                    raise OSError(0, "it is shorter than it was")
            except OSError as error:
                where = "" if member.pinned else "its copy in the store is damaged: "
                raise OSError(error.errno, f"{where}{error.strerror}", own) from None

        return chunks

    def _check(self, member: Member, status: os.stat_result) -> None:
        if identity(status) != member.content:
            pinned = "it has changed since the submit, which pinned it because it was too large to copy"
            why = pinned if self.is_stored else "it changed while it was being sent"
            raise OSError(0, why, self.source + member.name)


def removes_from(removed: Sequence[str], others: Sequence[InputSet]) -> bool:
    return any(name in other.members for name in removed for other in others)


def _chain(by_tree: dict[str, str], id: str) -> list[str]:
    """The packs that make this tree, from the whole one on. Empty if one is missing."""
    chain: list[str] = []
    while id and id in by_tree and len(chain) < MOST_PACKS:
        chain.insert(0, by_tree[id])
        id = by_tree[id].split("_")[2]
    return [] if id else chain


def _parents(name: str) -> list[str]:
    return [name[:end] for end, character in enumerate(name) if character == "/"]


def _packed_size(members: dict[str, Member]) -> int:
    return sum(
        packs.BLOCK + (size if (size := member.size or 0) <= LARGE else 0) for member in members.values()
    )
