"""The `queue` statement: its count, variables, slice and items."""

import dataclasses
import functools
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gridmanager.errors import Invalid, shown

from . import cells, limits, values
from .errors import SourceLine
from .sources import Sources
from .tables import ItemTable, TableReader

_KEYWORD = re.compile(r"(?<![^\s])(in|from|matching)(?=[\s(\[]|$)\s*", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
_KIND = re.compile(r"(files|dirs|any)(?=[\s(]|$)\s*", re.IGNORECASE)
_BOUND = r"\s*(?:([-+]?\d{1,18})\s*)?"
_SLICE = re.compile(rf"\[{_BOUND}:{_BOUND}(?::{_BOUND})?\]\s*")
_WORD = re.compile(r"[^\s,]+")


@dataclass(frozen=True)
class QueueStatement:
    """`count` jobs for each selected row. A statement without items has one empty row."""

    place: SourceLine
    count: int
    table: ItemTable
    selected: Sequence[int]

    @functools.cached_property
    def has_items(self) -> bool:
        return self.table.rows != [[""]]

    def items(self, index: int) -> dict[str, str]:
        """The macro's text for each variable of a row."""
        table = self.table
        row = itertools.chain(table.rows[index] or (), itertools.repeat(""))
        try:
            return dict(zip(table.variables, map(table.as_macro, row), strict=False))
        except Invalid as error:
            raise self.place.error(error) from None


def parse(
    text: str,
    place: SourceLine,
    following: Iterator[str],
    sources: Sources,
    warn: Callable[[SourceLine, str], None],
    uses: Callable[[str], bool],
) -> QueueStatement:
    """Read what follows the word `queue`. A list in parentheses may go on in the `following` lines.

    `uses` tells whether the submit file refers to a macro.
    """
    keyword = _KEYWORD.search(text)
    if not keyword:
        return QueueStatement(place, _count(text), ItemTable(["item"], [[""]], str), range(1))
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

    name, is_inline = "", rest.startswith("(")
    if is_inline:
        lines = (
            [rest[1:-1]]
            if rest.endswith(")")
            else [*filter(None, [rest[1:]]), *_until_parenthesis(following)]
        )
    elif not rest:
        raise Invalid(f"nothing follows '{form}'; give the items, or '(' to list them on the next lines")
    elif form != "from":
        lines = [rest]
    elif rest.endswith("|"):
        lines = sources.output(rest[:-1], limits.ITEM_LIST_BYTES)
    else:
        name, lines = rest, sources.file(rest, limits.ITEM_LIST_BYTES)

    if form == "from":
        table = TableReader(lines, name, is_inline).read(
            variables, uses, (wanted.start, wanted.stop) != (None, None)
        )
    else:
        words = [word for line in lines for word in _WORD.findall(line)]
        if form == "matching":
            words = sources.once(
                f"{kind} {words}", functools.partial(_matches, words, kind, sources.directory)
            )
        table = ItemTable(
            variables or ["item"], [[word] for word in words], cells.masked if form == "matching" else str
        )
    if wanted == slice(None):  # then $(Row) counts only the jobs' rows
        table = dataclasses.replace(table, rows=list(filter(None, table.rows)))
    selected = [index for index in range(len(table.rows))[wanted] if table.rows[index]]
    if not selected:
        warn(place, f"{shown('queue ' + text)} finds no items")
    return QueueStatement(place, count, table, selected)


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
    return _count(text.rstrip(", \t")), variables[::-1]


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
