"""`grid submit` and `grid run`."""

from __future__ import annotations

import errno
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.cli.extending import asking_which_code, files_meant, keep_to_lacking
from gridmanager.cli.fetching import bring_back, note_other_names
from gridmanager.cli.offline import report_after_submit
from gridmanager.cli.options import AsJson, Commands, SiteOption, Timeout, require_wait
from gridmanager.cli.ports import Ports, forwards
from gridmanager.cli.preview import show_dry_run
from gridmanager.cli.progress import submit_progress
from gridmanager.cli.requests import Cpus, Gpus, Memory, ProjectDir, Software, TimeLimit, requests
from gridmanager.cli.waiting import print_streams, report_queued, wait_for
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

if TYPE_CHECKING:
    from gridmanager.submit import Description

app = Group()

_ASSIGNMENT = re.compile(r"\s*\+?[A-Za-z_][\w.]*\s*=")
_STREAMS = {"Out": ".run.out", "Err": ".run.err"}
_STDIN_NOTICE_SECONDS = 3
_OUTPUTS_KEPT = 12
"""The HoldReasonCode of a job whose results wait at its site."""


@app.command(syntax="divided")
def submit(
    rest: list[str],
    file: Annotated[str, argument("A batch script, submit file or JSDL document, or - for standard input.")],
    words: Annotated[
        list[str] | None,
        argument(
            "A script's arguments, and commands that override the file's. After --, all are arguments.",
            metavar="[ARG | KEY=VALUE]... [-- ARG...]",
        ),
    ] = None,
    site: SiteOption = None,
    wait: Annotated[bool, flag("Wait for the jobs, and exit as `grid wait` does.", "--wait")] = False,
    timeout: Timeout = None,
    dry_run: Annotated[bool, flag("Show the jobs, and queue nothing.", "--dry-run")] = False,
    extend: Annotated[
        str | None, option("Add to this batch's study only the points it lacks.", "BATCH")
    ] = None,
    same_files: Annotated[bool, flag("With --extend: run the study's code.", "--same-files")] = False,
    new_files: Annotated[bool, flag("With --extend: run the code as it is now.", "--new-files")] = False,
    as_json: AsJson = False,
) -> None:
    """Queue the jobs of a batch script or a submit file, all or none.

    Example: grid submit job.sbatch input.dat request_memory=4GB --site north --wait
    """
    import classads
    from gridmanager import submit as language

    require_wait(wait, timeout, "for the jobs' own time limit, set batch_runtime=SECONDS")
    overrides = [word for word in words or () if _ASSIGNMENT.match(word)]
    call = language.ScriptCall([*(word for word in words or () if word not in overrides), *rest])
    pin = [f"+GridSite={classads.quote(site)}"] if site else []
    description = language.Description.read(file, [*overrides, *pin], call=call)
    dry_run = dry_run or "test-only" in description.switches
    client, files = Client(), files_meant(extend, same_files, new_files)
    try:
        if extend is not None:
            keep_to_lacking(client, description, extend, files)
        if dry_run:
            return show_dry_run(description, site, as_json)
        queued = asking_which_code(description, lambda: queue_jobs(client, description, site))
    except language.NoJobs as nothing:
        output.warn([str(nothing)], "note")
        result = "[]" if dry_run else '{"cluster": null, "count": 0}'
        return print(result if as_json else "0 jobs submitted.")
    report_queued({**queued, "warnings": []}, "job", as_json)
    if wait or "wait" in description.switches:
        raise SystemExit(wait_for_cluster(client, queued["cluster"], timeout))
    return None if as_json else report_after_submit(client)


def queue_jobs(
    client: Client, description: Description, site: str | None, with_notes: bool = True
) -> Mapping[str, Any]:
    """Submit them, and print the warnings."""
    with submit_progress(client, lambda: f"submitting {output.plural(description.queued, 'job')}"):
        queued = client.submit(description.in_series, site)
    output.warn(description.warnings)
    output.warn(description.notes if with_notes else (), "note")
    output.warn(queued["warnings"])
    return queued


def wait_for_cluster(client: Client, cluster: int, timeout: float | None) -> int:
    """Returns the exit code of `grid wait`. A remote manager's results are fetched."""
    code = wait_for(client, [str(cluster)], timeout)
    if client.connection.url:
        bring_back(client, cluster, Path())
    return code


@app.command(syntax="ordered")
def run(
    command: Annotated[list[str], argument(metavar="COMMAND")],
    site: SiteOption = None,
    project_dir: ProjectDir = None,
    software: Software = None,
    cpus: Cpus = None,
    memory: Memory = None,
    gpus: Gpus = None,
    time: TimeLimit = None,
    settings: Commands = None,
    ports: Ports = None,
    no_stdin: Annotated[bool, flag("Leave standard input unread.", "--no-stdin", "-n")] = False,
) -> None:
    """Run one command as a job. Show its output, and exit with its code.

    It reads what is piped or redirected to `grid run`, once that has ended.

    A program given as ./name is sent to the site; any other must be there, or in its software. New files
    come back here.

    Example: grid run --project-dir . --gpus 1 --time 2h -- python3 train.py
    """
    import shutil
    import signal
    import tempfile

    import classads
    from gridmanager.submit import command_ad

    wanted = forwards(ports)
    asked, notes = requests(project_dir, cpus, memory, gpus, time, software), list[str]()
    client, ad = Client(), command_ad(command, [*asked, *(settings or ())], notes)
    output.warn(notes, "note")
    client.status()
    remote = bool(client.connection.url)
    folder = tempfile.mkdtemp(prefix="run-", dir=None if remote else client.home.spool)
    for name in ("Out", "Err"):
        if ad[name] == os.devnull:
            ad[name] = classads.to_json(os.path.join("" if remote else folder, _STREAMS[name]))
    job: dict[str, Any] = {}
    try:
        if ad["In"] == os.devnull and not no_stdin and _save_stdin(given := os.path.join(folder, "stdin")):
            ad["In"] = classads.to_json(given)
        with submit_progress(client, lambda: "submitting"):
            queued = client.submit(lambda cluster: [ad], site)
        id = f"{queued['cluster']}.0"
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        if queued["unmatched"]:
            reasons = client.why(id)["reasons"]
            client.act("remove", [id], reason="it fits nowhere")
            client.wait([str(queued["cluster"])], 0)
            output.warn(reasons, "error")
            raise SystemExit(1)
        if wanted:
            from gridmanager.cli.shell import forward_in_background

            forward_in_background(client, id, wanted)
        try:
            print_streams(client, id, follow=True)
        except (KeyboardInterrupt, BrokenPipeError):
            client.act("remove", [id], reason="`grid run` was interrupted")
            raise
        client.wait([str(queued["cluster"])])
        (job,) = client.jobs([id], scope="all")
        if remote and job["JobStatus"] == 4:
            fetched = client.spool(queued["cluster"]).fetch(Path(), but=_STREAMS.values())
            note_other_names(queued["cluster"], fetched)
            client.spool(queued["cluster"]).remove()
    finally:
        if remote or job.get("HoldReasonCode") != _OUTPUTS_KEPT:
            shutil.rmtree(folder, ignore_errors=True)
    output.warn([job[name] for name in ("ProjectHint", "OutputMoved") if name in job], "note")
    if job["JobStatus"] == 4:
        if "OutputSkipped" in job:
            output.warn([f"{job['OutputSkipped']}; name them with -s transfer_output_files=..."], "note")
        if kept := output.kept_of(job):
            output.warn([f"{kept}; `grid fetch {id}` brings them home"], "note")
        raise SystemExit(128 + job["ExitSignal"] if job["ExitBySignal"] else job["ExitCode"])
    reason = job.get("RemoveReason") or job["HoldReason"]
    if job["JobStatus"] == 5 and job["HoldReasonCode"] != _OUTPUTS_KEPT:
        client.act("remove", [id], reason=reason)
        client.wait([str(queued["cluster"])], 0)  # so that a later `grid wait` does not report it again
        reason = reason.rpartition(". ")[0] or reason  # its last sentence is about releasing the job
    output.warn([reason], "error")
    raise SystemExit(1)


def _save_stdin(path: str) -> bool:
    """Copy standard input to a file, unless it is a terminal. Returns whether there was any."""
    import shutil
    import threading

    if sys.stdin is None or sys.stdin.isatty():
        return False
    said = ["the job starts when standard input ends; to leave that unread, use `grid run -n`"]
    notice = threading.Timer(_STDIN_NOTICE_SECONDS, output.warn, (said, "note"))
    notice.start()
    try:
        with open(path, "wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
            return file.tell() > 0
    except OSError as error:
        if error.errno == errno.EBADF:  # as `nohup` leaves it
            return False
        raise UserError(f"cannot keep standard input in {path}: {error.strerror}") from None
    finally:
        notice.cancel()
