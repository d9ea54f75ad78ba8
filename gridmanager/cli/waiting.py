"""`grid wait` and `grid logs`."""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from glidein.backoff import backoff
from glidein.peek import PEEK_BYTES
from gridmanager.cli import extending, offline
from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.cli.options import Ids, Timeout
from gridmanager.cli.tail import start_of_tail
from gridmanager.client import ApiError, Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = Group()

EXIT_CODES = {"succeeded": 0, "failed": 1, "timeout": 124}
_PAST_ANY_END = 1 << 42


@app.command()
def wait(
    ids: Ids = None,
    timeout: Timeout = None,
    safe: Annotated[
        bool, flag("Wait only until all work is handed over. Exit 1 if some needs this computer.", "--safe")
    ] = False,
) -> None:
    """Wait for jobs, or for all. Exit 0 if all succeeded; 1 if any failed, was removed or is held.

    Example: grid wait 12 --timeout 3600
    """
    if not safe:
        code = wait_for(client := Client(), ids or (), timeout)
        extending.note_rest_of_study(client, ids or (), "grid wait {}")
        raise SystemExit(code)
    if ids:
        raise UserError("--safe is about the whole queue, so it takes no ids")
    outlook = offline.await_handover(Client(url=""), timeout, with_trials=True)
    verdict = "Safe to close." if outlook["safe"] else "The jobs run on this computer."
    offline.show(outlook["lines"] or [verdict])
    is_late = outlook["sending"] or outlook["untried"]
    raise SystemExit(EXIT_CODES["succeeded" if outlook["safe"] else "timeout" if is_late else "failed"])


@app.command()
def logs(
    id: Annotated[str, argument("A job, such as 12.3.")],
    follow: Annotated[bool, flag("Go on until the job ends.", "--follow", "-f")] = False,
    tail: Annotated[int | None, option("Only the last N lines of each.", "N", "--tail", "-n", min=0)] = None,
) -> None:
    """Print a job's stdout and stderr. They are read at the site while it is still there.

    Example: grid logs 12.3 --tail 20 -f
    """
    if not print_streams(Client(), id, follow, tail):
        why = "it has no `output =` or `error =`, or those files stay at the site"
        output.warn([f"{id} brings back neither stream: {why}"], "note")


def wait_for(client: Client, ids: Sequence[str], timeout: float | None) -> int:
    """Wait with a progress bar, say how the jobs did, and return the exit code."""
    with progress_bar() as show:
        report = client.wait(ids, timeout, show)
    ending = "Timed out with" if report["outcome"] == "timeout" else "Finished:"
    print(ending, output.tally(report["counts"]) + ".", file=sys.stderr)
    for line in output.causes(report.get("causes", ())):
        print(line, file=sys.stderr)
    return EXIT_CODES[report["outcome"]]


def report_queued(queued: Mapping[str, Any], noun: str, as_json: bool) -> None:
    """Print the reply to a submit. It is flushed, because a wait may follow."""
    output.warn(queued["warnings"])
    cluster, count = queued["cluster"], queued["count"]
    said = f"{output.plural(count, noun)} submitted to cluster {cluster}."
    print(json.dumps({"cluster": cluster, "count": count}) if as_json else said, flush=True)


def print_streams(client: Client, id: str, follow: bool, tail: int | None = None) -> bool:
    """Print a job's stdout and stderr. Returns whether the job brings either of them back."""
    files = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    offsets, starts, interval = dict.fromkeys(files, 0), 0, 0.2
    if tail is not None:
        starts = client.output(id, "stdout", _PAST_ANY_END)["starts"]
        offsets = {name: start_of_tail(partial(_read, client, id, name), tail) for name in files}
    notes = Notes()
    while True:
        try:
            parts = {stream: client.output(id, stream, offset) for stream, offset in offsets.items()}
        except ApiError as error:
            if not follow or error.code is None:
                raise
            notes({"notes": [f"{error}; trying again"]})
            if client.wait([id], 5)["outcome"] != "timeout":
                follow = False
            continue
        if (now := max(part["starts"] for part in parts.values())) != starts and any(offsets.values()):
            output.warn([f"{id} has started again"], "note")
            offsets, starts = dict.fromkeys(files, 0), now
            continue
        starts = now
        for stream, part in parts.items():
            offset, is_long = offsets[stream] + len(part["data"]), len(part["data"]) >= PEEK_BYTES
            more = client.more_output(id, stream, offset, starts) if is_long else ()
            for data in itertools.chain([part["data"]], more):
                files[stream].write(data)
                files[stream].flush()
                offsets[stream] += len(data)
        if any(part["data"] for part in parts.values()):
            interval = 0.2
        elif not follow or all(part["settled"] for part in parts.values()):
            return any(part["kept"] for part in parts.values())
        else:
            client.wait([id], interval := backoff(1, interval, 5, factor=1.5), notes)


def _read(client: Client, id: str, stream: str, offset: int) -> bytes:
    return bytes(client.output(id, stream, offset)["data"])


class Notes:
    """Tells the user once of each thing that keeps jobs from moving."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def __call__(self, report: dict[str, Any]) -> None:
        output.warn((note for note in report.get("notes", ()) if note not in self._told), "note")
        self._told.update(report.get("notes", ()))


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[dict[str, Any]], None]]:
    notes = Notes()
    if not sys.stderr.isatty():
        yield notes
        return
    from pathlib import PurePath

    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        jobs = bars.add_task("waiting", total=None)
        moving: dict[str, TaskID] = {}

        def show(report: dict[str, Any]) -> None:
            notes(report)
            groups = output.grouped(report["counts"])
            total, active = sum(groups.values()), groups["running"] + groups["idle"]
            bars.update(
                jobs, total=total, completed=total - active, description=output.tally(report["counts"])
            )
            transfers = {name: (done, size) for name, done, size in report.get("transfers", ())}
            for name in moving.keys() - transfers.keys():
                bars.remove_task(moving.pop(name))
            for name, (done, size) in transfers.items():
                if name not in moving:
                    moving[name] = bars.add_task("", total=size)
                verb, _, path = output.plain(name).partition(" ")
                text = f"{verb} {PurePath(path).name}: {decimal(done)} of {decimal(size)}"
                bars.update(moving[name], completed=done, description=text)

        yield show
