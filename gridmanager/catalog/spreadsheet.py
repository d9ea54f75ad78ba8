"""Metadata from a CSV, as spreadsheets save it. What could be read in two ways is refused, never guessed."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path
from typing import Any

from gridmanager.catalog import names
from gridmanager.errors import UserError, shown

MOST_BYTES = 8 << 20
KEYS = ("name", "file", "filename", "file name", "file_name", "lfn")
"""Headings for the column of file names."""

_TITLE_ROWS = 20
_ISO_DATE = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[ T]00:00(?::00)?)?", re.A)
_OTHER_DATE = re.compile(
    r"\d\d?([-/. ])(\d\d?|[A-Za-z]{3,9})\1\d\d(\d\d)?\b.*|[A-Za-z]{3,9} \d\d?, \d{4}", re.A
)
_DRESSED_NUMBER = re.compile(r"[-+(]?[$€£]?\s?[-+]?\d[\d.,'\s]*(%|[$€£)-])?")
_GROUPED = {
    mark: re.compile(rf"[-+]?([1-9]\d{{0,2}}([{other}'\s]\d{{3}})+|\d+)(\{mark}\d+)?([eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}

Cell = tuple[int, str]
"""A cell's line number and text."""


def read(path: str, decimal: str | None = None) -> dict[str, dict[str, Any]]:
    """Each file's attributes, by its name. An empty cell gives none."""
    if decimal not in (None, *_GROUPED):
        raise UserError("--decimal takes . or ,")
    with Path(path).open("rb") as file:
        if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise UserError(f"{path} is longer than {MOST_BYTES >> 20} MiB; register it in parts")
    try:
        return _table(data.decode("utf-8-sig"), decimal)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _table(text: str, decimal: str | None) -> dict[str, dict[str, Any]]:
    separator = _separator(text)
    rows = [(line, cells) for line, cells in _rows(text, separator) if any(cells)]
    if (start := next((at for at, (_, cells) in enumerate(rows) if _is_header(cells)), None)) is None:
        raise UserError("the headings' whole row is in one cell; split it into columns, or mend its quotes")
    heads, rows = rows[start][1], rows[start + 1 :]
    key = min(
        (at for at, head in enumerate(heads) if head.lower() in KEYS),
        key=lambda at: heads[at].lower() == "name",
    )
    table: dict[str, dict[str, Any]] = {}
    for line, cells in rows:
        cells += [""] * (len(heads) - len(cells))
        if stray := [cell for at, cell in enumerate(cells) if cell and not heads[at : at + 1] > [""]]:
            raise UserError(
                f"line {line}: {shown(stray[0])} is under no heading; is a {separator!r} unquoted?"
            )
        if not (name := cells[key].removeprefix("./")) or name in table:
            raise UserError(f"line {line} " + (f"names {shown(name)} again" if name else "names no file"))
        table[name] = {}
    seen = set()
    for at, head in enumerate(heads):
        if at == key or not head:
            continue
        title, _, kind = (part.strip() for part in head.partition(":"))
        attribute = names.attribute_name(re.sub(r"[\s-]+", "_", title))
        if attribute.lower() in seen or kind.lower() not in ("", "text"):
            raise UserError(
                f"the heading {shown(head)} " + ("can only end in :text" if kind else "comes twice")
            )
        seen.add(attribute.lower())
        filled = {
            name: (line, cells[at]) for name, (line, cells) in zip(table, rows, strict=True) if cells[at]
        }
        column = list(filled.values())
        values = [cell for _, cell in column] if kind else _typed(title, column, decimal, separator)
        for name, value in zip(filled, values, strict=True):
            table[name] |= names.checked({attribute: value})
    return table


def _separator(text: str) -> str:
    for line in [line for line in text.splitlines() if line.strip(",;\t| ")][:_TITLE_ROWS]:
        for separator in ",;\t|":
            if _is_header([cell.strip().strip('"').strip() for cell in line.split(separator)]):
                return separator
    raise UserError("there is no row of headings; head the column of file names `name`, beside the others")


def _is_header(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(cell.lower() in KEYS for cell in cells)


def _rows(text: str, separator: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"line {reader.line_num}: {error}; check its quotes") from None


def _typed(title: str, column: list[Cell], decimal: str | None, separator: str) -> list[Any]:
    """The column's values, all of one type: booleans, dates, numbers or text."""
    cells, as_text = [cell for _, cell in column], f"or head the column `{title}:text`"

    def refuse(cell: str, why: str) -> UserError:
        return UserError(f"line {column[cells.index(cell)][0]}: {title} is {shown(cell)}, {why}")

    if all(cell.lower() in ("true", "false") for cell in cells):
        return [cell.lower() == "true" for cell in cells]
    for cell in filter(_OTHER_DATE.fullmatch, cells):
        raise refuse(cell, f"a date that constraints cannot order; format it as 2005-08-29, {as_text}")
    if all(dates := list(map(_ISO_DATE.fullmatch, cells))):
        return [f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}" for date in filter(None, dates)]
    if any(re.fullmatch(r"0\d+|\d{19,}", cell) for cell in cells):  # identifiers, which a number would change
        return cells
    plain = [cell.replace("\N{MINUS SIGN}", "-") for cell in cells]
    readings = {mark: [_number(cell, mark) for cell in plain] for mark in decimal or _GROUPED}
    whole = [numbers for numbers in readings.values() if None not in numbers]
    if len(whole) == 2:
        for cell, one, other in zip(cells, *whole, strict=True):
            # Where commas separate cells, a point is the decimal mark.
            if one != other and (separator != "," or "," in cell):
                raise refuse(cell, f"which is {one} or {other}; say which with --decimal . or --decimal ,")
    if whole:
        return whole[0]
    best = min(readings.values(), key=lambda numbers: numbers.count(None))
    if best.count(None) < len(cells) or all(map(_DRESSED_NUMBER.fullmatch, cells)):
        raise refuse(cells[best.index(None)], f"which is no plain number; mend or empty the cell, {as_text}")
    return cells


def _number(cell: str, mark: str) -> int | float | None:
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^\d{mark}eE+-]", "", cell).replace(mark, ".")
    elif mark != ".":
        return None
    value = names.typed(cell)
    return None if isinstance(value, str | bool) else value
