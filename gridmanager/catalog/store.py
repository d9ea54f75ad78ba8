"""Reads and writes the catalog, and keeps each caller to the collections that are open to them."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import bindparam, delete, func, insert, select

from gridmanager.catalog import index, names, tables
from gridmanager.catalog.model import Collection, File
from gridmanager.catalog.tables import files, terms
from gridmanager.errors import Forbidden, StorageError, UserError
from gridmanager.intake.callers import Caller
from gridmanager.queue.database import Parameters, Prepared, Statement, encode
from gridmanager.queue.queue import Queue
from gridmanager.validation import Constraint

PAGE = 500

_BY_PATH = Prepared(select(files).where(files.c.path == bindparam("p")))
_BY_IDS = select(files).where(files.c.id.in_(bindparam("ids", expanding=True))).order_by(files.c.id)
_AFTER = select(files).where(files.c.id > bindparam("after")).order_by(files.c.id).limit(PAGE)
_DROP_FILE = Prepared(delete(files).where(files.c.id == bindparam("i")))
_ADD_TERM = Prepared(insert(terms))
_DROP_TERM = Prepared(delete(terms).where(terms.c.term == bindparam("t"), terms.c.file == bindparam("f")))
_DERIVATION = Prepared(select(tables.derivations.c.record).where(tables.derivations.c.tag == bindparam("t")))

Meter = Callable[[], contextlib.AbstractContextManager[None]]
Edit = tuple[File | None, File | None]
"""A file as it is stored now, and as it is to be. None is no file."""


class CatalogStore:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._database = database = queue.store.database
        self._put_file, self._put_collection, self._put_derivation = (
            database.upsert(table) for table in (files, tables.collections, tables.derivations)
        )
        self._last_id: int = database.rows(select(func.max(files.c.id)))[0][0] or 0
        self._noted: dict[str, File] = {}
        """Files whose rows may still be waiting for the queue's next commit."""
        self._noted_at: dict[str, set[str]] = {}
        """Their paths, by the locations of their replicas."""
        self.collections = {
            name: Collection(name, *json.loads(record))
            for name, record in database.rows(select(tables.collections))
        }

    def get(self, path: str) -> File | None:
        if path in self._noted:
            return self._noted[path]
        rows = self._database.rows(_BY_PATH, {"p": path})
        return File.from_row(*rows[0]) if rows else None

    def find(self, caller: Caller, path: object, write: bool = False) -> File:
        """To a caller who may not read it, a file does not exist."""
        collection, name = names.split(path)
        if not self.readable(caller, collection) or not (file := self.get(f"{collection}/{name}")):
            raise UserError(f"the catalog has no file {collection}/{name}")
        if write:
            self.writable(caller, collection)
        return file

    def readable(self, caller: Caller, name: str) -> bool:
        return name in self.collections and self.collections[name].allows(caller, write=False)

    def writable(self, caller: Caller, name: str) -> Collection:
        """The collection, if the caller may write it. One that does not exist yet will be the caller's."""
        collection = self.collections.get(name) or Collection(names.collection_name(name), caller.remote_user)
        if not collection.allows(caller, write=True):
            raise Forbidden(f"{caller.user} is not among the writers of the collection {name}")
        return collection

    def derivation(self, file: File) -> dict[str, Any] | None:
        rows = self._database.rows(_DERIVATION, {"t": file.derivation}) if file.derivation else ()
        return json.loads(rows[0].record) if rows else None

    def holders(self, location: str) -> list[File]:
        """The files that have a replica there."""
        found = self._database.rows(index.FILES_WITHIN, dict.fromkeys(("low", "high"), index.at(location)))
        held = {file.path: file for page in self._pages([row[0] for row in found]) for file in page}
        held |= {path: self._noted[path] for path in self._noted_at.get(location, ())}
        return list(held.values())

    async def matching(
        self, caller: Caller, text: str | None, constraint: Constraint | None, charging: Meter
    ) -> AsyncIterator[list[File]]:
        """Pages of the matching files, in the order of registration. `constraint` is `text`, compiled."""
        self.settle()
        # Sites is slow to work out. A subscript, a function or an escape could reach it without its name.
        with_sites = bool(text) and any(word in str(text).lower() for word in ("sites", "[", "(", "\\"))
        with charging():
            ids = index.candidates(self._database, text) if text else None
        for page in self._pages(ids):
            yield [
                file
                for file in page
                if self.readable(caller, file.collection)
                and (constraint is None or constraint.holds(file.ad(with_sites)))
            ]
            await asyncio.sleep(0)

    def save(self, edits: Sequence[Edit], collections: Sequence[Collection] = ()) -> None:
        """Commit the edits at once, all or none. Nothing may have been awaited since the files were read."""
        self.settle()
        with self._database.transaction():
            self._database.run(self._put_collection, map(_collection_row, collections))
            for statement, rows in self._writes(self._numbered(edits)):
                self._database.run(statement, rows)
        self.collections |= {collection.name: collection for collection in collections}

    def note(self, before: File | None, after: File, collection: Collection) -> None:
        """Store an edit in the queue's next commit, together with whatever a job has just done."""
        if collection.name not in self.collections:
            self.collections[collection.name] = collection
            self._queue.write(self._put_collection, _collection_row(collection))
        edits = self._numbered([(before, after)])
        self._noted[after.path] = edits[0][1] or after
        for location in after.replicas:
            self._noted_at.setdefault(location, set()).add(after.path)
        for statement, rows in self._writes(edits):
            for row in rows:
                self._queue.write(statement, row)

    def note_derivation(self, tag: str, record: dict[str, Any]) -> None:
        self._queue.write(self._put_derivation, {"tag": tag, "record": encode(record)})

    def settle(self) -> None:
        self._queue.commit()
        self._noted.clear()
        self._noted_at.clear()

    def tidy(self) -> None:
        if len(self._noted) > PAGE:
            with contextlib.suppress(StorageError):  # the queue tries again
                self.settle()

    def _pages(self, ids: Sequence[int] | None) -> Iterator[list[File]]:
        if ids is not None:
            for start in range(0, len(ids), PAGE):
                rows = self._database.rows(_BY_IDS, {"ids": ids[start : start + PAGE]})
                yield [File.from_row(*row) for row in rows]
            return
        last = 0
        while rows := self._database.rows(_AFTER, {"after": last}):
            yield [File.from_row(*row) for row in rows]
            last = rows[-1].id

    def _numbered(self, edits: Iterable[Edit]) -> list[Edit]:
        numbered: list[Edit] = []
        for before, after in edits:
            if after and not after.id:
                self._last_id += 1
                after = replace(after, id=self._last_id)
            numbered.append((before, after))
        return numbered

    def _writes(self, edits: Sequence[Edit]) -> list[tuple[Statement, Iterable[Parameters]]]:
        dropped: list[tuple[bytes, int]] = []
        added: list[tuple[bytes, int]] = []
        for before, after in edits:
            old, new = (index.terms_of(file) if file else set() for file in (before, after))
            dropped += ((term, before.id) for term in old - new) if before else ()
            added += ((term, after.id) for term in new - old) if after else ()
        return [
            (_DROP_TERM, ({"t": term, "f": id} for term, id in dropped)),
            (_DROP_FILE, ({"i": before.id} for before, after in edits if before and not after)),
            (self._put_file, (after.row() for before, after in edits if after and after != before)),
            (_ADD_TERM, ({"term": term, "file": id} for term, id in sorted(added))),
        ]


def _collection_row(collection: Collection) -> dict[str, str]:
    return {"name": collection.name, "record": encode(collection[1:])}
