"""`grid fetch`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from gridmanager.cli.options import flag
from gridmanager.client import Client
from gridmanager.reporting import output

app = typer.Typer()

_FINISHED = {"completed", "failed", "removed"}


@app.command()
def fetch(
    ids: Annotated[list[str], typer.Argument(metavar="ID", help="Clusters or batches.", show_default=False)],
    to: Annotated[Path, typer.Option(metavar="FOLDER", help="Stands for the folder of the submit.")] = Path(),
    remove: Annotated[bool, flag("Then delete the files at the manager.", "--remove")] = False,
) -> None:
    """Download what jobs have made from a remote manager. If it is interrupted, run it again.

    Example: GRID_URL=https://head.example.org grid fetch 12 --remove
    """
    client = Client()
    for batch in client.batches(ids)["batches"]:
        bring_back(client, batch["cluster"], to)
        if batch["counts"].keys() - _FINISHED:
            output.warn([f"cluster {batch['cluster']} is not finished, so its files stay there"], "note")
        elif remove:
            client.spool(batch["cluster"]).remove()


def bring_back(client: Client, cluster: int, folder: Path) -> None:
    names = client.spool(cluster).fetch(folder)
    print(f"Fetched {output.plural(len(names), 'file')} of cluster {cluster}.", file=sys.stderr)
