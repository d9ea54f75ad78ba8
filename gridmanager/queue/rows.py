"""Turns the ads of a submit into rows, with little work for a job that is much like an earlier one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gridmanager.client import series
from gridmanager.jobs.job import Attributes, Cluster, Job, JobId, State
from gridmanager.jobs.policy import WATCHED, WATCHED_IF_HELD
from gridmanager.queue.autoclusters import Autoclusters
from gridmanager.queue.changes import NewCluster, Row, live_row, log_of
from gridmanager.queue.database import encode

FEW = 16
_OF_A_HOLD = ("JobStatus", "HoldReason", "HoldReasonCode")
_IN_ROWS = frozenset(map(str.lower, (*_OF_A_HOLD, "JobPrio", "UserLog", *WATCHED, *WATCHED_IF_HELD)))
"""The attributes, besides those of the autocluster, on which a new job's row and event depend."""


class _Model(NamedTuple):
    """What is stored of a job, and of each other that differs from it in nothing that matters here."""

    job: Job
    row: Row
    log: str | None


class _Models:
    def __init__(self, cluster: Cluster, autoclusters: Autoclusters) -> None:
        self._cluster = cluster
        self._autoclusters = autoclusters
        usual = {name.lower(): value for name, value in cluster.attributes.items()}
        self._status = usual.get("jobstatus")
        self._telling = _IN_ROWS | autoclusters.shared(cluster).names
        if not str(usual.get("userlog", "/")).startswith("/"):
            self._telling |= {"iwd"}
        # An expression may read any other attribute, and so differ from job to job.
        self._vary = "procid" in self._telling or "/Expr(" in str(
            [usual.get("jobprio"), usual.get("userlog")]
        )
        self._known: dict[str, _Model] = {}

    def key(self, own: Attributes) -> str | None:
        """The same for jobs that can share a model. None for one that can share none."""
        key = str([item for item in own.items() if item[0].lower() in self._telling])
        return None if self._vary or "/Expr(" in key or series.NUMBER in key else key

    def of(self, proc: int, own: Attributes, key: str | None) -> _Model:
        if key is None or proc < FEW or not (model := self._known.get(key)):
            state = State.HELD if own.get("JobStatus", self._status) == 5 else State.IDLE
            job = Job(JobId(self._cluster.id, proc), self._cluster, state, own)
            model = _Model(job, live_row(job, self._autoclusters), log_of(job))
        if key is not None:
            self._known[key] = model
        return model


def take(
    submission: NewCluster, differences: Iterator[Attributes], autoclusters: Autoclusters, most: float
) -> None:
    """Add these jobs, until at least `most` are taken."""
    models, end = _Models(submission.cluster, autoclusters), submission.size + most
    for ad in differences:
        if series.SIZE not in ad:
            _add(submission, models, ad)
        elif submission.size + ad[series.SIZE] > FEW and models.key(ad) is not None:
            _add(submission, models, {k: v for k, v in ad.items() if k != series.SIZE}, ad[series.SIZE])
        else:
            for own in series.jobs_of(ad, submission.size):
                _add(submission, models, own)
        if submission.size >= end:
            return


def _add(submission: NewCluster, models: _Models, own: Attributes, count: int | None = None) -> None:
    """With a `count`, `own` is that of a series."""
    proc, logs = submission.size, submission.logs
    job, row, log = models.of(proc, own, models.key(own))
    row = {**row, "p": proc, "ad": encode(own) if own else "{}"}
    if count is None:
        submission.rows.append(row)
    else:
        submission.series.append({**row, "last": proc + count - 1})
    submission.size += (count := count or 1)
    submission.counts[job.state, row["shape"]] += count
    if logs and logs[-1][2] == log:
        logs[-1][1] += count
    else:
        logs.append([proc, count, log])
    if submission.size <= FEW:
        submission.jobs.append(job)
    elif submission.jobs:
        submission.jobs.clear()
