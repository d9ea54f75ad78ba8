"""`grid results`."""

from __future__ import annotations

import shlex
from typing import Annotated, Any

from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.cli.options import AsJson, Constraint
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = Group()


@app.command()
def results(
    ids: Annotated[
        list[str], argument("A batch (12) or its name, a DAG, or jobs (12.3).", metavar="BATCH...")
    ],
    file: Annotated[
        str | None,
        option("Add the fields of each job's own JSON or CSV output of this name.", "FILE", "--from"),
    ] = None,
    constraint: Constraint = None,
    as_csv: Annotated[bool, flag("Print CSV, for a spreadsheet.", "--csv")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a study as a table: each job's parameters, results, outcome, site, time, memory and snapshot.

    A batch stands for its whole study, with what `grid submit --extend` has added.

    Example: grid results 12 --from result.json --csv > table.csv
    """
    if as_csv and as_json:
        raise UserError("give --csv or --json, not both")
    table = Client().results(ids, file, constraint)
    if as_json:
        output.show_json_list(table)
    elif as_csv:
        # A spreadsheet reads the id 12.10 as the number 12.1.
        rows = ([*cells, *map(int, cells[0].split("."))] for cells in table.as_typed())
        output.show_csv([*table.columns, "job.batch", "job.proc"], rows)
    else:
        rows = ([*map(_cell, cells[:-1]), cells[-1] or ""] for cells in table.as_typed())
        output.show_table(list(map(output.plain, table.columns)), rows, "No jobs match.")
        output.warn([f"`--from {shlex.quote(name)}` adds its fields" for name in table.files], "note")
    output.warn(table.notes, "note")


def _cell(value: Any) -> str:
    return output.cut("-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value))
