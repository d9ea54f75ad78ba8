"""A table's heading: the variables that it names, and the rows that only look like one."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from gridmanager.attributes import BY_COMMAND
from gridmanager.errors import Invalid, shown

from .rows import SAMPLE, Row, Rows, width

HIGHEST = 10
"""A heading is among so many first rows."""
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
_NO_VALUE = frozenset({"", "none", "null", "nan", "na", "n/a", "inf", "auto", "default", "true", "false"})
_TOTALS = ("total", "totals", "grand_total")
_BUILT_IN = frozenset({"cluster", "clusterid", "process", "procid", "dollar", "queue"})


def name_of(heading: str) -> str:
    """A column's variable: `Learning rate (Hz)` gives `learning_rate_hz`."""
    return re.sub(r"[^\w.]+", "_", heading[:200].lower(), flags=re.ASCII).strip("_")


def names_of(heading: Row) -> list[str]:
    """The variables of a heading that is to name them."""
    names = [name for name in map(name_of, heading) if name]
    for name in names:
        if name in BY_COMMAND or name in _BUILT_IN or name.startswith(("request_", "my.")):
            raise Invalid(
                f"the column {shown(name)} is named like a submit command; rename it, "
                f"or name the variables that you mean, as in 'queue {name} from …'"
            )
        if names.count(name) > 1:
            raise Invalid(f"two columns are named {shown(name)}; rename one")
    return names


def spelling(rows: Rows, variables: Sequence[str]) -> int | None:
    """The number of the heading that has all these names. A title above it has no numbers in its cells."""
    for number, row in itertools.islice(((number, row) for number, row in enumerate(rows) if row), HIGHEST):
        if {variable.removeprefix("my.") for variable in variables} <= set(map(name_of, row)):
            return number
        if (sum(map(bool, row)) > 1 and any(map(_NUMBER.fullmatch, row))) or len(variables) == 1:
            break
    return None


def below(rows: Rows, number: int, variables: Sequence[str]) -> Rows:
    """The variables' cells of each row under this heading."""
    names = list(map(name_of, rows[number] or ()))
    columns, body = [names.index(variable.removeprefix("my.")) for variable in variables], rows[number + 1 :]
    for row in (row for row in body if row and len(row) > len(names) and width(row) > len(names)):
        raise Invalid(
            f"the row {shown(', '.join(row))} has more cells than the heading; "
            "put double quotes around a cell that has the delimiter in it"
        )
    body = [None if row == rows[number] else row for row in body]  # as when files are joined
    if columns != list(range(len(names))):
        body = [row and [row[column] if column < len(row) else "" for column in columns] for row in body]
    return [*[None] * (number + 1), *body]


def refuse_likely(rows: Rows, variables: Sequence[str], has_titles: bool) -> None:
    """Refuse a first row that would run as a job, and is probably none."""
    if len(sample := sample_of(rows)) < 2:
        return
    title = has_titles and width(sample[0]) == 1 and all(width(row) > 1 for row in sample[1:])
    if title or is_likely(sample, variables):
        raise Invalid(
            f"the row {shown(', '.join(filter(None, sample[0])))} looks like a "
            f"{'title' if title else 'heading'}, but does not spell {', '.join(variables)}; "
            f"write 'from [{rows.index(sample[0]) + 1}:] …' to skip it, or 'from [0:] …' if it is data"
        )


def refuse_totals(rows: Rows) -> None:
    last = rows[-1] if len(sample_of(rows)) > 2 else None
    if (
        last
        and name_of(last[0]) in _TOTALS
        and not any(name_of(row[0]) in _TOTALS for row in sample_of(rows[:-1]))
    ):
        raise Invalid(
            f"the last row, {shown(', '.join(last))}, looks like totals; "
            "write 'from [:-1] …' to leave it out, or 'from [0:] …' if it is data"
        )


def is_likely(sample: list[Row], variables: Sequence[str] = ()) -> bool:
    """Whether the first row has half of the variables' names, or words above all the columns of numbers."""
    first, *rest = sample
    if variables and 2 * len(set(map(name_of, first)) & set(variables)) >= len(variables):
        return True
    columns = ([row[number] for row in rest if row[number:] and row[number]] for number in range(len(first)))
    above = [top for top, own in zip(first, columns, strict=True) if own and all(map(_NUMBER.fullmatch, own))]
    return (
        bool(above) and _NO_VALUE.isdisjoint(map(str.lower, above)) and not any(map(_NUMBER.fullmatch, first))
    )


def sample_of(rows: Rows) -> list[Row]:
    return list(itertools.islice(filter(None, rows), SAMPLE))
