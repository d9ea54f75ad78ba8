"""A registration: every file is found and measured first, and then all are added at once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gridmanager.catalog import names
from gridmanager.catalog.model import GOOD, File
from gridmanager.catalog.places import Places, each, stamp_of
from gridmanager.catalog.requests import NewReplica, RegisterRequest
from gridmanager.catalog.store import CatalogStore
from gridmanager.data.endpoints.base import Endpoint, FileEntry, Hasher
from gridmanager.errors import UserError, listed
from gridmanager.intake.callers import Caller
from gridmanager.jobs.locations import Checksum, Location


@dataclass(slots=True)
class _Found:
    name: str
    location: Location
    size: int | None = None
    checksum: Checksum | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    stamp: str = ""
    """Of a file whose checksum we work out ourselves."""

    def added_to(self, file: File) -> File:
        file = file.with_replica(location := str(self.location))
        return file.with_verified(location, self.stamp) if self.stamp else file


class Registration:
    def __init__(self, store: CatalogStore, places: Places, caller: Caller, given: RegisterRequest) -> None:
        self._store = store
        self._places = places
        self._caller = caller
        self._given = given
        self._collection = store.writable(caller, names.collection_name(given.collection)).name
        self._shared = names.checked(given.metadata)
        self._table = {name: names.checked(row) for name, row in given.table.items()}

    async def run(self) -> list[tuple[File | None, File]]:
        """Each file as it was, and as it is now. After a dry run it has only the replicas that were given."""
        sources = list(map(self._source, self._given.files))
        unknown = [source for source in sources if source.size is None or source.checksum is None]
        found = [source for source in sources if source.size is not None and source.checksum]
        found += (one for some in await each(unknown, self._expand) for one in some)
        if len(found) > names.MOST_FILES:
            raise UserError(f"that is {len(found):,} files; register up to {names.MOST_FILES:,} at a time")
        if not found and not self._given.missing_ok:
            raise UserError("there is no file to register")
        if strays := self._table.keys() - {one.name for one in found}:
            example = f", such as {found[0].name!r}" if found else ""
            raise UserError(
                f"the metadata has rows for {listed(map(repr, sorted(strays)))}, "
                f"which are not among the names being registered{example}"
            )
        await each((one for one in found if one.checksum is None or one.size is None), self._measure)
        collection, edits = self._store.writable(self._caller, self._collection), self._edits(found)
        if self._given.dry_run:
            seen = {(one.name, str(one.location)) for one in found}
            return [
                (before, replace(file, replicas={at: GOOD for at in file.good if (file.name, at) in seen}))
                for before, file in edits
            ]
        if edits:
            self._store.save(edits, [collection])
        return edits

    def _source(self, given: NewReplica) -> _Found:
        self._places.permit(location := names.location(given.location))
        checksum = Checksum.parse(given.checksum) if given.checksum else None
        name = given.name or (location.name if checksum else "")
        metadata = names.checked(given.metadata or {})
        return _Found(name and names.file_name(name), location, given.size, checksum, metadata)

    async def _expand(self, source: _Found) -> list[_Found]:
        location = source.location

        def look(endpoint: Endpoint) -> list[_Found]:
            entry = endpoint.stat(location) if self._given.missing_ok else endpoint.existing(location)
            if entry is None:
                return []
            if not entry.folder:
                name, stamp = (
                    source.name or names.file_name(location.name),
                    "" if source.checksum else stamp_of(entry),
                )
                return [replace(source, name=name, size=entry.size, stamp=stamp)]
            if source.name:
                raise UserError(f"{location} is a folder, and so cannot be the file {source.name}")
            return [
                _Found(
                    names.file_name(one.name),
                    location.child(one.name),
                    one.size,
                    None,
                    source.metadata,
                    stamp_of(one),
                )
                for one in endpoint.tree(location)
                if not one.folder
            ]

        return await self._places.ask(location, look)

    async def _measure(self, found: _Found) -> None:
        """Find the size and checksum. A file that is already known keeps its algorithm."""
        known = self._store.get(f"{self._collection}/{found.name}")
        like = found.checksum or (known and Checksum.parse(known.checksum))
        algorithm = like.algorithm if like else "sha256"

        def measure(endpoint: Endpoint) -> None:
            if found.size is not None:
                found.checksum = endpoint.checksum(found.location, algorithm)
                return
            entry, hasher, found.size = endpoint.stat(found.location), Hasher(algorithm), 0
            for chunk in endpoint.read(found.location, entry or FileEntry()):
                hasher.update(chunk)
                found.size += len(chunk)
            found.checksum = found.checksum or hasher.checksum()

        await self._places.ask(found.location, measure)

    def _edits(self, found: list[_Found]) -> list[tuple[File | None, File]]:
        edits: dict[str, tuple[File | None, File]] = {}
        for one in found:
            size, checksum = one.size or 0, str(one.checksum)
            again = edits.get(one.name)
            before = again[0] if again else self._store.get(f"{self._collection}/{one.name}")
            given = self._shared, one.metadata, self._table.get(one.name, {})
            if (file := again[1] if again else before) is None:
                file = File(self._collection, one.name, size, checksum, names.merged(*given))
                edits[one.name] = None, one.added_to(file)
                continue
            if file.checksum != checksum:
                if again:
                    raise UserError(
                        f"{one.location} and {file.good[-1]} differ, and would both be {file.path}"
                    )
                if not self._given.replace:
                    raise UserError(f"{one.location} is not what {file.path} has been; --replace makes it so")
                file = file.with_content(size, checksum)
            metadata = names.merged(file.metadata, *given)
            edits[one.name] = before, replace(one.added_to(file), metadata=metadata)
        return list(edits.values())
