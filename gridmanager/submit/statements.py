"""Runs the statements of a submit file in order: definitions, conditions, includes and `queue`."""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gridmanager.errors import Invalid, shown

from . import limits, queueing, slips, use, values
from .errors import SourceLine
from .macros import Macros
from .sources import Sources

# What `if version` compares with: the HTCondor release whose manual defines the language read here.
LANGUAGE_VERSION = (25, 0, 0)

_ASSIGNMENT = re.compile(r"([^\s=@:]+(?::[^\s=@)]*\)[^\s=@]*)?)\s*(@?=)\s*(.*)", re.DOTALL)
_NAME = re.compile(r"\+?[\w./]+", re.ASCII)
_CONDITION = re.compile(r"(if|elif|else\s+if|else|endif)(?:\s+(?!=)(.*))?", re.IGNORECASE)
_QUEUE = re.compile(r"queue(?:\s+(.*))?", re.IGNORECASE)
_DIRECTIVE = re.compile(r"(include|error|warning|use)\b([^:=]*):\s*(.*)", re.IGNORECASE)
_INCLUDE_OPTIONS = re.compile(r"(ifexists?)?\s*(?:(command|output)(?:\s+into\s+(.+))?)?", re.IGNORECASE)
_VERSION = re.compile(r"version\s*([<>]=?|[=!]=)\s*(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


def macro_name(name: str) -> str:
    """Check the left side of a definition. `+Attr` is short for `MY.Attr`."""
    if not _NAME.fullmatch(name):
        raise Invalid(f"{shown(name)} is not a name; use letters, digits and underscores")
    return "MY." + name[1:] if name[0] == "+" else name


class _Lines:
    """A file's logical lines: trimmed, joined at a closing backslash, without comments and blanks."""

    def __init__(self, lines: list[str], first: int) -> None:
        self._numbered = enumerate(lines, first)
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        pieces: list[str] = []
        for number, raw in self._numbered:
            line = raw.strip()
            if line.startswith("#"):
                continue
            if not pieces:
                self.number = number
            pieces.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                line, pieces = "".join(pieces).strip(), []
                if line:
                    yield line
        if line := "".join(pieces).strip():
            yield line

    def until(self, end: str) -> str:
        body: list[str] = []
        for line in self:
            if line == end:
                return "\n".join(body)
            body.append(line)
        raise Invalid(f"the value that starts here never ends; add a line with {end}")


@dataclass
class _Branch:
    place: SourceLine
    active: bool
    settled: bool
    in_else: bool = False


class Interpreter:
    def __init__(self, macros: Macros, sources: Sources, warn: Callable[[SourceLine, str], None]) -> None:
        self.before_queue: Callable[[], None] = lambda: None
        self._macros = macros
        self._sources = sources
        self._warn = warn
        self._includes = 0

    def run(
        self, text: list[str], source: str, depth: int = 0, first_line: int = 1
    ) -> Iterator[queueing.QueueStatement]:
        """Yield each `queue` statement while the macros are as it finds them."""
        lines = _Lines(text, first_line)
        branches: list[_Branch] = []
        for line in lines:
            place = SourceLine(source, lines.number)
            active = not branches or branches[-1].active
            try:
                if match := _CONDITION.fullmatch(line):
                    self._branch(branches, match[1].lower(), match[2] or "", place)
                elif match := _ASSIGNMENT.fullmatch(line):
                    name, sign, value = match.groups()
                    if sign == "@=":
                        value = lines.until("@" + value)
                    elif active:
                        slips.check(name, value)
                    if active:
                        self._define(name, value, place)
                elif not active:
                    continue
                elif match := _QUEUE.fullmatch(line):
                    slips.check("queue", match[1] or "")
                    self.before_queue()
                    arguments = self._macros.expand(match[1] or "").strip()
                    yield queueing.parse(
                        arguments, place, iter(lines), self._sources, self._warn, self._macros.refers_to
                    )
                elif match := _DIRECTIVE.fullmatch(line):
                    yield from self._directive(match[1].lower(), match[2].strip(), match[3], place, depth)
                else:
                    raise Invalid(f"{shown(line)} is not understood; write 'name = value' or 'queue'")
            except Invalid as error:
                raise place.error(error) from None
        if branches:
            message = "an 'if' is still open at the end of the file; add 'endif'"
            if skipped := next((branch for branch in branches if not branch.active), None):
                raise skipped.place.error(message)
            self._warn(SourceLine(source), message)

    def _define(self, name: str, value: str, place: SourceLine) -> None:
        if name.lower() == "queue":
            raise Invalid(f"'queue' takes no '='; write {shown('queue ' + value)}")
        if name.lower() in ("cluster", "process"):
            raise Invalid(f"{name}: $({name}) is part of the job's id, and cannot be set; rename it")
        self._macros.define(macro_name(self._macros.expand(name)), value, place)

    def _branch(self, branches: list[_Branch], word: str, condition: str, place: SourceLine) -> None:
        if word.startswith("else") and word.endswith("if"):
            word = "elif"
        if word == "if":
            branches.append(_Branch(place, active=False, settled=bool(branches) and not branches[-1].active))
        elif not branches:
            raise Invalid(f"'{word}' has no 'if' before it; add one or remove this line")
        if word in ("else", "endif") and condition and not condition.startswith("#"):
            raise Invalid(f"'{word}' stands alone on its line; for a further condition write 'elif'")
        branch = branches[-1]
        if word == "endif":
            branches.pop()
        elif branch.in_else:
            raise Invalid(f"'{word}' comes after 'else'; close that with 'endif' first")
        elif word != "else" and not condition:
            raise Invalid(f"'{word}' needs a condition, such as 'defined NAME'")
        else:
            branch.in_else = word == "else"
            branch.active = not branch.settled and (branch.in_else or self._holds(condition))
            branch.settled |= branch.active

    def _holds(self, condition: str) -> bool:
        text = self._macros.expand(condition).strip()
        negated = text.startswith("!")
        text = text.removeprefix("!").strip()
        words = text.lower().split()
        if not words:
            result = False
        elif words[0] == "defined" and len(words) <= 2:
            result = len(words) == 2 and self._is_defined(words[1])
        elif match := _VERSION.fullmatch(text):
            version = tuple(int(part) for part in match.groups()[1:] if part)
            result = _COMPARISONS[match[1]](LANGUAGE_VERSION[: len(version)], version)
        elif _NUMBER.fullmatch(text):
            result = float(text) != 0
        elif text.lower() in values.TRUTH:
            result = values.TRUTH[text.lower()]
        else:
            raise Invalid(
                f"{shown(text)} is not a simple condition; use true, false, a number, 'defined NAME' or "
                "'version >= X.Y', or define 'test = EXPRESSION' and write 'if $INT(test)'"
            )
        return result != negated

    def _is_defined(self, key: str) -> bool:
        self._macros.used.add(key)
        if definition := self._macros.definitions.get(key):
            return bool(definition.text)
        return bool(self._macros.get(key) or key in values.TRUTH or _NUMBER.fullmatch(key))

    def _directive(
        self, word: str, options: str, text: str, place: SourceLine, depth: int
    ) -> Iterator[queueing.QueueStatement]:
        if word != "use" or text.startswith("$"):  # a template's arguments expand when a job is made
            text = self._macros.expand(text).strip()
        if word == "error":
            raise Invalid(text or "the file stops here with an 'error' statement")
        if word == "warning":
            self._warn(place, text)
            return
        self._includes += 1
        if depth >= limits.INCLUDE_DEPTH or self._includes > limits.INCLUDES:
            raise Invalid(
                f"includes go past the limit of {limits.INCLUDE_DEPTH} deep or {limits.INCLUDES:,} in all; "
                "check whether a file includes itself"
            )
        options = self._macros.expand(options)
        if word == "use":
            for path, lines in use.templates(options, text, self._sources):
                yield from self.run(lines, path, depth + 1)
        else:
            yield from self.run(self._included(options, text), text, depth + 1)

    def _included(self, options: str, name: str) -> list[str]:
        match = _INCLUDE_OPTIONS.fullmatch(options)
        if not match or not name:
            raise Invalid("write 'include [ifexist] : FILE' or 'include command [into FILE] : COMMAND'")
        optional, command, cache = match.groups()
        if not command and not name.endswith("|"):
            if optional and not self._sources.exists(name):
                return []
            return self._sources.file(name)
        if cache and self._sources.exists(cache):
            return self._sources.file(cache)
        lines = self._sources.output(name.removesuffix("|"))
        if cache:
            self._sources.once(f"saved {cache}", lambda: self._sources.save(cache, lines))
        return lines
