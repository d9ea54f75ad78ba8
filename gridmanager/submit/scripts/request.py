"""What a script's directives ask for, in no one scheduler's words."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gridmanager.errors import Invalid, shown
from gridmanager.jobs.script import Size, Wording
from gridmanager.submit import limits
from gridmanager.submit.errors import SourceLine

from .directives import Word

_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10})(?::([0-9]{1,10}))?)?")
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)([kmgt]?)(b?)", re.IGNORECASE)


class Option(NamedTuple):
    name: str
    """In full, with its dashes."""
    value: str | None
    place: SourceLine

    @property
    def text(self) -> str:
        return self.value or ""

    @property
    def words(self) -> tuple[str, ...]:
        if self.value is None:
            return (self.name,)
        return (f"{self.name}={self.value}",) if self.name.startswith("--") else (self.name, self.value)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Invalid as error:
            raise self.place.error(f"{self.name}: {error}") from None


@dataclass
class ScriptRequest:
    system: str
    commands: dict[str, Word] = field(default_factory=dict)
    """Submit commands that say the same as a directive."""
    streams: dict[str, Word] = field(default_factory=dict)
    """The paths of `input`, `output` and `error`, as Slurm's patterns. A missing `error` joins `output`."""
    usual_streams: dict[str, str] = field(default_factory=dict)
    """The patterns of those that no directive names."""
    name: str = ""
    indices: Sequence[int] | None = None
    step: int = 1
    nodes: int = 1
    cores: int = 1
    tasks: int = 1
    memory: int | None = None
    gpus: int = 0
    """These four are for each node, and the memory is in MiB."""
    node_names: list[str] = field(default_factory=list)
    wordings: list[Wording] = field(default_factory=list)
    bound: str = ""
    """Why it needs a scheduler of its own kind."""
    exports: dict[str, tuple[str | None, SourceLine]] = field(default_factory=dict)
    """None stands for the value that a variable has here."""
    directory: Word | None = None
    interpreter: str = ""
    rerunnable: bool | None = None
    switches: set[str] = field(default_factory=set)
    """Options for the submit command itself: parsable, quiet, test-only and wait."""
    warnings: list[str] = field(default_factory=list)

    def command(self, name: str, text: object, option: Option) -> None:
        self.commands[name] = Word(str(text), option.place)

    def word(self, options: Sequence[Option], *covers: Size) -> None:
        """A scheduler of the script's kind gets these as they are written. Others can do without."""
        self.wordings.append(Wording(tuple(word for option in options for word in option.words), covers))

    def pass_on(self, option: Option, words: Sequence[str] = ()) -> None:
        """Only a scheduler of the script's kind can honour it."""
        self.wordings.append(Wording(tuple(words or option.words)))
        self.bind(option.place, f"has {' '.join(words or option.words)[:60]}")

    def bind(self, place: SourceLine, why: str) -> None:
        self.bound = self.bound or f"{place.source}{f', line {place.line},' * bool(place.line)} {why}"

    def array(self, text: str, option: Option) -> None:
        """From ranges such as `1-9:2,20`, and then perhaps `%` and how many may be under way."""
        ranges, percent, most = text.partition("%")
        spans = []
        for part in ranges.removeprefix("[").removesuffix("]").split(","):
            if not (found := _RANGE.fullmatch(part.strip())) or int(found[3] or 1) < 1:
                raise Invalid(f"{shown(text)} is not an array; write one such as 1-100, 0-20:5 or 1,4,9%2")
            if not (span := range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))):
                raise Invalid(f"the range {part} runs backwards")
            spans.append(span)
        if sum(map(len, spans)) > limits.JOBS:
            raise Invalid(f"this is over the limit of {limits.JOBS:,} jobs; submit them in parts")
        self.indices = sorted({index for span in spans for index in span}) if spans[1:] else spans[0]
        self.step = 1 if spans[1:] else spans[0].step
        self.commands.pop("max_materialize", None)
        if percent and count(most, 0):
            self.command("max_materialize", most, option)

    def export(self, text: str, option: Option) -> None:
        """From `NAME` and `NAME=VALUE`, with commas between. Quotes keep a comma in a value."""
        for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text):
            name, equals, value = item.lstrip().partition("=")
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise Invalid(
                    f"{shown(name)} is not a variable's name; put quotes around a value with commas"
                )
            bare = value[1:-1] if value[:1] in ("'", '"') and value[1:].endswith(value[0]) else value
            self.exports[name] = (bare if equals else None, option.place)

    def mail(self, options: Sequence[Option], events: set[str], address: Option | None) -> None:
        """`events` are values of `notification`. The script's own scheduler sends mail as it is asked to."""
        self.word(options)
        if events:
            both = {"Complete", "Error"} <= events
            self.command("notification", "Always" if both else min(events), options[0])
        if events and address:
            self.command("notify_user", address.text, address)


def single_dash_options(words: Sequence[Word], arity: Mapping[str, int], joined: bool) -> Iterator[Option]:
    """With `joined`, a one-letter option's value may follow it at once. An unknown one takes what follows."""
    waiting = list(reversed(words))
    while waiting:
        name, place = waiting.pop()
        if not name.startswith("-"):
            raise place.error(f"{shown(name)} is not an option; start a comment with #, and quote any spaces")
        if name not in arity and joined and arity.get(name[:2]):
            yield Option(name[:2], name[2:], place)
            continue
        following = [word.text for word in waiting[:-3:-1] if word.place == place]
        wanted = arity.get(name, bool(following) and not following[0].startswith("-"))
        if len(following) < wanted:
            raise place.error(f"{name} lacks its value")
        yield Option(name, " ".join(waiting.pop().text for _ in range(wanted)) if wanted else None, place)


def count(text: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        hint = "; a directive expands no variables" * ("$" in text)
        raise Invalid(f"{shown(text)} is not a whole number of {least} or more{hint}")
    return int(text)


def mebibytes(text: str, bare: str) -> int:
    """`bare` is the unit of a plain number: b, k or m."""
    if not (found := _SIZE.fullmatch(text)):
        raise Invalid(f"{shown(text)} is not a size; write one such as 500M or 4G")
    return math.ceil(float(found[1]) * 1024.0 ** ("bkmgt".index((found[2] or found[3] or bare).lower()) - 2))


def seconds(text: str) -> int:
    """From `[[HOURS:]MINUTES:]SECONDS`."""
    if not re.fullmatch(r"([0-9]{0,9}:){0,2}[0-9]{0,9}", text) or not text.strip(":"):
        raise Invalid(f"{shown(text)} is not a time; write one such as 1:30:00")
    return sum(int(part or 0) * 60**power for power, part in enumerate(reversed(text.split(":"))))


def pattern(path: str, fields: Mapping[str, str]) -> str:
    """A path as one of Slurm's patterns. `fields` gives what stands there for each of the path's own."""
    parts = re.split(f"({'|'.join(map(re.escape, sorted(fields, key=len, reverse=True)))})", path)
    return "".join(fields.get(part, part.replace("%", "%%")) for part in parts)
