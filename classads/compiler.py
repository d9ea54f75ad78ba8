"""A syntax tree to closures, each of which takes a Scope and returns a value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from classads import clock, tree
from classads.operators import BINARY, COMPARISONS, UNARY, subscript
from classads.parser import parse_expression
from classads.scope import RESERVED, SCOPE_NAMES, Code, Items, NestedAd, Program, Scope
from classads.tree import Node
from classads.values import ERROR, NUMBERS, UNDEFINED

_CHARACTERS_PER_STEP = 32
_TIME_LITERALS: dict[str, Callable[[str], Any]] = {
    "abstime": clock.parse_absolute,
    # HTCondor evaluates relTime("1:00") to a real, and policies compare it with numbers.
    "reltime": lambda text: float(clock.parse_relative(text)),
}


def compile_tree(root: Node) -> Program:
    return tree.fold(root, _compile)


def compile_text(text: str, old: bool = False) -> Program:
    """Parse and compile, from a cache that is bounded in both entries and their length."""
    if len(text) <= 1024:
        return _short_programs(text, old)
    return _long_programs(text, old) if len(text) <= 1 << 17 else _compile_text(text, old)


def _compile_text(text: str, old: bool) -> Program:
    return compile_tree(parse_expression(text, old))


_short_programs = functools.lru_cache(maxsize=4096)(_compile_text)
_long_programs = functools.lru_cache(maxsize=32)(_compile_text)


def _compile(node: Node, parts: list[Program]) -> Program:
    return Program(node, _BUILDERS[node.kind](node, parts), 1 + sum(part.size for part in parts))


def _constant(value: Any) -> Code:
    return lambda scope: value


def _name(node: Node, parts: list[Program]) -> Code:
    name, key = node.value, node.value.lower()
    if key in RESERVED or key in SCOPE_NAMES:
        return lambda scope: scope.value(name, key, True)

    def bare(scope: Scope) -> Any:
        found = scope.ad._find(name, key)
        if found is not None:
            return scope.run(found, key) if type(found) is Program else found
        return in_target(scope) if scope.outer is None else scope.value(name, key, True)

    in_target = _in_target(name, key)
    return bare


def _in_target(name: str, key: str) -> Code:
    def in_target(scope: Scope) -> Any:
        found = None if scope.target is None else scope.target._find(name, key)
        if found is None:
            return UNDEFINED
        if type(found) is not Program:
            return found
        opposite = scope.opposite()
        assert opposite is not None
        return opposite.run(found, key)

    return in_target


def _root(node: Node, parts: list[Program]) -> Code:
    name, key = node.value, node.value.lower()
    return lambda scope: scope.root().value(name, key)


def _select(node: Node, parts: list[Program]) -> Code:
    name, key = node.value, node.value.lower()
    if node.children[0].is_name("target") and key not in RESERVED and key not in SCOPE_NAMES:
        return _in_target(name, key)
    if node.children[0].is_name("my"):
        return lambda scope: scope.value(name, key)
    base = parts[0].code

    def select(value: Any) -> Any:
        if type(value) is Scope:
            return value.value(name, key)
        if isinstance(value, list):
            return [select(item) for item in value]
        return UNDEFINED if value is UNDEFINED else ERROR

    return lambda scope: select(base(scope))


def _index(node: Node, parts: list[Program]) -> Code:
    container, index = parts[0].code, parts[1].code
    return lambda scope: subscript(container(scope), index(scope))


def _unary(node: Node, parts: list[Program]) -> Code:
    apply, operand = UNARY[node.value], parts[0].code
    return lambda scope: apply(operand(scope))


def _chain(node: Node, parts: list[Program]) -> Code:
    codes = [part.code for part in parts]
    symbol = node.value[0]
    if symbol in ("&&", "||"):
        return _logic(codes, decisive=symbol == "||")
    if symbol == "?:":
        return _first_defined(codes)
    if len(parts) == 2:
        return _binary(symbol, parts[0], parts[1])
    first, steps = codes[0], [(BINARY[symbol], code) for symbol, code in zip(node.value, codes[1:])]

    def chain(scope: Scope) -> Any:
        value = first(scope)
        for apply, operand in steps:
            value = apply(value, operand(scope))
        return value

    return chain


def _binary(symbol: str, first: Program, second: Program) -> Code:
    apply, left, right = BINARY[symbol], first.code, second.code
    if second.node.kind == tree.LITERAL:
        constant = second.node.value
        return lambda scope: apply(left(scope), constant)
    if symbol not in COMPARISONS:
        return lambda scope: apply(left(scope), right(scope))
    test = COMPARISONS[symbol]

    def compare(scope: Scope) -> Any:
        a, b = left(scope), right(scope)
        return test(a, b) if type(a) is int and type(b) is int else apply(a, b)

    return compare


def _logic(terms: list[Code], decisive: bool) -> Code:
    neutral = not decisive

    def logic(scope: Scope) -> Any:
        result: Any = neutral
        for term in terms:
            value = term(scope)
            if value is neutral:
                continue
            if value is UNDEFINED:
                result = UNDEFINED
            elif type(value) not in NUMBERS:
                return ERROR
            elif bool(value) is decisive:
                return decisive
        return result

    return logic


def _first_defined(alternatives: list[Code]) -> Code:
    def first_defined(scope: Scope) -> Any:
        for alternative in alternatives:
            value = alternative(scope)
            if value is not UNDEFINED:
                return value
        return UNDEFINED

    return first_defined


def _choice(node: Node, parts: list[Program]) -> Code:
    codes = [part.code for part in parts]
    branches, otherwise = list(zip(codes[::2], codes[1::2])), codes[-1]

    def choose(scope: Scope) -> Any:
        for condition, result in branches:
            value = condition(scope)
            if type(value) not in NUMBERS:
                return UNDEFINED if value is UNDEFINED else ERROR
            if value:
                return result(scope)
        return otherwise(scope)

    return choose


def _list(node: Node, parts: list[Program]) -> Code:
    if all(child.kind == tree.LITERAL for child in node.children):
        constant = Items(child.value for child in node.children)
        constant.node = node
        return _constant(constant)
    codes = [part.code for part in parts]

    def build(scope: Scope) -> Any:
        items = Items()
        items.node = node
        for code in codes:
            items.append(code(scope))
        return items

    return build


def _record(node: Node, parts: list[Program]) -> Code:
    record = NestedAd(node, parts)
    return lambda scope: scope.nested(record)


FINDERS: list[Callable[[str], Callable[[list[Any]], Any] | None]] = []
"""Each is asked for a function that is not registered, by its name in lower case."""


def _call(node: Node, parts: list[Program]) -> Code:
    from classads.functions import FORMS, FUNCTIONS  # Most commands never call one, and start sooner.

    key = node.value.lower()
    if key == "ifthenelse" and len(parts) == 3:
        return _choice(node, parts)
    if key == "eval" and len(parts) == 1:
        return _eval(parts[0].code)
    if key in FORMS:
        form = FORMS[key]
        return lambda scope: form(scope, parts)
    if key in _TIME_LITERALS and len(parts) == 1 and parts[0].node.kind == tree.LITERAL:
        text = parts[0].node.value
        if type(text) is str:
            try:
                return _constant(_TIME_LITERALS[key](text))
            except (ValueError, OverflowError):
                return _constant(ERROR)
    codes = [part.code for part in parts]

    def call(scope: Scope) -> Any:
        function = FUNCTIONS.get(key)  # Looked up now, because it may be registered after the parse.
        function = function or next(filter(None, (find(key) for find in FINDERS)), None)
        if function is None:
            return ERROR
        arguments = []
        for code in codes:
            arguments.append(code(scope))
        result = function(arguments)
        if type(result) is str and len(result) > _CHARACTERS_PER_STEP:
            scope.trail().spend(len(result) // _CHARACTERS_PER_STEP)
        return result

    return call


def _eval(source: Code) -> Code:
    from classads.functions.strings import to_string

    def evaluate(scope: Scope) -> Any:
        try:
            text = to_string(source(scope))
            scope.trail().spend(len(text))
            program = compile_text(text)
        except ValueError:
            return ERROR
        return scope.run(program, object())

    return evaluate


_BUILDERS: dict[str, Callable[[Node, list[Program]], Code]] = {
    tree.LITERAL: lambda node, parts: _constant(node.value),
    tree.GROUP: lambda node, parts: parts[0].code,
    tree.NAME: _name,
    tree.ROOT: _root,
    tree.SELECT: _select,
    tree.INDEX: _index,
    tree.UNARY: _unary,
    tree.CHAIN: _chain,
    tree.CHOICE: _choice,
    tree.CALL: _call,
    tree.LIST: _list,
    tree.RECORD: _record,
}
