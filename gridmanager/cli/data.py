"""`grid data`: copy, list, checksum and delete data wherever it is."""

from __future__ import annotations

import json
import os
from typing import Annotated, Any

import typer

from gridmanager.cli.options import AsJson, Timeout
from gridmanager.cli.waiting import wait_for
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = typer.Typer(
    name="data",
    help="Move data as queued jobs. A location is a path, SITE:path or a URL.\n\n"
    "Example: grid data copy https://example.org/storms.nc north:inputs/ --wait",
    no_args_is_help=True,
)

Place = Annotated[str, typer.Argument(help="A path, SITE:path or a URL.", show_default=False)]
Token = Annotated[str | None, typer.Option(metavar="FILE", help="A bearer token to show over HTTPS.")]
Proxy = Annotated[str | None, typer.Option(metavar="FILE", help="A proxy to show over HTTPS and GridFTP.")]


@app.command()
def copy(
    source: Place,
    destination: Annotated[
        str, typer.Argument(help="The copy's name; with a final /, its folder.", show_default=False)
    ],
    fallbacks: Annotated[
        list[str] | None,
        typer.Option("--or", metavar="SOURCE", help="The same data elsewhere, to fall back on. Repeatable."),
    ] = None,
    checksum: Annotated[
        str | None, typer.Option(metavar="ALGORITHM:HEX", help="What the file must add up to.")
    ] = None,
    retries: Annotated[
        int | None, typer.Option(min=0, max=1_000_000, metavar="N", help="Further tries that get no further.")
    ] = None,
    token: Token = None,
    proxy: Proxy = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", "-s", metavar="KEY=VALUE", help="A submit command. Repeatable."),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for it, and exit as `grid wait` does.")] = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Queue a copy of a file or folder. It is resumed after a cut, and checked before it gets its name.

    Example: grid data copy north:results s3://archive/2005/ --wait
    """
    import classads
    from gridmanager.submit import attributes
    from gridmanager.submit.transfers import transfer_ad

    if timeout is not None and not wait:
        raise UserError("--timeout limits --wait; add that")
    ad = transfer_ad(
        source, destination, os.getcwd(), fallbacks=fallbacks or (), checksum=checksum, retries=retries
    )
    first = ad["DataSource"]
    if first.startswith("/") and not fallbacks and not os.path.exists(classads.from_json(first)):
        raise UserError(f"there is no file or folder {source!r}")
    files = {"ScitokensFile": _file(token), "x509userproxy": _file(proxy)}
    ad |= attributes(settings or ()) | {name: classads.to_json(path) for name, path in files.items() if path}
    client = Client()
    queued = client.submit(lambda cluster: [ad])
    output.warn(queued["warnings"])
    if as_json:
        print(json.dumps({"cluster": queued["cluster"], "count": queued["count"]}), flush=True)
    else:
        print(f"1 transfer submitted to cluster {queued['cluster']}.", flush=True)
    if wait:
        raise typer.Exit(wait_for(client, [str(queued["cluster"])], timeout))


@app.command()
def ls(
    location: Place,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="List its folders too.")] = False,
    token: Token = None,
    proxy: Proxy = None,
    as_json: AsJson = False,
) -> None:
    """List a folder, or show a file's size.

    Example: grid data ls north:results -r
    """
    entries = _ask("list", location, token, proxy, recursive=recursive)
    if as_json:
        output.show_json_list(entries)
    else:
        rows = (
            ["-" if e["size"] is None else f"{e['size']:,}", e["name"] + "/" * e["folder"]] for e in entries
        )
        output.show(output.table(["BYTES", "NAME"], rows))


@app.command()
def checksum(
    location: Place,
    algorithm: Annotated[str, typer.Option(help="sha256, sha512, sha1, md5 or adler32.")] = "sha256",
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
        output.show(output.plain(f"{each['checksum']} {each['location']}") for each in sums)


@app.command()
def rm(
    location: Place,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="A folder, and all in it.")] = False,
    token: Token = None,
    proxy: Proxy = None,
) -> None:
    """Delete a file or folder, at once.

    Example: grid data rm north:results -r
    """
    _ask("delete", location, token, proxy, recursive=recursive)


def _ask(question: str, text: str, token: str | None, proxy: str | None, **more: Any) -> Any:
    from gridmanager.errors import Invalid
    from gridmanager.jobs.locations import Location

    try:
        location = Location.parse(text, os.getcwd())
    except Invalid as error:
        raise UserError(str(error)) from None
    body = {"location": str(location), "token": _file(token), "proxy": _file(proxy), **more}
    return Client().connection.call("POST", f"data/{question}", body)


def _file(path: str | None) -> str | None:
    if path and not os.path.isfile(path):
        raise UserError("--token and --proxy take the name of a file, and there is no file of that name")
    return path and os.path.abspath(path)
