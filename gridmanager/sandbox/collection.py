"""The last step of an attempt, wherever it ran: its delivery is put in place, and becomes an event."""

from __future__ import annotations

import shutil
from pathlib import Path

from glidein.status import Result
from gridmanager.jobs import urls
from gridmanager.jobs.events import Collected, NotCollected, StagedOut
from gridmanager.jobs.job import Job
from gridmanager.sandbox.delivery import OutputSandbox
from gridmanager.sandbox.stageout import StageOutError, stage_out


def conclude(
    job: Job, result: Result, sandbox: OutputSandbox, where: str, changed: set[Path] | None = None
) -> Collected | StagedOut | NotCollected:
    """Stage out a finished job, and return the event that follows. It blocks.

    `where` tells the user where results stay if they cannot be put in place.
    """
    assert job.attempt
    # A program that failed is reported as such, whatever it did not get round to making.
    strict = result.get("exit_code") == job.number("JobSuccessExitCode")
    streams_only = not strict and job.text("WhenToTransferOutput").upper() == "ON_SUCCESS"
    try:
        wanted = job.overlaid({"TransferOutput": ""}) if streams_only else job
        if bound := urls.outputs(job):
            _empty(urls.outbox(job))
            wanted = urls.redirected(wanted, bound)
        refused = stage_out(wanted, sandbox, strict, changed)
    except StageOutError as error:
        return not_collected(job, error, where)
    skipped = "" if streams_only else ", ".join(refused[:20])
    notes = {"OutputSkipped": f"not brought back: {skipped}"} if skipped else {}
    return (StagedOut if bound else Collected)(job.attempt.tag, notes)


def _empty(outbox: str) -> None:
    shutil.rmtree(outbox, ignore_errors=True)  # of an earlier try
    try:
        Path(outbox).mkdir(mode=0o700)
    except OSError as error:
        raise StageOutError(f"Cannot write in {Path(outbox).parent}: {error.strerror}") from None


def not_collected(job: Job, error: StageOutError, where: str) -> NotCollected:
    assert job.attempt
    mend = f"mend that, then `grid release {job.id}`."
    if error.missing:
        mend = (
            f"to fetch them, `grid edit {job.id} transfer_output_files=...` with the right names, "
            f"then `grid release {job.id}`. Released as it is, the job runs again."
        )
    return NotCollected(
        job.attempt.tag, f"{error}. The results are kept {where}; {mend}", error.missing, error.passing
    )
