"""Puts a job's outputs in their places. What a site delivers is untrusted until it passes here."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from gahp.messages import STAGING_PREFIX
from gahp.store import Store
from glidein.durable import sync_folders
from gridmanager.attributes import ERROR_LINE
from gridmanager.errors import OverQuota
from gridmanager.jobs import intermediates
from gridmanager.jobs.job import Job
from gridmanager.sandbox import aside, streams
from gridmanager.sandbox.delivery import OutputSandbox, opened, size_of
from gridmanager.sandbox.destinations import RunOutcome
from gridmanager.sandbox.drafts import FULL
from gridmanager.sandbox.hints import hint_for
from gridmanager.sandbox.outputwriter import OutputWriter, StageOutReport
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sandbox.syncing import Steps, alone
from gridmanager.sandbox.whereabouts import note_origins


class StageOutError(Exception):
    def __init__(self, reason: str, missing: str = "", passing: bool = False) -> None:
        super().__init__(reason)
        self.missing = missing
        self.passing = passing


@contextlib.contextmanager
def staging_folder(job: Job, tag: str, spare: Path) -> Iterator[Path]:
    """An empty folder for a delivery, beside the job's results if that can be written."""
    home = Path(job.text("Iwd"))
    # A remote user could name what lies in their spool, and what is unpacked here has not been checked.
    beside = not job.cluster.remote_user and os.access(home, os.W_OK | os.X_OK)
    outer = (home if beside else spare) / f"{STAGING_PREFIX}{tag}"
    shutil.rmtree(outer, ignore_errors=True)  # left by a manager that was killed
    try:
        folder = outer / secrets.token_hex(4)
        try:
            outer.mkdir(mode=0o700, exist_ok=True)
            folder.mkdir()
        except OSError as error:
            raise _trouble(error, outer.parent) from None
        yield folder
    finally:
        shutil.rmtree(outer, ignore_errors=True)


@contextlib.contextmanager
def staged(changed: set[Path] | None = None) -> Iterator[set[Path]]:
    """Makes a block's stage-outs durable at its end, with one sync for each folder that they changed.

    If it is given the set of an outer block, it leaves them to that.
    """
    yield (own := set[Path]()) if changed is None else changed
    if changed is None:
        sync_folders(own)


def stage_out(
    job: Job,
    sandbox: OutputSandbox,
    outcome: RunOutcome,
    store: Store,
    quota: SpoolQuota,
    changed: set[Path] | None = None,
    *,
    with_files: bool = True,
    with_streams: bool = True,
) -> StageOutReport:
    """Put the streams and files in place. If the job succeeded and lacks a declared output, nothing is."""
    with staged(changed) as changed:
        return alone(staging(job, sandbox, outcome, store, quota, changed, with_files, with_streams))


def staging(
    job: Job,
    sandbox: OutputSandbox,
    outcome: RunOutcome,
    store: Store,
    quota: SpoolQuota,
    changed: set[Path],
    with_files: bool,
    with_streams: bool = True,
) -> Steps[StageOutReport]:
    """The same, to be carried out along with others. `changed` comes from `staged`."""
    folder, reading = sandbox.folder, contextlib.ExitStack()
    try:
        there = {name: folder / name for name in os.listdir(folder)} if folder else {}
        items = reading.enter_context(opened(sandbox)) if with_files else {}
        work = OutputWriter(job, outcome, store, changed)
        kept = sandbox.delivery.get("intermediates", {}) if with_files else {}
        bound = sandbox.delivery.get("bound", {}) if with_files and "bound_in" in sandbox.delivery else {}
        missing = ", ".join(work.destinations.lacking({*items, *kept, *bound}))
        if missing and with_files and outcome is RunOutcome.SUCCEEDED:
            raise StageOutError(f"The job did not make its output {missing}", missing=missing)
        given = {name: there.get(name) or sandbox.small.get(name, b"") for name in ("stdout", "stderr")}
        quota.take_outputs(job, map(size_of, (*(item.source for item in items.values()), *given.values())))
        hint = hint_for(job, (given["stderr"], given["stdout"]), work.destinations.sent)
        line = streams.error_line(job, *given.values()) if outcome is RunOutcome.FAILED else ""
        report = yield from work.run(
            items, {"Out": given["stdout"], "Err": given["stderr"]} if with_streams else {}, kept
        )
        note_origins(job, store, items, report.written)
        if bound and outcome is not RunOutcome.STOPPED and not job.flag(intermediates.REMAKING):
            aside.list_bound(job, work.destinations, bound, sandbox.delivery["bound_in"])
        report.delivered, report.hint = len(items), hint
        report.streams |= {ERROR_LINE: line or None} if line or job.text(ERROR_LINE) else {}
        left = os.fsdecode(there["left"].read_bytes()).split("\0") if "left" in there and with_files else []
    except OSError as error:
        raise _trouble(error, error.filename2 or error.filename or folder) from None
    except OverQuota as error:
        raise StageOutError(f"There is no room for the job's outputs: {error}", passing=True) from None
    except ValueError as error:
        raise StageOutError(f"The job's outputs cannot be used: {error}") from None
    finally:
        reading.close()
    report.skipped = sorted({*report.skipped, *(name.removeprefix("./") for name in left)})
    return report


def _trouble(error: OSError, path: object) -> StageOutError:
    place = str(path).partition(f"/{STAGING_PREFIX}")[0]
    passing = error.errno in (*FULL, errno.ENOENT)  # as when its folder is renamed meanwhile
    return StageOutError(f"Cannot write the job's outputs to {place}: {error.strerror}", passing=passing)
