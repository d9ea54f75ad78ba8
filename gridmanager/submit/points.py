"""The jobs of a `queue` statement as points of a study: their numbers, their parameters and what they run."""

from __future__ import annotations

import itertools
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gridmanager import parameters
from gridmanager.attributes import BY_COMMAND

from . import cells, limits, review
from .macros import COUNTERS, Macros
from .queueing import QueueStatement

_COMPUTING = frozenset(
    {"executable", "shell", "arguments", "environment", "input", "transfer_input_files", "initialdir"}
    | {"software", "modules", "container_image", "docker_image", "remote_initialdir"}
)
"""The commands that decide what a job computes, and not where it runs or where its results go."""
_REQUESTS = ("request_", "retry_request_", "batch_runtime", "retry_batch_runtime", "batch_queue", "priority")
_LITERAL = re.compile(r"\$\((literal\.\d+)\)")


class Point(NamedTuple):
    parameters: dict[str, str]
    telling: Collection[str]
    """Those that make a difference to its job. The others are remarks, or only size its request."""
    row: int | None
    """The place of its row, if the job goes by that: it uses $(Row), or is told only its $(Process)."""


class Extension(NamedTuple):
    """Keeps a description to the jobs that a study lacks."""

    study: int
    size: int
    """The study's, from which $(Process) goes on counting."""
    chosen: Sequence[int]
    """The jobs' places among all of the description's."""
    files: str | None = None
    """Which are meant if the code has changed: `same` or `new`."""


def within_limit(before: int, queue: QueueStatement) -> int:
    """How many jobs there are with those of this statement."""
    if (total := before + queue.count * len(queue.selected)) > limits.JOBS:
        raise queue.place.error(f"this is over the limit of {limits.JOBS:,} jobs; submit them in parts")
    return total


def advance(
    macros: Macros, queue: QueueStatement, wanted: Iterator[bool], cluster: int, proc: int, start: int
) -> Iterator[int]:
    """Move the macros to each of a statement's jobs that is `wanted`, and yield the index of its row."""
    macros.forget()
    shadowed = [name for name in COUNTERS if name in macros.definitions or name in queue.table.variables]
    for index in queue.selected:
        items, row = queue.items(index), str(index)
        for step in itertools.compress(range(queue.count), wanted):
            number = str(start + proc)
            counters = {
                "process": number,
                "procid": number,
                "step": str(step),
                "row": row,
                "itemindex": row,
                "jobid": f"{cluster}.{proc}",
            }
            for name in shadowed:
                del counters[name]
            macros.start_job(counters, items)
            yield index
            proc += 1


def parameters_at(macros: Macros, queue: QueueStatement, index: int) -> dict[str, str]:
    """The cells of a row as they were typed, but for those that the command line overrides."""
    row, found = queue.table.rows[index] or [], {}
    for column, name in enumerate(queue.table.variables if queue.has_items else ()):
        text = row[column] if column < len(row) else ""
        found[name.removeprefix("my.")] = (
            cells.plain(macros.items[name]) if name in macros.overrides else text
        )
    return found


def points_of(macros: Macros, queue: QueueStatement) -> Iterator[Point]:
    """One for each job of the statement."""
    variables = queue.table.variables
    settings = (key for key in (*macros.definitions, *variables) if review.is_setting(key))
    used = _reached(macros, (key for key in settings if not key.startswith(_REQUESTS)))
    telling = [name.removeprefix("my.") for name in variables if name in used]
    has_row = not used.isdisjoint({"row", "itemindex"} - {*variables, *macros.definitions})
    computing = _computing(macros)
    has_row |= queue.has_items and computing.isdisjoint(variables) and bool(computing & {"process", "procid"})
    for index in queue.selected:
        macros.start_job({}, queue.items(index))
        point = Point(parameters_at(macros, queue, index), telling, index if has_row else None)
        yield from [point] * queue.count


def recipe_of(macros: Macros, queue: QueueStatement, files: Iterable[str]) -> str:
    """The value of RECIPE. `files` are the submit file and the tables that it has read."""
    used = _computing(macros)
    checksums = {name.removeprefix("my."): "" for name in queue.table.variables if name in used}
    for key in sorted((used & macros.definitions.keys()) - set(queue.table.variables)):
        text = _LITERAL.sub(lambda found: macros.built_in.get(found[1], ""), macros.definitions[key].text)
        checksums[key] = f"{zlib.crc32(text.encode(errors='surrogatepass')):x}"
    return parameters.encode(checksums | {"": "/".join(sorted(set(map(os.path.basename, files))))})


def _computing(macros: Macros) -> set[str]:
    commands = (key for key in macros.definitions if key in BY_COMMAND)
    return _reached(macros, (key for key in commands if BY_COMMAND[key].command in _COMPUTING))


def _reached(macros: Macros, keys: Iterable[str]) -> set[str]:
    """Those, and the macros that they refer to."""
    reached, waiting = set[str](), list(keys)
    while waiting:
        if (key := waiting.pop()) not in reached:
            reached.add(key)
            if key in macros.definitions and "$" in (text := macros.definitions[key].text):
                waiting += review.macros_in([f".{text}"])
    return reached
