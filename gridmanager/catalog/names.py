"""Names and metadata as users write them. The command and the manager share these rules."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from classads.scope import RESERVED, SCOPE_NAMES
from gridmanager.errors import UserError, shown
from gridmanager.jobs.locations import LOGICAL, Location

Value = str | int | float | bool

BUILT_IN = ("Collection", "Name", "Size", "Checksum", "Replicas", "Sites", "Derived")
MOST_FILES = 100_000
"""The limit for one registration, which is one transaction."""
MOST_ATTRIBUTES, LONGEST_VALUE, LONGEST_NAME = 100, 4096, 1024
REMAKE = "CatalogRemake"
"""True of a job whose outputs must have the content that the catalog has on record."""

_KEYWORDS = ("true", "false", "undefined", "error", "is", "isnt")
TAKEN = frozenset({*map(str.lower, BUILT_IN), *RESERVED, *SCOPE_NAMES, *_KEYWORDS})
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_ATTRIBUTE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_COLLECTION = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def collection_name(name: str) -> str:
    if not _COLLECTION.fullmatch(name):
        raise UserError(f"{shown(name)} cannot name a collection; use letters, digits and _.-")
    return name


def file_name(name: str) -> str:
    """Check a name, which becomes a path below whatever folder the file is copied to."""
    if not name.isprintable() or len(name.encode()) > LONGEST_NAME:
        raise UserError(f"the name {shown(name)} is not printable UTF-8 of up to {LONGEST_NAME:,} bytes")
    if not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise UserError(f"the name {shown(name)} must be a relative path with no '.' or '..'")
    return name


def split(path: object) -> tuple[str, str]:
    collection, slash, name = str(path).removeprefix(f"{LOGICAL}://").partition("/")
    if not slash:
        raise UserError(f"{shown(str(path))} is not a logical file; write COLLECTION/NAME")
    return collection_name(collection), file_name(name)


def location(text: str, directory: str = "/") -> Location:
    """Parse a physical location, which cannot be a logical file."""
    if not text.isprintable():
        raise UserError(f"the location {shown(text)} is not printable text")
    if (place := Location.parse(text, directory)).scheme == LOGICAL:
        raise UserError(f"{shown(text)} is a logical file; give a path, SITE:path or a URL")
    return place


def url(path: str, metadata: Mapping[str, Value] | None = None) -> str:
    """The URL by which a job names a logical file. For an output, it carries the metadata."""
    query = urlencode({name: json.dumps(value) for name, value in (metadata or {}).items()})
    return f"{LOGICAL}://{quote(path)}{'?' * bool(query)}{query}"


def metadata_in(logical: Location) -> dict[str, Any]:
    return checked({name: typed(text) for name, text in parse_qsl(logical.query[1:], keep_blank_values=True)})


def typed(text: str) -> Value:
    """Digits that a number would not keep, such as 007, stay text. So does anything in double quotes."""
    if number := _NUMBER.fullmatch(text):
        if any(number.groups()):
            return float(text) if math.isfinite(float(text)) else text
        return int(text) if len(text) <= 20 and abs(int(text)) < 2**63 else text
    if len(text) > 1 and text[0] == text[-1] == '"':
        try:
            return str(json.loads(text))
        except ValueError:
            return text[1:-1]
    return {"true": True, "false": False}.get(text.lower(), text)


def assignments(texts: Iterable[str]) -> dict[str, Any]:
    pairs = [text.partition("=") for text in texts]
    if wrong := [name for name, equals, _ in pairs if not equals]:
        raise UserError(f"{shown(wrong[0])} has no value; write KEY=VALUE")
    return checked({name.strip(): typed(value.strip()) for name, _, value in pairs})


def attribute_name(name: str) -> str:
    if not _ATTRIBUTE.fullmatch(name):
        raise UserError(f"{shown(name)} cannot name an attribute; use up to 64 letters, digits and _")
    if name.lower() in TAKEN:
        raise UserError(f"{name!r} already has a meaning in constraints; give the attribute another name")
    return name


def checked(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse bad names and values. A value of None removes its attribute."""
    for name, value in metadata.items():
        attribute_name(name)
        if isinstance(value, str):
            fine = len(value) <= LONGEST_VALUE and (value.isascii() or _is_unicode(value))
        else:
            fine = value is None or (type(value) in (int, bool) and abs(value) < 2**63)
            fine = fine or (type(value) is float and math.isfinite(value))
        if not fine:
            raise UserError(f"{name} must be a number, true, false, or up to {LONGEST_VALUE:,} characters")
    return dict(metadata)


def merged(*layers: Mapping[str, Any]) -> dict[str, Value]:
    """Names ignore case, and the later wins."""
    latest = {name.lower(): (name, value) for layer in layers for name, value in layer.items()}
    whole = {name: value for name, value in latest.values() if value is not None}
    if len(whole) > MOST_ATTRIBUTES:
        raise UserError(f"a file can have {MOST_ATTRIBUTES} attributes at most")
    return whole


def _is_unicode(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)
