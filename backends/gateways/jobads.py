"""Reads the job ads of a schedd or of another gridmanager. Any attribute may be missing or odd."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from backends.dialects.condor import HELD_AT_LIMIT
from backends.gateways.base import Remote, RemotePhase, RemoteStatus
from glidein.status import Cause, Result


def cluster_of(job: Remote) -> int:
    return int(job.id.partition(".")[0])


def count_in(ad: Mapping[str, Any], name: str) -> int:
    """The attribute, or 0 unless it is a sane amount."""
    return int(value) if isinstance(value := ad.get(name), int | float) and 0 <= value < 1e12 else 0


def hold_cause(ad: Mapping[str, Any]) -> Cause:
    """Of a job that is held for a fault."""
    if limit := HELD_AT_LIMIT.get(str(count_in(ad, "HoldReasonCode"))):
        return Cause[limit.name]
    return Cause.LOST if count_in(ad, "NumJobStarts") else Cause.STUCK


def status_in(
    ad: Mapping[str, Any], phase: RemotePhase, state: str, reason: object, host: str, cause: Cause | None
) -> RemoteStatus:
    usage = Result()
    if memory := count_in(ad, "MemoryUsage"):
        usage["memory_mb"] = memory
    if disk := count_in(ad, "DiskUsage"):
        usage["disk_kb"] = disk
    runs, started = count_in(ad, "NumJobStarts"), count_in(ad, "JobCurrentStartDate")
    return RemoteStatus(phase, f"{state} ({reason})" if reason else state, runs, host, started, cause, usage)
