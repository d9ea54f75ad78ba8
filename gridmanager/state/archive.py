"""Moves a queue to another computer as one file. No manager runs meanwhile, and jobs at sites go on."""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
import tarfile
import time
from pathlib import Path

from glidein.durable import replacing, sync, sync_all, sync_folders, write_whole
from gridmanager.config.sites import SiteConfig
from gridmanager.errors import Damaged, UserError, listed, timestamp
from gridmanager.home import Home
from gridmanager.jobs.job import ACTIVE, LOCAL, STOPPING, Job
from gridmanager.queue.changes import Changes
from gridmanager.queue.database import Database
from gridmanager.queue.store import QueueStore
from gridmanager.queue.timeline import HALTED
from gridmanager.state.checks import objection, open_whole
from gridmanager.state.paths import PathMap
from gridmanager.state.relocation import relocate
from gridmanager.state.witnesses import IDENTITY, MarkFile, has_held_a_queue, identify, whereabouts

_PARTS = ("credentials", "metrics.token", "pool", "site", "spool", "store", "queue.sqlite")
_ORIGIN, _CONFIG = "origin.json", "config.toml"
_EXPORTED = "This queue has moved: it was exported"
_ARRIVING = "This queue has not been imported whole; run `grid database import` again"


def export_queue(home: Home, file: Path) -> None:
    """The queue here is halted first, so at no moment can two copies be used."""
    if not home.database.exists():
        raise UserError(f"there is no queue in {home.state}")
    with replacing(file) as draft:
        with contextlib.closing(open_whole(home, home.database)) as database:
            store = QueueStore(database)
            if (why := objection(home, store)) and not why.startswith(_EXPORTED):
                raise UserError(why)
            _refuse_local_jobs(store)
            told = f"{_EXPORTED} to {file} at {timestamp(time.time())}. Use it where that was imported"
            store.write(Changes(settings={HALTED: f"{told}; or take it back with `grid database recover`"}))
        try:
            _pack(home, draft)
        except OSError as error:
            with contextlib.closing(open_whole(home, home.database)) as database:
                QueueStore(database).write(Changes(settings={HALTED: why}))
            raise UserError(f"cannot export {error.filename or file}: {error.strerror}") from None


def import_queue(home: Home, file: Path, paths: list[str]) -> list[str]:
    """Returns the folders of unfinished jobs that are missing here. It can be repeated if it is cut short."""
    staging = home.state / "importing"
    cut_short = staging.exists() and not MarkFile.inside(home).path.exists()
    if (has_held_a_queue(home) or home.database.exists()) and not cut_short:
        raise UserError(f"{home.state} has a queue already; rename that folder, or set GRID_HOME to another")
    try:
        with tarfile.open(file) as archive:
            origin = json.load(archive.extractfile(_ORIGIN) or io.BytesIO())
            moved = PathMap.since(origin, home, paths)
            shutil.rmtree(staging, ignore_errors=True)
            archive.extractall(staging, filter="tar")
        Database(staging / home.database.name, spool=staging / "spool", expected=True).close()
    except (tarfile.TarError, KeyError, ValueError, EOFError, Damaged):
        raise UserError(f"{file} is not a whole file from `grid database export`") from None
    sync_all([path for path in staging.rglob("*") if not path.is_symlink() and os.access(path, os.R_OK)])
    Path(f"{home.database}-wal").unlink(missing_ok=True)
    for name in _PARTS:
        if (staging / name).exists():
            shutil.rmtree(home.state / name, ignore_errors=True)
            (staging / name).replace(home.state / name)
    if (staging / _CONFIG).exists():
        home.config.parent.mkdir(parents=True, exist_ok=True)
        if home.config.exists() and not (old := home.config.with_suffix(".toml.old")).exists():
            home.config.rename(old)
        write_whole(home.config, (staging / _CONFIG).read_bytes())
    sync_folders([home.state])
    with contextlib.closing(Database(home.database, spool=home.spool)) as database:
        store = QueueStore(database)
        store.write(Changes(settings={HALTED: _ARRIVING}))
        relocate(home, database, moved)
        store.write(Changes(settings={HALTED: None, IDENTITY: identify(home)}))
        shutil.rmtree(staging)
        folders = {
            store.cluster(tally.cluster).attributes.get("Iwd") for tally in store.batches(unfinished=True)
        }
    return sorted(folder for folder in folders if isinstance(folder, str) and not os.path.isdir(folder))


def _refuse_local_jobs(store: QueueStore) -> None:
    """A site with no host is on this computer too."""
    configs = {name: SiteConfig.read(site["table"]) for name, site in store.settings("site:").items()}
    local = {LOCAL, *(name for name, config in configs.items() if not (config.host or config.gateway))}
    attempts = ((job, job.attempt) for job in store.with_attempts() if job.state in ACTIVE | STOPPING)
    if here := [_name(job) for job, attempt in attempts if attempt and attempt.place.site in local]:
        raise UserError(
            f"jobs that run on this computer cannot move with the queue ({listed(here)}); "
            "wait for them, or `grid hold` them"
        )


def _name(job: Job) -> str:
    return f"the glide-in g{-job.id.cluster}" if job.id.is_glidein else str(job.id)


def _pack(home: Home, file: Path) -> None:
    with tarfile.open(file, "w") as archive:
        member = tarfile.TarInfo(_ORIGIN)
        member.size = len(origin := json.dumps(whereabouts(home)).encode())
        archive.addfile(member, io.BytesIO(origin))
        if home.config.exists():
            archive.add(home.config.resolve(), _CONFIG)
        for name in _PARTS:
            if (path := home.state / name).exists():
                archive.add(path.resolve(), name, filter=_travelling)
    sync(file)


def _travelling(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """The local startd's folder stays, and changes while it leaves."""
    return None if member.name.startswith("pool/local") and member.name.count("/") > 1 else member
