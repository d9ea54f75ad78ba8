"""Splits the lines of `queue … from` into rows: as HTCondor splits a list, or as `csv` reads a table."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from gridmanager.errors import Invalid, shown

from . import limits

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons"}
SAMPLE = 200
"""Rows from which the delimiter and a heading are judged."""
SEPARATOR = re.compile(r"[ \t]*,[ \t]*|[ \t]+")
UNIT_SEPARATOR = "\x1f"
_COMMENT = re.compile(r"#+ ")
_BARE_COMMENT = re.compile(r"#+|```\w*")

Row = list[str]
Rows = list[Row | None]
"""None stands for a comment, a title or a heading, which a slice counts. Empty rows are left out."""

csv.field_size_limit(max(csv.field_size_limit(), limits.VALUE_CHARACTERS))


def as_list(lines: Iterable[str], wanted: int) -> Rows:
    """Commas or spaces separate the values, and the last takes the rest of its row."""
    blank = " \t,;" if wanted > 1 else " \t"  # spreadsheets save an empty row as its delimiters
    rows: Rows = []
    for line in (line.strip(" \t") for line in lines if line.strip(blank)):
        if is_comment([line]):
            rows.append(None)
        elif wanted == 1:
            rows.append([line])
        elif UNIT_SEPARATOR in line:
            rows.append([field.strip() for field in line.split(UNIT_SEPARATOR)][:wanted])
        else:
            rows.append(SEPARATOR.split(line, wanted - 1))
    return rows


def as_table(lines: list[str], delimiter: str, wanted: int | None = None, most: int | None = None) -> Rows:
    """Spaces outside a cell's quotes are dropped, and so are empty columns at the left of `wanted` others."""
    text, mark = "\n".join(lines if most is None else lines[: 50 * most]), re.escape(delimiter)
    if " " in text:
        padded = rf'(?:^|(?<={mark})) *(?:("(?:[^"]|"")*") *|([^{mark}\n]*))(?={mark}|$)'
        text = re.sub(padded, lambda cell: cell[1] or cell[2].rstrip(" "), text, flags=re.MULTILINE)
    reader = csv.reader((f"{line}\n" for line in text.split("\n")), delimiter=delimiter, strict=True)
    try:
        rows = [None if is_comment(row) else row for row in itertools.islice(filter(any, reader), most)]
    except csv.Error:
        line = f"line {reader.line_num} of the table, {shown(lines[min(reader.line_num, len(lines)) - 1])},"
        raise Invalid(f'{line} has a double quote that does not end its cell; write "" for one') from None
    while (
        wanted and not any(row[0] for row in rows if row) and any(width(row) > wanted for row in rows if row)
    ):
        rows = [row and row[1:] for row in rows]
    return rows


def continued(lines: list[str]) -> Iterator[str]:
    """Joined wherever one ends in a backslash."""
    pieces: list[str] = []
    for line in (line.strip(" \t") for line in lines):
        pieces.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "".join(pieces)
            pieces.clear()
    yield "".join(pieces)


def is_comment(row: Row) -> bool:
    """The fence of a table that was pasted from Markdown counts as one."""
    return row[0][:1] in ("#", "`") and bool(_COMMENT.match(row[0]) or _BARE_COMMENT.fullmatch("".join(row)))


def width(row: Row) -> int:
    """Without the empty cells at its end."""
    end = len(row)
    while end and not row[end - 1]:
        end -= 1
    return end


def agree(ours: Iterable[Row | None], theirs: Iterable[Row | None]) -> bool:
    """Whether two readings have the same values, wherever the first has a row."""
    pairs = itertools.zip_longest(ours, theirs, fillvalue=[""])
    return all(
        not one or one == other or one[: width(one)] == (other or [])[: width(other or [])]
        for one, other in pairs
    )
