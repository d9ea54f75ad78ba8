"""Errors that point at the line which caused them."""

from typing import NamedTuple

from gridmanager.errors import UserError


class SubmitError(UserError):
    """A submit description that cannot be queued. The message has the file, line, cause and mend."""


class NoJobs(SubmitError):
    """Its lists have no items, or its counts are 0. The description itself is right."""


class SourceLine(NamedTuple):
    source: str
    line: int = 0

    def say(self, message: object) -> str:
        return f"{self.source}, line {self.line}: {message}" if self.line else f"{self.source}: {message}"

    def error(self, message: object) -> SubmitError:
        return SubmitError(self.say(message))
