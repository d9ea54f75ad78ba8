"""Narrows a constraint to the files that could satisfy it.

The index only ever rules files out. Each candidate is then evaluated, so the answer is always the ClassAd
language's own. A term is an attribute's name and value, in bytes that sort as `<` compares the values.
"""

from __future__ import annotations

import functools
import hashlib
import struct
from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from classads import tree
from classads.parser import parse_expression
from classads.values import encode
from gridmanager.catalog.model import File
from gridmanager.catalog.names import TAKEN, Value
from gridmanager.catalog.tables import terms
from gridmanager.queue.database import Database, Prepared

_PREFIX = 200
"""Longer texts share a term, as do integers that one double stands for. So every range includes its ends."""
_EVALUATION = 40
"""Reading and evaluating a file costs as much as reading this many entries of the index."""
_MOST_RANGES = 1000
_UNINDEXED = TAKEN - {"collection", "name", "size"}
_MIRRORED = {"==": "==", "=?=": "=?=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}

_WITHIN = terms.c.term.between(bindparam("low"), bindparam("high"))
_COUNT = Prepared(select(func.count()).where(_WITHIN))
FILES_WITHIN = Prepared(select(terms.c.file).where(_WITHIN))


class Range(NamedTuple):
    low: bytes
    high: bytes


class Junction(NamedTuple):
    every: bool
    """Whether a file is in all of the parts, or in any."""
    parts: tuple[Range | Junction, ...]


Narrowing = Range | Junction


def terms_of(file: File) -> set[bytes]:
    return {_term(name, value) for name, value in file.values().items()} | set(map(at, file.replicas))


def at(location: str) -> bytes:
    """The term of the files that have a replica there."""
    return b"@" + hashlib.blake2b(location.encode(), digest_size=12).digest()


def candidates(database: Database, constraint: str) -> list[int] | None:
    """The ids of all files that satisfy it, and perhaps of others, in order. None means every file."""
    narrowing = _narrow(parse_expression(constraint))
    if narrowing is None or _ranges(narrowing) > _MOST_RANGES:
        return None
    return sorted(_Search(database).ids(narrowing))


class _Search:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._counts: dict[Range, int] = {}

    def count(self, part: Narrowing) -> int:
        if isinstance(part, Junction):
            counts = list(map(self.count, part.parts))
            return min(counts) if part.every else sum(counts)
        if part not in self._counts:
            self._counts[part] = self._database.rows(_COUNT, part._asdict())[0][0]
        return self._counts[part]

    def ids(self, part: Narrowing) -> set[int]:
        if isinstance(part, Range):
            return {row[0] for row in self._database.rows(FILES_WITHIN, part._asdict())}
        if not part.every:
            return {id for each in part.parts for id in self.ids(each)}
        first, *others = sorted(part.parts, key=self.count)
        found = self.ids(first)
        for other in others:
            if self.count(other) < _EVALUATION * len(found):
                found &= self.ids(other)
        return found


@functools.lru_cache(maxsize=4096)
def _term(name: str, value: Value) -> bytes:
    if isinstance(value, str):
        return _head(name, "s") + encode(value).lower()[:_PREFIX]
    bits = int.from_bytes(struct.pack(">d", float(value) + 0.0))  # the sum makes -0.0 into 0.0
    return _head(name, "n") + (bits ^ (2**64 - 1 if bits >> 63 else 2**63)).to_bytes(8)


def _head(name: str, kind: str) -> bytes:
    return f"{name.lower()}\0{kind}".encode()


def _all_of(name: str, kind: str) -> Range:
    return Range(_head(name, kind), _head(name, kind) + b"\xff" * (_PREFIX + 1))


def _narrow(node: tree.Node) -> Narrowing | None:
    node = _bare(node)
    if name := _attribute(node):
        return _all_of(name, "n")
    if node.kind != tree.CHAIN:
        return None
    if node.value[0] == "||":
        parts = list(map(_narrow, node.children))
        return Junction(False, tuple(filter(None, parts))) if all(parts) else None
    if node.value[0] == "&&":
        return _conjunction(list(filter(None, map(_narrow, node.children))))
    if len(node.children) == 2 and (symbol := node.value[0]) in _MIRRORED:
        left, right = map(_bare, node.children)
        return _compared(left, symbol, right) or _compared(right, _MIRRORED[symbol], left)
    return None


def _conjunction(parts: list[Narrowing]) -> Narrowing | None:
    """An attribute has one value, so two ranges of it become their overlap."""
    ranges: dict[bytes, Range] = {}
    for part in parts:
        if isinstance(part, Range):
            other = ranges.setdefault(name := part.low.partition(b"\0")[0], part)
            ranges[name] = Range(max(part.low, other.low), min(part.high, other.high))
    junctions = (part for part in parts if isinstance(part, Junction))
    joined: tuple[Narrowing, ...] = (*ranges.values(), *junctions)
    return Junction(True, joined) if len(joined) > 1 else next(iter(joined), None)


def _compared(subject: tree.Node, symbol: str, other: tree.Node) -> Range | None:
    name, value = _attribute(subject), _constant(other)
    if name is None or value is None:
        return None
    whole, term = _all_of(name, "s" if isinstance(value, str) else "n"), _term(name, value)
    return Range(whole.low if symbol[0] == "<" else term, whole.high if symbol[0] == ">" else term)


def _attribute(node: tree.Node) -> str | None:
    return node.value if node.kind == tree.NAME and node.value.lower() not in _UNINDEXED else None


def _constant(node: tree.Node) -> Value | None:
    if node.kind == tree.UNARY and node.value == "-":
        inner = node.children[0].value if node.children[0].kind == tree.LITERAL else None
        return -inner if type(inner) in (int, float) and inner and 0 < inner < 2**63 else None
    return node.value if node.kind == tree.LITERAL and type(node.value) in (str, int, float, bool) else None


def _bare(node: tree.Node) -> tree.Node:
    while node.kind == tree.GROUP:
        node = node.children[0]
    return node


def _ranges(part: Narrowing) -> int:
    return sum(map(_ranges, part.parts)) if isinstance(part, Junction) else 1
