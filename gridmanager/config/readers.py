"""Tables of settings that check themselves, and the types of settings that several tables share.

A setting's annotation says how it is read. `Annotated[X, reader]` gives the TOML value to a function, which
returns an X or raises ValueError. A tuple may be written as its only item, a Literal in any letter case, and
any other type is checked by msgspec.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, ItemsView, Mapping
from types import FunctionType, UnionType
from typing import Annotated, Any, Literal, Self, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

import classads
from gridmanager.errors import UserError
from gridmanager.validation import expected, spelling_hint

_ATTRIBUTE = re.compile(r"[A-Za-z_]\w*", re.A)
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SIZE_UNITS = "bkmgt"
_T = TypeVar("_T")

Reader = Callable[[Any], Any]
Derived = Annotated[_T, "derived"]
"""Marks a field of a Table that is worked out, and cannot be set in the file."""


class Table(msgspec.Struct, frozen=True):
    """A table of config.toml. Checks that concern several settings go in `__post_init__`."""

    @classmethod
    def read(cls, table: Any) -> Self:
        """Raises ValueError, which names the setting and says what it should be."""
        given = read_table(table, settings_of(cls))
        for field in msgspec.structs.fields(cls):
            if field.required and field.name not in given:
                raise ValueError(f"needs the setting {field.name}")
        return cls(**given)


@functools.cache
def settings_of(table: type) -> dict[str, Any]:
    """The types of the settings that the class declares."""
    hints = get_type_hints(table, include_extras=True)
    return {name: kind for name, kind in hints.items() if name[0] != "_" and "derived" not in get_args(kind)}


def read_text(path: str | os.PathLike[str], most: int, missing_ok: bool = False) -> str:
    """A UTF-8 file of at most that many characters. With `missing_ok`, an absent one counts as empty."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(most + 1)
    except OSError as error:
        if missing_ok and isinstance(error, FileNotFoundError):
            return ""
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > most:
        raise UserError(f"{path} is larger than {most >> 20} MiB")
    return text


def normal_key(key: str) -> str:
    """Keys may have any letter case, and dashes for underscores."""
    return key.lower().replace("-", "_")


def read_table(table: Any, kinds: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are given, each read as its type in `kinds`."""
    values: dict[str, Any] = {}
    for given, value in _items(table):
        if (key := normal_key(given)) not in kinds:
            raise ValueError(f"unknown setting {given!r}; {spelling_hint(key, kinds)}")
        if key in values:
            raise ValueError(f"{key} is given twice")
        values[key] = within(given, kinds[key], value)
    return values


def read(kind: Any, value: Any) -> Any:
    """Read a TOML value as a type, or with a reader."""
    if isinstance(kind, FunctionType):
        return kind(value)
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # `X | None`, for TOML has no null
        return read(parts[0], value)
    if origin is Annotated and not isinstance(parts[1], Meta):
        return parts[1](value)
    if origin is Mapping:
        return each(parts[1], value)
    if origin is tuple:
        return tuple(read(parts[0], item) for item in (value if isinstance(value, list) else [value]))
    if isinstance(kind, type) and issubclass(kind, Table):
        return kind.read(value)
    try:
        return msgspec.convert(value.lower() if origin is Literal and isinstance(value, str) else value, kind)
    except (msgspec.ValidationError, UnicodeError):
        raise ValueError(f"must be {expected(kind)}, not {value!r}") from None


def each(kind: Any, table: Any) -> dict[str, Any]:
    """Read all the values of a table whose keys the user chooses."""
    return {key: within(key, kind, value) for key, value in _items(table)}


def within(key: str, kind: Any, value: Any) -> Any:
    """As `read`, with the key at the start of an error."""
    try:
        return read(kind, value)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _items(table: Any) -> ItemsView[str, Any]:
    if not isinstance(table, dict):  # it is not repeated, as it may be a URL with a password
        raise ValueError("must be a table: write its name in [brackets], and its settings below that")
    return table.items()


def text(words: str, test: Callable[[str], object]) -> Callable[[Any], str]:
    """A reader of text that passes a test."""

    def checked(value: Any) -> str:
        if not isinstance(value, str) or not test(value):
            raise ValueError(f"must be {words}, not {value!r}")
        return value

    return checked


def whole_path(value: Any) -> str:
    if not os.path.isabs(path := os.path.expanduser(line(value))):
        raise ValueError(f"must be a whole path, which starts with / or ~, not {value!r}")
    return path


def duration(value: Any) -> float:
    """Seconds, from a number or from text such as `90s`, `15m`, `2h` or `1d`."""
    if not (parts := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([smhd]?)", str(value).lower())):
        raise ValueError('must be a time such as 90, "15m" or "2h"')
    return float(parts[1]) * _UNITS[parts[2] or "s"]


def interval(value: Any) -> float:
    if (seconds := duration(value)) < 1:
        raise ValueError("must be at least a second")
    return seconds


def size(value: Any) -> int:
    if not (parts := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])i?)?b?", str(value).lower())):
        raise ValueError('must be a size such as "500MB" or "10GB"')
    return int(float(parts[1]) * (1 << 10 * _SIZE_UNITS.index(parts[2] or "b")))


def expression(value: Any) -> classads.Expr:
    if not isinstance(value, str | int | float):
        raise ValueError("must be a ClassAd expression in quotes")
    return classads.parse(str(value))


def attributes(kind: Any, check: Callable[[str], None]) -> Reader:
    """A reader of a table of ClassAd attributes, whose names must also pass `check`."""

    def checked(table: Any) -> Any:
        values, seen = each(kind, table), set()
        for name in values:
            if not _ATTRIBUTE.fullmatch(name):
                raise ValueError(f"{name!r} cannot name an attribute; use letters, digits and underscores")
            if name.lower() in seen:
                raise ValueError(f"{name} is given twice")
            seen.add(name.lower())
            check(name)
        return values

    return checked


script = text("text", lambda value: "\0" not in value)
line = text("one line of text", lambda value: value and value.isprintable())
word = text("a word of letters, digits and underscores", _ATTRIBUTE.fullmatch)

Script = Annotated[str, script]
Line = Annotated[str, line]
WholePath = Annotated[str, whole_path]
Duration = Annotated[float, duration]
Size = Annotated[int, size]
Interval = Annotated[float, interval]
Expression = Annotated[classads.Expr, expression]
Count = Annotated[int, Meta(gt=0)]
PortNumber = Annotated[int, Meta(ge=1, le=65535)]
