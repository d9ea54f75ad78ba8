"""`grid q` and `grid history`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from gridmanager.attributes import output_note
from gridmanager.cli.options import AsJson, Constraint, Ids, flag
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = typer.Typer()

Limit = Annotated[int | None, typer.Option(min=1, help="List at most this many jobs.")]


@app.command()
def q(
    ids: Ids = None,
    finished: Annotated[bool, flag("Include finished jobs.", "--all", "-a")] = False,
    constraint: Constraint = None,
    each: Annotated[bool, flag("One row for each job, not each batch.", "--jobs", "-j")] = False,
    watch: Annotated[bool, flag("Show progress and the time left, until Ctrl-C.", "--watch", "-w")] = False,
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """Show the queue. It has a row for each batch, or for each job that you name.

    Example: grid q 12 --constraint 'JobStatus == 5'
    """
    client, scope = Client(), "all" if finished else "queue"

    def lines(most: int | None = limit) -> Iterator[str]:
        if ids or constraint or each or limit:
            return _job_table(client.jobs(ids or (), constraint, scope, most), finished)
        return _batch_table(client.batches(finished=finished))

    if as_json and watch:
        raise UserError("--watch is for people; for scripts, `grid wait` blocks until jobs end")
    if as_json:
        output.show_json_list(client.jobs(ids or (), constraint, scope, limit))
    elif watch:
        from gridmanager.cli import watching

        board = watching.Board(client, ids or (), finished)

        def frame(height: int) -> Iterator[str]:
            yield from board.lines()
            if constraint or each or limit:
                yield from ["", *lines(limit or height)]

        watching.watch(client, frame)
    else:
        output.show(lines())


@app.command()
def history(
    ids: Ids = None, constraint: Constraint = None, limit: Limit = None, as_json: AsJson = False
) -> None:
    """List finished jobs.

    Example: grid history 12 --constraint 'ExitCode != 0'
    """
    jobs = Client().jobs(ids or (), constraint, "history", limit)
    if as_json:
        output.show_json_list(jobs)
    else:
        output.show(_job_table(jobs, finished=True))


def _batch_table(overview: dict[str, Any]) -> Iterator[str]:
    rows = [
        [
            batch["cluster"],
            batch["name"],
            output.moment(batch["submitted"]),
            *(number or "-" for number in output.grouped(batch["counts"]).values()),
            batch["size"],
        ]
        for batch in overview["batches"]
    ]
    heads = ["BATCH", "NAME", "SUBMITTED", *map(str.upper, output.GROUPS), "TOTAL"]
    return output.batch_table(heads, rows, overview)


def _job_table(jobs: Iterator[dict[str, Any]], finished: bool) -> Iterator[str]:
    empty = "No jobs match." if finished else "No jobs in the queue match; --all adds the finished ones."
    heads = ["ID", "STATE", "SITE", "RUN TIME", "COMMAND", "DETAIL"]
    if not finished:
        return output.table(heads, map(_job_row, jobs), empty)
    rows = ([*(row := _job_row(ad))[:4], ad.get("GridSnapshot", "-"), *row[4:]] for ad in jobs)
    return output.table([*heads[:4], "SNAPSHOT", *heads[4:]], rows, empty)


def _job_row(ad: dict[str, Any]) -> list[str]:
    def number(name: str, default: float = 0) -> float:
        """The attribute if it is a number. A submit file can give it any value."""
        return value if isinstance(value := ad.get(name), int | float) else default

    state, seconds = ad["GridState"], number("RemoteWallClockTime")
    if state == "running":
        seconds += time.time() - number("JobCurrentStartDate", time.time())
    command = f"{str(ad.get('Cmd')).rpartition('/')[2]} {ad.get('Arguments', '')}".rstrip()
    ending = f"signal {ad.get('ExitSignal')}" if ad.get("ExitBySignal") else f"exit code {ad.get('ExitCode')}"
    ending = ad.get("DataError") or ending
    details = {
        3: ad.get("RemoveReason"),
        4: ending,
        5: ad.get("HoldReason"),
    }
    if (detail := details.get(ad["JobStatus"])) and (note := output_note(ad.get)):
        detail = f"{str(detail).rstrip('.')}; {note}"
    if state == "idle" and ad.get("GridWaiting"):
        detail = f"waits for {ad.get('GridDependency')}"
    detail = detail or ad.get("GridJobStatus") or ad.get("GridMessage") or ""
    return [
        f"{ad['ClusterId']}.{ad['ProcId']}",
        state,
        (ad.get("AssignedSite") if state != "idle" else None) or ad.get("GridSite", "-"),
        output.span(seconds) if ad.get("NumJobStarts") else "-",
        command if len(command) <= 40 else command[:37] + "...",
        f"{detail}; {kept}".removeprefix("; ") if (kept := output.kept_of(ad)) else detail,
    ]
