"""Ads and expressions, as Python code holds them. An ad holds expressions, and one may yield an ad."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Literal

from classads import formats, printer, tree
from classads.compiler import compile_text, compile_tree
from classads.jsonform import DATA, checked_name, compile_json, is_expression, to_json, tree_to_json
from classads.lexer import ParseError
from classads.scope import EMPTY, SCOPE_NAMES, Code, Compiled, LimitExceeded, Program, Scope, Trail
from classads.tree import Node
from classads.values import ERROR, NUMBERS, UNDEFINED, is_true

_ABSENT: Any = object()
# What can end an evaluation early. The last two are a lone surrogate, and a resulting ad too long to copy.
FAILURES = (LimitExceeded, RecursionError, UnicodeEncodeError, ParseError)


class ClassAd(MutableMapping[str, Any]):
    """A mapping from names, in any letter case, to expressions. Reading an item evaluates it.

    Attributes of `parent` show through unless this ad has its own. Changes never reach the parent.
    """

    # `_data` is the ad's JSON form. The index of names and the compiled code are made on first use.
    __slots__ = ("_data", "_index", "_programs", "parent")

    def __init__(self, mapping: Mapping[str, Any] | None = None, parent: ClassAd | None = None) -> None:
        self._data: dict[str, Any] = {}
        self._index: dict[str, str] | None = None
        self._programs: dict[str, Program] = {}
        self.parent = parent
        if mapping is not None:
            self.update(mapping)

    @classmethod
    def from_json(cls, data: Mapping[str, Any], parent: ClassAd | None = None) -> ClassAd:
        """An ad from the form of `to_json`. Nothing is parsed yet; a broken expression will be ERROR."""
        ad = cls(None, parent)
        ad._data = dict(data)
        return ad

    @classmethod
    def parse(cls, text: str) -> ClassAd:
        """Read one ad in old, new or JSON syntax. Blank lines do not end an ad in old syntax."""
        ads = formats.read_ads(text, split=False)
        first = next(ads, None)
        if next(ads, None) is not None:
            raise ParseError("expected one ad but found several, in the text", text)
        return cls() if first is None else cls._from_tree(first)

    @classmethod
    def parse_all(cls, text: str) -> list[ClassAd]:
        """Read any number of ads, as `condor_q` prints them with -long, -long:new or -json."""
        return [cls._from_tree(node) for node in formats.read_ads(text, split=True)]

    def to_json(self, *, inherited: bool = True) -> dict[str, Any]:
        """The form of `condor_q -json`. With `inherited=False`, the parent's attributes are left out."""
        if self.parent is None or not inherited:
            return self._data.copy()
        own = self._names()
        merged = {name: value for name, value in self.parent.to_json().items() if name.lower() not in own}
        merged.update(self._data)
        return merged

    def to_old(self) -> str:
        """Old syntax: one `Name = expression` a line."""
        return formats.print_old(self._tree())

    def evaluate(self, name: str, target: ClassAd | None = None) -> Any:
        """The attribute's value, or UNDEFINED if there is none."""
        key = name.lower()
        found = self._find(name, key)
        if type(found) is Program:
            return self._run(found, key, target)
        return UNDEFINED if found is None else found

    def lookup(self, name: str) -> Expr | None:
        """The attribute's expression, or None if there is none."""
        found = self._find(name, name.lower())
        if found is None:
            return None
        return Expr(found if type(found) is Program else compile_tree(Node(tree.LITERAL, found)))

    def get(self, name: str, default: Any = None) -> Any:
        key = name.lower()
        found = self._find(name, key)
        if type(found) is Program:
            return self._run(found, key, None)
        return default if found is None else found

    def copy(self) -> ClassAd:
        """An ad with the same attributes and the same parent."""
        return self.from_json(self._data, self.parent)

    __copy__ = copy

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Set attributes. Those of another ClassAd are copied as expressions."""
        if isinstance(other, ClassAd):
            for name, value in other.to_json().items():
                self._store(name, value)
            other = ()
        super().update(other, **more)

    def pop(self, name: str, default: Any = _ABSENT) -> Any:
        """Remove one of this ad's own attributes and return its value."""
        if name.lower() not in self._names():
            if default is _ABSENT:
                raise KeyError(name)
            return default
        value = self[name]
        del self[name]
        return value

    def popitem(self) -> tuple[str, Any]:
        if not self._data:
            raise KeyError("the ad has no attributes of its own")
        name = next(reversed(self._data))
        return name, self.pop(name)

    def __getitem__(self, name: str) -> Any:
        value = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self._store(checked_name(name), to_json(value))

    def __delitem__(self, name: str) -> None:
        spelling = self._names().pop(name.lower(), None)
        if spelling is None:
            raise KeyError(name)
        del self._data[spelling]
        self._programs.pop(spelling, None)

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        return name in self._data or name.lower() in self._names() or name in (self.parent or ())

    def __iter__(self) -> Iterator[str]:
        return iter(self._data if self.parent is None else self.to_json())

    def __len__(self) -> int:
        return len(self._data if self.parent is None else self.to_json())

    def __bool__(self) -> bool:
        return bool(self._data or self.parent)

    def __eq__(self, other: object) -> bool:
        """Two ads are compared by their expressions, an ad and another mapping by their values."""
        if not isinstance(other, ClassAd):
            return super().__eq__(other)
        return self._canonical() == other._canonical()

    def __str__(self) -> str:
        return printer.NEW.print(self._tree())

    def __repr__(self) -> str:
        return f"ClassAd.parse({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_json, (self._data, self.parent)

    @classmethod
    def _from_tree(cls, node: Node) -> ClassAd:
        return cls.from_json(tree_to_json(node))

    def _tree(self) -> Node:
        names = list(self)
        entries = [self._find(name, name.lower()) for name in names]
        nodes = [entry.node if type(entry) is Program else Node(tree.LITERAL, entry) for entry in entries]
        return Node(tree.RECORD, names, nodes)

    def _canonical(self) -> dict[str, str]:
        node = self._tree()
        return dict(zip(map(str.lower, node.value), map(printer.SORTED.print, node.children)))

    def _names(self) -> dict[str, str]:
        """How each of this ad's own names is spelled, by its lower case."""
        if self._index is None:
            self._index = dict(zip(map(str.lower, self._data), self._data))
            if len(self._index) < len(self._data):
                self._data = {name: self._data[name] for name in self._index.values()}
        return self._index

    def _store(self, name: str, value: Any) -> None:
        spelling = name if name in self._data else self._names().setdefault(name.lower(), name)
        self._data[spelling] = value
        self._programs.pop(spelling, None)

    def _find(self, name: str, key: str) -> Any:
        ad: ClassAd | None = self
        while ad is not None:
            spelling = name if name in ad._data else (ad._index or ad._names()).get(key)
            if spelling is None:
                ad = ad.parent
                continue
            value = ad._data[spelling]
            kind = type(value)
            if kind in NUMBERS or (kind is str and (value[-2:] != ")/" or not is_expression(value))):
                return value
            return UNDEFINED if value is None else ad._programs.get(spelling) or ad._compile(spelling)
        return None

    def _compile(self, spelling: str) -> Program:
        try:
            program = compile_json(self._data[spelling])
        except ValueError:
            program = compile_tree(Node(tree.LITERAL, ERROR))
        self._programs[spelling] = program
        return program

    def _run(self, program: Program, key: str, target: ClassAd | None) -> Any:
        return run(lambda scope: scope.run(program, key), Scope(self, target))


def parse(text: str, syntax: Literal["new", "old"] = "new") -> Expr:
    """Parse one expression, or raise ParseError. In old syntax, a backslash escapes only a quote."""
    return Expr(compile_text(text, syntax == "old"))


class Expr(Compiled):
    """An immutable expression, made by `parse`. Two are equal if they print alike."""

    __slots__ = ("_text",)

    def __init__(self, program: Program) -> None:
        self._program = program
        self._text: str | None = None

    def evaluate(self, my: ClassAd | None = None, target: ClassAd | None = None) -> Any:
        """The value: an int, float, str, bool, list or ClassAd, or else UNDEFINED or ERROR."""
        return run(self._program.code, Scope(EMPTY if my is None else my, target))

    def holds(self, my: ClassAd | None = None, target: ClassAd | None = None) -> bool:
        """Whether the value is true or a number other than zero, as HTCondor reads policies."""
        try:
            return is_true(self._program.code(Scope(EMPTY if my is None else my, target)))
        except FAILURES:
            return False

    def references(self) -> frozenset[str]:
        """The attribute names that are mentioned, in lower case and without `MY.` or `TARGET.`."""
        return frozenset(name.lower() for name in _mentions(self._program.node)) - SCOPE_NAMES

    def clauses(self) -> list[Expr]:
        """The terms that `&&` joins at the top, looking through parentheses."""
        terms, pending = [], [self._program.node]
        while pending:
            node = pending.pop()
            if node.kind == tree.GROUP or (node.kind == tree.CHAIN and node.value[0] == "&&"):
                pending.extend(reversed(node.children))
            else:
                terms.append(Expr(compile_tree(node)))
        return terms

    def __str__(self) -> str:
        if self._text is None:
            self._text = printer.NEW.print(self._program.node)
        return self._text

    def __repr__(self) -> str:
        return f"classads.parse({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, Expr) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return parse, (str(self),)


def _mentions(root: Node) -> Iterator[str]:
    for node in tree.walk(root):
        if node.kind in (tree.NAME, tree.ROOT, tree.SELECT):
            if not node.children or node.children[0].is_name(*SCOPE_NAMES):
                yield node.value
        elif node.kind == tree.INDEX and node.children[0].is_name(*SCOPE_NAMES):
            index = node.children[1]
            if index.kind == tree.LITERAL and type(index.value) is str:
                yield index.value


def run(code: Code, scope: Scope) -> Any:
    """Evaluate for a caller outside this package."""
    try:
        value = code(scope)
        return export(value, scope.trail()) if isinstance(value, (list, Scope)) else value
    except FAILURES:
        return ERROR


def export(value: Any, trail: Trail) -> Any:
    """A value that shares nothing with the ad or the compiled code that it came from."""
    if isinstance(value, list):
        trail.spend(len(value))
        return [export(item, trail) for item in value]
    if type(value) is Scope:
        trail.spend(len(value.ad))
        return ClassAd._from_tree(value.ad._tree())
    return value


def from_json(value: Any) -> Any:
    """JSON data as a value, or as an Expr if it is or contains an expression."""
    kind = type(value)
    if kind in NUMBERS or (kind is str and not is_expression(value)):
        return value
    expression = Expr(compile_json(value))
    plain = all(node.kind in DATA for node in tree.walk(expression._program.node))
    return expression.evaluate() if plain else expression
