"""A job's parameters: the variables of its `queue` statement, its array index, or its DAG node's VARS."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

_NUMBER = re.compile(
    r"[-+]?(?:([0-9]{1,18})|(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]{1,18}(?=[eE]))(?:[eE][-+]?[0-9]{1,3})?)"
)
_PADDED = re.compile(r"[-+]?0[0-9]")
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def encode(value: Mapping[str, Any]) -> str:
    """As JSON for an attribute, in which a match finds no `$$(…)` to fill in."""
    return _to_json(value).replace("$", r"\u0024")


def decode(attribute: object) -> dict[str, str]:
    """The text of each name. Nothing, if the attribute is absent or was set by hand to something else."""
    try:
        found = json.loads(attribute) if attribute and isinstance(attribute, str) else {}
    except (ValueError, RecursionError):
        return {}
    return {k: text for k, text in found.items() if type(text) is str} if type(found) is dict else {}


def number(text: str) -> int | float | None:
    """None if it is no number, or more digits than an integer of a ClassAd holds."""
    if not (found := _NUMBER.fullmatch(text)):
        return None
    return int(text) if found[1] else value if math.isfinite(value := float(text)) else None


def quantity(text: str) -> int | float | None:
    """As `number`, but digits such as 007 are a name, which a number would not keep."""
    return None if _PADDED.match(text) else number(text)


def shown(parameters: Mapping[str, str]) -> str:
    return " ".join(
        f"{name}={text if text and ' ' not in text else repr(text)}" for name, text in parameters.items()
    )
