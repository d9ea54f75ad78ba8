"""Jobs that were described in another language, and put into submit commands. So they get the same ads."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gridmanager.client.quoting import unmatched
from gridmanager.errors import Invalid

from .description import Description
from .errors import SourceLine
from .macros import Macros
from .queueing import QueueStatement
from .sources import Sources

INDEX = "index"
"""The macro that numbers the jobs of a translation."""


class Setting(NamedTuple):
    command: str
    text: str
    place: SourceLine
    literal: bool = True
    """No `$(…)` or `$$(…)` in its text is expanded."""


class Translation(Description):
    """One job for each of the `indices`. In literal text, each of the `placeholders` stands for its macro."""

    def __init__(
        self,
        settings: Iterable[Setting],
        source: str,
        sources: Sources,
        overrides: Sequence[str] = (),
        *,
        is_file: bool = False,
        indices: range = range(1),
        placeholders: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__([], source, overrides, sources)
        self._is_file = is_file
        self._settings = list(settings)
        self._indices = indices
        self._placeholders = placeholders or {}

    def _statements(self, macros: Macros) -> Iterator[QueueStatement]:
        for command, text, place, literal in self._settings:
            try:
                macros.define(command, self._protected(text, macros) if literal else text, place)
            except Invalid as error:
                raise place.error(f"{command}: {error}") from None
        variables, rows = [INDEX] if self._placeholders else [], list(map(str, self._indices))
        yield QueueStatement(SourceLine(self._source), 1, variables, rows, range(len(rows)))

    def _protected(self, text: str, macros: Macros) -> str:
        """The text as references to built-in macros, whose values are never expanded."""
        pattern = "|".join(map(re.escape, self._placeholders))
        names = []
        for part in re.split(f"({pattern})", text) if pattern else [text]:
            if not (name := self._placeholders.get(part)):
                name = f"literal.{len(macros.built_in)}"
                macros.built_in[name] = unmatched(part)
            names.append(name)
        return "".join(f"$({name})" for name in names)
