"""What is stored of the catalog."""

from __future__ import annotations

from sqlalchemy import BigInteger, Column, LargeBinary, Table, Text

from gridmanager.queue.schema import metadata

collections = Table(
    "catalog_collections",
    metadata,
    Column("name", Text, primary_key=True),
    Column("record", Text, nullable=False),
)

files = Table(
    "catalog_files",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("path", Text, nullable=False, unique=True),
    Column("record", Text, nullable=False),
    sqlite_with_rowid=False,
)
"""`path` is `COLLECTION/NAME`. The record has the file's size, checksum, metadata and replicas."""

terms = Table(
    "catalog_terms",
    metadata,
    Column("term", LargeBinary, primary_key=True),
    Column("file", BigInteger, primary_key=True, autoincrement=False),
    sqlite_with_rowid=False,
)
"""The one index of all attributes. Its terms are bytes, which both databases order alike."""

derivations = Table(
    "catalog_derivations",
    metadata,
    Column("tag", Text, primary_key=True),
    Column("record", Text, nullable=False),
)
"""The provenance of files: one row for each attempt, which all its outputs share."""

replications = Table(
    "catalog_replications",
    metadata,
    Column("cluster", BigInteger, primary_key=True, autoincrement=False, info={"cluster": True}),
    Column("record", Text, nullable=False),
)
