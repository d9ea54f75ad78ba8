"""Values in the form that `condor_q -json` prints."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from classads import printer, tree
from classads.compiler import compile_text, compile_tree
from classads.lexer import ParseError
from classads.parser import MAX_LENGTH, MAX_NESTING, parse_expression, record
from classads.scope import Compiled, Program
from classads.tree import Node
from classads.values import INT_MAX, INT_MIN, UNDEFINED, AbsTime, RelTime, Special

_OPEN, _CLOSE = "/Expr(", ")/"
DATA = (tree.LITERAL, tree.LIST, tree.RECORD)


def is_expression(text: str) -> bool:
    return text.startswith(_OPEN) and text.endswith(_CLOSE)


def to_json(value: Any) -> Any:
    """A Python value or an Expr as JSON data. What JSON cannot hold becomes "/Expr(...)/"."""
    kind = type(value)
    if (kind is str and not is_expression(value)) or (kind is int and INT_MIN <= value <= INT_MAX):
        return value
    if isinstance(value, Compiled) and value._program.node.kind not in DATA:
        return _enclose(str(value))  # An Expr remembers its text.
    return tree_to_json(_tree(value, 0, encoded=False))


def compile_json(value: Any) -> Program:
    if type(value) is str and is_expression(value):
        return compile_text(value[len(_OPEN) : -len(_CLOSE)])
    return compile_tree(json_to_tree(value))


def json_to_tree(value: Any) -> Node:
    return _tree(value, 0, encoded=True)


def tree_to_json(node: Node) -> Any:
    value = node.value
    if node.kind == tree.LIST:
        return list(map(tree_to_json, node.children))
    if node.kind == tree.RECORD:
        return dict(zip(value, map(tree_to_json, node.children)))
    if node.kind == tree.LITERAL:
        kind = type(value)
        if value is UNDEFINED:
            return None
        if kind is int or kind is bool or (kind is float and math.isfinite(value)):
            return value
        if kind is str and not is_expression(value):
            return value
    return _enclose(printer.NEW.print(node))


def _enclose(text: str) -> str:
    if len(text) > MAX_LENGTH:  # It could not be read back.
        raise ParseError(f"when printed, longer than the limit of {MAX_LENGTH} characters", text)
    return _OPEN + text + _CLOSE


def _tree(value: Any, depth: int, encoded: bool) -> Node:
    """`encoded` says whether strings may spell expressions."""
    if isinstance(value, Compiled):
        return value._program.node
    if encoded and isinstance(value, str) and is_expression(value):
        return parse_expression(value[len(_OPEN) : -len(_CLOSE)])
    if not isinstance(value, (list, tuple, Mapping)):
        return Node(tree.LITERAL, _scalar(value))
    if depth >= MAX_NESTING:
        raise ValueError(f"nested deeper than the limit of {MAX_NESTING} levels")
    if hasattr(value, "_tree"):  # A ClassAd, whose items would come evaluated.
        node: Node = value._tree()
        return node
    children = []
    for item in value.values() if isinstance(value, Mapping) else value:
        children.append(_tree(item, depth + 1, encoded))
    if isinstance(value, Mapping):
        return record([checked_name(name) for name in value], children)
    return Node(tree.LIST, None, children)


def _scalar(value: Any) -> Any:
    """The value in its exact built-in type, so that an enum member acts as its value does."""
    if value is None:
        return UNDEFINED
    if isinstance(value, (bool, Special, AbsTime, RelTime)):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float(value)
    if not isinstance(value, int):
        raise TypeError(f"a ClassAd cannot hold a {type(value).__name__}")
    if not INT_MIN <= value <= INT_MAX:
        raise ValueError("a ClassAd integer must fit in 64 bits")
    return int(value)


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"an attribute name must be a str, not {type(name).__name__}")
    if not name:
        raise ValueError("an attribute name cannot be empty")
    return str.__str__(name)
