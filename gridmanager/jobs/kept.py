"""Outputs that stay at a site, being intermediate or past their budget, as `KeptOutputs` records them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec

from classads import to_json
from gahp.messages import Delivery
from glidein.status import printable
from gridmanager.jobs import urls
from gridmanager.jobs.job import Attributes, Job

ATTRIBUTE = "KeptOutputs"
_MOST_NAMES, _LONGEST_NAME = 5, 100

_Amount = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class KeptRecord(msgspec.Struct, frozen=True, rename="pascal", omit_defaults=True):
    """What one attempt left in the folder `kept/TAG` at its site."""

    tag: Annotated[str, msgspec.Meta(pattern=r"\A\w{1,64}\Z")]
    site: str
    succeeded: bool
    bytes: _Amount
    files: _Amount
    names: list[str]
    """The largest few entries at the top of the folder."""
    intermediate: bool = False

    @classmethod
    def reported(cls, tag: str, site: str, succeeded: bool, report: Any) -> KeptRecord:
        """From a site's `KeptOutputs`. One that is malformed still stands for files that must not be lost."""
        try:
            names = [printable(name[:_LONGEST_NAME]) for name in report["names"][:_MOST_NAMES]]
            said = {"Bytes": report["bytes"], "Files": report["files"], "Names": names}
            return msgspec.convert({"Tag": tag, "Site": site, "Succeeded": succeeded, **said}, cls)
        except (msgspec.ValidationError, LookupError, TypeError, AttributeError):
            return cls(tag, site, succeeded, 0, 0, [])


def has_budget(job: Job) -> bool:
    """False if all that it makes is awaited: by a DAG, at a URL, or by a user who cannot reach the site."""
    return not (job.cluster.remote_user or job.number("DAGManJobId") or urls.outputs(job))


def records(job: Job) -> list[KeptRecord]:
    """The oldest first. A remote user's job has none, whatever its ad claims."""
    try:
        return (
            [] if job.cluster.remote_user else msgspec.convert(job.own.get(ATTRIBUTE, []), list[KeptRecord])
        )
    except msgspec.ValidationError:
        return []


def attributes(kept: Iterable[KeptRecord]) -> Mapping[str, Any]:
    return {ATTRIBUTE: to_json(listed) if (listed := msgspec.to_builtins(list(kept))) else None}


def noted(job: Job, succeeded: bool, delivery: Delivery) -> Attributes:
    """The attribute, once the present attempt has left what its site reports."""
    assert job.attempt
    if not (report := delivery.get("kept")):
        return {}
    new = KeptRecord.reported(job.attempt.tag, job.attempt.place.site, succeeded, report)
    new = msgspec.structs.replace(new, intermediate="intermediates" in delivery)
    return attributes([*(old for old in records(job) if old.tag != new.tag), new])
