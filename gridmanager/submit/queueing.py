"""The `queue` statement: its count, variables, slice and items."""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gridmanager.errors import Invalid, shown

from . import limits, values
from .errors import SourceLine
from .sources import Sources

_KEYWORD = re.compile(r"(?<![^\s])(in|from|matching)(?=[\s(\[]|$)\s*", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
_KIND = re.compile(r"(files|dirs|any)(?=[\s(]|$)\s*", re.IGNORECASE)
_BOUND = r"\s*(?:([-+]?\d{1,18})\s*)?"
_SLICE = re.compile(rf"\[{_BOUND}:{_BOUND}(?::{_BOUND})?\]\s*")
_WORD = re.compile(r"[^\s,]+")
_SEPARATOR = re.compile(r"[ \t]*,[ \t]*|[ \t]+")
_UNIT_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class QueueStatement:
    """`count` jobs for each selected row. A statement without items has one empty row."""

    place: SourceLine
    count: int
    variables: list[str]
    rows: list[str]
    selected: range

    def items(self, index: int) -> dict[str, str]:
        """A row's value for each variable. The last variable takes the rest of the row."""
        row, wanted = self.rows[index], len(self.variables)
        if wanted == 1:
            return {self.variables[0]: row}
        fields = _fields(row, wanted)
        return dict(zip(self.variables, fields + [""] * wanted, strict=False))


def _fields(row: str, wanted: int) -> list[str]:
    if _UNIT_SEPARATOR in row:
        return [field.strip() for field in row.split(_UNIT_SEPARATOR)][:wanted]
    return _SEPARATOR.split(row, wanted - 1)


def parse(
    text: str,
    place: SourceLine,
    following: Iterator[str],
    sources: Sources,
    warn: Callable[[SourceLine, str], None],
) -> QueueStatement:
    """Read what follows the word `queue`. A list in parentheses may go on in the `following` lines."""
    keyword = _KEYWORD.search(text)
    if not keyword:
        return QueueStatement(place, _count(text), ["item"], [""], range(1))
    count, variables = _count_and_variables(text[: keyword.start()])
    form, rest = keyword[1].lower(), text[keyword.end() :]

    kind, wanted = "any", slice(None)
    for _ in range(2):  # The kind and the slice come in either order.
        if form == "matching" and (match := _KIND.match(rest)):
            kind, rest = match[1].lower(), rest[match.end() :]
        elif match := _SLICE.match(rest):
            wanted, rest = slice(*(bound and int(bound) for bound in match.groups())), rest[match.end() :]
    if wanted.step is not None and wanted.step < 1:
        raise Invalid("the step of a slice must be 1 or more")
    if form != "matching" and rest.startswith("["):
        raise Invalid(f"{shown(rest)} does not start with a slice; write [start:end] or [start:end:step]")

    if rest.startswith("("):
        rows = [rest[1:-1]] if rest.endswith(")") else [rest[1:], *_until_parenthesis(following)]
    elif not rest:
        raise Invalid(f"nothing follows '{form}'; give the items, or '(' to list them on the next lines")
    elif form != "from":
        rows = [rest]
    elif rest.endswith("|"):
        rows = sources.output(rest[:-1], limits.ITEM_LIST_BYTES)
    else:
        rows = list(_continued(sources.file(rest, limits.ITEM_LIST_BYTES)))

    if form == "from":
        # Spreadsheets save an empty row as its separators.
        blank = " \t,;" if len(variables) > 1 else " \t"
        rows = [row.strip(" \t") for row in rows if row.strip(blank)]
    else:
        rows = [word for row in rows for word in _WORD.findall(row)]
    if form == "matching":
        rows = sources.once(f"{kind} {rows}", functools.partial(_matches, rows, kind, sources.directory))
    selected = range(len(rows))[wanted]
    if not selected:
        warn(place, f"{shown('queue ' + text)} finds no items")
    if form == "from" and len(variables) > 1:
        for index in selected:
            if doubt := _doubt(rows[index], variables):
                warn(place, f"the row {shown(rows[index])} {doubt}")
                break
    return QueueStatement(place, count, variables, rows, selected)


def _count(text: str) -> int:
    try:
        count = values.integer(text) if text.strip() else 1
    except Invalid as error:
        raise Invalid(f"{error}, as in 'queue 5' or 'queue [5] NAME in|from|matching ...'") from None
    if count < 0:
        raise Invalid(f"cannot queue {count} jobs; give a count of 0 or more")
    return count


def _count_and_variables(text: str) -> tuple[int, list[str]]:
    variables: list[str] = []
    for word in reversed(list(_WORD.finditer(text))):
        if not _VARIABLE.fullmatch(word[0].removeprefix("+")):
            break
        variables.append(word[0].lower().replace("+", "my."))
        text = text[: word.start()]
    return _count(text.rstrip(", \t")), variables[::-1] or ["item"]


def _continued(rows: list[str]) -> Iterator[str]:
    pieces: list[str] = []
    for row in rows:
        row = row.strip(" \t")
        pieces.append(row.removesuffix("\\"))
        if not row.endswith("\\"):
            yield "".join(pieces)
            pieces.clear()
    yield "".join(pieces)


def _until_parenthesis(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        if line.startswith(")"):
            return
        yield line
    raise Invalid("the list of items never ends; add a line with only ')'")


def _matches(patterns: list[str], kind: str, directory: str) -> list[str]:
    found: dict[str, None] = {}
    for pattern in patterns:
        for name in sorted(glob.glob(pattern.replace("[^", "[!"), root_dir=directory)):
            is_folder = os.path.isdir(os.path.join(directory, name))
            if kind != ("files" if is_folder else "dirs"):
                found[name.rstrip("/") + "/" if is_folder else name] = None
    return list(found)


def _doubt(row: str, variables: list[str]) -> str | None:
    """Notice a spreadsheet's habits, which HTCondor's rules for rows would misread in silence."""
    wanted = len(variables)
    fields = _fields(row, wanted)
    if _UNIT_SEPARATOR in row:
        return None
    if fields[0].lower() == variables[0] and [field.lower() for field in fields] == variables:
        return "looks like a heading; skip a first row with 'from [1:] ...'"
    if len(fields) < wanted:
        return f"has fewer than {wanted} values; separate them with commas or spaces"
    if '"' in row and any(field.startswith('"') for field in fields[:-1]):
        return "has quotes, which are kept and group nothing; save the list without them"
    if row.count(",") == wanted - 1 and "," in fields[-1]:
        return "is split at its spaces as well as its commas; only the last value may have spaces"
    if fields[-1].endswith(","):
        return "ends with a comma, which becomes part of the last value; remove it"
    return None
