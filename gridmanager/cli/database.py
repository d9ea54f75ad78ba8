"""`grid database`."""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import Annotated

import typer

from gridmanager.cli.options import argument, flag
from gridmanager.client import Client, NotRunning
from gridmanager.errors import UserError
from gridmanager.home import Home

app = typer.Typer(
    name="database",
    help="Copy the queue for SQL queries, or keep it in PostgreSQL.\n\nExample: grid database move",
    no_args_is_help=True,
)


@app.command()
def snapshot(
    file: Annotated[str, argument("The SQLite file to write.")],
    force: Annotated[bool, flag("Replace the file if it exists.", "--force")] = False,
) -> None:
    """Copy the queue as it is now, with the views grid_jobs, grid_batches, grid_events and grid_usage.

    Example: grid database snapshot now.sqlite
    """
    Client().connection.call("POST", "snapshot", {"path": os.path.abspath(file), "replace": force})


@app.command()
def move() -> None:
    """Move the queue from its SQLite file to the empty database that [database] url names in config.toml.

    The manager is stopped first, and jobs go on running. The file is kept under another name.

    Example: grid database move
    """
    from gridmanager.config import Config
    from gridmanager.daemon.lock import AlreadyRunning, Lock

    home = Home.find()
    config = Config.read(home.config).database
    if config.url is None:
        raise UserError(f'first add [database] and url = "postgresql://user@host/database" to {home.config}')
    if not home.database.exists():
        raise UserError(f"there is nothing to move: {home.database} does not exist")
    from gridmanager.queue import move as moving
    from gridmanager.queue.database import Database
    from gridmanager.queue.postgresql import PostgresSession

    with contextlib.ExitStack() as stack:
        session = stack.enter_context(contextlib.closing(PostgresSession(config)))
        if holder := session.take():
            raise UserError(f"{config.url} is in use by process {holder.pid} on {holder.host}")
        target = stack.enter_context(contextlib.closing(Database(session)))
        with contextlib.suppress(NotRunning):
            Client(start=False).stop()
        try:
            stack.callback(Lock(home).sign_off)
        except AlreadyRunning:
            raise UserError("a manager or a standby is running; stop it, and try again") from None
        with contextlib.closing(Database(home.database, spool=home.spool)) as source:
            counts = moving.move(source, target)
        names = (home.database.with_suffix(f".sqlite.moved{n or ''}") for n in itertools.count())
        kept = home.database.rename(next(name for name in names if not name.exists()))
    print(
        f"Moved {counts['jobs']:,} queued and {counts['history']:,} finished jobs to {config.url}, "
        f"and verified all {sum(counts.values()):,} rows of {len(counts)} tables.\nThe old file is {kept}."
    )
