"""What a queue must pass before a manager acts on it."""

from __future__ import annotations

import asyncio
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from gahp.client import HelperDied
from gahp.marks import Mark
from gahp.server import Failure
from gridmanager.config.sites import SiteConfig
from gridmanager.errors import Damaged, UserError
from gridmanager.home import Home
from gridmanager.jobs.job import LOCAL
from gridmanager.queue.database import Database
from gridmanager.queue.selection import START
from gridmanager.queue.sqlitefile import highest_serial
from gridmanager.queue.store import QueueStore
from gridmanager.queue.timeline import HALTED, UNSURVEYED, Timeline, superseded
from gridmanager.sites.helper import HelperProcess
from gridmanager.sites.opening import site_settings
from gridmanager.state.witnesses import IDENTITY, MarkFile, has_held_a_queue, is_copy

if TYPE_CHECKING:
    from gridmanager.queue.postgresql import PostgresSession

ASK_SECONDS = 8
"""How long a manager's start waits for the sites. One that is slower is checked when it is next used."""
_RECOVER = "Nothing was started or deleted. Run `grid database recover`"


async def admit(home: Home, place: Path | PostgresSession) -> Database:
    """Open the queue, or raise UserError with the reason why no manager may use it."""
    try:
        database = open_whole(home, place)
    except Damaged as error:
        mend = _RECOVER if isinstance(place, Path) else "Restore it, and run `grid database recover`"
        raise UserError(f"{error}. {mend}; or, for an empty queue, rename {home.state}") from None
    try:
        store = QueueStore(database)
        if why := objection(home, store) or await _ask_sites(home, store):
            raise UserError(why)
    except BaseException:
        database.close()
        raise
    return database


def open_whole(home: Home, place: Path | PostgresSession) -> Database:
    """Raises Damaged."""
    # SQLite would apply the log of a manager that died to whatever file has been put in the database's place.
    highest = highest_serial(place) if isinstance(place, Path) else None
    if highest is not None and (mark := MarkFile.inside(home).read()) and highest < mark.serial:
        raise Damaged(f"{place} is an older copy of the queue, or its write-ahead log was cut")
    return Database(place, declared=True, spool=home.spool, expected=has_held_a_queue(home))


def objection(home: Home, store: QueueStore) -> str | None:
    """Why the records on this computer forbid the use of this copy."""
    if halted := store.setting(HALTED):
        return str(halted)
    timeline, id = Timeline(store), store.setting("id")
    if (mark := MarkFile.inside(home).read()) and not timeline.includes(mark):
        return f"{store.database.name} is an older copy of the queue, whose jobs may have run. {_RECOVER}"
    identity = store.setting(IDENTITY) if store.database.path else None
    if identity and is_copy(home, identity) and (has_jobs(store) or identity["state"] != str(home.state)):
        return (
            f"{home.state} is a copy of the queue in {identity['host']}:{identity['state']}, whose jobs may "
            f"have run. {_RECOVER} to go on with this copy in its place"
        )
    if id and (mark := (outside := MarkFile.outside(id)).read()) and not timeline.includes(mark):
        return superseded(str(outside.path))
    return None


def has_jobs(store: QueueStore) -> bool:
    return bool(store.page(False, START, 1))


async def _ask_sites(home: Home, store: QueueStore) -> str | None:
    """A copy on another computer shows only at the sites, and jobs could start here without any of them."""
    timeline, passed_over = Timeline(store), {LOCAL, *store.settings(UNSURVEYED)}

    async def ask(name: str, config: SiteConfig) -> None:
        helper = await HelperProcess.start()
        try:
            with contextlib.suppress(Failure, HelperDied, TimeoutError):
                async with asyncio.timeout(ASK_SECONDS):
                    site = site_settings(name, config, None, store.setting("id"), home, 0, {})
                    await helper.call("OPEN", site=site, attempts=[])
                    marks = filter(None, map(Mark.parse, await helper.call("MARKS")))
                    if not all(map(timeline.includes, marks)):
                        timeline.halt(superseded(f"the site {name}"))
        finally:
            await helper.close()

    stored = store.settings("site:") if has_jobs(store) else {}
    sites = {name: SiteConfig.read(site["table"]) for name, site in stored.items() if name not in passed_over}
    await asyncio.gather(*(ask(name, config) for name, config in sites.items() if not config.gateway))
    return timeline.halted
