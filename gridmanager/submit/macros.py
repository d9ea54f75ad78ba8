"""The macro table, and the expansion of `$(name)` and `$FUNCTION(...)` in text."""

from __future__ import annotations

import contextlib
import functools
import random
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gridmanager.errors import Invalid

from . import cells, functions, headings, limits
from .errors import SourceLine
from .sources import Sources

COUNTERS = ("process", "procid", "step", "row", "itemindex", "jobid")
"""The macros that number the jobs of a `queue` statement."""
_TOKEN = re.compile(rf"\$\$|\$({functions.NAME_PATTERN}|)\(|[()]")
_NAME = re.compile(r"[\w./]+", re.ASCII)
_TOO_DEEP = f"macros are nested more than {limits.MACRO_DEPTH} deep; flatten them"
_TOO_LONG = f"the value is longer than the limit of {limits.VALUE_CHARACTERS:,} characters; put it in a file"


class Definition(NamedTuple):
    name: str
    text: str
    place: SourceLine


class _Call(NamedTuple):
    """`$name(body)`. A plain `$(macro)`, which is nearly every call, also has the macro's key."""

    name: str
    body: Template
    function: Callable[[Macros, str], str]
    key: str


Template = tuple[str | _Call, ...]


def _reference(macros: Macros, body: str) -> str:
    name, colon, default = body.partition(":")
    if not _NAME.fullmatch(name):
        if (column := headings.name_of(body)) in macros.items:
            raise Invalid(f"$({body}) is no macro; for that column, write $({column})")
        return f"$({body})"  # Such as a shell's $(date +%s).
    value = macros.get(name.lower())
    if value is None and not colon:
        macros.undefined.add(name)
    return value if value and not (colon and value == cells.EMPTY) else default


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Template:
    parts: list[str | _Call] = []
    open_calls: list[tuple[str, list[str | _Call], int]] = []
    position = depth = 0
    for token in _TOKEN.finditer(text):
        if token[1] is not None:
            if len(open_calls) == limits.MACRO_DEPTH:
                raise Invalid(_TOO_DEEP)
            parts.append(text[position : token.start()])
            open_calls.append((token[1], parts, depth))
            parts, position, depth = [], token.end(), 0
        elif token[0] == "(":
            depth += 1
        elif token[0] == ")" and depth:
            depth -= 1
        elif token[0] == ")" and open_calls:
            last = text[position : token.start()]
            body = (*parts, last)
            name, parts, depth = open_calls.pop()
            key = last.lower() if not name and len(body) == 1 and _NAME.fullmatch(last) else ""
            parts.append(_Call(name, body, functions.named(name) if name else _reference, key))
            position = token.end()
    parts.append(text[position:])
    for name, before, _ in reversed(open_calls):
        parts = [*before, f"${name}(", *parts]
    return tuple(part for part in parts if part)


class Macros:
    """Macros by lower-case key, expanded when they are used.

    Expansion sets `varied` when it reads something that differs from job to job. Values that do not
    vary are kept until the next definition, and the others until the next job.
    """

    def __init__(self, built_in: dict[str, str], sources: Sources, seed: int | None = None) -> None:
        self.random = random.Random(seed)
        self.directory = sources.directory
        self.environ = sources.environ
        self.variable: Callable[[str], str | None] = sources.variable
        self.definitions: dict[str, Definition] = {}
        self.overrides: dict[str, Definition] = {}
        self.used: set[str] = set()
        self.undefined: set[str] = set()
        self.varied = False
        self.computed = False
        """A function, a default or a macro's name has been worked out from something that varies."""
        self.built_in = built_in
        self.now = int(built_in.get("submit_time") or time.time())
        self._in_file: dict[str, str] = {}
        self._fixed: dict[str, str | None] = {}
        self._this_job: dict[str, str] = {}
        self.items: Mapping[str, str] = {}
        self._expanding: list[str] = []

    def define(self, name: str, text: str, place: SourceLine) -> None:
        key = name.lower()
        self._in_file[key] = text = self._with_earlier(key, text, self._in_file.get(key))
        if override := self.overrides.get(key):
            text, place = self._with_earlier(key, override.text, text), override.place
        earlier = self.definitions.get(key)
        self.definitions[key] = Definition(earlier.name if earlier else name, text, place)
        self.used.discard(key)
        self._fixed.clear()

    def undefine(self, name: str) -> None:
        for table in (self.definitions, self._in_file):
            table.pop(name.lower(), None)
        self._fixed.clear()

    def varies(self, key: str, variables: Sequence[str]) -> bool:
        """Whether its value may differ among the jobs of a `queue` statement with these variables."""
        self.start_job(dict.fromkeys(COUNTERS, "0"), dict.fromkeys(variables, ""))
        self.varied = False
        with contextlib.suppress(Invalid):  # which its first job shows
            self.get(key)
            if not self.varied:
                return False
        self.forget()
        return True

    def override(self, name: str, text: str, place: SourceLine) -> None:
        """Define a macro that neither later definitions nor the variables of `queue` replace."""
        key = name.lower()
        if earlier := self.overrides.get(key):
            text = self._with_earlier(key, text, earlier.text)
        self.overrides[key] = Definition(name, text, place)
        self.definitions[key] = Definition(name, self._with_earlier(key, text, None), place)

    def refers_to(self, key: str) -> bool:
        """Whether any definition so far has it as `$(key)`, or as a function's argument.

        One that is overridden counts too, so that an override does not change how a table is read.
        """
        use = re.compile(rf"\$\w*\((?:[^()]*,)?\s*{re.escape(key)}\s*[):,]", re.IGNORECASE)
        texts = (*(definition.text for definition in self.definitions.values()), *self._in_file.values())
        return any(map(use.search, texts))

    def start_job(self, counters: dict[str, str], items: Mapping[str, str]) -> None:
        if self.overrides and (keys := self.overrides.keys() & items.keys()):
            self._this_job, self.items = dict(counters), items  # what the overrides may build on
            given = {key: self._with_earlier(key, self.overrides[key].text, items[key]) for key in keys}
            items = {**items, **given}
        self._this_job, self.items = counters, items

    @property
    def of_this_job(self) -> Iterable[str]:
        """The macros that have been found to vary."""
        return self._this_job.keys()

    def forget(self) -> None:
        """Drop all expanded values, because other names are about to vary."""
        self._fixed.clear()
        self.start_job({}, {})

    def get(self, key: str) -> str | None:
        """The expanded value of a macro, or None if it is not defined."""
        value = self._this_job.get(key)
        if value is not None:
            self.varied = True
            return value
        if key in self._fixed:
            return self._fixed[key]
        self.used.add(key)
        varied_before, self.varied = self.varied, key in self.items
        if self.varied:
            value = self._expand_macro(key, self.items[key])
        elif definition := self.definitions.get(key):
            value = self._expand_macro(key, definition.text)
        else:
            value = self.built_in.get(key)
        if self.varied and value is not None:
            self._this_job[key] = value
        else:
            self._fixed[key] = value
            self.varied = varied_before
        return value

    def expand(self, text: str) -> str:
        return self._fill(_parse(text)) if "$" in text else text

    def _expand_macro(self, key: str, text: str) -> str:
        if "$" not in text:
            return text
        if key in self._expanding:
            circle = " -> ".join([*self._expanding[self._expanding.index(key) :], key])
            raise Invalid(f"macros refer to each other in a circle ({circle}); rename one")
        return self._nested(key, _parse(text))

    def _nested(self, key: str, template: Template) -> str:
        if len(self._expanding) >= limits.MACRO_DEPTH:
            raise Invalid(_TOO_DEEP)
        self._expanding.append(key)
        try:
            return self._fill(template)
        finally:
            self._expanding.pop()

    def _fill(self, template: Template) -> str:
        result = ""
        for part in template:
            if isinstance(part, str):
                result += part
            elif part.key and (value := self.get(part.key)) is not None:
                result += value
            else:
                varied_before, self.varied = self.varied, False
                result += part.function(self, self._nested("$", part.body))
                self.computed |= self.varied
                self.varied |= varied_before
            if len(result) > limits.VALUE_CHARACTERS:
                raise Invalid(_TOO_LONG)
        return result

    def _with_earlier(self, key: str, text: str, earlier: str | None) -> str:
        """Resolve a definition's references to itself, as in `arguments = $(arguments) -v`."""

        def rewrite(template: Template) -> str:
            result = ""
            for part in template:
                if isinstance(part, str):
                    result += part
                    continue
                body = rewrite(part.body)
                name, _, default = body.partition(":")
                if name.lower() != key or part.name[:1] not in ("", "F"):
                    result += f"${part.name}({body})"
                elif part.name:
                    result += part.function(self, name)
                else:
                    result += earlier or self.built_in.get(key, default)
                if len(result) > limits.VALUE_CHARACTERS:
                    raise Invalid(_TOO_LONG)
            return result

        if len(text) > limits.VALUE_CHARACTERS:
            raise Invalid(_TOO_LONG)
        return rewrite(_parse(text)) if f"({key}" in text.lower() else text
