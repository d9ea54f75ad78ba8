"""`grid usage` and `grid metrics`."""

from __future__ import annotations

import json
import re
import sys
import time
from datetime import datetime
from typing import Annotated, Any

from gridmanager.cli.declarations import Group, flag, option
from gridmanager.cli.options import AsJson
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = Group()

_UNITS = {"h": 3600, "d": 86400, "w": 7 * 86400}


@app.command()
def usage(
    by: Annotated[
        list[str] | None,
        option("Any of site (the default), batch, user, hour, day, week, month, year.", "GROUPS"),
    ] = None,
    since: Annotated[str | None, option("A date, or so long ago: 12h, 7d.", "TIME")] = None,
    until: Annotated[str | None, option("Up to, and not including, then.", "TIME")] = None,
    as_csv: Annotated[bool, flag("Print CSV, for a spreadsheet.", "--csv")] = False,
    as_json: AsJson = False,
) -> None:
    """Add up core-hours, GPU-hours, waiting, work lost to eviction, and idle glide-ins.

    Example: grid usage --by site,month --since 2026-01-01
    """
    if as_csv and as_json:
        raise UserError("give --csv or --json, not both")
    groups = list(dict.fromkeys(re.findall(r"[^\s,]+", " ".join(by or ["site"]).lower())))
    start, end = _moment("--since", since), _moment("--until", until)
    if start is not None and end is not None and end <= start:
        raise UserError("--until must be later than --since")
    reply = Client().usage(groups, start, end)
    rows, total = reply["rows"], reply["total"]
    labels = [name for group in groups for name in ([group, "name"] if group == "batch" else [group])]
    names = [*labels, *total]
    if as_json:
        print(json.dumps(reply))
    elif as_csv:
        output.show_csv(names, ([row[name] for name in names] for row in rows))
    elif not rows:
        print("No job ran in that time." if since or until else "No job has run yet.")
    else:
        shown = [*rows, dict.fromkeys(labels, "") | {labels[0]: "total"} | total] if rows[1:] else rows
        heads = [name.upper().replace("_HOURS", "-H") for name in names]
        output.show_table(heads, ([_figure(name, row[name]) for name in names] for row in shown))


@app.command()
def metrics() -> None:
    """Print the manager's figures in Prometheus's text format.

    Example: grid metrics
    """
    sys.stdout.buffer.writelines(Client().connection.stream("GET", "metrics", None))


def _moment(option: str, text: str | None) -> int | None:
    if text is None:
        return None
    if ago := re.fullmatch(r"(\d{1,6}) *([hdw])", text.strip().lower()):
        return max(int(time.time()) - int(ago[1]) * _UNITS[ago[2]], 0)
    try:
        whole = text.strip() + "-01" * bool(re.fullmatch(r"\d{4}-\d\d", text.strip()))
        return max(int(datetime.fromisoformat(whole).timestamp()), 0)
    except (ValueError, OverflowError):
        raise UserError(
            f"{option} takes a date such as 2026-03-01, or a time ago such as 12h or 7d"
        ) from None


def _figure(name: str, value: Any) -> str:
    if name.endswith("_hours"):
        return "-" if not value else "<0.01" if value < 0.005 else f"{value:,.2f}"
    if isinstance(value, int) and value and name != "batch":
        return f"{value:,}"
    return "" if value == "" else str(value or "-")
