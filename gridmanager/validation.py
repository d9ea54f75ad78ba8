"""The messages for a constraint, a request's field or a setting that is not valid."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import msgspec

import classads
from gridmanager.errors import UserError

_NOUNS = {"string": "text", "integer": "a whole number", "number": "a number", "boolean": "true or false"}
_BOUNDS = {
    "exclusiveMinimum": "above {:,}",
    "minimum": "of at least {:,}",
    "exclusiveMaximum": "below {:,}",
    "maximum": "of at most {:,}",
    "maxItems": "of at most {:,} items",
    "pattern": "that matches {}",
}


class Constraint(Protocol):
    def holds(self, ad: classads.ClassAd, /) -> bool: ...


def parse_constraint(text: str) -> classads.Expr:
    try:
        return classads.parse(text)
    except classads.ParseError as error:
        raise UserError(f"the constraint is not a ClassAd expression: {error}") from None


def spelling_hint(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def expected(kind: Any) -> str:
    """What a value of this type is, such as "a whole number above 0"."""
    return _words(msgspec.json.schema(kind))


def _words(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_words(choice) for choice in schema["anyOf"] if choice != {"type": "null"})
    if "enum" in schema:
        return f"one of {', '.join(map(str, schema['enum']))}"
    noun = "a list" if schema.get("type") == "array" else _NOUNS.get(schema.get("type", ""), "an object")
    bounds = " and ".join(words.format(schema[key]) for key, words in _BOUNDS.items() if key in schema)
    bounds = re.sub("of at least (.*) and of at most", r"from \1 to", bounds)
    inner = schema.get("items") or schema.get("additionalProperties")
    return f"{noun} {bounds}".strip() + (f" in which each value is {_words(inner)}" if inner else "")
