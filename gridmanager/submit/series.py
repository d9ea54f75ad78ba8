"""Finds out whether the jobs of a `queue` statement can be made and checked once for all, as a series."""

from __future__ import annotations

import glob
import os

from gridmanager.attributes import BY_COMMAND
from gridmanager.client import series
from gridmanager.jobs import intermediates

from . import review
from .checks import FileChecks
from .errors import SubmitError
from .job import Ad, JobCommands
from .template import AdTemplate

SHORTEST = 100


def numbered_job(job: JobCommands, plan: AdTemplate, files: FileChecks, cluster: int) -> Ad | None:
    """The own attributes of any of the jobs, with NUMBER for its number. None if they differ in other ways.

    The macros stand at the first job of the first statement, which has no items.
    """
    macros = job.macros
    settings = [BY_COMMAND.get(key) for key in filter(review.is_setting, macros.of_this_job)]
    if macros.computed or intermediates.ATTRIBUTE in plan.shared or series.NUMBER in str(plan.own()):
        return None
    if not all(row and (row.name in series.ATTRIBUTES or row.command == "shell") for row in settings):
        return None
    counters = dict.fromkeys(("process", "procid", "step"), series.NUMBER)
    counters |= {"jobid": f"{cluster}.{series.NUMBER}", "row": "0", "itemindex": "0"}
    macros.start_job({k: text for k, text in counters.items() if k not in macros.definitions}, macros.items)
    try:
        ad = plan.shared | (own := plan.own())
        files.check(job, ad, own)  # which fails if each job has a folder of its own
    except SubmitError:
        return None
    return (
        own if series.is_sound(own) and not any(_may_be_folder(ad, name) for name in ("Out", "Err")) else None
    )


def _may_be_folder(ad: Ad, stream: str) -> bool:
    path = os.path.join(ad["Iwd"], ad[stream])
    return series.NUMBER in path and bool(glob.glob(glob.escape(path).replace(series.NUMBER, "[0-9]*") + "/"))
