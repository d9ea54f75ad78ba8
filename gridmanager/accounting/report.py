"""The usage totals, added up by site, batch, user and period."""

from __future__ import annotations

import asyncio
import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import bindparam, select, tuple_

from gridmanager.accounting.recorder import Row, UsageRecorder
from gridmanager.accounting.tables import COUNTS, GLIDEINS, HOUR, HOURS, MEASURES, Grouping, usage
from gridmanager.errors import UserError
from gridmanager.queue.database import Prepared
from gridmanager.queue.queue import Queue

PERIODS = {"hour": "%Y-%m-%d %H:%M", "day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "year": "%Y"}
MOST_ROWS = 100_000

_AT_ONCE = 2000
_KEY = tuple_(*usage.primary_key)
_PAGE = Prepared(
    select(usage)
    .where(tuple_(bindparam("h"), bindparam("b"), bindparam("s")) < _KEY, usage.c.hour < bindparam("until"))
    .order_by(*usage.primary_key)
    .limit(bindparam("most"))
)


async def report(
    queue: Queue,
    recorder: UsageRecorder,
    by: Sequence[Grouping],
    since: int = 0,
    until: int | None = None,
    remote_user: str | None = None,
) -> dict[str, Any]:
    """The `rows` and their `total`, for the hours that overlap the span. With a remote user, only theirs."""
    by, since, until = list(dict.fromkeys(by)), since - since % HOUR, 1 << 62 if until is None else until
    groups: defaultdict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    names: dict[int, str] = {}

    def add(rows: Iterable[Mapping[str, Any]]) -> None:
        for row in rows:
            if since <= row["hour"] < until and remote_user in (None, row["remote_user"]):
                sums = groups[tuple(_label(row, name) for name in by)]
                for name in MEASURES:
                    sums[name] += row[name]
                if "batch" in by:
                    names[row["batch"]] = row["name"]
        if len(groups) > MOST_ROWS:
            raise UserError(f"that has more than {MOST_ROWS:,} rows; ask for a shorter time, or fewer groups")

    await _read(queue, recorder, since, until, add)
    rows, total = [], Counter[str]()
    for key, sums in sorted(groups.items()):
        labels: dict[str, Any] = {}
        for name, label in zip(by, key, strict=True):
            labels |= {name: label}
            if name == "batch":
                labels |= {"batch": None if label == GLIDEINS else label, "name": names[label]}
        rows.append(labels | _figures(sums))
        total.update(sums)
    return {"rows": rows, "total": _figures(total)}


async def _read(
    queue: Queue, recorder: UsageRecorder, since: int, until: int, add: Callable[[Iterable[Row]], None]
) -> None:
    """Give `add` the rows, a page at a time, and then what ending runs added to the pages already read."""
    after: tuple[int, int, str] = (since, -1, "")
    missed: list[Row] = []

    def follow(row: Row) -> None:
        if (row["hour"], row["batch"], row["site"]) <= after:
            missed.append(row)

    recorder.followers.append(follow)
    try:
        while True:
            queue.commit()
            given = dict(zip("hbs", after, strict=True), until=until, most=_AT_ONCE)
            page = queue.store.database.rows(_PAGE, given)
            add(row._asdict() for row in page)
            if len(page) < _AT_ONCE:
                return add([*missed, *recorder.unfinished()])
            after = page[-1][:3]
            await asyncio.sleep(0)
    finally:
        recorder.followers.remove(follow)


def _label(row: Mapping[str, Any], group: str) -> Any:
    return _period(group, row["hour"]) if group in PERIODS else row["owner" if group == "user" else group]


@functools.lru_cache(maxsize=64)
def _period(kind: str, hour: int) -> str:
    return time.strftime(PERIODS[kind], time.localtime(hour))


def _figures(sums: Counter[str]) -> dict[str, float]:
    idle = max(sums["glidein_seconds"] - sums["filled_seconds"], 0)
    seconds = (idle if name == "idle_hours" else sums[name.replace("hours", "seconds")] for name in HOURS)
    hours = {name: round(amount / HOUR, 6) for name, amount in zip(HOURS, seconds, strict=True)}
    return {name: sums[name] for name in COUNTS} | hours
