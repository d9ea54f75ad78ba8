"""Intermediate files: outputs that stay at their site for later jobs, and how those jobs refer to them."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Collection
from typing import NamedTuple

from gahp.trees import KEPT
from gridmanager.client.paths import split_list
from gridmanager.jobs.job import Job, JobId
from gridmanager.jobs.project import from_top

ATTRIBUTE = "IntermediateFiles"
READS = "GridKeptInputs"
"""True of a job whose snapshot has intermediate files."""
NAMED = "GridKeptNamed"
"""The references of those that a job names which has no sandbox. They come home before it starts."""
REMAKING = "GridRemaking"
"""True of a job that runs again only for its intermediate files."""
REMAKES = "NumRemakes"
AWAITS = "GridAwaitsRemake"
"""The id of the job that is making an input of this one again. No place sees this one meanwhile."""
STAND_IN = __file__
"""A readable file, for the checks of a submit to look at in place of an intermediate file."""


class Intermediate(NamedTuple):
    """One file, as the logs of outputs and the snapshots refer to it."""

    job: JobId
    site: str
    tag: str
    name: str
    """In its job's sandbox, and so in the site's folder `kept/TAG`."""

    @classmethod
    def parse(cls, reference: str) -> Intermediate:
        job, *rest = json.loads(reference.removeprefix(KEPT))
        return cls(JobId(*job), *rest)

    @property
    def reference(self) -> str:
        return KEPT + json.dumps(self)


def names(job: Job) -> list[str]:
    """The files and folders that it declares, from the top of its sandbox."""
    return [posixpath.normpath(from_top(job, name)) for name in split_list(job.text(ATTRIBUTE))]


def lies_in(name: str, tops: Collection[str]) -> bool:
    """Whether a name in a sandbox is one of these, or is inside one."""
    return any(top == "." or f"{name}/".startswith(f"{top}/") for top in tops)


def are_read(job: Job) -> bool:
    """It evaluates nothing, because every job is asked."""
    own, shared = job.own, job.cluster.attributes
    return any(name in own or name in shared for name in (READS, NAMED)) and not job.cluster.remote_user
