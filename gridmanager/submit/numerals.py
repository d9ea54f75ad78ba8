"""Numbers as spreadsheets write them: with a decimal comma, grouped thousands or other digits."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

_DECIMAL_COMMA = re.compile(r"[-+\u2212]?(0,\d+|[\d.\s']+,(\d{1,2}|\d{4,})|\d+,\d+[eE][-+]?\d+)")
"""Where three digits follow, as in 1,234, the comma may set thousands apart."""
_WRITTEN = {
    mark: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}([{other}' ]\d{{3}})+|\d+)([{mark}]\d+)?([eE][-+]?\d+)?", re.ASCII
    )
    for mark, other in (".,", ",.")
}


def has_decimal_comma(cells: Iterable[str]) -> bool:
    return any("," in cell and _DECIMAL_COMMA.fullmatch(cell) for cell in cells)


def plain(cell: str, mark: str) -> str:
    """The cell as a program would write it, if it is a number with this decimal mark; or else as it is."""
    text = cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if not _WRITTEN[mark].fullmatch(text):
        return cell
    return re.sub(rf"[^\d{mark}eE+-]", "", text).replace(mark, ".")
