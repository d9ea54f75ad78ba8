"""`grid data`: copy, list, checksum and delete data wherever it is."""

from __future__ import annotations

import os
from typing import Annotated, Any

from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.cli.options import AsJson, Commands, Timeout, Wait, require_wait
from gridmanager.cli.waiting import report_queued, wait_for
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = Group(
    name="data",
    help="Move data as queued jobs. A location is a path, SITE:path or a URL.\n\n"
    "Example: grid data copy https://example.org/storms.nc north:inputs/ --wait",
)

Place = Annotated[str, argument("A path, SITE:path or a URL.")]
Token = Annotated[str | None, option("A bearer token to show over HTTPS.", "FILE")]
Proxy = Annotated[str | None, option("A proxy to show over HTTPS and GridFTP.", "FILE")]


@app.command()
def copy(
    source: Place,
    destination: Annotated[str, argument("The copy's name; with a final /, its folder.")],
    fallbacks: Annotated[
        list[str] | None, option("The same data elsewhere, to fall back on. Repeatable.", "SOURCE", "--or")
    ] = None,
    checksum: Annotated[str | None, option("What the file must add up to.", "ALGORITHM:HEX")] = None,
    retries: Annotated[
        int | None, option("Further tries that get no further.", "N", min=0, max=1_000_000)
    ] = None,
    overwrite: Annotated[
        bool,
        flag("Replace a file that cannot be looked at: behind a plugin, or write-only keys.", "--overwrite"),
    ] = False,
    token: Token = None,
    proxy: Proxy = None,
    settings: Commands = None,
    wait: Wait = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Queue a copy of a file or folder. It is resumed after a cut, and checked before it gets its name.

    Example: grid data copy north:results s3://archive/2005/ --wait
    """
    import classads
    from gridmanager.submit import attributes
    from gridmanager.submit.transfers import transfer_ad

    require_wait(wait, timeout)
    ad = transfer_ad(
        source, destination, os.getcwd(), fallbacks=fallbacks or (), checksum=checksum, retries=retries
    )
    first = ad["DataSource"]
    more = attributes(settings or ())
    is_awaited = fallbacks or more.get("GridDependency")
    if first.startswith("/") and not is_awaited and not os.path.exists(classads.from_json(first)):
        raise UserError(f"there is no file or folder {source!r}")
    if overwrite:
        ad["DataOverwrite"] = True
    files = {"ScitokensFile": _file(token), "x509userproxy": _file(proxy)}
    if token and len(servers := _servers(source, destination, *(fallbacks or ()))) == 1:
        ad["TokenServers"] = servers.pop()
    ad |= more | {name: classads.to_json(path) for name, path in files.items() if path}
    client = Client()
    queued = client.submit(lambda cluster: [ad])
    report_queued(queued, "transfer", as_json)
    if wait:
        raise SystemExit(wait_for(client, [str(queued["cluster"])], timeout))


@app.command()
def ls(
    location: Place,
    recursive: Annotated[bool, flag("List its folders too.", "--recursive", "-r")] = False,
    token: Token = None,
    proxy: Proxy = None,
    as_json: AsJson = False,
) -> None:
    """List a folder, or show a file's size.

    Example: grid data ls north:results -r
    """
    entries = _ask("list", location, token, proxy, recursive=recursive)
    if as_json:
        return output.show_json_list(entries)
    rows = (["-" if e["size"] is None else f"{e['size']:,}", e["name"] + "/" * e["folder"]] for e in entries)
    return output.show_table(["BYTES", "NAME"], rows)


@app.command()
def checksum(
    location: Place,
    algorithm: Annotated[
        str, option("sha256, sha512, sha1, md5 or adler32.", None, show_default=True)
    ] = "sha256",
    token: Token = None,
    proxy: Proxy = None,
    as_json: AsJson = False,
) -> None:
    """Work out the checksum of a file, or of each file in a folder.

    Example: grid data checksum gsiftp://store.example.org/data/storms.nc --algorithm adler32
    """
    sums = _ask("checksum", location, token, proxy, algorithm=algorithm)
    if as_json:
        output.show_json_list(sums)
    else:
        output.show(f"{each['checksum']} {each['location']}" for each in sums)


@app.command()
def rm(
    location: Place,
    recursive: Annotated[bool, flag("A folder, and all in it.", "--recursive", "-r")] = False,
    token: Token = None,
    proxy: Proxy = None,
) -> None:
    """Delete a file or folder, at once.

    Example: grid data rm north:results -r
    """
    _ask("delete", location, token, proxy, recursive=recursive)


def _ask(question: str, text: str, token: str | None, proxy: str | None, **more: Any) -> Any:
    from gridmanager.jobs.locations import Location

    body = {
        "location": str(Location.parse(text, os.getcwd())),
        "token": _file(token),
        "proxy": _file(proxy),
        **more,
    }
    return Client().connection.call("POST", f"data/{question}", body)


def _servers(*places: str) -> set[str]:
    """The hosts among these that could be shown a token."""
    from gridmanager.jobs.locations import Location

    return {location.host for location in map(Location.parse, places) if location.takes_tokens}


def _file(path: str | None) -> str | None:
    if path and not os.path.isfile(path):
        raise UserError("--token and --proxy take the name of a file, and there is no file of that name")
    return path and os.path.abspath(path)
