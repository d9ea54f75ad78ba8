"""Follows provenance back from a file, and plans the jobs that make it again."""

from __future__ import annotations

import contextlib
import graphlib
from collections.abc import Sequence

import classads
from gridmanager.catalog import names
from gridmanager.client import ApiError, Client, Dag
from gridmanager.client.quoting import unexpanded
from gridmanager.errors import UserError
from gridmanager.planner.concrete import transfer
from gridmanager.planner.survey import Json, check, good_replicas, path_of, query, require_own_manager
from gridmanager.submit.values import written


def ancestry(client: Client, paths: Sequence[str]) -> dict[str, Json]:
    """These files and all that went into them, but for those that are gone or closed to the caller."""
    found = {path_of(file): file for file in query(client, {"files": list(paths), "provenance": True})}
    waiting, seen = list(found.values()), set(found)
    for file in waiting:
        for path in file["made"]["inputs"] if file["made"] else ():
            if path not in seen:
                seen.add(path)
                if parent := _look_up(client, path):
                    waiting.append(found.setdefault(path, parent))
    return found


def remaking(client: Client, paths: Sequence[str], dry_run: bool, replace: bool = False) -> Dag | None:
    """A DAG that makes the lost files again and restores their replicas, or None if none is lost.

    A job whose outputs come out with other content is held, unless they may `replace` the old.
    """
    require_own_manager(client)
    asked = {path_of(file): file for file in query(client, {"files": list(paths), "provenance": True})}
    states = check(client, list(asked), dry_run, quick=False)
    lost = {path: file for path, file in asked.items() if not good_replicas(file, states)}
    files, jobs, waiting = dict(asked), dict[str, Json](), list(lost)
    for path in waiting:
        if not (made := files[path]["made"]):
            raise UserError(f"{path} has no good replica, and no job is known to make it")
        if made["ad"] is None:
            raise UserError(f"{path} was made by a remote user's job, which only they can submit again")
        if _node(made) not in jobs:
            _check_siblings(client, path, made)
        jobs[_node(made)] = made
        for name, checksum in made["inputs"].items():
            if name not in files:
                if not (file := _look_up(client, name)):
                    raise UserError(f"{path} was made from {name}, which is no longer in the catalog")
                files[name] = file
                if not good_replicas(file, check(client, [name], dry_run)):
                    lost[name] = file
                    waiting.append(name)
            if files[name]["checksum"] != checksum:
                raise UserError(f"{name} has changed since {path} was made from it, so that cannot be remade")
    parents = {
        node: {_node(lost[name]["made"]) for name in made["inputs"] if name in lost}
        for node, made in jobs.items()
    }
    dag = Dag()
    try:
        for node in graphlib.TopologicalSorter(parents).static_order():
            commands = _commands(jobs[node]["ad"]) | {f"+{names.REMAKE}": not replace}
            dag.job(node, commands, after=sorted(parents[node]))
    except graphlib.CycleError:
        raise UserError("these files were made from each other, and all of them are lost") from None
    copies = [(path, at) for path in asked if path in lost for at in lost[path]["replicas"]]
    for number, (path, at) in enumerate(copies):
        if at != (made := lost[path]["made"])["outputs"][path]:
            dag.job(f"restore.{number}", transfer(names.url(path), at), after=_node(made))
    return dag if jobs else None


def _check_siblings(client: Client, path: str, made: Json) -> None:
    """The job writes all of its outputs again, and one of those names may have passed to something newer."""
    for name in made["outputs"].keys() - {path}:
        if (file := _look_up(client, name)) and good_replicas(file, {}):
            newer = file["made"]
            if not newer or (newer["ad"], newer["inputs"]) != (made["ad"], made["inputs"]):
                raise UserError(f"the job that made {path} also writes {name}, which has been replaced since")


def _look_up(client: Client, path: str) -> Json | None:
    with contextlib.suppress(ApiError):
        (file,) = query(client, {"files": [path], "provenance": True})
        return file
    return None


def _node(made: Json) -> str:
    return f"again.{made['job']}"


def _commands(ad: Json) -> dict[str, object]:
    """The attributes override the commands, so this is the same job."""
    parsed = classads.ClassAd.from_json(ad)
    attributes = {f"+{name}": unexpanded(written(found)) for name in ad if (found := parsed.lookup(name))}
    return {"executable": "program", "+TransferExecutable": True} | attributes
