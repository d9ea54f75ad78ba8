"""The outputs that are bound for a `SITE:path`. They go there from a batch job's own site."""

from __future__ import annotations

import posixpath
from typing import Literal

from gridmanager.client.paths import split_remaps
from gridmanager.jobs import launch
from gridmanager.jobs.intermediates import lies_in
from gridmanager.jobs.job import Job
from gridmanager.jobs.locations import is_at_site, is_url
from gridmanager.jobs.project import from_top


def names(job: Job) -> list[str] | Literal["all"]:
    """From the top of the sandbox, less any folder of which a part goes elsewhere. Raises ValueError."""
    everything, text = is_at_site(job.text("OutputDestination")), job.text("TransferOutputRemaps")
    if job.number("JobSuccessExitCode") or not (everything or "://" in text):
        return []
    remaps = {from_top(job, posixpath.normpath(name)): to for name, to in split_remaps(text).items()}

    def is_bound(name: str) -> bool:
        to = remaps.get(name, name)
        return is_at_site(to) or (
            everything and not is_url(to) and to[0] != "/" and ".." not in to.split("/")
        )

    elsewhere = [name for name in remaps if not is_bound(name)]
    if (declared := launch.declared_outputs(job)) is None and everything and not elsewhere:
        return "all"
    tops = list(map(posixpath.normpath, declared or ()))
    found = [name for name in remaps if is_bound(name) and (declared is None or lies_in(name, tops))]
    found += (top for top in tops if is_bound(top if top in remaps else posixpath.basename(top)))
    return [
        name
        for name in dict.fromkeys(found)
        if name != "." and not any(lies_in(other, [name]) for other in elsewhere)
    ]
