"""`grid database`."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.client import Client, NotRunning
from gridmanager.errors import UserError
from gridmanager.home import Home
from gridmanager.reporting import output

if TYPE_CHECKING:
    from gridmanager.config.database import DatabaseConfig
    from gridmanager.queue.postgresql import PostgresSession

app = Group(
    name="database",
    help="Copy, recover or move the queue.\n\nExample: grid database recover",
)

SURVEY_SECONDS = 30
Paths = Annotated[
    list[str] | None, option("A folder that has another name here. Repeatable.", "OLD=NEW", "--path")
]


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

    home = Home.find()
    config = Config.read(home.config).database
    if config.url is None:
        raise UserError(f'first add [database] and url = "postgresql://user@host/database" to {home.config}')
    if not home.database.exists():
        raise UserError(f"there is nothing to move: {home.database} does not exist")
    from gridmanager.queue import move as moving
    from gridmanager.queue.database import Database

    with contextlib.ExitStack() as stack:
        session = stack.enter_context(_session(config))
        target = stack.enter_context(contextlib.closing(Database(session)))
        stack.enter_context(_without_manager(home))
        with contextlib.closing(Database(home.database, spool=home.spool, expected=True)) as source:
            counts = moving.move(source, target)
        names = (home.database.with_suffix(f".sqlite.moved{n or ''}") for n in itertools.count())
        kept = home.database.rename(next(name for name in names if not name.exists()))
    print(
        f"Moved {counts['jobs']:,} queued and {counts['history']:,} finished jobs to {config.url}, "
        f"and verified all {sum(counts.values()):,} rows of {len(counts)} tables.\nThe old file is {kept}."
    )


@app.command()
def recover(
    source: Annotated[str | None, option("Start from this copy of queue.sqlite.", "FILE", "--from")] = None,
    paths: Paths = None,
) -> None:
    """Go on with a queue that is damaged, was restored or was copied, from its backup and the sites' records.

    Jobs that a site still has are picked up. The rest are held, because they may have run.

    Example: grid database recover
    """
    import asyncio

    from gridmanager.config import Config
    from gridmanager.state import recovery

    home = Home.find()
    config, given = Config.read(home.config), Path(source).absolute() if source else None
    if given and config.database.url:
        raise UserError(f"the queue is in {config.database.url}; restore it there, and leave out --from")
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_manager(home))
        place: Path | PostgresSession = home.database
        if config.database.url:
            place = stack.enter_context(_session(config.database))
        done = asyncio.run(recovery.recover(home, place, config.sites, given, paths or []))
    print(f"Recovered the queue from {done.source}." + f" The old file is {done.kept}." * bool(done.kept))
    if done.lost:
        ids = f"{done.lost[0]} to {done.lost[-1]}" if done.lost[1:] else done.lost[0]
        print(f"What was submitted since is not in it, and its cluster ids are not used again: {ids}.")
    client, deadline = Client(url=""), time.monotonic() + SURVEY_SECONDS
    while (unread := client.status()["unsurveyed"]) and time.monotonic() < deadline:
        time.sleep(0.2)
    output.warn(f"{name} has not answered; its jobs are picked up when it does" for name in unread)
    print(
        "Jobs that a site or a glide-in still has are picked up. The rest are held, as they may have run:\n"
        "  grid q --constraint InDoubt          lists them\n"
        "  grid release --constraint InDoubt    runs them, even those that you held yourself"
    )


@app.command()
def export(file: Annotated[str, argument("The file to write. It holds your secrets.")]) -> None:
    """Pack the queue, its files and config.toml for another computer. It then starts nothing here.

    Jobs at sites go on running.

    Example: grid database export queue.tar
    """
    from gridmanager.config import Config
    from gridmanager.state.archive import export_queue

    home, path = Home.find(), Path(os.path.realpath(file))
    if url := Config.read(home.config).database.url:
        raise UserError(f"the queue is in {url}; run a standby on the other computer, and stop this manager")
    if path.exists() or path.is_relative_to(home.state) or not path.parent.is_dir():
        raise UserError(f"cannot export to {path}; name a new file, in a folder outside {home.state}")
    with _without_manager(home):
        export_queue(home, path)
    print(f"Copy {path} and your jobs' folders to the other computer, and run `grid database import` there.")


@app.command("import")
def import_(
    file: Annotated[str, argument("What `grid database export` wrote.")], paths: Paths = None
) -> None:
    """Take in a queue from another computer. Paths below its home and state folders become those here.

    Example: grid database import queue.tar --path /data/study=/scratch/study
    """
    from gridmanager.state.archive import import_queue

    with _without_manager(home := Home.find()):
        missing = import_queue(home, Path(file), paths or [])
    output.warn(f"jobs belong in {folder}; copy that here before the next command" for folder in missing)
    print(f"The queue is now in {home.state}. `grid q` starts its manager.")


@contextlib.contextmanager
def _without_manager(home: Home) -> Iterator[None]:
    """Stop the manager, and keep any other out."""
    from gridmanager.daemon.lock import AlreadyRunning, Lock

    with contextlib.suppress(NotRunning):
        Client(start=False, url="").stop()
    try:
        lock = Lock(home)
    except AlreadyRunning:
        raise UserError("a manager or a standby is running; stop it, and try again") from None
    with contextlib.closing(lock):
        yield


@contextlib.contextmanager
def _session(config: DatabaseConfig) -> Iterator[PostgresSession]:
    from gridmanager.queue.postgresql import PostgresSession

    with contextlib.closing(PostgresSession(config)) as session:
        if holder := session.take():
            raise UserError(f"{config.url} is in use by process {holder.pid} on {holder.host}")
        yield session
