"""The catalog's API. Remote users can call all of it, within the collections that are open to them."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from aiohttp import web

from gridmanager.api import openapi as o
from gridmanager.api.access import caller, for_remote, rate_limit
from gridmanager.api.base import body, send_lines, start_lines
from gridmanager.catalog import names
from gridmanager.catalog.catalog import CATALOG
from gridmanager.config.remote import USER_NAME
from gridmanager.errors import Forbidden, UserError
from gridmanager.intake.cost import BoundedConstraint

if TYPE_CHECKING:
    from gridmanager.catalog.model import File

_CHOICE = {"constraint": str, "files": list}
_REGISTER = {"collection": str, "files": list, "metadata": dict, "table": dict}
_REGISTER_FLAGS = ("replace", "missing_ok", "dry_run")
_DELETE_FLAGS = ("last_replica", "keep_data", "forget")
_CREDENTIALS = {"proxy": "x509userproxy", "token": "ScitokensFile"}
_PRIVATE = ("ad", "user")

routes = web.RouteTableDef()


@routes.post("/v1/catalog/register")
@for_remote
async def register(request: web.Request) -> web.Response:
    from gridmanager.catalog.places import Places
    from gridmanager.catalog.registering import Registration

    given = await body(request, {**_REGISTER, **dict.fromkeys(_REGISTER_FLAGS, bool)})
    catalog, who = request.app[CATALOG], caller(request)
    edits = await Registration(catalog.store, Places(catalog.runtime, who), who, given).run()
    preview = [after.shown() for _, after in edits] if given["dry_run"] else None
    new, size = sum(before is None for before, _ in edits), sum(after.size for _, after in edits)
    return web.json_response({"count": len(edits), "new": new, "bytes": size, "files": preview})


@routes.post("/v1/catalog/query")
@for_remote
async def query(request: web.Request) -> web.StreamResponse:
    given = await body(request, {**_CHOICE, "provenance": bool})
    store, who, response = request.app[CATALOG].store, caller(request), None

    def shown(file: File) -> dict[str, Any]:
        if made := given["provenance"] and store.derivation(file):
            # The ad has the job's environment. And what a remote user made, the operator must not run.
            again = made["ad"] if not who.remote and made["user"] is None else None
            made = {name: value for name, value in made.items() if name not in _PRIVATE} | {"ad": again}
        return file.shown() | ({"made": made} if given["provenance"] else {})

    async for page in _pages(request, given):
        response = response or await start_lines(request)
        await send_lines(response, map(shown, page))
    response = response or await start_lines(request)
    await response.write_eof()
    return response


@routes.post("/v1/catalog/set")
@for_remote
async def set_metadata(request: web.Request) -> web.Response:
    given = await body(request, {**_CHOICE, "metadata": dict, "table": dict})
    store, shared = request.app[CATALOG].store, names.checked(given["metadata"] or {})
    table = {name: names.checked(row) for name, row in (given["table"] or {}).items()}
    chosen = await _chosen(request, given)
    if len(chosen) > names.MOST_FILES:
        raise UserError(f"that is {len(chosen):,} files; change up to {names.MOST_FILES:,} at a time")
    if strays := table.keys() - {file.name for file in chosen}:
        raise UserError(f"the metadata has rows for {names.listed(sorted(strays))}, which were not chosen")
    edits = [
        (file, replace(file, metadata=names.merged(file.metadata, shared, table.get(file.name, {}))))
        for file in filter(None, (store.get(each.path) for each in chosen))
    ]
    store.save(edits)
    return web.json_response({"count": sum(before != after for before, after in edits)})


@routes.post("/v1/catalog/delete")
@for_remote
async def delete(request: web.Request) -> web.Response:
    given = await body(request, {**_CHOICE, "under": list, **dict.fromkeys(_DELETE_FLAGS, bool)})
    under, files = list(map(names.location, given["under"] or ())), await _chosen(request, given)
    return web.json_response(await request.app[CATALOG].replicas.delete(caller(request), files, under, given))


@routes.post("/v1/catalog/replicate")
@for_remote
async def replicate(request: web.Request) -> web.Response:
    given = await body(request, {**_CHOICE, "to": str, **dict.fromkeys(_CREDENTIALS, str)})
    to, files = names.location(given["to"] or ""), await _chosen(request, given)
    if not files:
        raise UserError("no file matches that; `grid data list` shows what there is")
    credentials = {attribute: given[name] for name, attribute in _CREDENTIALS.items() if given[name]}
    replicas = request.app[CATALOG].replicas
    return web.json_response(await replicas.replicate(caller(request), files, to, credentials))


@routes.get("/v1/catalog/replications")
@for_remote
async def replications(request: web.Request) -> web.Response:
    return web.json_response(request.app[CATALOG].replicas.status(caller(request)))


@routes.post("/v1/catalog/verify")
@for_remote
async def verify(request: web.Request) -> web.StreamResponse:
    given = await body(request, {**_CHOICE, "quick": bool, "dry_run": bool})
    replicas, files = request.app[CATALOG].replicas, await _chosen(request, given)
    response = await start_lines(request)
    for start in range(0, len(files), 100):
        some = files[start : start + 100]
        await send_lines(
            response, await replicas.verify(caller(request), some, given["quick"], not given["dry_run"])
        )
    await response.write_eof()
    return response


@routes.get("/v1/catalog/collections")
@for_remote
async def collections(request: web.Request) -> web.Response:
    store, who = request.app[CATALOG].store, caller(request)
    return web.json_response(
        [c._asdict() for name, c in sorted(store.collections.items()) if store.readable(who, name)]
    )


@routes.post("/v1/catalog/collections")
@for_remote
async def share(request: web.Request) -> web.Response:
    given = await body(request, {"name": str, "owner": str, "readers": list, "writers": list})
    store, who = request.app[CATALOG].store, caller(request)
    collection = store.writable(who, names.collection_name(given["name"]))
    if who.remote and who.user != collection.owner:
        raise Forbidden(f"only the owner of {collection.name} can say who may use it")
    users = [*(given["readers"] or ()), *(given["writers"] or ())]
    for user in [user for user in users if user != "*"] + [given["owner"]] * bool(given["owner"]):
        if not isinstance(user, str) or not USER_NAME.fullmatch(user):
            raise UserError(f"{str(user)[:80]!r} is not a user's name")
    changes: dict[str, Any] = {
        name: tuple(given[name]) for name in ("readers", "writers") if given[name] is not None
    }
    changes |= {} if given["owner"] is None else {"owner": given["owner"] or None}
    store.save([], [collection := collection._replace(**changes)])
    return web.json_response(collection._asdict())


async def _pages(request: web.Request, given: Mapping[str, Any]) -> AsyncIterator[list[File]]:
    from gridmanager.catalog.store import PAGE, compiled

    store, who, text = request.app[CATALOG].store, caller(request), given["constraint"]
    if text is not None and not text.strip():
        raise UserError("the constraint is empty; `true` chooses every file")
    test = text and (BoundedConstraint(text, rate_limit(request).charge) if who.remote else compiled(text))
    if not given["files"]:
        async for page in store.matching(who, text, test, rate_limit(request).charging):
            yield page
        return
    store.settle()
    named = list({file.path: file for file in (store.find(who, path) for path in given["files"])}.values())
    for start in range(0, len(named), PAGE):
        yield [file for file in named[start : start + PAGE] if not test or test.holds(file.ad())]


async def _chosen(request: web.Request, given: Mapping[str, Any]) -> list[File]:
    """For a change, so the caller must be a writer of them all."""
    if not given["files"] and given["constraint"] is None:
        raise UserError("name the files, or give a collection or a constraint")
    files = [file async for page in _pages(request, given) for file in page]
    for collection in {file.collection for file in files}:
        request.app[CATALOG].store.writable(caller(request), collection)
    return files


def description() -> dict[str, Any]:
    texts, counts = o.list_of(o.TEXT), o.table_of(o.INTEGER)
    metadata = o.table_of({"type": ["string", "number", "boolean", "null"]})
    choice = {"constraint": o.TEXT, "files": o.noted(texts, "Each is COLLECTION/NAME")}
    changes = {"metadata": metadata, "table": o.noted(o.table_of(metadata), "More metadata, by file name")}
    source = o.record({"location": o.TEXT}, name=o.TEXT, size=o.INTEGER, checksum=o.TEXT, metadata=metadata)
    made = {
        **dict.fromkeys(("job", "site", "program"), o.TEXT),
        "time": o.INTEGER,
        "ad": o.nullable(o.OBJECT),
    }
    made |= {
        "arguments": texts,
        "other_inputs": texts,
        **dict.fromkeys(("inputs", "outputs"), o.table_of(o.TEXT)),
    }
    file = {**dict.fromkeys(("collection", "name", "checksum"), o.TEXT), "size": o.INTEGER, "derived": o.FLAG}
    file |= {"metadata": metadata, "replicas": o.table_of({"enum": ["good", "lost", "damaged"]})}

    def numbers(*fields: str) -> dict[str, o.Schema]:
        return dict.fromkeys(fields, o.INTEGER)

    def flags(*fields: str) -> dict[str, o.Schema]:
        return dict.fromkeys(fields, o.FLAG)

    return {
        "LogicalFile": o.record(file, made=o.record(made)),
        "Collection": o.record(
            {"name": o.TEXT, "owner": o.nullable(o.TEXT), "readers": texts, "writers": texts}
        ),
        "POST /v1/catalog/register": o.operation(
            "Add files and folders to a collection, all or none",
            o.record(numbers("count", "new", "bytes"), files=o.list_of(o.named("LogicalFile"))),
            o.record(
                {"collection": o.TEXT, "files": o.list_of(source)}, **changes, **flags(*_REGISTER_FLAGS)
            ),
            details="A checksum that is given is believed. With its size too, the file is not looked at.",
        ),
        "POST /v1/catalog/query": o.operation(
            "List logical files",
            o.named("LogicalFile"),
            o.record(**choice, provenance=o.FLAG),
            reply_type=o.LINES,
        ),
        "POST /v1/catalog/set": o.operation(
            "Change metadata; null takes an attribute away",
            o.record(numbers("count")),
            o.record(**choice, **changes),
        ),
        "POST /v1/catalog/delete": o.operation(
            "Delete replicas, and files that are left with none",
            o.record(numbers("replicas", "files")),
            o.record(**choice, under=texts, **flags(*_DELETE_FLAGS)),
        ),
        "POST /v1/catalog/replicate": o.operation(
            "Queue copies of the files that a place lacks",
            o.record({**numbers("present", "under_way", "queued"), "clusters": o.list_of(o.INTEGER)}),
            o.record({"to": o.TEXT}, **choice, proxy=o.TEXT, token=o.TEXT),
        ),
        "GET /v1/catalog/replications": o.operation(
            "The progress of unfinished and recent replications",
            o.list_of(o.record({**numbers("cluster", "bytes"), "to": o.TEXT, "counts": counts})),
        ),
        "POST /v1/catalog/verify": o.operation(
            "Check replicas, and record which are lost or damaged",
            o.record(dict.fromkeys(("file", "location", "state", "detail"), o.TEXT)),
            o.record(**choice, **flags("quick", "dry_run")),
            reply_type=o.LINES,
        ),
        "GET /v1/catalog/collections": o.operation("List collections", o.list_of(o.named("Collection"))),
        "POST /v1/catalog/collections": o.operation(
            "Make a collection, or say who may use it",
            o.named("Collection"),
            o.record({"name": o.TEXT}, owner=o.TEXT, readers=texts, writers=texts),
        ),
    }
