"""The commands of `grid data` that use the catalog."""

from __future__ import annotations

import json
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

from gridmanager.cli.data import Proxy, Token, app
from gridmanager.cli.declarations import argument, flag, option
from gridmanager.cli.options import AsJson, Timeout, Wait, require_wait
from gridmanager.cli.waiting import wait_for
from gridmanager.client import Client, umask
from gridmanager.errors import UserError
from gridmanager.reporting import output

__all__ = ["app"]

Json = dict[str, Any]


Files = Annotated[list[str] | None, argument("Each is COLLECTION/NAME.")]
SomeFiles = Annotated[list[str], argument("Each is COLLECTION/NAME.")]
In = Annotated[str | None, option("The files of this collection.", "NAME", "--collection")]
Where = Annotated[str | None, option("The files for which this expression is true.", "EXPR", "--constraint")]
Attrs = Annotated[list[str] | None, option("Metadata for every file. Repeatable.", "KEY=VALUE", "--attr")]
Csv = Annotated[str | None, option("Metadata for each file, with a column `name`.", "FILE", "--csv")]
Decimal = Annotated[str | None, option("The CSV's decimal mark, if it is in doubt.", "MARK", "--decimal")]


@app.command()
def register(
    paths: Annotated[list[str], argument("Files and folders, anywhere.")],
    collection: Annotated[str, option("It is made if it is new.", "NAME", "--collection")],
    attr: Attrs = None,
    csv: Csv = None,
    decimal: Decimal = None,
    replace: Annotated[bool, flag("Let a known name stand for new content.", "--replace")] = False,
    dry_run: Annotated[bool, flag("List the files as they would be, and add none.", "--dry-run")] = False,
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
    replicas: Annotated[bool, flag("A row for each replica.", "--replicas")] = False,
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
    unset: Annotated[list[str] | None, option("Take it away. Repeatable.", "KEY", "--unset")] = None,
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
        list[str] | None, option("Only the replicas there. Repeatable.", "LOCATION", "--from")
    ] = None,
    last_replica: Annotated[bool, flag("Even if no sound one is left.", "--last-replica")] = False,
    keep_data: Annotated[bool, flag("Change only the catalog.", "--keep-data")] = False,
    forget: Annotated[bool, flag("Drop provenance with the last replica.", "--forget")] = False,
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
    to: Annotated[str, option("A folder. Each file goes to COLLECTION/NAME in it.", "LOCATION", "--to")],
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
    require_wait(wait, timeout)
    credentials = {"token": token and os.path.abspath(token), "proxy": proxy and os.path.abspath(proxy)}
    done = _call(
        "replicate",
        _choice(files, collection, constraint) | credentials,
        to=_place(to),
        umask=umask.current(),
    )
    clusters = list(map(str, done["clusters"]))
    said = f"{done['queued']:,} queued, {done['under_way']:,} under way, {done['present']:,} already there"
    said += f" (cluster {', '.join(clusters)})." if clusters else "."
    print(json.dumps(done) if as_json else said, flush=True)
    if wait and clusters:
        raise SystemExit(wait_for(Client(), clusters, timeout))


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show the progress of unfinished and recent replications.

    Example: grid data status
    """
    found = Client().connection.call("GET", "catalog/replications")
    if as_json:
        return output.show_json_list(found)
    rows = ([one["cluster"], one["to"], f"{one['bytes']:,}", output.tally(one["counts"])] for one in found)
    return output.show_table(["CLUSTER", "TO", "BYTES", "FILES"], rows, "Nothing has been replicated.")


@app.command()
def verify(
    files: Files = None,
    collection: In = None,
    constraint: Where = None,
    quick: Annotated[bool, flag("Read only what may have changed.", "--quick")] = False,
    as_json: AsJson = False,
) -> None:
    """Find lost and damaged replicas, which are then no longer used. Exits 1 unless all are good.

    Example: grid data verify --collection storms
    """
    if not (files or collection) and constraint is None:
        constraint = "true"
    states: Counter[str] = Counter()

    def faults() -> Iterator[Json]:
        for check in _lines("verify", _choice(files, collection, constraint) | {"quick": quick}):
            states[check["state"]] += 1
            if check["state"] != "good":
                yield check

    if as_json:
        output.show_json_list(faults())
    else:
        output.show("{state}: {file} at {location} {detail}".format(**f).rstrip(" ") for f in faults())
        tally = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
        print(f"Checked {output.plural(states.total(), 'replica')}{': ' * bool(tally)}{tally}.")
    raise SystemExit(int(states.total() > states["good"]))


@app.command()
def collection(
    name: Annotated[str | None, argument("With none, list them all.")] = None,
    readers: Annotated[
        str | None, option("With commas between; * is everyone.", "USERS", "--readers")
    ] = None,
    writers: Annotated[str | None, option("They can read, too.", "USERS", "--writers")] = None,
    owner: Annotated[str | None, option("Give it to a remote user.", "USER", "--owner")] = None,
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
        known = Client().connection.call("GET", "catalog/collections")
        found = [c for c in known if name in (None, c["name"])]
        if name and not found:
            raise UserError(f"there is no collection {name!r}")
    if as_json:
        return output.show_json_list(found)
    rows = [
        [c["name"], c["owner"] or "(operator)", *(",".join(c[key]) or "-" for key in lists)] for c in found
    ]
    return output.show_table(["NAME", "OWNER", "READERS", "WRITERS"], rows)


@app.command()
def provenance(files: SomeFiles, as_json: AsJson = False) -> None:
    """Show what made a file, and what made its inputs.

    Example: grid data provenance storms/summary.csv
    """
    from gridmanager.planner.lineage import ancestry

    found = ancestry(Client(), files)
    if as_json:
        return output.show_json_list(found.values())
    return output.show(line for path, file in found.items() for line in _provenance(path, file, found))


@app.command()
def remake(
    files: SomeFiles,
    wait: Wait = False,
    timeout: Timeout = None,
    dry_run: Annotated[bool, flag("Print the DAG, and run nothing.", "--dry-run")] = False,
    replace: Annotated[bool, flag("Accept files that come out with other content.", "--replace")] = False,
) -> None:
    """Make derived files that have no replica again, with any of their inputs that are lost too.

    Example: grid data remake storms/summary.csv --wait
    """
    import hashlib

    from gridmanager.cli.plan import run_dag
    from gridmanager.planner.lineage import remaking

    require_wait(wait, timeout)
    client = Client()
    if (dag := remaking(client, files, dry_run, replace)) is None:
        return print("Nothing to do: each has a good replica.")
    if dry_run:
        return print(dag, end="")
    (folder := client.home.spool / "remake").mkdir(exist_ok=True)
    # One DAG file cannot run twice at once, so neither can one remake.
    path = folder / f"{hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()[:12]}.dag"
    return run_dag(client, dag.write(path), f"remake {files[0]}", wait, timeout)


def _provenance(path: str, file: Json, others: dict[str, Json]) -> Iterator[str]:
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
        return output.show_table(["FILE", "STATE", "LOCATION"], rows)
    return output.show_table(["FILE", "BYTES", "REPLICAS", "METADATA"], (_row(*pair) for pair in paths))


def _row(path: str, file: Json) -> list[object]:
    metadata = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in file["metadata"].items())
    return [path, f"{file['size']:,}", list(file["replicas"].values()).count("good"), " ".join(metadata)]


def _choice(files: list[str] | None, collection: str | None, constraint: str | None) -> Json:
    if collection is not None:
        from gridmanager.catalog.names import collection_name
        from gridmanager.validation import parse_constraint

        # It is parsed alone, so that it cannot reach outside its parentheses.
        own = "true" if constraint is None else parse_constraint(constraint)
        constraint = f'Collection =?= "{collection_name(collection)}" && ({own})'
    return {"files": files or [], "constraint": constraint}


def _metadata(attr: list[str] | None, csv: str | None, decimal: str | None) -> Json:
    from gridmanager.catalog import names, spreadsheet

    metadata = names.assignments(attr or ())
    return {"metadata": metadata, "table": spreadsheet.read(csv, decimal) if csv else None}


def _place(text: str) -> str:
    from gridmanager.catalog import names

    return str(names.location(text, os.getcwd()))


def _call(operation: str, body: Json, **more: Any) -> Any:
    return Client().connection.call("POST", f"catalog/{operation}", body | more)


def _lines(operation: str, body: Json) -> Iterator[Json]:
    return map(json.loads, Client().connection.lines(f"catalog/{operation}", body))
