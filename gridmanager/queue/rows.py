"""Turns the ads of a submit into rows, with little work for a job that differs only in its arguments."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from gridmanager.jobs.job import Attributes, Job, JobId, State
from gridmanager.jobs.policy import WATCHED, WATCHED_IF_HELD
from gridmanager.queue.autoclusters import Autoclusters
from gridmanager.queue.changes import NewCluster, Row, live_row, log_of
from gridmanager.queue.database import encode

FEW = 16
_OF_A_HOLD = ("JobStatus", "HoldReason", "HoldReasonCode")
_IN_ROWS = frozenset(map(str.lower, (*_OF_A_HOLD, "JobPrio", "UserLog", *WATCHED, *WATCHED_IF_HELD)))
"""The attributes, besides those of the autocluster, on which a new job's row and event depend."""


def take(submission: NewCluster, differences: Iterable[Attributes], autoclusters: Autoclusters) -> None:
    """Add these jobs."""
    cluster, counts, logs = submission.cluster, submission.counts, submission.logs
    usual = {name.lower(): value for name, value in cluster.attributes.items()}
    telling = _IN_ROWS | autoclusters.shared(cluster).names
    if not str(usual.get("userlog", "/")).startswith("/"):
        telling |= {"iwd"}
    # An expression may read any other attribute, and so differ from job to job.
    varies = "procid" in telling or any("/Expr(" in str(usual.get(name)) for name in ("jobprio", "userlog"))
    model: tuple[State, Row, str | None] | None = None
    for proc, own in zip(itertools.count(submission.size), differences):
        plain = not varies and telling.isdisjoint(map(str.lower, own))
        if plain and model and proc >= FEW:
            state, row, log = model
            row = {**row, "p": proc, "ad": encode(own) if own else "{}"}
        else:
            state = State.HELD if own.get("JobStatus", usual.get("jobstatus")) == 5 else State.IDLE
            job = Job(JobId(cluster.id, proc), cluster, state, own)
            row, log = live_row(job, autoclusters), log_of(job)
            model = (state, row, log) if plain else model
            if proc < FEW:
                submission.jobs.append(job)
        submission.rows.append(row)
        counts[state, row["shape"]] += 1
        if logs and logs[-1][2] == log:
            logs[-1][1] += 1
        else:
            logs.append([proc, 1, log])
        submission.size = proc + 1
    if submission.size > FEW:
        submission.jobs.clear()
