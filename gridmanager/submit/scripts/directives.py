"""Finds a batch script's directives, and splits them into words."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gridmanager.submit.errors import SourceLine

PREFIXES = {"slurm": "#SBATCH", "pbs": "#PBS", "sge": "#$", "lsf": "#BSUB"}
_DIRECTIVE = {
    "slurm": re.compile(r"#SBATCH"),
    "pbs": re.compile(r"#PBS(?=\s|$)"),
    "sge": re.compile(r"#\$(?=\s*-[A-Za-z@])"),
    "lsf": re.compile(r"#BSUB(?=\s|$)"),
}
_QUEUE = re.compile(r"\s*queue(\s+[^=\s].*|\s*)", re.IGNORECASE)
_SUBMITTER = re.compile(r"\b(condor_submit|grid)\b(?!/)")


class Word(NamedTuple):
    text: str
    place: SourceLine


def system_of(lines: Sequence[str]) -> str | None:
    """The batch system whose directives it has, even misplaced ones."""
    comments = [line.lstrip() for line in lines if "#" in line]
    return next((system for system, start in _DIRECTIVE.items() if any(map(start.match, comments))), None)


def is_script(lines: Sequence[str]) -> bool:
    """Whether a file is a batch script rather than a submit file."""
    has_interpreter = lines[0].startswith("#!") and not _SUBMITTER.search(lines[0])
    if any(map(_QUEUE.fullmatch, lines)):
        return has_interpreter and bool(system_of(lines))
    return has_interpreter or bool(system_of(lines))


def words_of(
    lines: Sequence[str], system: str, source: str, warn: Callable[[SourceLine, str], None]
) -> Iterator[Word]:
    """Only Grid Engine reads on after the first command."""
    first_command, told = 0, set[str]()
    for number, line in enumerate(lines, 1):
        place, text = SourceLine(source, number), line.strip()
        kind = next((kind for kind, start in _DIRECTIVE.items() if start.match(text)), None)
        if kind is None:
            first_command = first_command or (number if text and text[0] != "#" else 0)
            continue
        if kind != system:
            why = f"{PREFIXES[kind]} lines are ignored, since the script has {PREFIXES[system]} lines"
        elif first_command and system != "sge":
            why = (
                f"as by its scheduler, directives after the first command (line {first_command}) are ignored"
            )
        elif line[0].isspace() and system != "pbs":
            why = "as by its scheduler, directives that are indented are ignored"
        else:
            yield from (Word(word, place) for word in _split(text.removeprefix(PREFIXES[kind]), place))
            continue
        if why not in told:
            told.add(why)
            warn(place, why)


def _split(text: str, place: SourceLine) -> list[str]:
    """Quotes group, a backslash escapes, and a # outside quotes starts a comment."""
    try:
        words = shlex.split(text, comments=True)
    except ValueError:
        raise place.error("a quote in this directive is not closed") from None
    for word in (word for word in words if word[:1] in ("\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}")):
        raise place.error(f"{word} starts with a typographic dash; type it again with - or --")
    return words
