"""Decides whether `queue … from` has a list or a table, and gives each variable its values.

A list is read as HTCondor reads it, and a command takes its values as words. A table is read as a spreadsheet
shows it, and each cell stays one piece of text. Lines on which both agree are a list, unless the
file's name says otherwise.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gridmanager.client.quoting import literal
from gridmanager.errors import Invalid, listed, shown

from . import cells, headings, rows
from .rows import DELIMITERS, SAMPLE, Row, Rows, width

_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)


@dataclass(frozen=True)
class ItemTable:
    variables: list[str]
    rows: Rows
    as_macro: Callable[[str], str]
    """Turns a value into a macro's text."""


class TableReader:
    def __init__(self, lines: list[str], name: str, is_inline: bool) -> None:
        """`name` is the file's, if it is one. Rows that stand in the submit file may refer to macros."""
        declared = _DECLARED.fullmatch(lines[0]) if lines else None
        self._lines = lines[1:] if declared else lines
        self._declared = declared[1] if declared else None
        self._name = name.lower()
        self._is_inline = is_inline
        self._is_table = self._name.endswith((".csv", ".tsv")) or self._declared is not None
        self._is_table &= self._declared != " "
        self._as_text = partial(cells.masked, macros=is_inline)

    def read(self, variables: list[str], uses: Callable[[str], bool], is_sliced: bool) -> ItemTable:
        """`uses` tells whether the submit file refers to a macro. A slice settles what is no data."""
        if not variables and not uses("item") and (table := self._headed(uses)):
            if not is_sliced:
                headings.refuse_totals(table.rows)
            return table
        variables = variables or ["item"]
        lines = self._lines if self._is_table or self._is_inline else rows.continued(self._lines)
        found = as_list = rows.as_list(lines, len(variables))
        if delimiter := self._delimiter(variables, headings.sample_of(as_list)):
            found = rows.as_table(self._lines, delimiter, len(variables))
        if (number := headings.spelling(found, variables)) is not None:
            if delimiter == "," and self._takes_the_rest(found[number:], as_list[number:], variables):
                found = as_list
            found = headings.below(found, number, variables)
        else:
            found = self._fitted(found, as_list, variables, delimiter)
            if not is_sliced and (len(variables) > 1 or self._is_table):
                headings.refuse_likely(found, variables, self._is_table)
        if self._is_table and not is_sliced:
            headings.refuse_totals(found)
        is_no_list = self._is_table and (delimiter == "\t" or (number is not None and not is_sliced))
        if is_no_list or not rows.agree(found, as_list):
            return ItemTable(variables, found, self._as_text)
        for row in (row for row in found if row and any(v[:1] == '"' and v.count('"') % 2 for v in row[:-1])):
            raise Invalid(
                f"the row {shown(' '.join(row))} is split inside its quotes; separate it with commas"
            )
        sample = headings.sample_of(found)
        if variables[1:] and sample and all(len(row) == 1 and "|" in row[0] for row in sample):
            raise Invalid(
                f"no row has a value for {variables[1]}; if | separates them, add the first line sep=|"
            )
        return ItemTable(
            variables, found, str if self._is_inline else _in_doubt if self._is_table else literal
        )

    def _headed(self, uses: Callable[[str], bool]) -> ItemTable | None:
        """The table whose heading names the variables. None if it has none that the submit file refers to."""
        found = [
            (used, -number, len(row), delimiter)
            for delimiter, sample in self._samples(None, headings.HIGHEST).items()
            for number, row in enumerate(sample)
            if row and (used := sum(uses(name) for name in map(headings.name_of, row) if name))
        ]
        if found:
            _, above, _, delimiter = max(found)
            table = rows.as_table(self._lines, delimiter)
            variables = headings.names_of(table[-above] or [])
            return ItemTable(variables, headings.below(table, -above, variables), self._as_text)
        for sample in map(headings.sample_of, self._samples(None).values()) if self._is_table else ():
            if sample[1:] and headings.is_likely(sample):
                names = listed(map(headings.name_of, sample[0]))
                raise Invalid(f"the submit file uses none of the table's columns: {names}")
        return None

    def _samples(self, wanted: int | None, most: int = SAMPLE) -> dict[str, Rows]:
        """The first rows by each delimiter that can read them."""
        samples = {}
        for delimiter in self._declared or DELIMITERS:
            with contextlib.suppress(Invalid):
                samples[delimiter] = rows.as_table(self._lines, delimiter, wanted, most)
        return samples

    def _delimiter(self, variables: list[str], words: list[Row]) -> str | None:
        """That of its heading, or the one that gives most rows a cell for each variable. None for a list."""
        wanted = len(variables)
        if self._declared or any(rows.UNIT_SEPARATOR in line for line in self._lines[:SAMPLE]):
            return None if self._declared == " " else self._declared
        if wanted == 1 and not self._is_table:
            return None
        samples = {each: headings.sample_of(own) for each, own in self._samples(wanted).items()}
        for each, sample in samples.items():
            if headings.spelling([*sample], variables) is not None and (wanted > 1 or len(sample[0]) > 1):
                return each
        if wanted == 1:  # with several columns and no heading, the value is the whole row
            return None if any(width(row) > 1 for sample in samples.values() for row in sample) else ","
        fits = {each: sum(width(row) <= wanted <= len(row) for row in own) for each, own in samples.items()}
        if not (best := [each for each, count in fits.items() if count and count == max(fits.values())]):
            wider = [each for each in "\t;" if all(len(row) > wanted for row in samples.get(each) or [[]])]
            commas = self._is_table and any(len(row) > 1 for row in samples.get(",", [["", ""]]))
            return wider[0] if wider else "," if commas else None
        differing = [each for each in best if not rows.agree(samples[each], words)]
        if "\t" in best and (self._name.endswith(".tsv") or "\t" not in differing):
            return "\t"
        if best[1:] and (self._is_table or differing == best):
            raise Invalid(
                f"the row {shown(best[0].join(samples[best[0]][0]))} can be split at "
                f"{' or at '.join(DELIMITERS[each] for each in best)}; "
                f"add a heading with the variables' names, or a first line such as sep={best[-1]}"
            )
        return None if best[1:] or self._is_list(best[0], samples[best[0]], words, wanted) else best[0]

    def _is_list(self, delimiter: str, sample: list[Row], words: list[Row], wanted: int) -> bool:
        """For lines that this delimiter may fit: whether spaces separate their values too."""
        pairs = list(zip(sample, words, strict=False))
        quoted = any('"' in line for line in self._lines[:SAMPLE])
        if not quoted and any(len(row) == 1 < len(own) for row, own in pairs[1:]):
            return True
        if self._is_table:
            return False
        if sum(len(row) >= wanted for row in sample) * 2 < len(sample):
            return True
        for line in (line.strip() for line in self._lines[:SAMPLE] if delimiter == "," and not quoted):
            before = rows.SEPARATOR.split(line.rstrip(",").rpartition(",")[0].strip())
            if ", " not in line and " " in line and len(before) >= wanted and not rows.is_comment([line]):
                raise Invalid(
                    f"the row {shown(line)} can be split at its commas or at its spaces; "
                    "add the first line 'sep=,' or 'sep= '"
                )
        return False

    def _fitted(self, found: Rows, as_list: Rows, variables: list[str], delimiter: str | None) -> Rows:
        """For rows with no heading. One that has too many cells is refused, unless they are a list."""
        wide = next((row for row in found if row and width(row) > len(variables)), None)
        if wide is None:
            return found
        if delimiter == "," and self._takes_the_rest(found, as_list, variables):
            return as_list
        raise Invalid(
            f"the row {shown(str(delimiter).join(wide))} has {width(wide)} cells for "
            f"{len(variables)} variables; name one for each column, or add a heading that has their names"
        )

    def _takes_the_rest(self, found: Rows, as_list: Rows, variables: list[str]) -> bool:
        """Whether the last variable takes further values, as in HTCondor. A heading must not have them."""
        if self._is_table and headings.spelling(found, variables) is not None:
            return False
        heads = ([row and row[: len(variables) - 1] for row in own] for own in (found, as_list))
        wide = any(row and width(row) > len(variables) for row in found)
        spelled = headings.spelling(found, variables) == headings.spelling(as_list, variables)
        return wide and spelled and not any('"' in line for line in self._lines) and rows.agree(*heads)


def _in_doubt(cell: str) -> str:
    """HTCondor reads this cell rightly, and would split it into arguments, as options are meant to be."""
    return (
        literal(cell) if not cell or (cell[0] == "-" and " " in cell) else cells.masked(cell, doubtful=True)
    )
