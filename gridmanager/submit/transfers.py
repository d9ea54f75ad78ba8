"""The ad of a transfer job, from submit commands or from arguments."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import classads
from classads.arguments import join_arguments, split_arguments
from gridmanager.attributes import ATTRIBUTES, Universe
from gridmanager.errors import Invalid, shown
from gridmanager.jobs.locations import HERE, Checksum, Location

from . import values
from .job import JobCommands

SITE = "(data)"
"""Stands where a site's name would, and can be no site's."""
KEY_FILES = {row.command: row.name for row in ATTRIBUTES if row.name.startswith("EC2")}


def transfer_ad(
    source: str,
    destination: str,
    directory: str,
    *,
    fallbacks: Sequence[str] = (),
    checksum: str | None = None,
    retries: int | None = None,
) -> dict[str, Any]:
    """A whole ad in JSON form. Relative paths start at `directory`. Raises UserError."""
    ad = _attributes([source, *fallbacks], destination, directory)
    ad |= {"DataChecksum": str(Checksum.parse(checksum))} if checksum else {}
    ad |= {"Iwd": directory, "JobStatus": 1, "JobPrio": 0}
    ad |= dict.fromkeys(("In", "Out", "Err"), os.devnull)
    ad |= {} if retries is None else {"DataRetries": retries}
    return {name: classads.to_json(value) for name, value in ad.items()}


def limited_endpoints(source: Location, destination: Location) -> list[str]:
    """This computer takes part in every transfer, and so counts only when nothing else does."""
    return sorted({source.endpoint, destination.endpoint} - {HERE}) or [HERE]


def _attributes(sources: Sequence[str], destination: str, directory: str) -> dict[str, object]:
    for text in (*sources, destination):
        if not values.is_text(text):
            raise Invalid("a location is not UTF-8 text, or has a NUL byte")
    first, *others = (Location.parse(text, directory) for text in sources)
    target = Location.parse(destination, directory)
    if not target.path or target.path.endswith("/"):
        # As with rsync, `folder/` stands for what is in it.
        target = target.child("" if first.path.endswith("/") else first.name)
    for source in (first, *others):
        inside = f"{target.path.rstrip('/')}/".startswith(f"{source.path.rstrip('/')}/")
        if source.endpoint == target.endpoint and inside and source.query == target.query:
            raise Invalid(f"{shown(str(source))} would be copied onto or into itself")
    return {
        "JobUniverse": Universe.DATA,
        "Cmd": "copy",
        "TransferExecutable": False,
        "Arguments": join_arguments([str(first), str(target)]),
        "DataSource": str(first),
        "DataFallbacks": join_arguments(list(map(str, others))),
        "DataDestination": str(target),
        "DataEndpoints": " ".join(limited_endpoints(first, target)),
    }


def describe(job: JobCommands, directory: str) -> dict[str, object]:
    """What stands for the program in the data universe."""
    for name in ("data_source", "data_destination"):
        if not job[name]:
            raise job.error("universe", f"a transfer needs '{name} = LOCATION'")
    if job["universe"] not in (None, Universe.DATA):
        raise job.error("universe", "a transfer is in the data universe; remove this line")
    for name in (
        "executable",
        "shell",
        "arguments",
        "transfer_input_files",
        "output_destination",
        "grid_resource",
    ):
        if job[name]:
            raise job.error(name, "a transfer runs no program; remove this line")
    try:
        sources = [job["data_source"], *split_arguments(job["data_fallbacks"] or "")]
        return _attributes(sources, job["data_destination"], directory)
    except Invalid as error:
        raise job.error("data_source", error) from None
