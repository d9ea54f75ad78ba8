"""What a job's row says of its runs, beside the length of the last."""

from __future__ import annotations

from collections.abc import Iterator

from glidein.status import printable
from gridmanager.jobs import activity, runs
from gridmanager.jobs.job import Job, State
from gridmanager.reporting.output import span


def remarks(job: Job, now: float) -> Iterator[str]:
    if job.state is State.RUNNING and isinstance(progress := job.value("Progress"), str | int | float):
        yield f"progress {printable(format(progress, '.6g' if isinstance(progress, float) else ''))[:80]}"
    if activity.seems_hung(job):
        yield f"seems to hang: no work for {span(job.number('QuietTime'))}"
    elif job.state is State.RUNNING:
        if (cores := job.number("CpusUsage", -1)) >= 0:
            yield f"{cores:.0%} CPU"
        if written := job.number("LastOutputTime"):
            yield f"last output seen {span(now - written)} ago"
    if (starts := job.number("NumJobStarts")) > 1 and (total := runs.total(job, now)) >= 1:
        yield f"{starts:,.0f} runs took {span(total)}"
