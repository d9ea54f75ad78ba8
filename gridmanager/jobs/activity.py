"""Whether a running job works or hangs, from its node's measurement (see `glidein.activity`). No I/O."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gridmanager.jobs.job import Attributes, Job, State

HANG_SECONDS = 600
"""A job that has done nothing for so long is said to seem hung."""
ATTRIBUTES = ("CpusUsage", "QuietTime", "LastOutputTime")
"""A job has these only while it runs."""
_FIELD = re.compile(r"(?:^|,)([a-z_]{1,16})=([0-9]{1,15}(?:\.[0-9]{1,9})?)(?=,|$)")

Usage = Mapping[str, float]


def parse(line: str) -> Usage:
    """Nothing, unless it is a whole measurement."""
    fields = {name: float(value) for name, value in _FIELD.findall(line[:1000].strip())}
    return fields if fields.keys() >= {"at", "age", "cpu", "cores", "quiet"} and fields["age"] else {}


def is_seen_whole(job: Job, usage: Usage) -> bool:
    """False if its work may be done by processes that its first node does not count as the job's."""
    return not usage.get("remote") and job.number("MinHosts") <= 1


def latest_stream(usage: Usage) -> str | None:
    written = (name for name in ("stdout", "stderr") if usage.get(name) and f"{name}_age" in usage)
    return min(written, key=lambda name: usage[f"{name}_age"], default=None)


def attributes(job: Job, usage: Usage, now: float) -> Attributes:
    stream, is_whole = latest_stream(usage), is_seen_whole(job, usage)
    return {
        "CpusUsage": usage["cores"] if is_whole else None,
        "QuietTime": int(usage["quiet"]) if is_whole else None,
        "LastOutputTime": int(min(usage["at"], now) - usage[f"{stream}_age"]) if stream else None,
    }


def seems_hung(job: Job) -> bool:
    return job.state is State.RUNNING and job.number("QuietTime") >= HANG_SECONDS
