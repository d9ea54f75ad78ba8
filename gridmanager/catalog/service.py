"""Adds the catalog to the manager. Remote users can call all its routes, within their collections."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NotRequired

from aiohttp import web

from gridmanager.api.access import caller, rate_limit
from gridmanager.api.routing import Json, JsonType, Lines, Routes, record
from gridmanager.catalog import names, requests, tables  # noqa: F401 (it declares the tables)
from gridmanager.catalog.catalog import CATALOG, Catalog
from gridmanager.config.remote import USER_NAME
from gridmanager.data.service import REPLICA_CATALOG, TRANSFERS
from gridmanager.errors import Forbidden, UserError, listed
from gridmanager.intake.cost import BoundedConstraint
from gridmanager.validation import Constraint, parse_constraint

if TYPE_CHECKING:
    from gridmanager.catalog.model import File

_MADE = record(
    job=str,
    site=str,
    program=str,
    time=int,
    ad=Json | None,
    arguments=list[str],
    other_inputs=list[str],
    inputs=dict[str, str],
    outputs=dict[str, str],
)
_FILE: JsonType = record(
    "LogicalFile",
    collection=str,
    name=str,
    checksum=str,
    size=int,
    derived=bool,
    metadata=requests.Metadata,
    replicas=dict[str, Literal["good", "lost", "damaged"]],
    made=NotRequired[_MADE],
)
_REGISTERED = record(count=int, new=int, bytes=int, files=NotRequired[list[_FILE]])
_COPIES = record(present=int, under_way=int, queued=int, clusters=list[int])
_REPLICATION: JsonType = record(cluster=int, bytes=int, to=str, counts=dict[str, int])
_COLLECTION: JsonType = record("Collection", name=str, owner=str | None, readers=list[str], writers=list[str])
_PRIVATE = ("ad", "user")

routes = Routes()


def install(app: web.Application) -> None:
    app[CATALOG] = Catalog(app[TRANSFERS])
    app[REPLICA_CATALOG] = lambda: app[CATALOG].jobs
    app.add_routes(routes)


@routes.add("POST /v1/catalog/register", _REGISTERED, remote=True)
async def register(request: web.Request, body: requests.RegisterRequest) -> Json:
    """Add files and folders to a collection, all or none.

    A checksum that is given is believed. With its size too, the file is not looked at.
    """
    from gridmanager.catalog.places import Places
    from gridmanager.catalog.registering import Registration

    catalog, who = request.app[CATALOG], caller(request)
    edits = await Registration(catalog.store, Places(catalog.runtime, who), who, body).run()
    preview = [after.shown() for _, after in edits] if body.dry_run else None
    new, size = sum(before is None for before, _ in edits), sum(after.size for _, after in edits)
    return {"count": len(edits), "new": new, "bytes": size, "files": preview}


@routes.add("POST /v1/catalog/query", _FILE, remote=True)
async def query(request: web.Request, body: requests.FileChoice, *, provenance: bool = False) -> Lines:
    """List logical files."""
    store, who = request.app[CATALOG].store, caller(request)

    def shown(file: File) -> dict[str, Any]:
        if made := provenance and store.derivation(file):
            # The ad has the job's environment. And what a remote user made, the operator must not run.
            again = made["ad"] if not who.remote and made["user"] is None else None
            made = {name: value for name, value in made.items() if name not in _PRIVATE} | {"ad": again}
        return file.shown() | ({"made": made} if provenance else {})

    async for page in _pages(request, body):
        yield map(shown, page)


@routes.add("POST /v1/catalog/set", record(count=int), remote=True)
async def set_metadata(
    request: web.Request,
    body: requests.FileChoice,
    *,
    metadata: requests.Metadata | None = None,
    table: requests.MetadataTable | None = None,
) -> Json:
    """Change metadata; null takes an attribute away."""
    store, shared = request.app[CATALOG].store, names.checked(metadata or {})
    table = {name: names.checked(row) for name, row in (table or {}).items()}
    chosen = await _chosen(request, body)
    if len(chosen) > names.MOST_FILES:
        raise UserError(f"that is {len(chosen):,} files; change up to {names.MOST_FILES:,} at a time")
    if strays := table.keys() - {file.name for file in chosen}:
        raise UserError(f"the metadata has rows for {listed(sorted(strays))}, which were not chosen")
    edits = [
        (file, replace(file, metadata=names.merged(file.metadata, shared, table.get(file.name, {}))))
        for file in filter(None, (store.get(each.path) for each in chosen))
    ]
    store.save(edits)
    return {"count": sum(before != after for before, after in edits)}


@routes.add("POST /v1/catalog/delete", record(replicas=int, files=int), remote=True)
async def delete(request: web.Request, body: requests.DeleteRequest) -> Json:
    """Delete replicas, and files that are left with none."""
    under, files = list(map(names.location, body.under)), await _chosen(request, body)
    return await request.app[CATALOG].replicas.delete(caller(request), files, under, body)


@routes.add("POST /v1/catalog/replicate", _COPIES, remote=True)
async def replicate(
    request: web.Request,
    body: requests.FileChoice,
    *,
    to: str,
    proxy: str = "",
    token: str = "",
    umask: int | None = None,
) -> Json:
    """Queue copies of the files that a place lacks."""
    place, files = names.location(to), await _chosen(request, body)
    if not files:
        raise UserError("no file matches that; `grid data list` shows what there is")
    named = {"x509userproxy": proxy, "ScitokensFile": token, "GridUmask": umask}
    named["TokenServers"] = token and place.scheme and place.host
    attributes = {name: value for name, value in named.items() if value not in ("", None)}
    replicas = request.app[CATALOG].replicas
    return await replicas.replicate(caller(request), files, place, attributes)


@routes.add("GET /v1/catalog/replications", list[_REPLICATION], remote=True)
async def replications(request: web.Request) -> list[Json]:
    """The progress of unfinished and recent replications."""
    return request.app[CATALOG].replicas.status(caller(request))


@routes.add("POST /v1/catalog/verify", record(file=str, location=str, state=str, detail=str), remote=True)
async def verify(
    request: web.Request, body: requests.FileChoice, *, quick: bool = False, dry_run: bool = False
) -> Lines:
    """Check replicas, and record which are lost or damaged."""
    replicas, files = request.app[CATALOG].replicas, await _chosen(request, body)
    yield ()  # the first checks may take long
    for start in range(0, len(files), 100):
        yield await replicas.verify(caller(request), files[start : start + 100], quick, not dry_run)


@routes.add("GET /v1/catalog/collections", list[_COLLECTION], remote=True)
async def collections(request: web.Request) -> list[Json]:
    """List collections."""
    store, who = request.app[CATALOG].store, caller(request)
    return [c._asdict() for name, c in sorted(store.collections.items()) if store.readable(who, name)]


@routes.add("POST /v1/catalog/collections", _COLLECTION, remote=True)
async def share(
    request: web.Request,
    *,
    name: str,
    owner: str | None = None,
    readers: tuple[str, ...] | None = None,
    writers: tuple[str, ...] | None = None,
) -> Json:
    """Make a collection, or say who may use it."""
    store, who = request.app[CATALOG].store, caller(request)
    collection = store.writable(who, names.collection_name(name))
    if who.remote and who.user != collection.owner:
        raise Forbidden(f"only the owner of {collection.name} can say who may use it")
    users = [*(readers or ()), *(writers or ())]
    for user in [user for user in users if user != "*"] + ([owner] if owner else []):
        if not USER_NAME.fullmatch(user):
            raise UserError(f"{user[:80]!r} is not a user's name")
    lists = {"readers": readers, "writers": writers}
    changes: Json = {role: given for role, given in lists.items() if given is not None}
    changes |= {} if owner is None else {"owner": owner or None}
    store.save([], [collection := collection._replace(**changes)])
    return collection._asdict()


async def _pages(request: web.Request, body: requests.FileChoice) -> AsyncIterator[list[File]]:
    from gridmanager.catalog.store import PAGE

    store, who, text = request.app[CATALOG].store, caller(request), body.constraint
    if text is not None and not text.strip():
        raise UserError("the constraint is empty; `true` chooses every file")
    test: Constraint | None = None
    if text:
        test = BoundedConstraint(text, rate_limit(request).charge) if who.remote else parse_constraint(text)
    if not body.files:
        async for page in store.matching(who, text, test, rate_limit(request).charging):
            yield page
        return
    store.settle()
    named = list({file.path: file for file in (store.find(who, path) for path in body.files)}.values())
    for start in range(0, len(named), PAGE):
        yield [file for file in named[start : start + PAGE] if not test or test.holds(file.ad())]


async def _chosen(request: web.Request, body: requests.FileChoice) -> list[File]:
    """The files that a request is to change. The caller must be a writer of them all."""
    if not body.files and body.constraint is None:
        raise UserError("name the files, or give a collection or a constraint")
    files = [file async for page in _pages(request, body) for file in page]
    for collection in {file.collection for file in files}:
        request.app[CATALOG].store.writable(caller(request), collection)
    return files
