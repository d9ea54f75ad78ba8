"""Where names are looked up, and the limits on one evaluation."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from classads import tree
from classads.tree import Node
from classads.values import UNDEFINED

MAX_REFERENCE_DEPTH = 200
MAX_STEPS = 2_000_000
MAX_STRING = 1 << 24

Code = Callable[["Scope"], Any]


class LimitExceeded(Exception):
    """Ends the whole evaluation, whose value is then ERROR."""


class Program:
    """An expression that is ready to run. `size` is the most steps that it takes by itself."""

    __slots__ = ("code", "node", "size")

    def __init__(self, node: Node, code: Code, size: int) -> None:
        self.node = node
        self.code = code
        self.size = size


class AdLike(Protocol):
    """What evaluation needs from an ad."""

    def __len__(self) -> int: ...

    def _find(self, name: str, key: str) -> Any:
        """A scalar value, a Program, or None if absent. `key` is the name in lower case."""

    def _tree(self) -> Node: ...


class NestedAd:
    """An ad that is written inside an expression or returned by a function."""

    __slots__ = ("_entries", "_node")

    def __init__(self, node: Node, entries: Sequence[Any]) -> None:
        self._node = node
        self._entries = {name.lower(): entry for name, entry in zip(node.value, entries)}

    @classmethod
    def of(cls, **scalars: Any) -> NestedAd:
        values = list(scalars.values())
        return cls(Node(tree.RECORD, list(scalars), [Node(tree.LITERAL, v) for v in values]), values)

    def __len__(self) -> int:
        return len(self._entries)

    def _find(self, name: str, key: str) -> Any:
        return self._entries.get(key)

    def _tree(self) -> Node:
        return self._node


EMPTY = NestedAd.of()


class Items(list[Any]):
    """The value of a list expression. As a string it shows its items unevaluated."""

    __slots__ = ("node",)
    node: Node


class Trail:
    """What one evaluation is in the middle of, and how many steps it has left."""

    __slots__ = ("active", "steps")

    def __init__(self) -> None:
        self.active: set[Hashable] = set()
        self.steps = MAX_STEPS

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0 or len(self.active) > MAX_REFERENCE_DEPTH:
            raise LimitExceeded


class Scope:
    """An ad in its place: inside `outer`, facing `target`. Every ad-typed value is one of these."""

    __slots__ = ("_trail", "ad", "fallback", "outer", "target")

    def __init__(
        self,
        ad: AdLike,
        target: AdLike | None = None,
        outer: Scope | None = None,
        trail: Trail | None = None,
    ) -> None:
        self.ad = ad
        self.target = target
        self.outer = outer
        self.fallback = outer is None  # Whether an unknown bare name is sought in the target.
        self._trail = trail

    def trail(self) -> Trail:
        if self._trail is None:  # Most evaluations meet only literals and never need one.
            self._trail = Trail()
        return self._trail

    def root(self) -> Scope:
        scope = self
        while scope.outer is not None:
            scope = scope.outer
        return scope

    def nested(self, ad: AdLike) -> Scope:
        return Scope(ad, self.target, self, self.trail())

    def opposite(self) -> Scope | None:
        return None if self.target is None else Scope(self.target, self.root().ad, None, self.trail())

    def locate(self, name: str, key: str, bare: bool = False) -> tuple[Scope, Any]:
        """What a name stands for, or None, and the scope that defines it."""
        scope: Scope | None = self
        while scope is not None:
            found = scope.ad._find(name, key)
            if found is not None:
                return scope, found
            if key in RESERVED:
                return scope, RESERVED[key](scope)
            scope = scope.outer
        if key in ("target", "other"):
            return self, self.opposite()
        opposite = self.opposite() if bare and self.fallback else None
        return (self, None) if opposite is None else opposite.locate(name, key)

    def value(self, name: str, key: str, bare: bool = False) -> Any:
        scope, found = self.locate(name, key, bare)
        if found is None:
            return UNDEFINED
        return scope.run(found, key) if type(found) is Program else found

    def run(self, program: Program, key: Hashable) -> Any:
        """Evaluate this ad's attribute. One that depends on itself is undefined at that point."""
        trail = self.trail()
        mark = (self._identity(), key)
        if mark in trail.active:
            return UNDEFINED
        trail.active.add(mark)
        trail.spend(program.size)
        value = program.code(self)
        trail.active.remove(mark)
        return value

    def _identity(self) -> Hashable:
        # Equal text is compiled once, so one Record can stand in many places.
        return id(self.ad) if self.outer is None else (self.outer._identity(), id(self.ad))


# Names with a meaning of their own, unless the nearest ad defines them.
RESERVED: dict[str, Code] = {
    "my": lambda scope: scope,
    "self": lambda scope: scope,
    "parent": lambda scope: scope.outer,
    "root": Scope.root,
    "toplevel": Scope.root,
    "currenttime": lambda scope: int(time.time()),
}
SCOPE_NAMES = frozenset(RESERVED) - {"currenttime"} | {"target", "other"}


def value_tree(value: Any) -> Node:
    """An expression that stands for a value."""
    if type(value) is Scope:
        return value.ad._tree()
    if type(value) is Items:
        return value.node
    if type(value) is list:
        return Node(tree.LIST, None, [value_tree(item) for item in value])
    return Node(tree.LITERAL, value)


class Compiled:
    """The base of `Expr`, by which the modules below that one know it."""

    __slots__ = ("_program",)
    _program: Program
