"""What the planner asks the manager: which files really exist, and which sites there are."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gridmanager.client import Client
from gridmanager.errors import UserError, listed
from gridmanager.jobs.locations import Location
from gridmanager.planner.graph import Graph

Json = dict[str, Any]

_AT_ONCE = 5000


class Known(NamedTuple):
    path: str
    size: int
    checksum: str
    replicas: list[str]
    """The good ones."""
    recipe: str | None = None
    """What a planned job made it from; None if it was given to us."""
    changed: Sequence[str] = ()
    """The replicas that hold something else now."""


class Survey:
    def __init__(
        self, client: Client, graph: Graph, collection: str, others: Sequence[str], dry_run: bool
    ) -> None:
        require_own_manager(client)
        self._client = client
        self._collection = collection
        self._entries: list[Json] = []
        there = {each["name"] for each in client.connection.call("GET", "catalog/collections")}
        if unknown := [name for name in others if name not in there]:
            raise UserError(f"there is no collection {unknown[0]!r}")
        found: dict[str, Json] = {}
        for name in (collection, *reversed(others)):
            for file in query(client, {"constraint": f'Collection =?= "{name}"'}):
                usable = name == collection or file["name"] not in graph.producers
                if usable and file["name"] in graph.names:
                    found[file["name"]] = file
        entries = [entry for name, some in graph.replicas.items() if name in graph.names for entry in some]
        states = check(client, [path_of(file) for file in found.values() if file["replicas"]], dry_run)
        self.files = {name: _known(file, states) for name, file in found.items()}
        for name, file in self._listed(entries).items():
            new, old = _known(file, {}), self.files.get(name)
            if old and (old.path, old.checksum) == (new.path, new.checksum):
                # The replica catalog may give a checksum, which is believed until it is seen to be wrong.
                good = (at for at in dict.fromkeys(new.replicas + old.replicas) if at not in old.changed)
                new = new._replace(replicas=list(good), changed=old.changed)
            self.files[name] = new

    def sites(self, chosen: Sequence[str], output: Location) -> dict[str, bool]:
        """Where jobs may run, and whether each can hold files. `local` is among them if it is alone."""
        ads = {ad["Name"]: ad for ad in self._client.sites()}
        for name in (*chosen, *([] if output.scheme else [output.host])):
            if name not in (*ads, "local"):
                raise UserError(f"there is no site {name!r}; you have {listed(ads)}")
        usable = chosen or [name for name in ads if name != "local"] or ["local"]
        return {name: name != "local" and ads[name].get("Transport") != "gateway" for name in usable}

    def register(self) -> None:
        """Put the workflow's replica catalog into ours, with the checksums that were worked out."""
        sound = [entry for entry in self._entries if entry["location"] in self.files[entry["name"]].replicas]
        for some in _parts(sound):
            self._register(some)

    def _listed(self, entries: list[Json]) -> dict[str, Json]:
        """The replica catalog's files, each with those of its replicas that are there."""
        files: dict[str, Json] = {}
        for some in _parts(entries):
            for file in self._register(some, dry_run=True, missing_ok=True)["files"]:
                files.setdefault(file["name"], file)["replicas"] |= file["replicas"]
        for entry in entries:
            if (file := files.get(entry["name"])) and entry["location"] in file["replicas"]:
                self._entries.append(entry | {"size": file["size"], "checksum": file["checksum"]})
        return files

    def _register(self, entries: Sequence[Json], **options: bool) -> Any:
        body = {"collection": self._collection, "files": entries, "replace": True, **options}
        return self._client.connection.call("POST", "catalog/register", body)


def require_own_manager(client: Client) -> None:
    if client.connection.url:
        raise UserError("this runs a DAG, which only the manager's own user can; unset GRID_URL")


def query(client: Client, body: Json) -> Iterator[Json]:
    return map(json.loads, client.connection.lines("catalog/query", body))


def path_of(file: Json) -> str:
    return f"{file['collection']}/{file['name']}"


def check(
    client: Client, paths: Sequence[str], dry_run: bool, quick: bool = True
) -> dict[tuple[str, str], str]:
    """The state of each replica that could be looked at, by its file and location."""
    bodies = ({"files": some, "quick": quick, "dry_run": dry_run} for some in _parts(paths))
    checks = (json.loads(line) for body in bodies for line in client.connection.lines("catalog/verify", body))
    return {
        (each["file"], each["location"]): each["state"] for each in checks if each["state"] != "unreachable"
    }


def good_replicas(file: Json, states: dict[tuple[str, str], str]) -> list[str]:
    return [at for at, state in file["replicas"].items() if states.get((path_of(file), at), state) == "good"]


def _known(file: Json, states: dict[tuple[str, str], str]) -> Known:
    recipe = file["metadata"].get("Recipe") if file["derived"] else None
    changed = [at for at in file["replicas"] if states.get((path_of(file), at)) == "damaged"]
    return Known(path_of(file), file["size"], file["checksum"], good_replicas(file, states), recipe, changed)


def _parts(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[start : start + _AT_ONCE] for start in range(0, len(items), _AT_ONCE))
