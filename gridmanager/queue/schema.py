"""The tables. A change here needs a migration, and REVISION names the newest."""

from __future__ import annotations

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, MetaData, Table, Text, text

REVISION = "0002"

UNFINISHED = "size > completed + failed + removed"

metadata = MetaData()


def _partial(name: str, where: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


settings = Table(
    "settings",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)
"""Small facts about the queue, as JSON: its id, counters and cursors, and what each site was found to be."""

clusters = Table(
    "clusters",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("token", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("owner", Text),
    Column("part_of", BigInteger),
    Column("submitted", BigInteger, nullable=False),
    Column("size", Integer, nullable=False),
    Column("completed", Integer, nullable=False, server_default="0"),
    Column("failed", Integer, nullable=False, server_default="0"),
    Column("removed", Integer, nullable=False, server_default="0"),
    Column("reported", Boolean, nullable=False, server_default=text("false")),
    Column("ad", Text, nullable=False),
    _partial("clusters_of_owner", "owner IS NOT NULL", "owner", "id"),
    _partial("clusters_of_whole", "part_of IS NOT NULL", "part_of", "id"),
    _partial("clusters_unfinished", UNFINISHED, "id"),
)
"""`name` is JSON. `token` makes a submit safe to repeat. `owner` is a remote user. `part_of` is the cluster
of the job that submitted it, such as a DAG's. `reported`: a wait has told how it ended."""

forgotten = Table(
    "forgotten",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("token", Text, nullable=False, unique=True),
    Column("owner", Text),
    Column("size", Integer, nullable=False),
)
"""What is left of a cluster whose history was deleted, so that neither its id nor its token is used again.
The rows of an extra's table go with the cluster if a column of theirs has `info={"cluster": True}`."""

descriptions = Table(
    "descriptions",
    metadata,
    Column("cluster", BigInteger, primary_key=True, autoincrement=False, info={"cluster": True}),
    Column("record", Text, nullable=False),
)
"""What a cluster's jobs were made from, as `Description.record` gives it. Only clients read it."""

digests = Table(
    "digests",
    metadata,
    Column("cluster", BigInteger, primary_key=True, autoincrement=False),
    Column("digest", Text, nullable=False),
)
"""A hash of the ads that a caller submitted, to tell a repeat from other jobs under the same token."""

extensions = Table(
    "extensions",
    metadata,
    Column("cluster", BigInteger, primary_key=True, autoincrement=False, info={"cluster": True}),
    Column("study", BigInteger, nullable=False),
)
"""The batches that were added to a study, which is named by its first batch."""

jobs = Table(
    "jobs",
    metadata,
    Column("cluster", BigInteger, primary_key=True, autoincrement=False),
    Column("proc", Integer, primary_key=True, autoincrement=False),
    Column("state", Text, nullable=False),
    Column("ad", Text, nullable=False),
    Column("attempt", Text),
    Column("shape", BigInteger, nullable=False),  # its autocluster
    Column("urgency", BigInteger, nullable=False),
    Column("watched", Boolean, nullable=False),
    Column("cause", Text),
    Index("jobs_in_line", "state", "shape", "urgency", "cluster", "proc"),
    _partial("jobs_by_cause", "cause IS NOT NULL", "cluster", "state", "cause", "proc"),
    _partial("jobs_with_attempts", "attempt IS NOT NULL", "cluster", "proc"),
    Index(
        "jobs_watched", "cluster", "proc", sqlite_where=text("watched = 1"), postgresql_where=text("watched")
    ),
    sqlite_with_rowid=False,
)
"""`ad` holds only the differences from the cluster's. `urgency` is the negated priority. `cause` is
the id from `jobs/causes.py`."""

history = Table(
    "history",
    metadata,
    Column("cluster", BigInteger, primary_key=True, autoincrement=False),
    Column("proc", Integer, primary_key=True, autoincrement=False),
    Column("state", Text, nullable=False),
    Column("ad", Text, nullable=False),
    Column("cause", Text),
    _partial("history_by_cause", "cause IS NOT NULL", "cluster", "state", "cause", "proc"),
    sqlite_with_rowid=False,
)

events = Table(
    "events",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("time", BigInteger, nullable=False),
    Column("cluster", BigInteger, nullable=False),
    Column("proc", Integer, nullable=False),
    Column("kind", Text, nullable=False),
    Column("data", Text, nullable=False),
    Column("log", Text),
    Column("delay", BigInteger, nullable=False, server_default="0"),
    Index("events_of_job", "cluster", "proc"),
    _partial("events_logged", "log IS NOT NULL", "id"),
    sqlite_autoincrement=True,
)
"""One `submitted` event stands for `count` jobs from `proc` on. `log` is the job's event log, as JSON.
`time` is when it happened, and it was recorded `delay` seconds later. Only their sum grows with the ids."""

discards = Table(
    "discards",
    metadata,
    Column("tag", Text, primary_key=True),
    Column("site", Text, nullable=False),
    sqlite_with_rowid=False,
)
"""Attempts that are over, and whose folders may still be at their sites."""
