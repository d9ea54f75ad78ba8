"""Which jobs may run one after another in one batch job, once they have proved short."""

from __future__ import annotations

import json

from gahp.trees import id_of
from glidein.plan import Launch, Reuse
from gridmanager.attributes import INTERACTIVE
from gridmanager.jobs.job import Job
from gridmanager.jobs.launch import checkpointing
from gridmanager.jobs.script import is_bound

SHORT_SECONDS = 60
LONGEST_SPAN = 1800
"""A batch job that has run so long gives its cores back to the scheduler."""
LEAST_LIMIT = 60
"""Stands for a time limit that is not known."""


def add_to(launch: Launch, job: Job, default_limit: int) -> None:
    """A job that is taken has half of the time limit or more. If that is too little, it is evicted.

    One that was evicted then gets a batch job of its own. `default_limit` is that of its queue, if known.
    """
    request = launch["request"]
    was_stopped = job.number("NumJobStarts") > job.number("NumJobCompletions")
    needs_its_own = request["nodes"] > 1 or is_bound(job) or checkpointing(job) or job.flag(INTERACTIVE)
    if was_stopped or needs_its_own or not job.flag("ReuseAllocation", True):
        return
    batch = job.number("DAGManJobId") or job.id.cluster
    kind = [
        batch,
        job.text("JobSubmitFile"),
        job.text("Cmd"),
        job.number("JobPrio"),
        launch.get("credentials"),
    ]
    usual = 0 if request["options"] else default_limit  # one of those may be a time
    limit = request["seconds"] or min(filter(None, [launch.get("allowed_seconds"), usual or LEAST_LIMIT]))
    launch["reuse"] = Reuse(
        like=id_of(json.dumps(kind).encode())[:16],
        short=min(limit // 10, SHORT_SECONDS),
        span=min(limit // 2, LONGEST_SPAN),
    )
