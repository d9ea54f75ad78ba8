"""A job as a point of a study: one batch, and those that have extended it."""

from __future__ import annotations

import re

from classads import ERROR, ClassAd, Expr, to_json
from gridmanager import parameters
from gridmanager.attributes import PARAMETERS, STUDY
from gridmanager.errors import UserError
from gridmanager.jobs.job import Cluster, Job
from gridmanager.validation import Constraint

COMMIT = "GridCommit"
"""The commit that was checked out in the job's folder when its snapshot was taken."""
_WITH_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+")


def study_of(cluster: Cluster) -> int:
    """The id of the study's first batch."""
    first = cluster.attributes.get(STUDY)
    return first if type(first) is int else cluster.id


def text_of(job: Job, name: str) -> str:
    """As `job.text`, for an attribute that is plain text under our own spelling. It is much faster."""
    return text if type(text := job.own.get(name, job.cluster.attributes.get(name))) is str else ""


def parameters_of(job: Job) -> dict[str, str]:
    return parameters.decode(text_of(job, PARAMETERS))


def meets(job: Job, constraint: Constraint) -> bool:
    """Raises UserError where a decimal comma is what keeps the constraint from having a value."""
    if constraint.holds(ad := _with_parameters(job)):
        return True
    doubtful = {name: text for name, text in parameters_of(job).items() if _WITH_COMMA.fullmatch(text)}
    if doubtful and isinstance(constraint, Expr) and constraint.evaluate(ad) is ERROR:
        for name in doubtful.keys() & set(constraint.references()):
            raise UserError(
                f"{name} is {doubtful[name]!r} in job {job.id}, which may be a list and so counts as text; "
                f'to read it as a number, write real(replace(",", string({name}), "."))'
            )
    return False


def _with_parameters(job: Job) -> ClassAd:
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
