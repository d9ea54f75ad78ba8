"""`grid q` and `grid history`."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any

from gridmanager import parameters
from gridmanager.attributes import PARAMETERS
from gridmanager.cli.declarations import Group, flag, option
from gridmanager.cli.options import AsJson, CauseOption, Constraint, Ids
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = Group()

Limit = Annotated[int | None, option("List at most this many jobs.", None, min=1)]


@app.command()
def q(
    ids: Ids = None,
    finished: Annotated[bool, flag("Include finished jobs.", "--all", "-a")] = False,
    constraint: Constraint = None,
    cause: CauseOption = None,
    each: Annotated[bool, flag("One row for each job, not each batch.", "--jobs", "-j")] = False,
    watch: Annotated[bool, flag("Show progress and the time left, until Ctrl-C.", "--watch", "-w")] = False,
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """Show the queue. It has a row for each batch, or for each job that you name.

    Example: grid q 12 --constraint 'JobStatus == 5'
    """
    client, scope = Client(), "all" if finished or cause else "queue"

    def lines(most: int | None = limit) -> Iterator[str]:
        if ids or constraint or cause or each or limit:
            return _job_table(client.jobs(ids or (), constraint, scope, most, cause=cause), scope == "all")
        return _batch_table(client.batches(finished=finished))

    if as_json and watch:
        raise UserError("--watch is for people; for scripts, `grid wait` blocks until jobs end")
    if as_json:
        output.show_json_list(client.jobs(ids or (), constraint, scope, limit, cause=cause))
    elif watch:
        from gridmanager.cli import watching

        board = watching.Board(client, ids or (), finished)

        def frame(height: int) -> Iterator[str]:
            yield from board.lines()
            if constraint or cause or each or limit:
                yield from ["", *lines(limit or height)]

        watching.watch(client, frame)
    else:
        output.show(lines())


@app.command()
def history(
    ids: Ids = None,
    constraint: Constraint = None,
    cause: CauseOption = None,
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """List finished jobs.

    Example: grid history 12 --constraint 'ExitCode != 0'
    """
    jobs = Client().jobs(ids or (), constraint, "history", limit, cause=cause)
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
    from gridmanager.reporting.rows import job_of, job_row

    first = list(itertools.islice(jobs, output.MEASURED_ROWS))
    is_study = any(PARAMETERS in ad for ad in first)

    def cells(ad: dict[str, Any]) -> list[str]:
        id, state, site, seconds, command, detail = job_row(job_of(ad), time.time())
        span = "-" if seconds is None else output.span(seconds)
        point = parameters.shown(parameters.decode(ad.get(PARAMETERS))) or "-"
        more = [ad.get("GridSnapshot", "-")] * finished + [output.cut(point)] * is_study
        return [id, state, site or "-", span, *more, output.cut(command), detail]

    empty = "No jobs match." if finished else "No jobs in the queue match; --all adds the finished ones."
    more = ["SNAPSHOT"] * finished + ["PARAMETERS"] * is_study
    heads = ["ID", "STATE", "SITE", "RUN TIME", *more, "COMMAND", "DETAIL"]
    return output.table(heads, map(cells, itertools.chain(first, jobs)), empty)
