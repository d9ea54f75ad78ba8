"""Tables for people and JSON for scripts. Text from jobs and sites never becomes control codes."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gridmanager import parameters
from gridmanager.errors import amount as amount
from gridmanager.errors import plain as plain
from gridmanager.errors import plural as plural

MEASURED_ROWS = 2000
"""Columns take their widths from this many rows, so that a long listing streams."""

_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')

GROUPS = {
    "done": ("completed",),
    "failed": ("failed",),
    "running": ("running", "collecting"),
    "idle": ("idle", "submitting", "queued", "vacating"),
    "held": ("held", "holding"),
    "removed": ("removed", "removing"),
}
GROUP_OF = {state: group for group, states in GROUPS.items() for state in states}


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> Iterator[str]:
    """The lines of a table. With no rows, that is the line `empty` if one is given."""
    cells = ([plain(cell) for cell in row] for row in rows)
    first = [list(heads), *itertools.islice(cells, MEASURED_ROWS)]
    if empty and len(first) == 1:
        first = [[empty]]
    widths = [max(map(len, column)) for column in zip(*first, strict=True)]
    for row in itertools.chain(first, cells):
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def cut(text: str) -> str:
    """For a cell that is not the last of its row."""
    return text if len(text) <= 40 else f"{text[:37]}..."


def show(lines: Iterable[str]) -> None:
    """Print lines, with any control characters in them escaped."""
    sys.stdout.writelines(f"{plain(line)}\n" for line in lines)


def show_table(heads: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> None:
    show(table(heads, rows, empty))


def show_json_list(values: Iterable[Any]) -> None:
    """One value on each line. Nothing is printed if reading the first one fails."""
    opening = "[\n"
    for value in values:
        sys.stdout.write(opening + json.dumps(value))
        opening = ",\n"
    print("[]" if opening == "[\n" else "\n]")


def show_csv(heads: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Text is always in quotes."""
    import csv

    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_without_formulas, row) for row in itertools.chain([heads], rows))


def _without_formulas(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, even in quotes. One that splits its rows at
    semicolons finds cells in the middle of ours."""
    if type(value) is not str or (value.isprintable() and not _FORMULA.search(value)):
        return value
    return value if parameters.number(value) is not None else _FORMULA.sub(r"\1'", plain(value))


def warn(messages: Iterable[str], label: str = "warning") -> None:
    for message in messages:
        print(f"grid: {label}: {plain(message)}", file=sys.stderr)


def grouped(counts: Mapping[Any, int]) -> dict[str, int]:
    return {name: sum(counts.get(state, 0) for state in states) for name, states in GROUPS.items()}


def tally(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in grouped(counts).items() if number) or "no jobs"


def causes(groups: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for group in groups:
        jobs = ", ".join(group["jobs"]) + (", ..." if group["count"] > len(group["jobs"]) else "")
        examples = f" ({jobs})" * bool(group["jobs"])
        choice = (
            f" [--cause {group['id']}]" if group.get("id") and group["state"] in ("failed", "held") else ""
        )
        yield plain(f"{group['count']:,} {group['state']}{examples}: {group['cause']}{choice}")


def batch_table(
    heads: Sequence[str], rows: Iterable[Sequence[object]], overview: Mapping[str, Any]
) -> Iterator[str]:
    """The table, and below it the causes and notes of a reply of `Client.batches`."""
    yield from table(heads, rows, "The queue is empty.")
    if remarks := [*causes(overview["causes"]), *overview["notes"], *overview.get("offline", ())]:
        yield from ["", *map(plain, remarks)]


def some_jobs(ids: Sequence[object]) -> str:
    return ", ".join(map(str, ids[:3])) + (f" and {len(ids) - 3:,} more" if len(ids) > 3 else "")


def kept(records: Sequence[Mapping[str, Any]]) -> str:
    """What these records of `KeptOutputs` add up to."""
    size, files = (sum(record[field] for record in records) for field in ("Bytes", "Files"))
    sites = ", ".join(dict.fromkeys(record["Site"] for record in records))
    names = list(dict.fromkeys(name for record in records for name in record["Names"]))
    named = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
    return f"{amount(size)} in {plural(files, 'file')} kept at {sites} ({named})"


def kept_of(ad: Mapping[str, Any]) -> str:
    """For a job with outputs kept at a site. A submit file can give the attribute any value."""
    with contextlib.suppress(LookupError, TypeError):
        return kept(ad["KeptOutputs"]) if ad["KeptOutputs"] else ""
    return ""


def moment(seconds: float) -> str:
    return time.strftime("%m-%d %H:%M", time.localtime(seconds))


def span(seconds: float) -> str:
    minutes, rest = divmod(max(int(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def site_summary(site: dict[str, Any]) -> str:
    if (system := site["BatchSystem"]) == "fork":
        system = "no batch system, so jobs run as plain processes"
    parts = [f"{system} {site.get('BatchVersion', '')}".strip()]
    if "TotalCpus" in site:
        parts.append(plural(site["TotalCpus"], "core"))
    if queues := site.get("Queues"):
        names = (f"{name} (default)" if name == site.get("DefaultQueue") else name for name in queues)
        parts.append(f"queues {', '.join(names)}")
    return "; ".join(parts)


def stored(site: Mapping[str, Any]) -> str:
    """The inputs and software that a site keeps for later jobs."""
    files = site.get("StoreFiles")
    return f"{amount(site['StoreBytes'])} in {plural(files, 'file')}" if files else ""


def listed_slots(slots: Iterable[dict[str, Any]], constraint: str | None) -> list[dict[str, Any]]:
    """The slot of a running job is listed only if a constraint asks for it."""
    return [slot for slot in slots if constraint or slot["SlotType"] == "Partitionable"]


def no_slots(constraint: str | None, glideins: Iterable[Mapping[str, Any]]) -> str:
    if constraint:
        return "No slot matches."
    return "No slots for now." if any(glideins) else "No slots. `grid glidein start SITE` brings some."


def unlinked(glideins: Iterable[Mapping[str, Any]]) -> str:
    """Says which slots a listing lacks."""
    names = [glidein["name"] for glidein in glideins if glidein["state"] == "unlinked"]
    said = "are not known, as there is no link to them now. Their jobs may be running."
    return f"The slots of {some_jobs(names)} {said}" * bool(names)
