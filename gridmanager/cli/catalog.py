"""The commands of `grid data` that use the catalog."""

from __future__ import annotations

import json
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from gridmanager.cli.data import Proxy, Token, app
from gridmanager.cli.options import AsJson, Timeout
from gridmanager.cli.waiting import wait_for
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

__all__ = ["app"]

Json = dict[str, Any]


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


Files = Annotated[list[str] | None, typer.Argument(help="Each is COLLECTION/NAME.", show_default=False)]
In = Annotated[str | None, _option("--collection", "NAME", "The files of this collection.")]
Where = Annotated[str | None, _option("--constraint", "EXPR", "The files for which this expression is true.")]
Attrs = Annotated[list[str] | None, _option("--attr", "KEY=VALUE", "Metadata for every file. Repeatable.")]
Csv = Annotated[str | None, _option("--csv", "FILE", "Metadata for each file, with a column `name`.")]
Decimal = Annotated[str | None, _option("--decimal", "MARK", "The CSV's decimal mark, if it is in doubt.")]
Wait = Annotated[bool, _flag("--wait", "Wait for it, and exit as `grid wait` does.")]


@app.command()
def register(
    paths: Annotated[list[str], typer.Argument(help="Files and folders, anywhere.", show_default=False)],
    collection: Annotated[str, _option("--collection", "NAME", "It is made if it is new.")],
    attr: Attrs = None,
    csv: Csv = None,
    decimal: Decimal = None,
    replace: Annotated[bool, _flag("--replace", "Let a known name stand for new content.")] = False,
    dry_run: Annotated[bool, _flag("--dry-run", "List the files as they would be, and add none.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add files, or further replicas of them. Those in a folder are named by their paths in it.

    Example: grid data register north:storms --collection storms --attr source=radar --csv storms.csv
    """
    body = {"collection": collection, "files": [{"location": _place(path)} for path in paths]}
    done = _call("register", body | _metadata(attr, csv, decimal), replace=replace, dry_run=dry_run)
    if dry_run:
        return _list(iter(done["files"]), False, as_json)
    said = f"Registered {output.plural(done['count'], 'file')} in {collection}, {done['new']:,} of them new."
    return print(json.dumps(done) if as_json else said)


@app.command("list")
def list_files(
    files: Files = None,
    collection: In = None,
    constraint: Where = None,
    replicas: Annotated[bool, _flag("--replicas", "A row for each replica.")] = False,
    as_json: AsJson = False,
) -> None:
    """List logical files.

    Example: grid data list --constraint 'year == 2005 && Replicas < 2'
    """
    _list(_lines("query", _choice(files, collection, constraint)), replicas, as_json)


@app.command("set")
def set_metadata(
    files: Files = None,
    collection: In = None,
    constraint: Where = None,
    attr: Attrs = None,
    unset: Annotated[list[str] | None, _option("--unset", "KEY", "Take it away. Repeatable.")] = None,
    csv: Csv = None,
    decimal: Decimal = None,
) -> None:
    """Change the metadata of logical files.

    Example: grid data set --constraint 'wind > 250' --attr category=5 --unset draft
    """
    if not (attr or unset or csv):
        raise UserError("say what to change, with --attr, --unset or --csv")
    changes = _metadata(attr, csv, decimal)
    changes["metadata"] |= dict.fromkeys(unset or ())
    done = _call("set", _choice(files, collection, constraint) | changes)
    print(f"Changed {output.plural(done['count'], 'file')}.")


@app.command()
def delete(
    files: Files = None,
    collection: In = None,
    constraint: Where = None,
    under: Annotated[
        list[str] | None, _option("--from", "LOCATION", "Only the replicas there. Repeatable.")
    ] = None,
    last_replica: Annotated[bool, _flag("--last-replica", "Even if no sound one is left.")] = False,
    keep_data: Annotated[bool, _flag("--keep-data", "Change only the catalog.")] = False,
    forget: Annotated[bool, _flag("--forget", "Drop provenance with the last replica.")] = False,
) -> None:
    """Erase replicas of logical files, and take them out of the catalog.

    Example: grid data delete --constraint 'year < 2000' --from north:storms
    """
    body = _choice(files, collection, constraint) | {"under": list(map(_place, under or ()))}
    done = _call("delete", body, last_replica=last_replica, keep_data=keep_data, forget=forget)
    replicas, gone = output.plural(done["replicas"], "replica"), output.plural(done["files"], "logical file")
    print(f"Deleted {replicas} and {gone}.")


@app.command()
def replicate(
    to: Annotated[str, _option("--to", "LOCATION", "A folder. Each file goes to COLLECTION/NAME in it.")],
    files: Files = None,
    collection: In = None,
    constraint: Where = None,
    token: Token = None,
    proxy: Proxy = None,
    wait: Wait = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Queue copies of the logical files that a place lacks. Each is registered once it is verified.

    Example: grid data replicate --constraint 'year == 2005' --to north:data --wait
    """
    if timeout is not None and not wait:
        raise UserError("--timeout limits --wait; add that")
    credentials = {
        name: path and os.path.abspath(path) for name, path in (("token", token), ("proxy", proxy))
    }
    done = _call("replicate", _choice(files, collection, constraint) | credentials, to=_place(to))
    clusters = list(map(str, done["clusters"]))
    said = f"{done['queued']:,} queued, {done['under_way']:,} under way, {done['present']:,} already there"
    print(
        json.dumps(done) if as_json else said + f" (cluster {', '.join(clusters)})" * bool(clusters) + ".",
        flush=True,
    )
    if wait and clusters:
        raise typer.Exit(wait_for(Client(), clusters, timeout))


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show the progress of unfinished and recent replications.

    Example: grid data status
    """
    found = Client().connection.call("GET", "catalog/replications")
    if as_json:
        return output.show_json_list(found)
    rows = [
        [each["cluster"], each["to"], f"{each['bytes']:,}", output.tally(each["counts"])] for each in found
    ]
    heads = ["CLUSTER", "TO", "BYTES", "FILES"]
    return output.show(output.table(heads, rows) if rows else ["Nothing has been replicated."])


@app.command()
def verify(
    files: Files = None,
    collection: In = None,
    constraint: Where = None,
    quick: Annotated[bool, _flag("--quick", "Compare sizes, and not checksums.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find lost and damaged replicas, which are then no longer used. Exits 1 unless all are good.

    Example: grid data verify --collection storms
    """
    choice = _choice(
        files, collection, constraint if files or collection or constraint is not None else "true"
    )
    states: Counter[str] = Counter()

    def faults() -> Iterator[Json]:
        for check in _lines("verify", choice | {"quick": quick}):
            states[check["state"]] += 1
            if check["state"] != "good":
                yield check

    if as_json:
        output.show_json_list(faults())
    else:
        output.show(
            output.plain("{state}: {file} at {location} {detail}".format(**f)).rstrip() for f in faults()
        )
        tally = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
        print(f"Checked {output.plural(states.total(), 'replica')}{': ' * bool(tally)}{tally}.")
    raise typer.Exit(int(states.total() > states["good"]))


@app.command()
def collection(
    name: Annotated[str | None, typer.Argument(help="With none, list them all.", show_default=False)] = None,
    readers: Annotated[
        str | None, _option("--readers", "USERS", "With commas between; * is everyone.")
    ] = None,
    writers: Annotated[str | None, _option("--writers", "USERS", "They can read, too.")] = None,
    owner: Annotated[str | None, _option("--owner", "USER", "Give it to a remote user.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show collections, or say which remote users may use one.

    Example: grid data collection storms --readers '*' --writers alice,bob
    """
    lists = {"readers": readers, "writers": writers}
    if (readers, writers, owner) != (None, None, None):
        if name is None:
            raise UserError("name the collection to change")
        users = {key: text.replace(",", " ").split() for key, text in lists.items() if text is not None}
        found = [_call("collections", users, name=name, owner=owner)]
    else:
        found = [
            c for c in Client().connection.call("GET", "catalog/collections") if name in (None, c["name"])
        ]
        if name and not found:
            raise UserError(f"there is no collection {name!r}")
    if as_json:
        return output.show_json_list(found)
    rows = [
        [c["name"], c["owner"] or "(operator)", *(",".join(c[key]) or "-" for key in lists)] for c in found
    ]
    return output.show(output.table(["NAME", "OWNER", "READERS", "WRITERS"], rows))


@app.command()
def provenance(
    files: Annotated[list[str], typer.Argument(help="Each is COLLECTION/NAME.", show_default=False)],
    as_json: AsJson = False,
) -> None:
    """Show what made a file, and what made its inputs.

    Example: grid data provenance storms/summary.csv
    """
    from gridmanager.planner.lineage import ancestry

    found = ancestry(Client(), files)
    if as_json:
        return output.show_json_list(found.values())
    return output.show(
        output.plain(line) for path, file in found.items() for line in _story(path, file, found)
    )


@app.command()
def remake(
    files: Annotated[list[str], typer.Argument(help="Each is COLLECTION/NAME.", show_default=False)],
    wait: Wait = False,
    timeout: Timeout = None,
    dry_run: Annotated[bool, _flag("--dry-run", "Print the DAG, and run nothing.")] = False,
) -> None:
    """Make derived files that have no replica again, with any of their inputs that are lost too.

    Example: grid data remake storms/summary.csv --wait
    """
    import hashlib

    from gridmanager.cli.plan import run_dag
    from gridmanager.planner.lineage import remaking

    if timeout is not None and not wait:
        raise UserError("--timeout limits --wait; add that")
    client = Client()
    if (dag := remaking(client, files, dry_run)) is None:
        return print("Nothing to do: each has a good replica.")
    if dry_run:
        return print(dag, end="")
    (folder := client.home.spool / "remake").mkdir(exist_ok=True)
    # One DAG file cannot run twice at once, so neither can one remake.
    path = folder / f"{hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()[:12]}.dag"
    return run_dag(client, dag.write(path), f"remake {files[0]}", wait, timeout)


def _story(path: str, file: Json, others: dict[str, Json]) -> Iterator[str]:
    good = sum(state == "good" for state in file["replicas"].values())
    yield f"{path}: {file['size']:,} bytes, {output.plural(good, 'good replica')}"
    if not (made := file["made"]):
        yield "    registered, and not made by a job"
        return
    yield f"    made by job {made['job']} at {made['site']}, {output.moment(made['time'])}"
    yield f"    $ {shlex.join([made['program'], *made['arguments']])}"
    for name, checksum in made["inputs"].items():
        changed = name in others and others[name]["checksum"] != checksum
        yield f"    from {name}{' (which has changed since)' * changed}"
    yield from (f"    from {name} (not in the catalog)" for name in made["other_inputs"])


def _list(files: Iterator[Json], replicas: bool, as_json: bool) -> None:
    if as_json:
        return output.show_json_list(files)
    paths = ((f"{file['collection']}/{file['name']}", file) for file in files)
    if replicas:
        rows = ([path, state, place] for path, file in paths for place, state in file["replicas"].items())
        return output.show(output.table(["FILE", "STATE", "LOCATION"], rows))
    rows = (
        [
            path,
            f"{file['size']:,}",
            list(file["replicas"].values()).count("good"),
            " ".join(
                f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in file["metadata"].items()
            ),
        ]
        for path, file in paths
    )
    return output.show(output.table(["FILE", "BYTES", "REPLICAS", "METADATA"], rows))


def _choice(files: list[str] | None, collection: str | None, constraint: str | None) -> Json:
    if collection is not None:
        import classads
        from gridmanager.catalog.names import collection_name

        try:  # alone, so that it cannot reach outside its parentheses
            own = "true" if constraint is None else classads.parse(constraint)
        except classads.ParseError as error:
            raise UserError(f"the constraint is not a ClassAd expression: {error}") from None
        constraint = f'Collection =?= "{collection_name(collection)}" && ({own})'
    return {"files": files or [], "constraint": constraint}


def _metadata(attr: list[str] | None, csv: str | None, decimal: str | None) -> Json:
    from gridmanager.catalog import names, spreadsheet

    return {
        "metadata": names.assignments(attr or ()),
        "table": spreadsheet.read(csv, decimal) if csv else None,
    }


def _place(text: str) -> str:
    from gridmanager.catalog import names

    return str(names.location(text, os.getcwd()))


def _call(operation: str, body: Json, **more: Any) -> Any:
    return Client().connection.call("POST", f"catalog/{operation}", body | more)


def _lines(operation: str, body: Json) -> Iterator[Json]:
    return map(json.loads, Client().connection.lines(f"catalog/{operation}", body))
