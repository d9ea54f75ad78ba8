"""The outputs that a site has set aside rather than sent, and the paths at home that they stand for."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping

from gridmanager.jobs.intermediates import Intermediate
from gridmanager.jobs.job import Job
from gridmanager.sandbox.delivery import Output
from gridmanager.sandbox.destinations import Destination, Destinations
from gridmanager.sandbox.written import Written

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


def _placed(places: Destinations, sizes: Sizes) -> Iterator[tuple[str, int | None, Destination]]:
    for name, size in sizes.items():
        for destination in places.of(name, Output(None if size is None else b"")) or ():
            yield name, size, destination
