"""A job as a point of a study: one batch, and those that have extended it."""

from __future__ import annotations

from classads import ClassAd, to_json
from gridmanager.attributes import PARAMETERS, STUDY
from gridmanager.client import parameters
from gridmanager.jobs.job import Cluster, Job

COMMIT = "GridCommit"
"""The commit that was checked out in the job's folder when its snapshot was taken."""


def study_of(cluster: Cluster) -> int:
    """The id of the study's first batch."""
    first = cluster.attributes.get(STUDY)
    return first if type(first) is int else cluster.id


def text_of(job: Job, name: str) -> str:
    """As `job.text`, for an attribute that is plain text under our own spelling. It is much faster."""
    return text if type(text := job.own.get(name, job.cluster.attributes.get(name))) is str else ""


def parameters_of(job: Job) -> dict[str, str]:
    return parameters.decode(text_of(job, PARAMETERS))


def with_parameters(job: Job) -> ClassAd:
    """Its ad as a constraint sees it. Each parameter has its own name, unless an attribute has that.

    Placement and policies see none of them, or a column such as `memory` would hide a machine's attribute.
    """
    if not (given := parameters_of(job)):
        return job.ad
    texts = {name: to_json(text) for name, text in given.items() if name}
    values = {
        name: text if (number := parameters.number(given[name])) is None else number
        for name, text in texts.items()
    }
    free = {name: value for name, value in values.items() if name not in job.ad}
    return ClassAd.from_json({"Parameters": values, "ParameterText": texts} | free, parent=job.ad)
