"""Rewrites the paths that a queue has of its computer. Those that lie at sites stay as they are."""

from __future__ import annotations

import base64
import json
import os
import zlib
from collections.abc import Callable, MutableMapping
from functools import lru_cache
from typing import Any

import tomlkit
from sqlalchemy import Connection, MetaData, bindparam, select, tuple_, update

from credentials.renewal import relocate_records
from gahp.store import Store
from glidein.durable import write_whole
from gridmanager.attributes import Universe
from gridmanager.home import Home
from gridmanager.jobs.job import LOCAL, Attributes, Cluster, Job, JobId, State
from gridmanager.jobs.launch import transfers
from gridmanager.jobs.placename import is_inner
from gridmanager.queue.autoclusters import Autoclusters
from gridmanager.queue.database import Database, encode
from gridmanager.queue.store import QueueStore
from gridmanager.sandbox import written
from gridmanager.sandbox.provenance import index_of
from gridmanager.state.paths import PathMap

_READ_AT_SITE = ("remoteiwd", "arguments", "environment", "batchextrasubmitargs", "gridresource")
_SITE_KEYS_AT_HOME = ("ssh_config", "credential", "translate", "finalize")
_JSON_COLUMNS = {
    "events": "log",
    "dags": "summary",
    "dag_nodes": "record",
    "catalog_collections": "record",
    "catalog_files": "record",
    "catalog_replications": "record",
}


def relocate(home: Home, database: Database, moved: PathMap) -> None:
    _relocate_files(home, moved)
    autoclusters = QueueStore(database).autoclusters
    with database.transaction() as connection:
        _relocate_tables(connection, moved, autoclusters)


def _relocate_files(home: Home, moved: PathMap) -> None:
    store = Store(home.store)
    for name in store.roots():
        if (trees := moved(dict(store.root(name)))) != store.root(name):
            path = store.root_path(name)
            times = path.stat()
            write_whole(path, json.dumps(trees, sort_keys=True).encode())
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    for path in home.spool.glob(f"*/*{written.SUFFIX}"):
        write_whole(path, moved(path.read_text()).encode())
    index_of(store).relocate(moved)
    relocate_records(home.state / "credentials", moved)
    if home.config.exists():
        config = tomlkit.parse(before := home.config.read_text(encoding="utf-8-sig"))
        _relocate_settings(config, moved)
        if (after := tomlkit.dumps(config)) != before:
            write_whole(home.config.resolve(), after.encode())


def _relocate_settings(table: Any, moved: PathMap, at_site: bool = False) -> None:
    """In place. Of a site's settings, only a few name files on this computer."""
    for key, value in list(table.items() if isinstance(table, MutableMapping) else enumerate(table)):
        theirs = (at_site or key == "sites") and key not in (*_SITE_KEYS_AT_HOME, LOCAL)
        if isinstance(value, MutableMapping | list):
            _relocate_settings(value, moved, theirs)
        elif not theirs and isinstance(value, str) and (new := moved(value)) != value:
            table[key] = new


def _relocate_tables(connection: Connection, moved: PathMap, autoclusters: Autoclusters) -> None:
    (found := MetaData()).reflect(connection)
    clusters = found.tables["clusters"]

    def rewrite(name: str, column: str, change: Callable[..., Any], *more: str) -> None:
        """`change` is given each value, its row's key, and its `more` columns."""
        table = found.tables[name]
        key, cell = list(table.primary_key), table.c[column]
        query = (
            select(cell, *key, *(table.c[other] for other in more))
            .where(cell.is_not(None))
            .order_by(*key)
            .limit(2000)
        )
        setting = update(table).where(*(each == bindparam(f"of_{each.name}") for each in key))
        rows = connection.execute(query).all()
        while rows:
            changed = [
                {column: new} | {f"of_{each.name}": id for each, id in zip(key, row[1:], strict=False)}
                for row in rows
                if (new := change(*row)) != row[0]
            ]
            if changed:
                connection.execute(setting, changed)
            rows = connection.execute(query.where(tuple_(*key) > tuple_(*rows[-1][1 : 1 + len(key)]))).all()

    @lru_cache(16)
    def cluster_of(id: int) -> Cluster:
        return Cluster(
            id, json.loads(connection.scalar(select(clusters.c.ad).where(clusters.c.id == id)) or "{}")
        )

    def ad(text: str, cluster: int, proc: int = 0) -> str:
        if (rewritten := moved(own := json.loads(text))) == own:
            return text
        return encode(rewritten | _at_site(Job(JobId(cluster, proc), cluster_of(cluster), State.IDLE, own)))

    def autocluster(before: int, cluster: int, proc: int, state: str, own: str) -> int:
        job = Job(JobId(cluster, proc), cluster_of(cluster), State(state), json.loads(own))
        return autoclusters.of(job) if job.state is State.IDLE else before

    def setting(text: str, name: str) -> str:
        value = json.loads(text)
        if name.startswith("site:"):
            _relocate_settings(value["table"], moved, at_site=name != f"site:{LOCAL}")
            return encode(value)
        return text if name.startswith("kept") else encode(moved(value))

    def packed(data: bytes, *_: object) -> bytes:
        return zlib.compress(json.dumps(moved(json.loads(zlib.decompress(data)))).encode(), 1)

    def attempt(text: str, *_: object) -> str:
        fields = json.loads(text)
        return encode(fields | {"staged": moved(fields.get("staged"))})

    for name in ("jobs", "history", "clusters"):
        rewrite(name, "ad", ad)
    cluster_of.cache_clear()
    rewrite("jobs", "shape", autocluster, "state", "ad")  # placement reads some of the paths
    for name, column in _JSON_COLUMNS.items():
        rewrite(name, column, lambda text, *_: encode(moved(json.loads(text))))
    rewrite("jobs", "attempt", attempt)
    rewrite("settings", "value", setting)
    rewrite("dag_plans", "plan", packed)
    rewrite(
        "descriptions", "record", lambda text, _: base64.b64encode(packed(base64.b64decode(text))).decode()
    )


def _at_site(job: Job) -> Attributes:
    """Those of its own attributes whose paths are read where it runs, unless that is this computer."""
    site = job.text("GridSite")
    if site == LOCAL or is_inner(site) or job.number("JobUniverse") in Universe.BESIDE_THE_MANAGER:
        return {}
    names = {*_READ_AT_SITE, *(name.lower() for name in ("In", "Out", "Err") if not transfers(job, name))}
    if not (transfers(job) and job.flag("TransferExecutable", True)):
        names.add("cmd")
    if not job.flag("TransferContainer", True):
        names.add("containerimage")
    if not transfers(job):
        names.add("iwd")
    return {
        name: value for name, value in job.own.items() if name.lower().removeprefix("match_exp_") in names
    }
