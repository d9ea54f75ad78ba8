"""`grid fetch`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.cli.waiting import progress_bar
from gridmanager.client import Client
from gridmanager.errors import UserError, listed
from gridmanager.reporting import output

app = Group()

_FINISHED = {"completed", "failed", "removed"}


@app.command()
def fetch(
    words: Annotated[
        list[str],
        argument(
            "A job or a batch, and perhaps some of its outputs. From a remote manager: batches.",
            metavar="ID [PATH]...",
        ),
    ],
    discard: Annotated[bool, flag("Delete them at the site instead.", "--discard")] = False,
    to: Annotated[Path, option("Stands for the folder of the submit.", "FOLDER", show_default=True)] = Path(),
    remove: Annotated[bool, flag("Then delete the files at the manager.", "--remove")] = False,
) -> None:
    """Bring home the outputs that are kept at a site, or download those that a remote manager has.

    If it is interrupted, run it again.

    Example: grid fetch 12.3 results/large.h5
    """
    client = Client()
    remote = bool(client.connection.url)
    first = [] if remote else client.batches(words[:1])["batches"]
    spooled = remote or any(client.spool(batch["cluster"]).files() for batch in first)
    if remote and discard:
        raise UserError(
            "a remote manager keeps nothing at its sites; --remove deletes the files at the manager"
        )
    if not spooled and (remove or to != Path()):
        raise UserError(
            "--to and --remove are for a remote manager; kept outputs go where the job's others went"
        )
    ids, paths = (words, []) if spooled else (words[:1], words[1:])
    if not remote:
        _from_sites(client, ids, paths, discard, quietly=spooled)
    for batch in client.batches(ids)["batches"] if spooled and not discard else ():
        bring_back(client, batch["cluster"], to)
        if batch["counts"].keys() - _FINISHED:
            output.warn([f"cluster {batch['cluster']} is not finished, so its files stay there"], "note")
        elif remove:
            client.spool(batch["cluster"]).remove()


def _from_sites(client: Client, ids: list[str], paths: list[str], discard: bool, quietly: bool) -> None:
    with progress_bar() as show:
        counts = client.fetch(ids, paths, discard, show)["counts"]
    if counts["completed"]:
        jobs = output.plural(counts["completed"], "job")
        print(f"{'Discarded' if discard else 'Fetched'} the kept outputs of {jobs}.", file=sys.stderr)
    elif not counts["failed"] and not quietly:
        print(f"Nothing of {ids[0]} is kept at a site.", file=sys.stderr)
    if counts["failed"]:
        raise SystemExit(1)


def bring_back(client: Client, cluster: int, folder: Path) -> None:
    names = client.spool(cluster).fetch(folder)
    print(f"Fetched {output.plural(len(names), 'file')} of cluster {cluster}.", file=sys.stderr)
    note_other_names(cluster, names)


def note_other_names(cluster: int, fetched: list[str]) -> None:
    if others := [name for name in fetched if f".batch-{cluster}" in name]:
        output.warn([f"kept under another name, since yours has changed: {listed(others)}"], "note")
