"""From a DAG file's text to its statements, and from a statement to its words."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from gridmanager.errors import Invalid, shown
from gridmanager.submit.errors import SourceLine
from gridmanager.workflows.graph import Inline

_MAY_HAVE_INLINE = frozenset({"JOB", "DATA", "FINAL", "SERVICE", "PROVISIONER", "SUBMIT_DESCRIPTION"})
_OPENING = re.compile(r"(\S+)\s+(?:\{|@=(\S*))")
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_WORD = re.compile(rf"({_QUOTED})(?!\S)|\S+")
_PAIR = re.compile(rf"""\s*+([^\s="']++)\s*+=\s*+(?:({_QUOTED})|([^\s"']++))(?!\S)""")
_ESCAPE = re.compile(r"""\\([\\"'])""")
_NUMBER = re.compile(r"[-+]?[0-9]{1,10}")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


class StatementRefused(Invalid):
    """The statement is well formed, so its syntax would be no help."""


class Statement(NamedTuple):
    keyword: str
    """In capitals, with `_` for `-`."""
    rest: str
    place: SourceLine
    inline: Inline | None = None


def keyword(word: str) -> str:
    return word.upper().replace("-", "_")


def statements(text: str, source: str) -> Iterator[Statement]:
    numbered = enumerate(text.split("\n"), 1)
    for number, line in _joined(numbered):
        place = SourceLine(source, number)
        if not line.isascii() and _NOT_UTF8.search(line):
            raise place.error("this line is not UTF-8 text; save the file as UTF-8")
        first, *others = line.split(None, 1)
        word, rest = keyword(first), others[0] if others else ""
        if word in _MAY_HAVE_INLINE and (opening := _OPENING.fullmatch(rest)):
            body, options = _inline(numbered, opening[2], place)
            yield Statement(word, f"{opening[1]} {options}", place, Inline(body, place))
        else:
            yield Statement(word, rest, place)


def _joined(numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Lines without comments and blanks, joined at a closing backslash."""
    pieces: list[str] = []
    start = 0
    for number, raw in numbered:
        if not (line := raw.strip()) or line.startswith(("#", "//")):
            continue
        if line[-1] == "\\":
            start = start if pieces else number
            pieces.append(line[:-1])
        elif pieces:
            yield start, " ".join([*pieces, line]).strip()
            pieces = []
        else:
            yield number, line
    if line := " ".join(pieces).strip():
        yield start, line


def _inline(numbered: Iterator[tuple[int, str]], tag: str | None, place: SourceLine) -> tuple[str, str]:
    """The description that begins here, and what follows its end on the same line."""
    if tag == "":
        raise place.error("'@=' needs a word that will end the description, as in '@=END'")
    end, body = "}" if tag is None else f"@{tag}", list[str]()
    for _, line in numbered:
        first, *others = line.split(None, 1) or [""]
        if first == end:
            return "\n".join(body), "".join(others)
        body.append("" if first.startswith("//") else line)
    raise place.error(f"the description that starts here never ends; add a line with {end}")


def unquoted(word: str) -> str:
    return _ESCAPE.sub(r"\1", word[1:-1]) if "\\" in word else word[1:-1]


def pairs(text: str) -> Iterator[tuple[str, str]]:
    """The names and values of a VARS line."""
    position = 0
    while position < len(text):
        if not (pair := _PAIR.match(text, position)):
            raise Invalid(f'{shown(text[position:].strip())} is not name="value" (inside it, a quote is \\")')
        yield pair[1], pair[3] or unquoted(pair[2])
        position = pair.end()


class Words:
    """Takes a statement's words from the left. A word that is missing or wrong raises Invalid."""

    __slots__ = ("_left",)

    def __init__(self, text: str) -> None:
        if '"' in text or "'" in text:
            self._left = [unquoted(word[1]) if word[1] else word[0] for word in _WORD.finditer(text)][::-1]
        else:
            self._left = text.split()[::-1]

    def __bool__(self) -> bool:
        return bool(self._left)

    def take(self, what: str) -> str:
        if not self._left or not self._left[-1]:
            raise Invalid(f"{what} is missing")
        return self._left.pop()

    def number(self, what: str, least: int = -(2**31), most: int = 2**31 - 1) -> int:
        return number(self.take(what), what, least, most)

    def has(self, word: str) -> bool:
        """Take the next word if it is this keyword."""
        if found := bool(self._left) and keyword(self._left[-1]) == word:
            self._left.pop()
        return found

    def end(self) -> None:
        if self._left:
            hint = " (a comment needs a line of its own)" if self._left[-1].startswith("#") else ""
            raise Invalid(f"{shown(self._left[-1])} is not expected here{hint}")


def number(word: str, what: str, least: int = -(2**31), most: int = 2**31 - 1) -> int:
    if not _NUMBER.fullmatch(word):
        raise Invalid(f"{what} must be a whole number, not {shown(word)}")
    if not least <= int(word) <= most:
        raise Invalid(f"{what} must be from {least} to {most}, not {word}")
    return int(word)
