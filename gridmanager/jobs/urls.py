"""The URLs among a job's files. The core only sets them apart; `gridmanager.data` moves them."""

from __future__ import annotations

import hashlib
import os

from gahp.messages import STAGING_PREFIX
from gridmanager.client.paths import split_list, split_remaps
from gridmanager.jobs.job import Job
from gridmanager.jobs.locations import is_url

_ATTRIBUTES = ("TransferInput", "TransferOutputRemaps", "OutputDestination")


def mentioned(job: Job) -> list[str]:
    """The attributes that may hold a URL. It evaluates nothing, because every job is asked."""
    own, shared = job.own, job.cluster.attributes
    return [name for name in _ATTRIBUTES if "://" in str(own.get(name) or shared.get(name))]


def inputs(job: Job) -> list[str]:
    return list(filter(is_url, split_list(job.text("TransferInput"))))


def outbox(job: Job) -> str:
    """Where the outputs that are bound for URLs wait. Beside the others, they need no copying."""
    assert job.attempt
    return os.path.join(job.text("Iwd"), f"{STAGING_PREFIX}{job.attempt.tag}.urls")


def outputs(job: Job) -> dict[str, str]:
    """For each URL that outputs may go to, the path that stands for it in the outbox."""
    if not mentioned(job):
        return {}
    try:
        targets = [job.text("OutputDestination"), *split_remaps(job.text("TransferOutputRemaps")).values()]
    except ValueError:  # which stage-out reports
        return {}
    return {
        url: os.path.join(outbox(job), hashlib.sha256(ascii(url).encode()).hexdigest()[:16])
        + ("/" if url.endswith("/") else "")
        for url in targets
        if is_url(url)
    }
