"""The usage totals, which outlive the jobs that they count."""

from __future__ import annotations

from typing import Literal

from sqlalchemy import BigInteger, Column, Double, Table, Text

from gridmanager.queue.schema import metadata

HOUR = 3600
GLIDEINS = 0
"""The batch under which glide-ins are counted."""

COUNTS = ("starts", "completed", "failed", "evictions")
HOURS = ("core_hours", "gpu_hours", "cpu_hours", "wait_hours", "lost_hours", "idle_hours")
"""A report gives these in place of the seconds."""
Grouping = Literal["site", "batch", "user", "hour", "day", "week", "month", "year"]
SECONDS = (
    *("core_seconds", "gpu_seconds", "cpu_seconds", "wait_seconds", "lost_seconds"),
    *("glidein_seconds", "filled_seconds"),
)
MEASURES = (*COUNTS, *SECONDS)

usage = Table(
    "usage",
    metadata,
    Column("hour", BigInteger, primary_key=True, autoincrement=False),
    Column("batch", BigInteger, primary_key=True, autoincrement=False),
    Column("site", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("remote_user", Text),
    *(Column(name, BigInteger, nullable=False) for name in COUNTS),
    *(Column(name, Double, nullable=False) for name in SECONDS),
    sqlite_with_rowid=False,
)
"""`hour` is the time at which that hour began. The last three measures are in core-seconds: those of runs
that gave no result, those that glide-ins held, and those of the latter in which they ran jobs."""
