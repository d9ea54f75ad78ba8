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


class ScriptCall(NamedTuple):
    """What a command line gives to a batch script."""

    arguments: Sequence[str] = ()
    options: Sequence[str] = ()
    """Those of sbatch."""
    name: str = ""
    """For one that had no file."""
    is_certain: bool = False
    """The file is a script, whatever it looks like."""


@dataclass(frozen=True)
class Translation:
    """One job, or one for each of the `indices`. In literal text, `placeholders` stand for their macros."""

    settings: Sequence[Setting]
    indices: Sequence[int] | None = None
    placeholders: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    switches: frozenset[str] = frozenset()
    """A script's options for the submit command itself, such as `wait`."""

    def statements(self, macros: Macros, source: str) -> Iterator[QueueStatement]:
        for command, text, place, literal in self.settings:
            try:
                macros.define(command, self._protected(text, macros) if literal else text, place)
            except Invalid as error:
                raise place.error(f"{command}: {error}") from None
        rows: list[list[str] | None] = [[str(index)] for index in self.indices or [0]]
        table = ItemTable([INDEX] if self.indices else [], rows, str)
        yield QueueStatement(SourceLine(source), 1, table, range(len(rows)))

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
