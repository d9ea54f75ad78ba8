"""Reads a job's small JSON or CSV output as the fields of one row."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Iterator

from gridmanager import parameters
from gridmanager.errors import Invalid, shown
from gridmanager.submit import numerals, rows
from gridmanager.submit.sources import split_lines

MOST_FIELDS = 500
LONGEST_TEXT = 1000
BARE = "result"
"""The field of a file that holds only a value."""

_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_VALUES = {"value", "values"}
_SPECIAL = {"": None, "nan": None, "na": None, "n/a": None, "true": True, "false": False}

Value = str | int | float | bool | None


def fields_of(content: bytes, name: str) -> dict[str, Value]:
    """Raises Invalid, with words that follow the file's name."""
    try:
        text = content.decode("utf-8-sig").strip("\r\n ")
    except UnicodeDecodeError:
        raise Invalid("is not UTF-8 text") from None
    if not text.strip() or "\0" in text:
        raise Invalid("is not UTF-8 text" if text.strip() else "is empty")
    is_table = name.lower().endswith((".csv", ".tsv"))
    is_json = name.lower().endswith(".json") or (not is_table and text.lstrip()[0] in "{[")
    fields: dict[str, Value] = {}
    for field, value in _from_json(text) if is_json else _from_table(split_lines(text)):
        if field in fields:
            raise Invalid(f"has two fields named {shown(field)}")
        if len(fields) == MOST_FIELDS or len(field) > LONGEST_TEXT:
            raise Invalid(f"has more than {MOST_FIELDS} fields, or one with too long a name")
        fields[field] = f"{value[:LONGEST_TEXT]}..." if type(value) is str and value[LONGEST_TEXT:] else value
    return fields


def _from_json(text: str) -> list[tuple[str, Value]]:
    try:
        found = json.loads(text)
        if type(found) is list and found and all(type(row) is dict for row in found):
            if found[1:]:
                raise _several(len(found))
            found = found[0]
        return list(_flat("" if type(found) is dict else BARE, found))
    except json.JSONDecodeError as error:
        raise Invalid(f"is not JSON: {error.msg.removesuffix(' at')} at line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise Invalid("has too long a number, or is nested too deeply") from None


def _flat(name: str, value: object) -> Iterator[tuple[str, Value]]:
    """An object's members are named as in `test.loss`. A list stays as text, and so does an infinity."""
    if type(value) is dict:
        for key, inner in value.items():
            yield from _flat(f"{name}.{key}" if name else key, inner)
    elif type(value) is float and not math.isfinite(value):
        yield name, None if math.isnan(value) else str(value)
    else:
        yield name, value if value is None or isinstance(value, str | int | float) else json.dumps(value)


def _from_table(lines: list[str]) -> list[tuple[str, Value]]:
    """A heading and one row, or else a name and a value in each row."""
    declared = _DECLARED.fullmatch(lines[0])
    delimiter, table = _split(lines[1:], declared[1]) if declared else _split(lines, "\t;|,")
    while len(table) > 2 and sum(map(bool, table[0])) == 1 and sum(map(bool, table[-1])) > 1:  # a title
        del table[0]
    while table and not any(row[0] for row in table):
        table = [row[1:] for row in table]
    is_comma = numerals.has_decimal_comma(cell for row in table for cell in row)
    mark = "." if delimiter == "," else "," if is_comma else None
    values = [[_value(cell, mark) for cell in row] for row in table]
    if len(table) == 1 and rows.width(table[0]) == 1 and type(values[0][0]) is not str:
        return [(BARE, values[0][0])]
    # pandas heads a series with an empty cell and 0.
    has_heading = bool(table) and (
        not table[0][0] or all(type(value) not in (int, float) for value in values[0])
    )
    if has_heading and len(table) == 2:
        if rows.width(table[1]) > len(table[0]) or len(table[1]) < rows.width(table[0]):
            raise Invalid(f"has {len(table[1])} values under {rows.width(table[0])} headings")
        return [(name, value) for name, value in zip(table[0], values[1], strict=False) if name]
    pairs = list(zip(table, values, strict=True))[has_heading:]
    is_list = all(len(row) > 1 and rows.width(row) <= 2 and type(own[0]) is str for row, own in pairs)
    if (
        pairs
        and is_list
        and (not has_heading or not table[0][0] or _VALUES & set(map(str.lower, table[0][1:2])))
    ):
        return [(row[0], own[1]) for row, own in pairs]
    if has_heading and table[1:]:
        raise _several(len(table) - 1)
    raise Invalid(
        "has no row of values" if has_heading or not table else "has no heading that names its values"
    )


def _split(lines: list[str], delimiters: str) -> tuple[str, list[rows.Row]]:
    """By the first delimiter that divides each of the last two rows, or else by the last delimiter."""
    for delimiter in (each for each in delimiters[:-1] if any(each in line for line in lines)):
        with contextlib.suppress(Invalid):
            table = list(filter(None, rows.as_table(lines, delimiter)))
            if all(len(row) > 1 for row in table[-2:]):
                return delimiter, table
    try:
        return delimiters[-1], list(filter(None, rows.as_table(lines, delimiters[-1])))
    except Invalid as error:
        raise Invalid(f"is not CSV: {error}") from None


def _value(cell: str, mark: str | None) -> Value:
    """With no decimal `mark`, a cell such as 1,234 could be either of two numbers, and stays text."""
    if cell.lower() in _SPECIAL:
        return _SPECIAL[cell.lower()]
    number = parameters.quantity(cell if mark is None and "," in cell else numerals.plain(cell, mark or "."))
    return cell if number is None else number


def _several(count: int) -> Invalid:
    return Invalid(f"has {count:,} rows, and a job gets one; write a summary to a file of its own")
