"""What the submit commands say for one job."""

import functools
from collections.abc import Callable
from typing import Any

from gridmanager.attributes import BY_COMMAND, JobAttribute
from gridmanager.errors import Invalid, shown

from . import cells, values
from .errors import SourceLine, SubmitError
from .macros import Definition, Macros

Ad = dict[str, Any]


class JobCommands:
    """The commands' values for the job that the macros stand at: `job["request_memory"]`."""

    def __init__(
        self,
        macros: Macros,
        place: SourceLine,
        warn: Callable[[SourceLine, str], None],
        is_partial: bool = False,
    ) -> None:
        self.macros = macros
        self.is_partial = is_partial
        """They are changes to a job whose other commands are not known."""
        self.directory = macros.directory
        self.environ = macros.environ
        self.place = place
        self._warn = warn
        self._keys: dict[str, str] = {}
        for key in (*macros.definitions, *macros.items):
            if row := BY_COMMAND.get(key):
                spellings = (key, self._keys.get(row.command, key))
                self._keys[row.command], other = sorted(
                    spellings, key=functools.partial(self._precedence, row)
                )
                if other != self._keys[row.command]:
                    self._check_twin(other, self._keys[row.command])

    def _check_twin(self, key: str, chosen: str) -> None:
        macros = self.macros
        if (
            chosen not in macros.overrides
            and not macros.refers_to(key)
            and self._masked(key) != self._masked(chosen)
        ):
            raise self.error(
                key, f"this is another name for '{chosen}', which is given too; keep one of them"
            )

    @property
    def given(self) -> list[JobAttribute]:
        return [BY_COMMAND[name] for name in self._keys]

    def _precedence(self, row: JobAttribute, key: str) -> tuple[bool, int]:
        return key not in self.macros.overrides, row.keys.index(key)

    def __getitem__(self, name: str) -> Any:
        """A command's converted value, or None if it is absent or empty."""
        key = self._keys.get(name)
        if key is None:
            return None
        row, text = BY_COMMAND[key], self._masked(key)
        if (
            (row.path or row.name == "Iwd")
            and row.syntax != "remaps"
            and self.definition(key).text[:1] == '"'
        ):
            text = values.unquoted(text)
        try:
            if cells.is_masked(text):
                return cells.converted(row.command, row.syntax, text)
            return getattr(values, row.syntax)(text) if text else None
        except Invalid as error:
            raise self.error(key, error) from None

    def is_macro(self, name: str) -> bool:
        """Whether another definition refers to this command's, which may then be meant for that alone."""
        return self.macros.refers_to(self._keys.get(name, name))

    def has(self, key: str) -> bool:
        return key in self.macros.definitions or key in self.macros.items

    def text(self, key: str) -> str:
        """A macro's value, to be read as an expression or a plain word."""
        return cells.in_expression(text) if cells.is_masked(text := self._masked(key)) else text

    def _masked(self, key: str) -> str:
        try:
            text = (self.macros.get(key) or "").strip()
        except Invalid as error:
            raise self.error(key, error) from None
        if not values.is_text(text):
            if any(cell in text and not values.is_text(cell) for cell in self.macros.items.values()):
                raise self.error(key, "a row of `queue` is not UTF-8 text; save its table as CSV UTF-8")
            raise self.error(
                key, f"{shown(cells.plain(text))} is not UTF-8 text, or has a NUL byte; save it as UTF-8"
            )
        return text

    def definition(self, name: str) -> Definition:
        key = self._keys.get(name, name)
        defined = None if key in self.macros.items else self.macros.definitions.get(key)
        return defined or Definition(key, "", self.place)

    def error(self, name: str, message: object) -> SubmitError:
        definition = self.definition(name)
        given = ((key, cells.plain(value)) for key, value in self.macros.items.items())
        items = ", ".join(f"{key} = {shown(value)}" for key, value in given if value)
        return definition.place.error(f"{definition.name}: {message}" + (f" (for {items})" if items else ""))

    def warn(self, name: str, message: str) -> None:
        definition = self.definition(name)
        self._warn(definition.place, f"{definition.name}: {message}")
