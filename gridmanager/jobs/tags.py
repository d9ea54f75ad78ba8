"""An attempt's tag is partly random, and names its job, so that a recovered queue can tell whose it is."""

from __future__ import annotations

import re
import secrets

from gridmanager.jobs.job import Job, JobId

_TAG = re.compile("[0-9a-f]{8}([0-9a-f]{7})([0-9a-f]{6})[0-9a-f]{3}")
_CLUSTERS = 16**7


def new_tag(job: Job) -> str:
    return secrets.token_hex(4) + _name(job)


def job_of(tag: str) -> JobId | None:
    if not (found := _TAG.fullmatch(tag)):
        return None
    cluster = int(found[1], 16)
    return JobId(cluster - _CLUSTERS if cluster >= _CLUSTERS // 2 else cluster, int(found[2], 16))


def is_tag_of(tag: str, job: Job) -> bool:
    return tag[8:] == _name(job)


def _name(job: Job) -> str:
    """The time of its submit tells it from a job that has the same id in another copy of the queue."""
    return f"{job.id.cluster % _CLUSTERS:07x}{job.id.proc % 16**6:06x}{int(job.number('QDate')) % 16**3:03x}"
