"""The bodies of the catalog's requests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta, field

from gridmanager.api.routing import Fields
from gridmanager.catalog.names import Value

Metadata = Mapping[str, Value | None]
MetadataTable = Annotated[Mapping[str, Metadata], Meta(description="More metadata, by file name")]


class NewReplica(Fields):
    location: str
    name: str | None = None
    size: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    checksum: str | None = None
    metadata: Metadata | None = None


class RegisterRequest(Fields):
    collection: str
    files: list[NewReplica]
    metadata: Metadata = field(default_factory=dict)
    table: MetadataTable = field(default_factory=dict)
    replace: bool = False
    missing_ok: bool = False
    dry_run: bool = False


class FileChoice(Fields):
    constraint: str | None = None
    files: Annotated[Sequence[str], Meta(description="Each is COLLECTION/NAME")] = ()


class DeleteRequest(FileChoice):
    under: Sequence[str] = ()
    last_replica: bool = False
    keep_data: bool = False
    forget: bool = False
