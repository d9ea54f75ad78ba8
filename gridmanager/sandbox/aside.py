"""The outputs that a site has set aside rather than sent, and where they belong."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from gridmanager.jobs import urls
from gridmanager.jobs.intermediates import Intermediate
from gridmanager.jobs.job import Job
from gridmanager.jobs.locations import Location
from gridmanager.sandbox.delivery import Output
from gridmanager.sandbox.destinations import Destination, Destinations
from gridmanager.sandbox.written import Written

_BOUND = "bound.json"

Sizes = Mapping[str, int | None]
"""By their names in the sandbox. A folder has none."""


def intermediates(job: Job, places: Destinations, sizes: Sizes) -> dict[str, Written]:
    """For the logs of outputs, by the path that each would have had."""
    found, now = {}, time.time_ns()
    for name, size, destination in _placed(places, sizes):
        assert job.attempt
        path = destination.instead_of or destination.path
        if not destination.aside and not places.reserved.covers(path.parent, path.name, size is None):
            kept = Intermediate(job.id, job.attempt.place.site, job.attempt.tag, name).reference
            found[str(path)] = Written(str(path), size, now, now / 1e9, now, "", None, kept)
    return found


def list_bound(job: Job, places: Destinations, sizes: Sizes, folder: str) -> None:
    """Note in the outbox where the outputs in this folder at the site are to go. Raises ValueError."""
    boxes = {places.chosen(box): Location.parse(url) for url, box in places.outbox.items()}
    found = []
    for name, size, destination in _placed(places, sizes):
        path = destination.path
        if box := next((box for box in (path, *path.parents) if box in boxes), None):
            target = boxes[box].child("" if path == box else str(path.relative_to(box)))
            found.append((None if size is None else f"{folder}/{name}", target.url))
        elif size is not None:
            raise ValueError(f"{name} was left at the site for a SITE:path, and has another destination")
    Path(urls.outbox(job), _BOUND).write_text(json.dumps(found))


def bound_outputs(job: Job) -> list[tuple[Location | None, Location]]:
    """That list: the source of each, or None for a folder, and its destination."""
    assert job.attempt
    path, site = Path(urls.outbox(job), _BOUND), job.attempt.place.site
    listed = json.loads(path.read_text()) if path.exists() else []
    return [(source and Location("", site, source), Location.parse(target)) for source, target in listed]


def _placed(places: Destinations, sizes: Sizes) -> Iterator[tuple[str, int | None, Destination]]:
    for name, size in sizes.items():
        for destination in places.of(name, Output(None if size is None else b"")) or ():
            yield name, size, destination
