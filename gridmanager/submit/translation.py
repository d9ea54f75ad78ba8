"""Jobs that were described in another language, and put into submit commands. So they get the same ads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gridmanager.client.quoting import unmatched
from gridmanager.errors import Invalid

from .errors import SourceLine
from .macros import Macros
from .queueing import QueueStatement
from .tables import ItemTable

INDEX = "index"
"""The macro that numbers the jobs of a translation."""


class Setting(NamedTuple):
    command: str
    text: str
    place: SourceLine
    literal: bool = True
    """No `$(…)` or `$$(…)` in its text is expanded."""


@dataclass(frozen=True)
class Translation:
    """One job for each of the `indices`. In literal text, each of the `placeholders` stands for its macro."""

    settings: Sequence[Setting]
    indices: range = range(1)
    placeholders: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()

    def statements(self, macros: Macros, source: str) -> Iterator[QueueStatement]:
        for command, text, place, literal in self.settings:
            try:
                macros.define(command, self._protected(text, macros) if literal else text, place)
            except Invalid as error:
                raise place.error(f"{command}: {error}") from None
        table = ItemTable([INDEX] if self.placeholders else [], [[str(index)] for index in self.indices], str)
        yield QueueStatement(SourceLine(source), 1, table, range(len(self.indices)))

    def _protected(self, text: str, macros: Macros) -> str:
        """The text as references to built-in macros, whose values are never expanded."""
        pattern = "|".join(map(re.escape, self.placeholders))
        names = []
        for part in re.split(f"({pattern})", text) if pattern else [text]:
            if not (name := self.placeholders.get(part)):
                name = f"literal.{len(macros.built_in)}"
                macros.built_in[name] = unmatched(part)
            names.append(name)
        return "".join(f"$({name})" for name in names)
