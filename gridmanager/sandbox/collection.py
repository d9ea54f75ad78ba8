"""The last step of an attempt, wherever it ran: its delivery is put in place, and becomes an event."""

from __future__ import annotations

import itertools
import posixpath
import shutil
from collections.abc import Iterable
from pathlib import Path

from classads import to_json
from gahp.store import Store
from glidein import above
from glidein.status import Result, printable
from gridmanager.jobs import kept, urls
from gridmanager.jobs.events import Collected, NotCollected, StagedOut
from gridmanager.jobs.job import Attributes, Job
from gridmanager.sandbox.delivery import OutputSandbox
from gridmanager.sandbox.destinations import RunOutcome
from gridmanager.sandbox.outputwriter import StageOutReport
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sandbox.stageout import StageOutError, stage_out, staged, staging
from gridmanager.sandbox.syncing import Steps, alone

Conclusion = Collected | StagedOut | NotCollected

_MOST_NAMED = 20
_LONGEST_NAME = 300
_TABLES = (".csv", ".tsv", ".jsonl", ".txt", ".dat", ".log")


def conclude(
    job: Job, result: Result, sandbox: OutputSandbox, where: str, store: Store, quota: SpoolQuota
) -> Conclusion:
    """Stage out a finished job, and return the event that follows. It blocks.

    `where` tells the user where results stay if they cannot be put in place.
    """
    with staged() as changed:
        return alone(concluding(job, result, sandbox, where, store, quota, changed))


def concluding(
    job: Job,
    result: Result,
    sandbox: OutputSandbox,
    where: str,
    store: Store,
    quota: SpoolQuota,
    changed: set[Path],
) -> Steps[Conclusion]:
    """The same, to be carried out along with others."""
    assert job.attempt
    succeeded = result.get("exit_code") == job.number("JobSuccessExitCode")
    outcome = RunOutcome.SUCCEEDED if succeeded else RunOutcome.FAILED
    with_files = succeeded or job.text("WhenToTransferOutput").upper() != "ON_SUCCESS"
    over = kept.noted(job, succeeded, sandbox.delivery)
    try:
        if bound := urls.outputs(job):
            _empty(urls.outbox(job))
        report = yield from staging(job, sandbox, outcome, store, quota, changed, with_files)
    except StageOutError as error:
        if not error.missing:
            # A batch job's are still in its sandbox, and share the fate of that.
            return not_collected(job, error, where, over if job.attempt.in_pool else None)
        return _lacking(job, error, sandbox, where, store, quota, changed)
    return (StagedOut if bound else Collected)(job.attempt.tag, {**notes_of(report), **over})


def not_collected(
    job: Job, error: StageOutError, where: str, notes: Attributes | None = None
) -> NotCollected:
    assert job.attempt
    mend = f"mend that, then `grid release {job.id}`."
    if error.missing:
        mend = (
            "to fetch them, put the right names in its transfer_output_files with `grid edit`, "
            f"then `grid release {job.id}`. Released as it is, the job runs again."
        )
    reason = f"{error}. The results are kept {where}; {mend}"
    return NotCollected(job.attempt.tag, reason, error.missing, error.passing, notes or {})


def notes_of(report: StageOutReport) -> Attributes:
    """The attributes that say where a run's files are, unless that is where its user expects them."""
    places, moved = report.destinations, []
    if places.is_gone and report.has_written:
        moved.append(f"{places.asked} is gone, so its results are in {places.home}")
    if report.unfinished:
        moved.append(f"its files so far are in {places.shown(report.unfinished)}")
    if paths := _from_above(report.written):
        tops = sorted(filter(above.FOLDER.fullmatch, report.written))
        folders = _some((places.shown(report.written[top]) for top in tops), len(tops))
        moved.append(
            f"it wrote above its sandbox ({_some(map(_short, paths), len(paths))}), and that is now in "
            f"{folders}; with `project_dir = ..`, or a higher folder, it would be in place"
        )
    if report.renamed:
        pairs = (f"{_short(places.shown(old))} as {places.shown(new)}" for new, old in report.renamed.items())
        moved.append(f"kept under another name: {_some(pairs, len(report.renamed))}")
        if places.project and any(old.suffix in _TABLES for old in report.renamed.values()):
            moved.append("lines are joined if a script only adds them with >>, to a file that was sent")
    notes = dict(report.streams)
    if report.hint:
        notes["ProjectHint"] = printable(report.hint)
    if moved:
        notes["OutputMoved"] = printable("; ".join(moved))
    if skipped := report.skipped:
        notes["OutputSkipped"] = printable(f"not brought back: {_some(map(_short, skipped), len(skipped))}")
    return {name: text and to_json(text) for name, text in notes.items()}


def _lacking(
    job: Job,
    error: StageOutError,
    sandbox: OutputSandbox,
    where: str,
    store: Store,
    quota: SpoolQuota,
    changed: set[Path],
) -> NotCollected:
    """Its streams come home at once. Its files wait for the right names, until it is about to run again."""
    assert job.attempt
    last = error.missing == job.attempt.missing
    try:
        report = stage_out(job, sandbox, RunOutcome.STOPPED, store, quota, changed, with_files=last)
    except StageOutError as trouble:
        return not_collected(job, trouble if last else error, where)
    return not_collected(job, error, where, notes_of(report))


def _from_above(names: Iterable[str]) -> list[str]:
    """As the job called them, less the folders that hold others."""
    found = (top for name in names if (top := above.FOLDER.match(name)) and top[0] != name)
    paths = {"../" * int(top[1]) + top.string[top.end() + 1 :] for top in found}
    return sorted(paths - set(map(posixpath.dirname, paths)))


def _some(names: Iterable[str], count: int) -> str:
    more = f" and {count - _MOST_NAMED:,} more" if count > _MOST_NAMED else ""
    return ", ".join(itertools.islice(names, _MOST_NAMED)) + more


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."


def _empty(outbox: str) -> None:
    shutil.rmtree(outbox, ignore_errors=True)  # of an earlier try
    try:
        Path(outbox).mkdir(mode=0o700)
    except OSError as error:
        raise StageOutError(f"Cannot write in {Path(outbox).parent}: {error.strerror}") from None
