"""Keeps a table's cell, or a matched file's name, as text while the commands that use it are read.

Each character of the cell that a command's syntax could act on is masked by one of Unicode's private use. The
command is expanded and split with the masks in place, and only then do the characters return.
"""

from __future__ import annotations

import re
from typing import Any

from classads import arguments as v2
from gridmanager.client.quoting import unmatched
from gridmanager.errors import Invalid, shown

from . import values

_FIRST = 0x10FF00
_SPECIAL = " \t\n\r\f\v!\"#$&'()*,;<=>?[\\]^`{|}~"
_MASKS = {ord(character): _FIRST + ord(character) for character in _SPECIAL}
EMPTY = chr(_FIRST)
"""An empty cell, which is an argument all the same."""
_DOUBTFUL_SPACE = chr(_FIRST + 1)
"""It may be part of one argument, or lie between two."""
_DOLLAR = chr(_MASKS[ord("$")])
_PLAIN = {mask: chr(code) for code, mask in _MASKS.items()} | {ord(EMPTY): "", ord(_DOUBTFUL_SPACE): " "}
_RUN = re.compile(f"[{EMPTY}-{chr(_FIRST + 127)}]+")
_MACRO = re.compile(r"(\$\$?\w*\([^()]*\))")
_IN_EXPRESSION = re.compile(r'"([^"]*(?:(?<=\\)"(?!\Z)[^"]*)*)"')
_SHELL_TOKEN = re.compile(rf"\\[^{EMPTY}-{chr(_FIRST + 127)}]|\$\(|['\")]|{_RUN.pattern}", re.DOTALL)


def masked(cell: str, doubtful: bool = False, macros: bool = False) -> str:
    """With `doubtful`, its spaces need quotes around them. With `macros`, it may still refer to some."""
    if is_masked(cell):
        raise Invalid(f"{shown(cell)} has a private-use character, which a job cannot be given")
    if macros and "$" in cell:
        return "".join(part if n % 2 else masked(part) for n, part in enumerate(_MACRO.split(cell)) if part)
    if doubtful:
        return cell.replace(" ", _DOUBTFUL_SPACE).translate(_MASKS)
    return cell.translate(_MASKS) or EMPTY


def is_masked(text: str) -> bool:
    return not text.isascii() and bool(_RUN.search(text))


def plain(text: str) -> str:
    return text if text.isascii() else text.translate(_PLAIN)


def for_ad(text: str) -> str:
    """As `plain`, and so that a match fills in no `$$(…)` of a cell's."""
    return _RUN.sub(lambda run: unmatched(plain(run[0])), text) if _DOLLAR in text else plain(text)


def in_expression(text: str) -> str:
    """Between double quotes a cell is text. Elsewhere it is part of the expression."""

    def filled(found: re.Match[str]) -> str:
        return values.literal(for_ad(found[1].replace('\\"', '"')), found.end() == len(text))

    return for_ad(_IN_EXPRESSION.sub(filled, text))


def converted(command: str, syntax: str, text: str) -> Any:
    """The value of a command whose text has masks."""
    if command == "shell" or syntax == "shell_words":
        return getattr(values, syntax)(_in_shell(text))
    if syntax in ("arguments", "locations"):
        words = values.words(text)
        if _DOUBTFUL_SPACE in text and len(values.words(text.replace(_DOUBTFUL_SPACE, " "))) != len(words):
            raise _doubt()
        joined = v2.join_arguments(list(map(for_ad, words)))
        return joined if syntax == "arguments" else values.locations(values.double_quoted(joined))
    if syntax == "environment":
        return {plain(name): for_ad(value) for name, value in values.environment(text).items()}
    if syntax in ("remaps", "input_remaps"):
        text = _escaped(text, ";=\\")
    text = in_expression(text) if syntax in ("expression", "requirements") else for_ad(text)
    return getattr(values, syntax)(text) if text else None


def _escaped(text: str, special: str) -> str:
    return text.translate(
        {_MASKS[ord(character)]: "\\" + chr(_MASKS[ord(character)]) for character in special}
    )


def _in_shell(line: str) -> str:
    """Quote each cell as suits the quotes that it stands in."""
    open_: list[str] = []

    def replace(token: re.Match[str]) -> str:
        text, inside = token[0], open_[-1] if open_ else ""
        if is_masked(text):
            quoted = "'" + for_ad(text).replace("'", "'\\''") + "'"
            if _DOUBTFUL_SPACE in text and inside in ("", "$("):
                raise _doubt()
            return f"{inside}{quoted}{inside}" if inside in ("'", '"') else quoted
        if text == inside or (text == ")" and inside == "$(") or (inside == "'" and text == "\\'"):
            open_.pop()
        elif inside != "'" and (text in ('"', "$(") or (text == "'" and inside != '"')):
            open_.append(text)
        return text

    return _SHELL_TOKEN.sub(replace, line)


def _doubt() -> Invalid:
    return Invalid(
        "a cell has a space, and may be one argument or several; for one, put its $(…) in single quotes, "
        "as in \"-n '$(name)'\", and for several, end the table's name in .txt"
    )
